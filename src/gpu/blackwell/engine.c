#include "cuda/nvrtc.h"
#include "gpu/blackwell/blackwell.h"
#include "gpu/fp8.h"

/* With no NVRTC at all, making the plan says how to install one. */
static bool nvrtc_is_older_than(int version) {
    int found = 0;
    return rg_nvrtc_version(&found) == REGARD_OK && found < version;
}

static const char *declines(const rg_facts *facts, const rg_device *device) {
    if (!rg_blackwell_variant(facts, device->target).family) return "it knows only sm_100, sm_103 and sm_107";
    if (facts->kv_dtype != facts->q_dtype) return "it takes q, k and v of one dtype";
    if (device->target == 107 && nvrtc_is_older_than(13040))
        return "sm_107 needs NVRTC 13.4 or later, and this one is older: pip install --upgrade nvidia-cuda-nvrtc";
    return NULL;
}

static rg_gpu_choice choose(const rg_facts *facts, const rg_device *device) {
    return (rg_gpu_choice){{rg_blackwell_variant(facts, device->target)}, {.query_rows = BLACKWELL_TILE_ROWS}};
}

static void name_variants(const rg_facts *facts, const rg_device *device, char *names, size_t capacity) {
    rg_gpu_name_variants(facts, choose(facts, device), names, capacity);
}

static regard_status prepare(const rg_facts *facts, const rg_device *device, void **state) {
    return rg_gpu_prepare(facts, device, choose(facts, device), state);
}

/* A row's result depends on no other sequence, so every call is batch invariant. */
const rg_engine rg_blackwell_engine = {
    .name = "blackwell",
    .device_type = REGARD_CUDA,
    .min_target = 100,
    .max_target = 107,
    .only_when_pinned = true,
    .caveat = "it has not run on hardware",
    .capabilities = {[RG_FORWARD] = {RG_FP8_DTYPES, RG_FP8_DTYPES, RG_FP8_FEATURES | RG_BATCH_INVARIANT, RG_ALIGNED,
                                     BLACKWELL_DIM, BLACKWELL_DIM}},
    .declines = declines,
    .name_variants = name_variants,
    .prepare = prepare,
    .workspace_size = rg_blackwell_workspace_size,
    .run = rg_blackwell_run,
};
