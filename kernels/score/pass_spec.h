/* Constants and parameters of score_pass: SUMS_GRADIENTS (0 or 1), IN_DTYPE, DIM (that holds both head dims), SCORES.
 * The host includes this too. */
#ifndef SCORE_PASS_SPEC_H
#define SCORE_PASS_SPEC_H

#include "function/operations.h"
#include "score/spec.h"

#define PASS_THREADS 128
#define PASS_TILE 64
#define PASS_PITCH (PASS_TILE + 8) /* of a tile of terms */

/* K, and for gradients V and the terms. */
#define PASS_SHARED(dtype, dim, sums_gradients)                                                                        \
    ((1 + (sums_gradients)) * DTYPE_BYTES(dtype) * PASS_TILE * (dim) + (sums_gradients)*4 * PASS_TILE * PASS_PITCH)

/* Those of the arrays, and then that of ALiBi's slopes. */
enum { SLOPES_GRADIENT = MOST_ARRAYS, SUMMED_GRADIENTS };

/* Of an exact sum: see sum/exact.h. */
#define EXACT_WORDS 10

typedef struct {
    float *values;
    u64 *exact; /* in a deterministic call, where the terms go first; otherwise NULL */
    i64 count;  /* 0 if it is not wanted */
} Gradient;

enum { WALKS_SCORES, CLEARS_SUMS, ROUNDS_SUMS };

typedef struct {
    int task;
    int gqa_shift; /* of a forward's list */
    View max_logit;
    Gradient gradients[SUMMED_GRADIENTS];
    OgradParams rows; /* a forward has only the call, the list and the mask */
} PassParams;

#endif
