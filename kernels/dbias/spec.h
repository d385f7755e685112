/* Constants and parameters of the kernels that make dBias, on mma.sync, for every engine. The host includes this too.
 */
#ifndef DBIAS_SPEC_H
#define DBIAS_SPEC_H

#include "mma/spec.h"

#define BIAS_TILE_BYTES(size) (4 * (size) * ((size) + 1)) /* see tile.h */

/* Along an axis of `size`. d_bias is one element thick along one of stride 0. */
INLINE u32 dbias_tiles(i64 stride, int size, int tile) { return stride ? (u32)divide_up(size, tile) : 1; }

/* Where several CTAs share the sequences of one sum, each leaves its own part in fp32. These are laid out as d_bias is,
 * with a team for a sequence, but always with adjacent heads. Otherwise `sums.data` is NULL. */
typedef struct {
    View sums;
    int teams; /* CTA t takes the sequences t, t + teams, and so on */
} BiasParts;

typedef struct {
    BiasParts parts;   /* where d_bias has the batch's axis, each sequence is a team */
    OgradParams stats; /* where there are parts, its d_bias is those */
} DbiasParams;

/* ---- dbias: IN_DTYPE, SCORES, MASKED, STRIDED. It has a CTA for each tile and team. ---- */

#define DBIAS_THREADS 128
#define DBIAS_CTAS(dtype) ((dtype) == DTYPE_F32 ? 2 : 3) /* of an SM */
#define DBIAS_TILE 64
#define DBIAS_SHARED (4 * DBIAS_TILE * DBIAS_TILE * 2)

/* ---- batch_dbias: IN_DTYPE, DIM (both head dims), SCORES. It has a CTA for each tile and team. ---- */

#define BATCH_DBIAS_THREADS 256
#define BATCH_DBIAS_TILE 128
#define BATCH_DBIAS_STAGES 3
#define BATCH_DBIAS_SHARED(dim) (BATCH_DBIAS_STAGES * 4 * BATCH_DBIAS_TILE * (dim))

/* ---- sum_bias: IN_DTYPE. It has a thread for each element of d_bias. ---- */

#define SUM_BIAS_THREADS 128

typedef struct {
    Call call;
    BiasParts parts;
} SumBiasParams;

#endif
