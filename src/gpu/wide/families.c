/* The compiled shapes. */
#include "decode/spec.h"
#include "gpu/wide/wide.h"

static const rg_axis result_axis =
    RG_NAMED_AXIS(RESULT, result, {RESULT_O, "o"}, {RESULT_DQ, "dq"}, {RESULT_DK, "dk"}, {RESULT_DV, "dv"});
static const rg_axis only_o_axis = RG_NAMED_AXIS(RESULT, result, {RESULT_O, ""});
static const rg_axis dim_v_axis = RG_NUMBER_AXIS(DIM_V, dim_v, NULL, 1);
static const rg_axis wgmma_axis = RG_NUMBER_AXIS(WGMMA, wgmma, NULL, 1);
static const rg_axis cached_axis = RG_NUMBER_AXIS(CACHED, cached, NULL, 1);
static const rg_axis latent_axis = RG_NUMBER_AXIS(LATENT, latent, "latent", 0);
static const rg_axis paired_axis = RG_NUMBER_AXIS(PAIRED, paired, "pair", 0);
static const rg_axis held_axis = RG_NUMBER_AXIS(HELD, held, "h", 1);

/* The products hide the hook's arithmetic, so no feature needs a variant of its own. */
static const rg_axis scores_axis = RG_NAMED_AXIS(SCORES, scores, {0, ""}, {SCORE_ANY, "any"});

/* Hopper's kernel over a cache takes only plain calls, and leaves the others to mma's. */
static const rg_axis no_scores_axis = RG_NAMED_AXIS(SCORES, scores, {0, ""});
static const rg_axis no_mask_axis = RG_NAMED_AXIS(MASKED, masked, {0, ""});
static const rg_axis no_kv_dtype_axis = RG_NAMED_AXIS(KV_DTYPE, kv_dtype, {0, ""});

#define COMMON_AXES &rg_half_axis, &rg_dim_qk_axis, &dim_v_axis, &wgmma_axis, &cached_axis, &latent_axis, &paired_axis
#define HOPPER_KERNEL(name)                                                                                            \
    RG_KERNEL(hopper, name, "wide/hopper.cu", "regard_hopper_wide"), .min_target = 90, .max_target = 90,               \
                                                                     .cta = {WIDE_THREADS(1), WIDE_HOPPER_SHARED}
#define MMA_KERNEL(name) RG_KERNEL(mma, name, "wide/mma.cu", "regard_mma_wide"), .cta_of = mma_cta

/* ---- Hopper. Each piece that the scorers hold spares shared memory a third of its reads for S, and gives the near
 * ring a stage. They hold as many as their registers allow. ---- */

#define ON_WGMMA(made) RG_DIMS(512, 512), .wgmma = 1, .result = (made)

/* A pair halves the reads from L2, for a step more in each item that has a diagonal. A backward's three kernels share
 * their tiles, so all or none are paired. */
#define IN_PAIRS .paired = 1, .only_for = RG_LONG_WALKS, .without = SCORE_ANY

static const rg_variant hopper_shapes[] = {
    {ON_WGMMA(RESULT_O), .held = 2, .masked = 1, .without = SCORE_ANY},
    {ON_WGMMA(RESULT_O), .held = 3, IN_PAIRS},
    {ON_WGMMA(RESULT_O), .held = 3, .without = SCORE_ANY},
    {ON_WGMMA(RESULT_O), .held = 1},
    {ON_WGMMA(RESULT_DQ), .held = 1, .masked = 1, .without = SCORE_ANY},
    {ON_WGMMA(RESULT_DQ), .held = 2, IN_PAIRS},
    {ON_WGMMA(RESULT_DQ), .held = 2, .without = SCORE_ANY},
    {ON_WGMMA(RESULT_DQ)},
    {ON_WGMMA(RESULT_DK), .masked = 1},
    {ON_WGMMA(RESULT_DK), .held = 1, IN_PAIRS},
    {ON_WGMMA(RESULT_DK), .held = 1, .without = SCORE_ANY},
    {ON_WGMMA(RESULT_DK)},
    {ON_WGMMA(RESULT_DV), .held = 2, .masked = 1, .without = SCORE_ANY},
    {ON_WGMMA(RESULT_DV), .held = 3, IN_PAIRS},
    {ON_WGMMA(RESULT_DV), .held = 3, .without = SCORE_ANY},
    {ON_WGMMA(RESULT_DV)},
};

