#include "gpu/plan.h"

#include <stdlib.h>
#include <string.h>

#include "gpu/faults.h"
#include "gpu/function/words.h"
#include "gpu/scores.h"
#include "problem/dtype.h"
#include "problem/error.h"
#include "problem/words.h"

static rg_variant wanted_by(const rg_family *family, const rg_facts *facts) {
    bool walks_far =
        facts->size_class == RG_LONG && facts->band_class != RG_NARROW && !(facts->features & RG_BATCH_INVARIANT);
    return (rg_variant){.family = family,
                        .in_dtype = facts->q_dtype,
                        .kv_dtype = rg_is_fp8(facts->kv_dtype) ? facts->kv_dtype : 0,
                        .out_dtype = facts->o_dtype,
                        .scores = rg_scores_of(facts),
                        .strided = facts->layout_class == RG_STRIDED,
                        .one_product = facts->allows_tf32,
                        .masked = (facts->features & RG_MASK) != 0,
                        .paged = (facts->features & RG_PAGED) != 0,
                        .invariant = (facts->features & RG_BATCH_INVARIANT) != 0,
                        .dim_qk = facts->dim_qk,
                        .dim_v = facts->dim_v,
                        .tokens = facts->short_tokens,
                        .only_for = (facts->band_class == RG_NARROW ? RG_NARROW_BAND : 0) |
                                    (facts->size_class != RG_LONG ? RG_FEW_QUERIES : 0) |
                                    (facts->bias_dtype == facts->q_dtype ? RG_HALF_BIAS : 0) |
                                    (facts->pass == RG_BACKWARD ? RG_BACKWARD_CALL : 0) |
                                    (walks_far ? RG_LONG_WALKS : 0)};
}

bool rg_has_variant(const rg_family *family, const rg_facts *facts) {
    rg_variant chosen;
    return rg_choose_variant(wanted_by(family, facts), &chosen);
}

regard_status rg_add_stages(rg_gpu_plan *plan, const rg_family *family, const rg_facts *facts) {
    return rg_add_stages_for(plan, family, facts, 0);
}

regard_status rg_add_stages_for(rg_gpu_plan *plan, const rg_family *family, const rg_facts *facts, int result) {
    rg_variant wanted = wanted_by(family, facts), chosen;
    wanted.result = result;
    wanted.query_rows = plan->tiling.query_rows;
    if (family->call_end && plan->function.text) wanted.function = &plan->function;
    if (!rg_choose_variant(wanted, &chosen))
        return rg_fail(REGARD_UNSUPPORTED, "%s.%s has no variant for this call", family->engine, family->name);
    wanted.second = true;
    do {
        if (plan->stage_count == RG_MOST_STAGES)
            return rg_fail(REGARD_UNSUPPORTED, "this call needs more than the %d kernels of a plan", RG_MOST_STAGES);
        plan->stages[plan->stage_count++].variant = chosen;
    } while (!chosen.second && rg_choose_variant(wanted, &chosen));
    return REGARD_OK;
}

const rg_stage *rg_find_stage(const rg_gpu_plan *plan, const rg_family *family, bool second) {
    for (const rg_stage *stage = plan->stages; stage < plan->stages + plan->stage_count; stage++)
        if (stage->variant.family == family && stage->variant.second == second) return stage;
    return NULL;
}

const rg_stage *rg_stage_of(const rg_gpu_plan *plan, const rg_family *family) {
    return rg_find_stage(plan, family, false);
}

regard_status rg_gpu_prepare(const rg_call *call, const rg_facts *facts, void *state) {
    rg_gpu_plan *plan = state;
    return facts->features & RG_SCORE_FUNCTION ? rg_print_function(call, facts, &plan->function) : REGARD_OK;
}

void rg_gpu_release(void *state) {
    rg_gpu_plan *plan = state;
    rg_free_printed(&plan->function);
    free(plan->packing);
}

void rg_gpu_name_variants(const void *state, char *names, size_t capacity) {
    for (const rg_gpu_plan *plan = state; plan; plan = plan->packing) {
        for (int i = 0; i < plan->stage_count; i++) {
            rg_description d;
            rg_describe_variant(&plan->stages[i].variant, &d);
            rg_append_format(names, capacity, "%s%s", i || plan != state ? " " : "", d.name);
        }
    }
}

