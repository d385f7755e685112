#include "gpu/decode/decode.h"
#include "gpu/fp8.h"
#include "gpu/hopper/hopper.h"
#include "gpu/scores.h"

static const char *declines(const rg_facts *facts, const rg_device *device) {
    (void)device;
    return rg_choose_scores(facts) == SCORE_ANY ? "it takes only one of softcap, bias, ALiBi and dropout at a time"
                                                : NULL;
}

static void name_variants(const rg_facts *facts, const rg_device *device, char *names, size_t capacity) {
    (void)device;
    rg_gpu_name_variants(facts, rg_hopper_choose(facts), names, capacity);
}

static regard_status prepare(const rg_facts *facts, const rg_device *device, void **state) {
    return rg_gpu_prepare(facts, device, rg_hopper_choose(facts), state);
}

enum {
    FEATURES = RG_SCORE_FEATURES | RG_SINKS | RG_PADDED | RG_PACKED,
    BACKWARD_FEATURES = FEATURES | RG_DETERMINISTIC | RG_D_LSE | RG_D_SINKS
};

static const rg_engine fp8_part = {
    .capabilities = {[RG_FORWARD] = {RG_FP8_DTYPES, RG_FP8_DTYPES, RG_FP8_FEATURES, RG_ALIGNED, 16, 256}},
    .takes = rg_is_fp8_forward,
    .declines = rg_fp8_declines,
    .name_variants = name_variants,
    .prepare = prepare,
    .workspace_size = rg_hopper_fp8_workspace_size,
    .run = rg_hopper_fp8_run,
};

const rg_engine rg_hopper_engine = {
    .name = "hopper",
    .device_type = REGARD_CUDA,
    .min_target = 90,
    .max_target = 90,
    .capabilities = {[RG_FORWARD] = {RG_HALF_DTYPES, RG_HALF_DTYPES, FEATURES, RG_ALIGNED, 8, 256},
                     [RG_BACKWARD] = {RG_HALF_DTYPES, RG_HALF_DTYPES, BACKWARD_FEATURES, RG_ALIGNED, 8, 256}},
    .declines = declines,
    .shared = &rg_decode_engine,
    .fp8 = &fp8_part,
    .name_variants = name_variants,
    .prepare = prepare,
    .workspace_size = rg_hopper_workspace_size,
    .run = rg_hopper_run,
};
