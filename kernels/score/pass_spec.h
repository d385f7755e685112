/* Constants and parameters of the kernels around a score function, and of the further passes over the scores. The host
 * includes this too. */
#ifndef SCORE_PASS_SPEC_H
#define SCORE_PASS_SPEC_H

#include "function/operations.h"
#include "score/spec.h"

/* ---- tabulate and settle_sums, whose threads share out elements ---- */

#define SPREAD_THREADS 256

typedef struct {
    Call call;
} TabulateParams;

/* Those of the arrays, and then that of ALiBi's slopes. */
enum { SLOPES_GRADIENT = MOST_ARRAYS, SUMMED_GRADIENTS };

/* Of an exact sum: see sum/exact.h. */
#define EXACT_WORDS 10

typedef struct {
    float *values;
    u64 *exact; /* in a deterministic call, where the terms go first; otherwise NULL */
    i64 count;  /* 0 if it is not wanted */
} Gradient;

typedef struct {
    Gradient gradients[SUMMED_GRADIENTS];
    int rounds; /* the exact sums into the values; otherwise it zeroes what the terms go to */
} SettleParams;

/* ---- largest_logits and score_gradients: IN_DTYPE, DIM (that holds both head dims), SCORES ---- */

#define PASS_THREADS 128
#define PASS_TILE 64
#define PASS_PITCH (PASS_TILE + 8) /* of a tile of terms */
#define LARGEST_LOGITS_SHARED(dim) (2 * PASS_TILE * (dim))
#define SCORE_GRADIENTS_SHARED(dim) (4 * PASS_TILE * (dim) + 4 * PASS_TILE * PASS_PITCH)

/* Of `rows`, a forward has only the call, the list and the mask. */
typedef struct {
    View max_logit;
    int gqa_shift; /* of the list */
    OgradParams rows;
} LargestLogitsParams;

typedef struct {
    Gradient gradients[SUMMED_GRADIENTS];
    OgradParams rows;
} ScoreGradientsParams;

#endif
