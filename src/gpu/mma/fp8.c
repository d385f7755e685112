/* The compiled shapes for an FP8 q. A problem gets the first that is wide enough for its head dims. */
#include "gpu/fp8.h"

#include <string.h>

#include "gpu/mma/mma.h"

enum { DTYPE, DIM_QK, DIM_V, BLOCK_N, VALUES };

static const int shapes[][VALUES - DIM_QK] = {{64, 64, 64}, {128, 128, 64}, {192, 128, 64}, {256, 256, 64}};

static bool block_of(const int *v, rg_block *block) {
    *block = (rg_block){MMA_FP8_THREADS, MMA_FP8_SHARED(v[DIM_QK], v[DIM_V], v[BLOCK_N])};
    for (int i = 0; i < RG_COUNT(shapes); i++)
        if (memcmp(&v[DIM_QK], shapes[i], sizeof shapes[i]) == 0) return true;
    return false;
}

static const rg_axis axes[VALUES] = {
    {"IN_DTYPE", rg_fp8_dtype_choices},
    {"DIM_QK", rg_fp8_qk_choices},
    {"DIM_V", rg_fp8_v_choices},
    {"BLOCK_N", RG_CHOICES({64, "n64"})},
};

const rg_family rg_mma_fp8_family = {"mma",  "forward_fp8", "mma/forward_fp8.cu", "regard_mma_forward_fp8", 89, 0, axes,
                                     VALUES, block_of};

rg_variant rg_mma_fp8_variant(const rg_facts *facts, rg_tiling *tiling) {
    const int(*shape)[VALUES - DIM_QK] = shapes;
    while ((*shape)[0] < facts->dim_qk || (*shape)[1] < facts->dim_v) shape++;
    *tiling = (rg_tiling){.query_rows = MMA_FP8_ROWS};
    return (rg_variant){&rg_mma_fp8_family, {facts->q_dtype, (*shape)[0], (*shape)[1], (*shape)[2]}};
}
