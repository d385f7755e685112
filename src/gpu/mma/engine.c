#include "gpu/dbias.h"
#include "gpu/decode/decode.h"
#include "gpu/fp8.h"
#include "gpu/mask/bools.h"
#include "gpu/mask/floats.h"
#include "gpu/mma/mma.h"
#include "gpu/prefill.h"
#include "gpu/scores.h"
#include "gpu/short/short.h"
#include "gpu/wide/wide.h"
#include "problem/error.h"

static const rg_family *forward_family(const rg_facts *facts) {
    if (facts->q_dtype == REGARD_F32) return &rg_mma_f32_forward_family;
    if (facts->features & RG_PAGED) return &rg_mma_paged_family;
    return rg_is_fp8_forward(facts) ? &rg_mma_fp8_family : &rg_mma_forward_family;
}

/* The forward has no split-K. So over a paged cache it takes only a sequence that gives each SM 128 rows by itself. */
static rg_tiling forward_tiling(const rg_variant *v, const rg_facts *facts, const rg_device *device) {
    int rows = MMA_FORWARD_WARPS(v->in_dtype) * v->warp_rows;
    int decoded = max_int(128 * device->multiprocessors / facts->heads_q, rows / 2);
    return (rg_tiling){.query_rows = rows, .decoded = v->paged ? decoded : 0};
}

regard_status rg_mma_choose(const rg_facts *facts, const rg_device *device, void *state) {
    rg_gpu_plan *plan = state;
    const rg_variant *v = &plan->stages[0].variant;
    if (facts->pass == RG_FORWARD) {
        RG_TRY(rg_add_stages(plan, forward_family(facts), facts));
        return rg_add_prologue(plan, facts, forward_tiling(v, facts, device));
    }
    RG_TRY(rg_add_stages(plan, &rg_mma_dqdkdv_family, facts));
    RG_TRY(rg_add_stages(plan, &rg_mma_convert_family, facts));
    RG_TRY(rg_add_dbias(plan, facts));
    return rg_add_prologue(plan, facts,
                           (rg_tiling){.query_rows = v->query_rows, .key_rows = DQDKDV_PAIRS * v->warp_rows});
}

static const rg_path fp8 = {RG_FP8_PATH, .choose = rg_mma_choose, .workspace_size = rg_mma_workspace_size,
                            .run = rg_mma_run};

static const rg_path general = {
    .name = "general",
    .capabilities[RG_FORWARD] = {RG_HALF_Q, .kv_dtypes = RG_HALF_DTYPES, .features = RG_MMA_FORWARD_FEATURES,
                                 .layout_class = RG_STRIDED},
    .capabilities[RG_BACKWARD] = {RG_HALF_Q, .kv_dtypes = RG_HALF_DTYPES, .features = RG_MMA_BACKWARD_FEATURES,
                                  .layout_class = RG_STRIDED},
    .choose = rg_mma_choose,
    .workspace_size = rg_mma_workspace_size,
    .run = rg_mma_run,
};

static rg_packed_paths paths_for(const rg_facts *facts) {
    if (rg_is_wide(facts)) return (rg_packed_paths){&rg_mma_wide_cache_path, &rg_mma_wide_path};
    return (rg_packed_paths){&rg_decode_path, facts->q_dtype == REGARD_F32 ? &rg_mma_f32_path : &general};
}

static regard_status choose_for_bools(const rg_facts *facts, const rg_device *device, void *state) {
    return rg_choose_packed(paths_for(facts), facts, device, state);
}

enum { DTYPES = RG_HALF_DTYPES | RG_DTYPE_BIT(REGARD_F32) };

static const rg_path bools = {RG_BOOLS_PATH(DTYPES), .choose = choose_for_bools};

static regard_status choose_for_floats(const rg_facts *facts, const rg_device *device, void *state) {
    return rg_floats_choose(paths_for(facts), facts, device, state);
}

static const rg_path floats = {RG_FLOATS_PATH(DTYPES), .choose = choose_for_floats};

static bool is_for_prefill(const rg_facts *facts) {
    return facts->kv_dtype == facts->q_dtype && rg_prefill_is_for(&rg_mma_paged_family, facts);
}

static regard_status choose_for_prefill(const rg_facts *facts, const rg_device *device, void *state) {
    return rg_prefill_choose(&general, facts, device, state);
}

static const rg_path prefill = {RG_PREFILL_PATH(RG_HALF_DTYPES), .is_for = is_for_prefill,
                                .choose = choose_for_prefill};

const rg_engine rg_mma_engine = {
    .name = "mma",
    .min_target = 80,
    .paths = RG_PATHS(&fp8, &rg_short_path, &bools, &floats, &rg_mma_f32_path, &rg_mma_wide_cache_path,
                      &rg_mma_wide_path, &prefill, &rg_decode_path, &general),
    RG_GPU_ENGINE,
};