regard_status rg_load_stages(rg_gpu_plan *plan, int device_index) {
    rg_description described[RG_MOST_STAGES];
    const rg_program *programs[RG_MOST_STAGES];
    const int count = plan->stage_count;
    for (int i = 0; i < count; i++) {
        rg_describe_variant(&plan->stages[i].variant, &described[i]);
        plan->stages[i].cta = described[i].cta;
        programs[i] = &described[i].program;
    }
    if (count > 1) rg_cuda_prefetch(programs, count, plan->device.target);
    for (int i = 0; i < count; i++) RG_TRY(rg_cuda_load(programs[i], device_index, &plan->stages[i].function));
    return REGARD_OK;
}

regard_status rg_gpu_load(const rg_facts *facts, const rg_device *device, void *state) {
    bool may_report = facts->features & (RG_PADDED | RG_PACKED | RG_MASK) || ((rg_gpu_plan *)state)->packing;
    for (rg_gpu_plan *plan = state; plan; plan = plan->packing) {
        plan->device = *device;
        plan->has_margin = facts->sm_margin > 0;
        RG_TRY(rg_load_stages(plan, facts->device_index));
    }
    Mailbox *mailbox;
    return may_report ? rg_gpu_mailbox(facts->device_index, &mailbox) : REGARD_OK;
}

uint32_t rg_spread_ctas(const rg_gpu_plan *plan, int64_t elements, int threads) {
    enum { CTAS_OF_AN_SM = 8 };
    return (uint32_t)min_i64(elements / threads + (elements % threads != 0),
                             (i64)CTAS_OF_AN_SM * plan->device.multiprocessors);
}

regard_status rg_launch_stage(const rg_gpu_plan *plan, const rg_stage *stage, uint32_t ctas, bool pdl, void *stream,
                              const void *parameters) {
    if (ctas == 0) return REGARD_OK;
    rg_launch launch = {.function = stage->function,
                        .stream = stream,
                        .grid = {ctas, 1, 1},
                        .threads = (unsigned)stage->cta.threads,
                        .shared_bytes = (unsigned)stage->cta.shared_bytes,
                        .cluster = stage->variant.paired ? 2 : stage->variant.family->cluster,
                        .pdl = pdl && plan->device.target >= 90 && !plan->has_margin};
    return rg_cuda_launch(&launch, parameters);
}

regard_status rg_launch_alone(const rg_family *family, int device_index, uint32_t ctas, void *stream,
                              const void *parameters) {
    rg_gpu_plan plan = {.stage_count = 1, .stages[0].variant.family = family};
    RG_TRY(rg_load_stages(&plan, device_index));
    if (ctas == 0) return REGARD_OK;
    void *previous;
    RG_TRY(rg_cuda_enter(device_index, &previous));
    regard_status status = rg_launch_stage(&plan, &plan.stages[0], ctas, false, stream, parameters);
    rg_cuda_leave(previous);
    return status;
}

/* A kernel with a function has that function's words at the end of its Call, and the rest of its parameters after them.
 */
regard_status rg_launch_for_call(const rg_gpu_plan *plan, const rg_call *call, const rg_stage *stage, uint32_t ctas,
                                 bool pdl, const void *parameters) {
    if (ctas == 0) return REGARD_OK;
    const rg_printed *function = stage->variant.function;
    if (!function) return rg_launch_stage(plan, stage, ctas, pdl, call->run.stream, parameters);
    const rg_family *family = stage->variant.family;
    _Alignas(64) FunctionWord longer[RG_PARAMETER_BYTES / sizeof(FunctionWord)];
    FunctionWord *words = longer + family->call_end / sizeof *longer;
    memcpy(longer, parameters, family->call_end);
    rg_fill_words(function, call, words);
    memcpy(words + rg_padded_words(function), (const char *)parameters + family->call_end,
           family->parameter_bytes - family->call_end);
    return rg_launch_stage(plan, stage, ctas, pdl, call->run.stream, longer);
}
