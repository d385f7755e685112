#include "problem/engine.h"

#include <stdio.h>

#include "cpu/passes.h"
#include "cpu/pool.h"

/* A host may bring more threads than the planning thread has cores, so even a small machine gets a few slots. */
enum { MIN_SLOTS = 8, MAX_SLOTS = 256 };

static regard_status choose_paths(const rg_facts *facts, rg_cpu_paths *paths) {
    return rg_choose_paths(facts->q_dtype == REGARD_BF16 && facts->kv_dtype == REGARD_BF16, paths);
}

static const char *declines(const rg_facts *facts, const rg_device *device) {
    (void)device;
    rg_cpu_paths paths;
    return choose_paths(facts, &paths) == REGARD_OK ? NULL : regard_last_error();
}

static regard_status choose(const rg_facts *facts, const rg_device *device, void *state) {
    (void)device;
    rg_cpu_plan *plan = state;
    return choose_paths(facts, &plan->paths);
}

static void name_variants(const void *state, char *names, size_t capacity) {
    const rg_cpu_plan *plan = state;
    (void)snprintf(names, capacity, "%s", rg_name_of_paths(plan->paths));
}

static regard_status count_cores(const rg_facts *facts, const rg_device *device, void *state) {
    (void)facts, (void)device;
    rg_cpu_plan *plan = state;
    *plan = (rg_cpu_plan){plan->paths, rg_available_cores(), clamp_int(rg_online_cores(), MIN_SLOTS, MAX_SLOTS)};
    return REGARD_OK;
}

static size_t workspace_size(const void *state, const rg_call *call) {
    rg_job job = rg_job_make(state, call);
    return call->pass == RG_FORWARD ? rg_cpu_forward_bytes(&job) : rg_cpu_backward_bytes(&job);
}

static regard_status run(const void *state, const rg_call *call) {
    rg_job job = rg_job_make(state, call);
    rg_job_start(&job, state);
    (call->pass == RG_FORWARD ? rg_cpu_forward : rg_cpu_backward)(&job);
    return REGARD_OK;
}

enum {
    FLOATS = RG_DTYPE_BIT(REGARD_F32) | RG_HALF_DTYPES,
    WITH_FP8 = FLOATS | RG_FP8_DTYPES,
    FEATURES =
        RG_SOFTCAP | RG_BIAS | RG_ALIBI | RG_SINKS | RG_DROPOUT | RG_PADDED | RG_PACKED | RG_MASK | RG_SCORE_FUNCTION,
    FORWARD_FEATURES = FEATURES | RG_PAGED | RG_BATCH_INVARIANT | RG_MAX_LOGIT,
    BACKWARD_FEATURES = FEATURES | RG_DETERMINISTIC | RG_D_LSE | RG_D_BIAS | RG_D_SINKS | RG_D_ALIBI_SLOPES
};

static const rg_path general = {
    .capabilities[RG_FORWARD] = {.q_dtypes = WITH_FP8,
                                 .kv_dtypes = WITH_FP8,
                                 .features = FORWARD_FEATURES,
                                 .layout_class = RG_STRIDED},
    .capabilities[RG_BACKWARD] = {.q_dtypes = FLOATS,
                                  .kv_dtypes = FLOATS,
                                  .features = BACKWARD_FEATURES,
                                  .layout_class = RG_STRIDED},
    .declines = declines,
    .choose = choose,
    .workspace_size = workspace_size,
    .run = run,
};

const rg_engine rg_cpu_engine = {
    .name = "cpu",
    .device_type = REGARD_CPU,
    .paths = RG_PATHS(&general),
    .state_bytes = sizeof(rg_cpu_plan),
    .name_variants = name_variants,
    .load = count_cores,
};
