/* The path for wide heads over a cache, and for MLA. It has kernels of its own, and runs as the decode path does. */
#include "gpu/decode/decode.h"
#include "gpu/function/tabulate.h"
#include "gpu/mask/guard.h"
#include "gpu/wide/wide.h"
#include "problem/error.h"

/* No other path takes a latent's head dim, so such a call comes here whatever its size. */
static bool is_for(const rg_facts *facts) {
    return rg_is_wide(facts) &&
           (rg_decode_path.is_for(facts) || (facts->pass == RG_FORWARD && facts->dim_qk > RG_MOST_WIDE_DIM));
}

static const char *declines(const rg_facts *facts, const rg_device *device) {
    return rg_decode_path.declines(facts, device);
}

static regard_status choose_from(const rg_family *family, const rg_facts *facts, rg_gpu_plan *plan) {
    RG_TRY(rg_add_stages(plan, family, facts));
    RG_TRY(rg_add_stages(plan, &rg_combine_family, facts));
    RG_TRY(rg_add_tabulate(plan, facts));
    return rg_add_mask_guard(plan, facts);
}

static regard_status choose_for_mma(const rg_facts *facts, const rg_device *device, void *plan) {
    (void)device;
    return choose_from(&rg_mma_wide_cache_family, facts, plan);
}

static regard_status choose_for_hopper(const rg_facts *facts, const rg_device *device, void *plan) {
    if (facts->features & RG_SCORE_FUNCTION || !rg_has_variant(&rg_hopper_wide_cache_family, facts))
        return choose_for_mma(facts, device, plan);
    return choose_from(&rg_hopper_wide_cache_family, facts, plan);
}

#define CACHE_PATH                                                                                                     \
    .name = "wide cache",                                                                                              \
    .capabilities[RG_FORWARD] = {.q_dtypes = RG_HALF_DTYPES,                                                           \
                                 .kv_dtypes = RG_HALF_DTYPES | RG_FP8_DTYPES,                                          \
                                 .features = RG_CACHE_FEATURES | RG_BATCH_INVARIANT,                                   \
                                 .layout_class = RG_ALIGNED,                                                           \
                                 .dim_qk = {8, RG_MOST_LATENT_DIM},                                                    \
                                 .dim_v = {8, RG_MOST_WIDE_DIM}},                                                      \
    .is_for = is_for, .declines = declines, .workspace_size = rg_decode_workspace_size, .run = rg_decode_run

const rg_path rg_hopper_wide_cache_path = {CACHE_PATH, .choose = choose_for_hopper};
const rg_path rg_mma_wide_cache_path = {CACHE_PATH, .choose = choose_for_mma};
