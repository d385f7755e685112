/* Constants and parameters of forward_fp8. The host includes this too.
 *
 * FP8_DTYPE, DIM_QK, DIM_V, CONSUMERS (warpgroups of 64 rows), BLOCK_N (keys), QK_FORM.
 *
 * To TMA and to matrix.h, two FP8 columns are one of 16 bits. */
#ifndef HOPPER_FP8_SPEC_H
#define HOPPER_FP8_SPEC_H

#include "hopper/spec.h"

/* How Q meets K: both from shared memory; Q from registers; or both widened to f16 in shared memory. */
#define QK_SHARED 0
#define QK_HELD 1
#define QK_WIDE 2

#define FP8_MATRIX_BYTES(rows, dim) MATRIX_BYTES(rows, (dim) / 2)
#define FP8_QK_BYTES(rows, dim, form) MATRIX_BYTES(rows, (form) == QK_WIDE ? (dim) : (dim) / 2)

/* The tensor cores add up this many keys of P V at most, in whole blocks, before the sum moves: see fp8_carry.h. */
#define FP8_STRETCH_KEYS 1024
#define FP8_CARRY_BYTES(dim_v) (32 * ((dim_v) + 16)) /* of a warp */
#define FP8_CARRY_IS_SHARED(dim_v) ((dim_v) <= 128)  /* or else it is in the workspace */

#define FP8_Q_STAGES(form) ((form) == QK_SHARED ? 2 : 1)
#define FP8_FIXED_BYTES(dim_qk, dim_v, consumers, form)                                                                \
    (FP8_Q_STAGES(form) * FP8_QK_BYTES(64 * (consumers), dim_qk, form) +                                               \
     FP8_CARRY_IS_SHARED(dim_v) * 4 * (consumers)*FP8_CARRY_BYTES(dim_v) + TILES_CONTROL_BYTES)

/* A stage has a block of K, one of V, and one of V transposed. There are as many as fit, up to four. */
#define FP8_STAGE_BYTES(dim_qk, dim_v, block_n, form)                                                                  \
    (FP8_QK_BYTES(block_n, dim_qk, form) + FP8_MATRIX_BYTES(block_n, dim_v) + (block_n) * (dim_v))
#define FP8_FITTING(fixed, stage)                                                                                      \
    ((fixed) + 4 * (stage) <= HOPPER_SHARED_LIMIT ? 4 : (HOPPER_SHARED_LIMIT - (fixed)) / (stage))
#define FP8_STAGES(dim_qk, dim_v, consumers, block_n, form)                                                            \
    FP8_FITTING(FP8_FIXED_BYTES(dim_qk, dim_v, consumers, form), FP8_STAGE_BYTES(dim_qk, dim_v, block_n, form))
#define FP8_SHARED(dim_qk, dim_v, consumers, block_n, form)                                                            \
    (FP8_FIXED_BYTES(dim_qk, dim_v, consumers, form) +                                                                 \
     FP8_STAGES(dim_qk, dim_v, consumers, block_n, form) * FP8_STAGE_BYTES(dim_qk, dim_v, block_n, form))

typedef struct {
    TileWork work;     /* first, so that the producers get from it to the rest */
    TensorMap q, k, v; /* boxes of 64 rows, and of BLOCK_N */
    Fp8Call fp8;
    char *carries; /* one for each consumer warp of the grid, unless they are in shared memory */
} Fp8ForwardParams;

#endif
