#include "gpu/prefill.h"

#include "problem/error.h"

/* A packed q comes whatever its size class, so that all steps of a server share their kernels. The decode path serves
 * every call that this one does, so it gets the rest, and words the refusals. */
bool rg_prefill_is_for(const rg_family *forward, const rg_facts *facts) {
    bool may_prefill = facts->features & RG_PACKED || facts->size_class != RG_DECODE;
    return facts->pass == RG_FORWARD && facts->features & RG_PAGED && may_prefill &&
           !(facts->features & ~(uint32_t)RG_CACHE_FEATURES) && facts->layout_class == RG_ALIGNED &&
           !rg_decode_path.declines(facts, NULL) && rg_has_variant(forward, facts);
}

regard_status rg_prefill_choose(const rg_path *general, const rg_facts *facts, const rg_device *device,
                                rg_gpu_plan *plan) {
    plan->prefills = general;
    RG_TRY(general->choose(facts, device, plan));
    return rg_add_decodes(plan, facts);
}

/* The decode kernels are right for any sequence, so a hint may spare the other launches. */
static const rg_path *path_of_run(const rg_gpu_plan *plan, const regard_problem *p) {
    bool has_hint = rg_has_query_lengths(p) && p->max_seqlen_q;
    bool only_decodes = p->seq_q <= plan->tiling.decoded || (has_hint && p->max_seqlen_q <= plan->tiling.decoded);
    return only_decodes || p->batch == 0 ? &rg_decode_path : plan->prefills;
}

size_t rg_prefill_workspace_size(const void *plan, const rg_call *call) {
    return path_of_run(plan, &call->problem)->workspace_size(plan, call);
}

regard_status rg_prefill_run(const void *plan, const rg_call *call) {
    return path_of_run(plan, &call->problem)->run(plan, call);
}
