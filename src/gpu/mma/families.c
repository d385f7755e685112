/* The compiled shapes. They are the same on every chip. */
#include "gpu/fp8.h"
#include "gpu/mma/mma.h"

static const rg_axis warp_rows_axis = RG_NUMBER_AXIS(WARP_ROWS, warp_rows, "r", 1);
static const rg_axis pair_keys_axis = RG_NUMBER_AXIS(PAIR_KEYS, warp_rows, "r", 1);
static const rg_axis queries_axis = RG_NUMBER_AXIS(QUERIES, query_rows, "m", 1);
static const rg_axis stages_axis = RG_NUMBER_AXIS(STAGES, stages, "s", 1);
static const rg_axis fp8_rows_axis = RG_NUMBER_AXIS(WARP_ROWS, warp_rows, NULL, 1);
static const rg_axis fp8_stages_axis = RG_NUMBER_AXIS(STAGES, stages, NULL, 1);

/* ---- Forward. A warp has warp_rows queries. Score features and masks need registers of their own. ---- */

static const rg_variant forward_shapes[] = {
    {RG_DIMS(32, 32), .warp_rows = 32, .block_n = 64, .stages = 2, .without = SCORE_ANY},
    {RG_DIMS(32, 32), .warp_rows = 16, .block_n = 64, .stages = 2},
    {RG_DIMS(64, 64), .warp_rows = 32, .block_n = 64, .stages = 2, .without = SCORE_ANY},
    {RG_DIMS(64, 64), .warp_rows = 16, .block_n = 64, .stages = 2},
    {RG_DIMS(96, 96), .warp_rows = 32, .block_n = 64, .stages = 1, .without = SCORE_ANY},
    {RG_DIMS(96, 96), .warp_rows = 16, .block_n = 64, .stages = 1},
    {RG_DIMS(128, 128), .warp_rows = 16, .block_n = 64, .stages = 1, .masked = 1},
    {RG_DIMS(128, 128), .warp_rows = 32, .block_n = 64, .stages = 1, .without = SCORE_ANY},
    {RG_DIMS(128, 128), .warp_rows = 16, .block_n = 64, .stages = 1},
    {RG_DIMS(192, 128), .warp_rows = 16, .block_n = 64, .stages = 1},
    {RG_DIMS(192, 192), .warp_rows = 16, .block_n = 64, .stages = 1},
    {RG_DIMS(256, 256), .warp_rows = 16, .block_n = 64, .stages = 1},
};

rg_cta rg_mma_forward_cta(const rg_variant *v) {
    return (rg_cta){32 * MMA_FORWARD_WARPS(v->in_dtype),
                    MMA_FORWARD_SHARED(v->in_dtype, v->dim_qk, v->dim_v, v->warp_rows, v->block_n, v->stages)};
}

const rg_family rg_mma_forward_family = {
    RG_ENGINE_KERNEL(mma, forward),
    .axes = {&rg_half_axis, &rg_dim_qk_axis, &rg_dim_v_axis, &warp_rows_axis, &rg_block_n_axis, &stages_axis,
             &rg_scores_axis, &rg_mask_axis, &rg_strided_axis},
    RG_TAKES_FUNCTION(MmaForwardParams, call),
    RG_SHAPES(forward_shapes),
    .cta_of = rg_mma_forward_cta,
};

/* Those of the forward, for the widths that the decode kernels have. */
static const rg_variant paged_shapes[] = {
    {RG_DIMS(64, 64), .warp_rows = 32, .block_n = 64, .stages = 2, .without = SCORE_ANY},
    {RG_DIMS(64, 64), .warp_rows = 16, .block_n = 64, .stages = 2},
    {RG_DIMS(128, 128), .warp_rows = 16, .block_n = 64, .stages = 1, .masked = 1},
    {RG_DIMS(128, 128), .warp_rows = 32, .block_n = 64, .stages = 1, .without = SCORE_ANY},
    {RG_DIMS(128, 128), .warp_rows = 16, .block_n = 64, .stages = 1},
    {RG_DIMS(256, 256), .warp_rows = 16, .block_n = 64, .stages = 1},
};

