/* Constants and parameters of the Blackwell forward. The host includes this too.
 *
 * A variant is IN_DTYPE, OUT_DTYPE, SCORES, and its chip's geometry: PRODUCT_K (the k of one product), K_DIM (the bit
 * of the instruction descriptor that selects it) and KV_STAGES. */
#ifndef BLACKWELL_SPEC_H
#define BLACKWELL_SPEC_H

#include "math/tensor_map.h"
#include "score/spec.h"

#define BLACKWELL_DIM 128
#define BLACKWELL_THREADS 384
#define BLACKWELL_GROUPS 2       /* of rows in a tile; a CTA has a warpgroup for its half of each */
#define BLACKWELL_GROUP_ROWS 128 /* in one CTA */
#define BLACKWELL_TILE_ROWS (2 * BLACKWELL_GROUPS * BLACKWELL_GROUP_ROWS)
#define BLACKWELL_KEYS 128 /* of a step */

/* ---- The chips ---- */

/* X(first target, last target, PRODUCT_K, K_DIM, the most KV stages) */
#define BLACKWELL_CHIPS(X) X(100, 103, 32, 0, 4) X(107, 107, 64, 1, 9)

/* What a CTA may ask for on each. sm_107 has an oversized mode too, which takes most of L1 and is not used. */
#define BLACKWELL_SHARED_LIMIT (227 * 1024)

/* ---- A CTA's shared memory ---- */

#define BLACKWELL_Q_BYTES (BLACKWELL_GROUPS * BLACKWELL_GROUP_ROWS * BLACKWELL_DIM)
#define BLACKWELL_O_BYTES(out_dtype) (DTYPE_BYTES(out_dtype) * BLACKWELL_Q_BYTES)
#define BLACKWELL_STAGE_BYTES (BLACKWELL_KEYS * BLACKWELL_DIM) /* half of a step's K, and half of its V */
#define BLACKWELL_CONTROL_BYTES 1024

#define BLACKWELL_LEAST_SHARED(out_dtype, stages)                                                                      \
    (BLACKWELL_Q_BYTES + BLACKWELL_O_BYTES(out_dtype) + (stages)*BLACKWELL_STAGE_BYTES + BLACKWELL_CONTROL_BYTES)
#define BLACKWELL_ROOM(out_dtype, stages) (BLACKWELL_SHARED_LIMIT - BLACKWELL_LEAST_SHARED(out_dtype, stages))
#define BLACKWELL_STAGES_THAT_FIT(out_dtype) (BLACKWELL_ROOM(out_dtype, 0) / BLACKWELL_STAGE_BYTES)

/* Room that the KV ring leaves goes to the next tile's Q. */
#define BLACKWELL_Q_STAGES(out_dtype, stages) (BLACKWELL_ROOM(out_dtype, stages) >= BLACKWELL_Q_BYTES ? 2 : 1)
#define BLACKWELL_SHARED(out_dtype, stages)                                                                            \
    (BLACKWELL_LEAST_SHARED(out_dtype, stages) + (BLACKWELL_Q_STAGES(out_dtype, stages) - 1) * BLACKWELL_Q_BYTES)

/* The maps count bytes, and a box's rows are swizzled over their width. */
typedef struct {
    TensorMap q, k; /* boxes of 128 bytes by BLACKWELL_GROUP_ROWS, and by half of a step's keys */
    TensorMap v;    /* of 64 bytes by a step's keys */
    TensorMap o;    /* of 128 bytes by 32 rows */
    Call call;
    Fp8Call fp8;
    WorkList list;
    int first_rows_first; /* the first rows see the most keys */
} BlackwellParams;

#endif
