/* The decode path's kernels, and the calls that it takes. */
#include "gpu/decode/decode.h"
#include "gpu/function/tabulate.h"
#include "gpu/mask/guard.h"
#include "problem/dtype.h"
#include "problem/error.h"

static const rg_axis dim_axis = RG_NUMBER_AXIS(DIM, dim_qk, "d", 1);
static const rg_axis worker_warps_axis = RG_NUMBER_AXIS(WORKER_WARPS, worker_warps, "m", 16);
static const rg_axis invariant_axis = RG_NAMED_AXIS(INVARIANT, invariant, {0, ""}, {1, "invariant"});

/* Workers are CTAs for sequences with many queries, and in each second shape warps, for those with few. At the
 * widest dim a lone warp has no registers left for a mask. A token has the same bits in a prefill and in a decode only
 * if one kernel takes both. */
static const rg_variant shapes[] = {
    {RG_DIMS(64, 64), .worker_warps = 4, .invariant = 1},
    {RG_DIMS(128, 128), .worker_warps = 4, .invariant = 1},
    {RG_DIMS(256, 256), .worker_warps = 4, .invariant = 1},

    {RG_DIMS(64, 64), .worker_warps = 4},
    {RG_DIMS(64, 64), .worker_warps = 1, .second = true},
    {RG_DIMS(128, 128), .worker_warps = 4},
    {RG_DIMS(128, 128), .worker_warps = 1, .second = true},
    {RG_DIMS(256, 256), .worker_warps = 4, .masked = 1},
    {RG_DIMS(256, 256), .worker_warps = 4},
    {RG_DIMS(256, 256), .worker_warps = 1, .second = true},
};

static rg_cta cta_of(const rg_variant *v) {
    int row_bytes = DECODE_ROW_BYTES(v->dim_qk, v->kv_dtype);
    return (rg_cta){DECODE_THREADS(row_bytes, v->worker_warps),
                    v->masked ? DECODE_MASKED_SHARED(row_bytes, v->dim_qk, v->worker_warps)
                              : DECODE_SHARED(row_bytes, v->dim_qk, v->worker_warps)};
}

const rg_family rg_decode_family = {
    RG_GPU_KERNEL("decode", decode),
    .axes = {&rg_half_axis, &dim_axis, &rg_kv_dtype_axis, &worker_warps_axis, &rg_logit_scores_axis, &rg_mask_axis,
             &invariant_axis},
    RG_TAKES_FUNCTION(DecodeParams, call),
    RG_SHAPES(shapes),
    .cta_of = cta_of,
};

const rg_family rg_combine_family = {RG_GPU_KERNEL("decode", combine), .axes = {&rg_half_axis},
                                     .cta.threads = COMBINE_THREADS};

enum { FEATURES = RG_CACHE_FEATURES | RG_BATCH_INVARIANT };

/* A paged or FP8 cache has no later path to go to, so it comes here even to be declined. */
static bool is_for(const rg_facts *facts) {
    if (facts->pass != RG_FORWARD) return false;
    if (facts->features & RG_PAGED || facts->kv_dtype != facts->q_dtype) return true;
    bool can = RG_DTYPE_BIT(facts->q_dtype) & RG_HALF_DTYPES && !(facts->features & ~(uint32_t)FEATURES) &&
               facts->layout_class == RG_ALIGNED;
    return can && (facts->features & RG_BATCH_INVARIANT || facts->size_class == RG_DECODE);
}

static const char *declines(const rg_facts *facts, const rg_device *device) {
    (void)device;
    bool cuts_a_copy = rg_is_fp8(facts->kv_dtype) && (facts->dim_qk | facts->dim_v) % 16;
    return cuts_a_copy ? "over an FP8 cache it takes head dims that are multiples of 16" : NULL;
}

regard_status rg_add_decodes(rg_gpu_plan *plan, const rg_facts *facts) {
    RG_TRY(rg_add_stages(plan, &rg_decode_family, facts));
    return rg_add_stages(plan, &rg_combine_family, facts);
}

static regard_status choose(const rg_facts *facts, const rg_device *device, void *plan) {
    (void)device;
    RG_TRY(rg_add_decodes(plan, facts));
    RG_TRY(rg_add_tabulate(plan, facts));
    return rg_add_mask_guard(plan, facts);
}

const rg_path rg_decode_path = {
    .name = "decode",
    .capabilities[RG_FORWARD] = {RG_HALF_Q, .kv_dtypes = RG_HALF_DTYPES | RG_FP8_DTYPES, .features = FEATURES,
                                 .layout_class = RG_ALIGNED},
    .is_for = is_for,
    .declines = declines,
    .choose = choose,
    .workspace_size = rg_decode_workspace_size,
    .run = rg_decode_run,
};
