#include "gpu/mask/floats.h"

#include <stdlib.h>

#include "gpu/decode/decode.h"
#include "gpu/schedule.h"
#include "problem/error.h"

/* Whatever it cannot serve goes on to a later path, which adds the bias. */
bool rg_floats_is_for(const rg_facts *facts) {
    return facts->may_have_mask && facts->features & RG_BIAS && rg_can_pack(facts, RG_FLOATS_BACKWARD_FEATURES);
}

/* The decode kernels have no lists that could stay empty. They run first, and the others then write over their
 * results if need be. */
static bool masked_is_conditional(const rg_gpu_plan *plan) { return plan->packing->masked_path != &rg_decode_path; }

regard_status rg_floats_choose(const rg_path *general, const rg_facts *facts, const rg_device *device,
                               rg_gpu_plan *plan) {
    plan->biased_path = general;
    plan->packing = calloc(1, sizeof *plan->packing);
    if (!plan->packing) return rg_fail(REGARD_OUT_OF_MEMORY, "no memory is left for a plan");
    RG_TRY(general->choose(facts, device, plan));
    RG_TRY(rg_add_stages(plan, &rg_schedule_family, facts));
    RG_TRY(rg_choose_packed(general, facts, device, plan->packing));
    return masked_is_conditional(plan) ? rg_add_stages(plan->packing, &rg_schedule_family, facts) : REGARD_OK;
}

typedef struct {
    rg_packing packing;
    rg_call biased; /* it takes over the masked call's workspace */
} layout;

/* False if the bias is empty or too large to pack. The run then only adds it. */
static bool lay_out(const rg_gpu_plan *plan, const rg_call *call, layout *l) {
    const regard_problem *p = &call->problem;
    if (!p->batch || !p->seq_q || !p->seq_kv || !rg_lay_out_packing(call, &l->packing)) return false;
    l->biased = *call;
    l->biased.run.workspace = l->packing.masked.run.workspace;
    l->biased.problem.flags |= RG_CONDITIONAL;
    if (masked_is_conditional(plan)) l->packing.masked.problem.flags |= RG_CONDITIONAL;
    return true;
}

size_t rg_floats_workspace_size(const void *state, const rg_call *call) {
    const rg_gpu_plan *plan = state;
    layout l;
    if (!lay_out(plan, call, &l)) return plan->biased_path->workspace_size(plan, call);
    size_t masked = plan->packing->masked_path->workspace_size(plan->packing, &l.packing.masked);
    size_t biased = plan->biased_path->workspace_size(plan, &l.biased);
    return rg_packing_bytes(&l.packing, masked > biased ? masked : biased);
}

regard_status rg_floats_run(const void *state, const rg_call *call) {
    const rg_gpu_plan *plan = state;
    layout l;
    if (!lay_out(plan, call, &l)) return plan->biased_path->run(plan, call);
    l.packing.masked.condition = l.packing.pack.verdict + IS_MASK;
    l.biased.condition = l.packing.pack.verdict + IS_NO_MASK;
    RG_TRY(rg_run_packed(plan->packing, &l.packing));
    return plan->biased_path->run(plan, &l.biased);
}
