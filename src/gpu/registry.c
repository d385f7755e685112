#include "gpu/registry.h"

#include <string.h>

#include "gpu/append.h"
#include "gpu/blackwell/blackwell.h"
#include "gpu/dbias.h"
#include "gpu/decode/decode.h"
#include "gpu/hopper/hopper.h"
#include "gpu/mask/build.h"
#include "gpu/mask/guard.h"
#include "gpu/mask/pack.h"
#include "gpu/mma/mma.h"
#include "gpu/prologue.h"
#include "gpu/schedule.h"
#include "gpu/score_pass.h"
#include "gpu/short/short.h"
#include "gpu/staged_bias.h"
#include "gpu/wide/wide.h"
#include "problem/error.h"

const rg_family *const rg_families[] = {
    &rg_hopper_forward_family,
    &rg_hopper_paged_family,
    &rg_hopper_fp8_family,
    &rg_hopper_backward_family,
    &rg_hopper_key_gradients_family,
    &rg_hopper_query_gradients_family,
    &rg_hopper_sum_parts_family,
    &rg_hopper_order_items_family,
    &rg_mma_forward_family,
    &rg_mma_paged_family,
    &rg_mma_fp8_family,
    &rg_mma_dqdkdv_family,
    &rg_mma_convert_family,
    &rg_mma_f32_forward_family,
    &rg_mma_f32_backward_family,
    &rg_dbias_family,
    &rg_dbias_f32_family,
    &rg_batch_dbias_family,
    &rg_sum_bias_family,
    &rg_align_bias_family,
    &rg_short_forward_family,
    &rg_short_backward_family,
    &rg_hopper_wide_family,
    &rg_hopper_wide_cache_family,
    &rg_mma_wide_family,
    &rg_mma_wide_cache_family,
    &rg_schedule_family,
    &rg_ograd_family,
    &rg_ograd_f32_family,
    &rg_sum_sinks_family,
    &rg_score_pass_family,
    &rg_score_pass_f32_family,
    &rg_decode_family,
    &rg_combine_family,
    &rg_merge_family,
    &rg_append_family,
    &rg_build_mask_family,
    &rg_guard_mask_family,
    &rg_pack_mask_family,
    &rg_pack_floats_family,
    &rg_blackwell_100_family,
    &rg_blackwell_107_family,
    NULL,
};

static bool runs_on(const rg_family *family, rg_cta cta, const rg_device *device) {
    return device->target >= family->min_target && (family->max_target == 0 || device->target <= family->max_target) &&
           cta.shared_bytes <= device->shared_bytes;
}

typedef struct {
    rg_device device; /* all zeros for every chip */
    void (*visit)(void *context, const regard_variant *);
    void *context;
} listing;

static void list_variant(void *context, const rg_variant *variant) {
    const listing *list = context;
    const rg_family *family = variant->family;
    rg_description d;
    rg_describe_variant(variant, &d);
    regard_variant listed = {sizeof listed, d.name, family->engine, family->name, d.cta.threads, d.cta.shared_bytes};
    if (!list->device.target || runs_on(family, d.cta, &list->device)) list->visit(list->context, &listed);
}

regard_status regard_list_variants(int32_t target, void (*visit)(void *, const regard_variant *), void *context) {
    listing list = {.visit = visit, .context = context};
    if (!visit) return rg_fail(REGARD_INVALID, "visit is NULL; it must be a function");
    if (target) RG_TRY(rg_cuda_describe_target(target, &list.device));
    for (const rg_family *const *family = rg_families; *family; family++) rg_each_variant(*family, list_variant, &list);
    return REGARD_OK;
}

typedef struct {
    const char *name;
    rg_variant found; /* has no family until then */
} search;

static void match_name(void *context, const rg_variant *variant) {
    search *s = context;
    rg_description d;
    rg_describe_variant(variant, &d);
    if (strcmp(d.name, s->name) == 0) s->found = *variant;
}

regard_status regard_compile_variant(const char *name, int32_t target, regard_compilation *result) {
    if (!name) return rg_fail(REGARD_INVALID, "name is NULL; it must be the name of a variant");
    if (result && result->size < sizeof *result)
        return rg_fail(REGARD_INVALID, "result.size is %zu; it must be sizeof(regard_compilation), %zu", result->size,
                       sizeof *result);
    rg_device device;
    RG_TRY(rg_cuda_describe_target(target, &device));
    search s = {.name = name};
    for (const rg_family *const *family = rg_families; *family; family++)
        if (strstr(name, (*family)->name)) rg_each_variant(*family, match_name, &s);
    if (!s.found.family) return rg_fail(REGARD_INVALID, "name is \"%s\"; no variant has that name", name);

    rg_description d;
    rg_describe_variant(&s.found, &d);
    if (!runs_on(s.found.family, d.cta, &device))
        return rg_fail(REGARD_UNSUPPORTED, "target is %d; the variant %s does not run on it", target, name);
    return rg_cuda_compile(&d.program, target, result);
}
