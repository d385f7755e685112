#include "gpu/decode/decode.h"
#include "gpu/fp8.h"
#include "gpu/mma/mma.h"
#include "gpu/scores.h"

static rg_gpu_choice choose(const rg_facts *facts) {
    rg_gpu_choice choice = {0};
    rg_variant *variants = choice.variants;
    if (facts->pass == RG_FORWARD) {
        variants[RG_MMA_MAIN] =
            (rg_is_fp8_forward(facts) ? rg_mma_fp8_variant : rg_mma_forward_variant)(facts, &choice.tiling);
        return choice;
    }
    variants[RG_MMA_MAIN] = rg_mma_dqdkdv_variant(facts, &choice.tiling);
    variants[RG_MMA_CONVERT] = rg_mma_convert_variant(&variants[RG_MMA_MAIN]);
    if (facts->features & RG_D_BIAS) variants[RG_MMA_DBIAS] = rg_mma_dbias_variant(&variants[RG_MMA_MAIN]);
    return choice;
}

static void name_variants(const rg_facts *facts, const rg_device *device, char *names, size_t capacity) {
    (void)device;
    rg_gpu_name_variants(facts, choose(facts), names, capacity);
}

static regard_status prepare(const rg_facts *facts, const rg_device *device, void **state) {
    return rg_gpu_prepare(facts, device, choose(facts), state);
}

enum {
    FEATURES = RG_SCORE_FEATURES | RG_SINKS | RG_PADDED | RG_PACKED,
    FORWARD_FEATURES = FEATURES | RG_BATCH_INVARIANT,
    BACKWARD_FEATURES = FEATURES | RG_DETERMINISTIC | RG_D_LSE | RG_D_BIAS | RG_D_SINKS
};

static const rg_engine fp8_part = {
    .capabilities = {[RG_FORWARD] = {RG_FP8_DTYPES, RG_FP8_DTYPES, RG_FP8_FEATURES, RG_ALIGNED, 16, 256}},
    .takes = rg_is_fp8_forward,
    .declines = rg_fp8_declines,
    .name_variants = name_variants,
    .prepare = prepare,
    .workspace_size = rg_mma_workspace_size,
    .run = rg_mma_run,
};

const rg_engine rg_mma_engine = {
    .name = "mma",
    .device_type = REGARD_CUDA,
    .min_target = 80,
    .capabilities = {[RG_FORWARD] = {RG_HALF_DTYPES, RG_HALF_DTYPES, FORWARD_FEATURES, RG_STRIDED, 8, 256},
                     [RG_BACKWARD] = {RG_HALF_DTYPES, RG_HALF_DTYPES, BACKWARD_FEATURES, RG_STRIDED, 8, 256}},
    .shared = &rg_decode_engine,
    .fp8 = &fp8_part,
    .name_variants = name_variants,
    .prepare = prepare,
    .workspace_size = rg_mma_workspace_size,
    .run = rg_mma_run,
};
