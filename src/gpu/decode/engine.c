#include "gpu/decode/decode.h"
#include "problem/dtype.h"

enum {
    CACHE_DTYPES = RG_HALF_DTYPES | RG_FP8_DTYPES,
    FEATURES = RG_SOFTCAP | RG_ALIBI | RG_SINKS | RG_PADDED | RG_PACKED | RG_PAGED | RG_BATCH_INVARIANT
};

/* A paged or FP8 cache has no other kernels to go to, so it comes here even to be declined. */
static bool takes(const rg_facts *facts) {
    if (facts->pass != RG_FORWARD) return false;
    if (facts->features & RG_PAGED || facts->kv_dtype != facts->q_dtype) return true;
    bool can = RG_DTYPE_BIT(facts->q_dtype) & RG_HALF_DTYPES && !(facts->features & ~(uint32_t)FEATURES) &&
               facts->layout_class == RG_ALIGNED;
    return can && (facts->features & RG_BATCH_INVARIANT || facts->size_class == RG_DECODE);
}

static const char *declines(const rg_facts *facts, const rg_device *device) {
    (void)device;
    bool splits_a_copy = rg_is_fp8(facts->kv_dtype) && (facts->dim_qk | facts->dim_v) % 16;
    return splits_a_copy ? "over an FP8 cache it takes head dims that are multiples of 16" : NULL;
}

static void name_variants(const rg_facts *facts, const rg_device *device, char *names, size_t capacity) {
    (void)device;
    rg_gpu_name_variants(facts, rg_decode_choose(facts), names, capacity);
}

static regard_status prepare(const rg_facts *facts, const rg_device *device, void **state) {
    return rg_gpu_prepare(facts, device, rg_decode_choose(facts), state);
}

const rg_engine rg_decode_engine = {
    .capabilities = {[RG_FORWARD] = {RG_HALF_DTYPES, CACHE_DTYPES, FEATURES, RG_ALIGNED, 8, 256}},
    .takes = takes,
    .declines = declines,
    .name_variants = name_variants,
    .prepare = prepare,
    .workspace_size = rg_decode_workspace_size,
    .run = rg_decode_run,
};