const rg_family rg_mma_paged_family = {
    RG_KERNEL(mma, forward_paged, "mma/forward.cu", "regard_mma_forward"),
    .axes = {&rg_half_axis, &rg_dim_qk_axis, &rg_dim_v_axis, &warp_rows_axis, &rg_block_n_axis, &stages_axis,
             &rg_logit_scores_axis, &rg_mask_axis, &rg_only_paged_axis},
    RG_TAKES_FUNCTION(MmaForwardParams, call),
    RG_SHAPES(paged_shapes),
    .cta_of = rg_mma_forward_cta,
};

static const rg_variant fp8_shapes[] = {
    {RG_DIMS(64, 64), .warp_rows = 16, .block_n = 64, .stages = 2},
    {RG_DIMS(128, 128), .warp_rows = 16, .block_n = 64, .stages = 2},
    {RG_DIMS(192, 128), .warp_rows = 16, .block_n = 64, .stages = 2},
    {RG_DIMS(256, 256), .warp_rows = 16, .block_n = 64, .stages = 2},
};

const rg_family rg_mma_fp8_family = {
    RG_KERNEL(mma, forward_fp8, "mma/forward.cu", "regard_mma_forward"),
    .min_target = 89,
    .axes = {&rg_fp8_axis, &rg_dim_qk_axis, &rg_dim_v_axis, &fp8_rows_axis, &rg_block_n_axis, &fp8_stages_axis,
             &rg_logit_scores_axis},
    RG_SHAPES(fp8_shapes),
    .cta_of = rg_mma_forward_cta,
};

/* ---- Backward. A pair of warps has warp_rows keys, and takes a query tile at a time. A mask needs
 * registers of its own. ---- */

static const rg_variant backward_shapes[] = {
    {RG_DIMS(32, 32), .warp_rows = 32, .query_rows = 64, .stages = 2},
    {RG_DIMS(64, 64), .warp_rows = 32, .query_rows = 64, .stages = 2},
    {RG_DIMS(96, 96), .warp_rows = 32, .query_rows = 32, .stages = 2},
    {RG_DIMS(128, 128), .warp_rows = 16, .query_rows = 32, .stages = 2, .masked = 1},
    {RG_DIMS(128, 128), .warp_rows = 32, .query_rows = 32, .stages = 2},
    {RG_DIMS(192, 128), .warp_rows = 16, .query_rows = 32, .stages = 2},
    {RG_DIMS(192, 192), .warp_rows = 16, .query_rows = 32, .stages = 2},
    {RG_DIMS(256, 256), .warp_rows = 16, .query_rows = 32, .stages = 1},
};

static rg_cta dqdkdv_cta(const rg_variant *v) {
    return (rg_cta){64 * DQDKDV_PAIRS,
                    DQDKDV_SHARED(v->dim_qk, v->dim_v, DQDKDV_PAIRS * v->warp_rows, v->query_rows, v->stages)};
}

const rg_family rg_mma_dqdkdv_family = {
    RG_ENGINE_KERNEL(mma, dqdkdv),
    .axes = {&rg_half_axis, &rg_dim_qk_axis, &rg_dim_v_axis, &pair_keys_axis, &queries_axis, &stages_axis,
             &rg_scores_axis, &rg_mask_axis, &rg_strided_axis},
    RG_TAKES_FUNCTION(DqdkdvParams, call),
    RG_SHAPES(backward_shapes),
    .cta_of = dqdkdv_cta,
};

const rg_family rg_mma_convert_family = {
    RG_ENGINE_KERNEL(mma, convert_dq),
    .axes = {&rg_half_axis, &rg_dim_qk_axis, &queries_axis, &rg_strided_axis},
    RG_SHAPES(backward_shapes),
    .cta.threads = CONVERT_THREADS,
};
