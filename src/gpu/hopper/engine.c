#include "gpu/dbias.h"
#include "gpu/decode/decode.h"
#include "gpu/hopper/hopper.h"
#include "gpu/mask/bools.h"
#include "gpu/mask/floats.h"
#include "gpu/prefill.h"
#include "gpu/scores.h"
#include "gpu/short/short.h"
#include "gpu/staged_bias.h"
#include "gpu/wide/wide.h"
#include "problem/error.h"

static const char *declines(const rg_facts *facts, const rg_device *device) {
    (void)device;
    uint32_t both = RG_SCORE_FUNCTION | RG_DROPOUT;
    if (facts->pass == RG_BACKWARD && (facts->features & both) == both &&
        !rg_has_variant(&rg_hopper_backward_family, facts))
        return "above head dim 128, its backward takes only one of them";
    if (rg_has_variant(&rg_hopper_forward_family, facts)) return NULL;
    return "it takes only one of softcap, bias and ALiBi at a time, and no dropout with softcap";
}

static regard_status choose(const rg_facts *facts, const rg_device *device, void *state) {
    (void)device;
    rg_gpu_plan *plan = state;
    if (facts->pass == RG_FORWARD) {
        RG_TRY(rg_add_stages(plan, rg_hopper_forward(facts->features & RG_PAGED), facts));
    } else if (rg_has_variant(&rg_hopper_backward_family, facts)) {
        /* It adds by plain atomics, and its dS is the gradient by the score, so it has a softcap's slope in it. */
        if (plan->function.adds_for_keys && !(facts->features & (RG_DETERMINISTIC | RG_SOFTCAP | RG_D_ALIBI_SLOPES)))
            plan->function.scores |= SCORE_FUNCTION_KEY_SUMS;
        RG_TRY(rg_add_stages(plan, &rg_hopper_backward_family, facts));
    } else {
        RG_TRY(rg_add_stages(plan, &rg_hopper_key_gradients_family, facts));
        RG_TRY(rg_add_stages(plan, &rg_hopper_query_gradients_family, facts));
    }
    if (plan->stages[plan->stage_count - 1].variant.staged_bias)
        RG_TRY(rg_add_stages(plan, &rg_align_bias_family, facts));
    RG_TRY(rg_add_stages(plan, &rg_hopper_sum_parts_family, facts));
    if (facts->pass == RG_BACKWARD && facts->features & RG_MASK)
        RG_TRY(rg_add_stages(plan, &rg_hopper_order_items_family, facts));
    RG_TRY(rg_add_dbias(plan, facts));
    const rg_variant *v = &plan->stages[0].variant;
    rg_tiling backward = {.query_rows = BACKWARD_STATS_ROWS(v->dim_qk), .key_rows = BACKWARD_KEYS(v->dim_qk)};
    return rg_add_prologue(plan, facts, facts->pass == RG_FORWARD ? rg_hopper_forward_tiling(v, facts) : backward);
}

enum { FEATURES = RG_SCORE_FEATURES | RG_SINKS | RG_PADDED | RG_PACKED | RG_MASK };

static const rg_path general = {
    .name = "general",
    .capabilities[RG_FORWARD] = {RG_HALF_Q, .kv_dtypes = RG_HALF_DTYPES, .features = FEATURES | RG_MAX_LOGIT,
                                 .layout_class = RG_ALIGNED},
    .capabilities[RG_BACKWARD] = {RG_HALF_Q, .kv_dtypes = RG_HALF_DTYPES,
                                  .features = FEATURES | RG_DETERMINISTIC | RG_D_LSE | RG_D_BIAS | RG_D_SINKS |
                                              RG_D_ALIBI_SLOPES,
                                  .layout_class = RG_ALIGNED},
    .declines = declines,
    .choose = choose,
    .workspace_size = rg_hopper_workspace_size,
    .run = rg_hopper_run,
};

static rg_packed_paths paths_for(const rg_facts *facts) {
    if (rg_is_wide(facts)) return (rg_packed_paths){&rg_hopper_wide_cache_path, &rg_hopper_wide_path};
    return (rg_packed_paths){&rg_decode_path, &general};
}

static regard_status choose_for_bools(const rg_facts *facts, const rg_device *device, void *state) {
    return rg_choose_packed(paths_for(facts), facts, device, state);
}

static const rg_path bools = {RG_BOOLS_PATH(RG_HALF_DTYPES), .choose = choose_for_bools};

static regard_status choose_for_floats(const rg_facts *facts, const rg_device *device, void *state) {
    return rg_floats_choose(paths_for(facts), facts, device, state);
}

static const rg_path floats = {RG_FLOATS_PATH(RG_HALF_DTYPES), .choose = choose_for_floats};

static bool is_for_prefill(const rg_facts *facts) { return rg_prefill_is_for(&rg_hopper_paged_family, facts); }

static regard_status choose_for_prefill(const rg_facts *facts, const rg_device *device, void *state) {
    return rg_prefill_choose(&general, facts, device, state);
}

static const rg_path prefill = {RG_PREFILL_PATH(RG_HALF_DTYPES | RG_FP8_DTYPES), .is_for = is_for_prefill,
                                .choose = choose_for_prefill};

const rg_engine rg_hopper_engine = {
    .name = "hopper",
    .min_target = 90,
    .max_target = 90,
    .paths = RG_PATHS(&rg_hopper_fp8_path, &rg_short_path, &bools, &floats, &rg_hopper_wide_cache_path,
                      &rg_hopper_wide_path, &prefill, &rg_decode_path, &general),
    RG_GPU_ENGINE,
};