const rg_family rg_hopper_wide_family = {
    HOPPER_KERNEL(wide),
    .axes = {&result_axis, COMMON_AXES, &held_axis, &scores_axis, &rg_mask_axis},
    RG_TAKES_FUNCTION(WideParams, stats.call),
    RG_SHAPES(hopper_shapes),
};

/* A plan knows nothing of addresses, so it has a second shape for the runs whose v lies in k. */
static const rg_variant hopper_cache_shapes[] = {
    {RG_DIMS(512, 512), .wgmma = 1, .cached = 1, .held = 3},
    {RG_DIMS(512, 512), .wgmma = 1, .cached = 1, .held = 3, .latent = 1, .second = true},
    {RG_DIMS(576, 512), .wgmma = 1, .cached = 1, .held = 3},
    {RG_DIMS(576, 512), .wgmma = 1, .cached = 1, .held = 3, .latent = 1, .second = true},
};

const rg_family rg_hopper_wide_cache_family = {
    HOPPER_KERNEL(wide_cache),
    .axes = {&only_o_axis, COMMON_AXES, &held_axis, &no_kv_dtype_axis, &no_scores_axis, &no_mask_axis},
    RG_SHAPES(hopper_cache_shapes),
};

/* ---- mma. The shapes are the same on every chip. ---- */

static rg_cta mma_cta(const rg_variant *v) {
    return (rg_cta){WIDE_THREADS(0), WIDE_MMA_SHARED(v->dim_qk, v->dim_v, v->result, v->latent)};
}

static const rg_variant mma_shapes[] = {
    {RG_DIMS(512, 512), .result = RESULT_O},
    {RG_DIMS(512, 512), .result = RESULT_DQ},
    {RG_DIMS(512, 512), .result = RESULT_DK},
    {RG_DIMS(512, 512), .result = RESULT_DV},
};

const rg_family rg_mma_wide_family = {
    MMA_KERNEL(wide),
    .axes = {&result_axis, COMMON_AXES, &scores_axis, &rg_mask_axis, &rg_strided_axis},
    RG_TAKES_FUNCTION(WideParams, stats.call),
    RG_SHAPES(mma_shapes),
};

static const rg_variant mma_cache_shapes[] = {
    {RG_DIMS(512, 512), .cached = 1},
    {RG_DIMS(512, 512), .cached = 1, .latent = 1, .second = true},
    {RG_DIMS(576, 512), .cached = 1},
    {RG_DIMS(576, 512), .cached = 1, .latent = 1, .second = true},
};

const rg_family rg_mma_wide_cache_family = {
    MMA_KERNEL(wide_cache),
    .axes = {&only_o_axis, COMMON_AXES, &rg_kv_dtype_axis, &rg_logit_scores_axis, &rg_mask_axis},
    RG_TAKES_FUNCTION(DecodeParams, call),
    RG_SHAPES(mma_cache_shapes),
};

static bool has_latents(const regard_problem *p) {
    return p->v.data == p->k.data && p->v.batch_stride == p->k.batch_stride && p->v.token_stride == p->k.token_stride &&
           p->v.head_stride == p->k.head_stride && p->dim_v <= p->dim_qk;
}

const rg_stage *rg_wide_cache_stage(const rg_gpu_plan *plan, const regard_problem *p) {
    const rg_variant *first = &plan->stages[0].variant;
    return first->cached ? rg_find_stage(plan, first->family, has_latents(p)) : NULL;
}
