#include "gpu/mask/bools.h"

/* Whatever it cannot serve goes on to the general path, which reads a bool for each score. */
bool rg_bools_is_for(const rg_facts *facts) {
    return facts->bias_dtype == REGARD_BOOL && rg_can_pack(facts, RG_BOOLS_BACKWARD_FEATURES);
}

size_t rg_bools_workspace_size(const void *state, const rg_call *call) {
    const rg_gpu_plan *plan = state;
    rg_packing packing;
    if (!rg_lay_out_packing(call, &packing)) return SIZE_MAX;
    return rg_packing_bytes(&packing, plan->masked_path->workspace_size(plan, &packing.masked));
}

regard_status rg_bools_run(const void *plan, const rg_call *call) {
    rg_packing packing;
    rg_lay_out_packing(call, &packing);
    return rg_run_packed(plan, &packing);
}
