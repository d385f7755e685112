/* Constants and parameters of the kernels for short sequences. The host includes this too.
 *
 * An item is one head of one sequence, and lies whole in a CTA's shared memory. Each warp has 16 of its TOKENS rows.
 * The forward and the backward take IN_DTYPE, TOKENS, DIM (both head dims), STAGES (buffers for an item) and SCORES. */
#ifndef SHORT_SPEC_H
#define SHORT_SPEC_H

#include "dbias/spec.h"

#define SHORT_THREADS(tokens) (2 * (tokens))

/* q, k and v; in a backward also o and dO, and then P beside dS, whose place a tile of dBias takes. */
#define SHORT_FORWARD_INPUTS 3
#define SHORT_BACKWARD_INPUTS 5
#define SHORT_STAGE_BYTES(inputs, tokens, dim) ((inputs)*2 * (tokens) * (dim))
#define SHORT_FORWARD_SHARED(tokens, dim, stages) ((stages)*SHORT_STAGE_BYTES(SHORT_FORWARD_INPUTS, tokens, dim))
#define SHORT_BACKWARD_SHARED(tokens, dim, stages)                                                                     \
    ((stages)*SHORT_STAGE_BYTES(SHORT_BACKWARD_INPUTS, tokens, dim) + BIAS_TILE_BYTES(tokens))

/* The CTAs that an SM's registers must hold. A bias and its gradient each take a register for every score. */
#define SHORT_FORWARD_CTAS(tokens, dim)                                                                                \
    (((dim) > 64 ? 256 : (dim) * (tokens) > 2048 ? 384 : 512) / SHORT_THREADS(tokens))
#define SHORT_BACKWARD_CTAS(tokens, dim, scores)                                                                       \
    (((dim) > 64 || ((tokens) * (dim) > 2048) || ((tokens) > 32 && (scores) == (SCORE_BIAS | SCORE_DROPOUT)) ? 256     \
                                                                                                             : 384) /  \
     SHORT_THREADS(tokens))

typedef struct {
    Call call;

    /* Its teams are the CTAs that share each head, with or without dBias. With none, a CTA takes all heads of one
     * sequence. The token axes of the parts are already summed where they have to be. */
    BiasParts parts;
} ShortParams;

#endif
