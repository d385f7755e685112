#include "gpu/function/tabulate.h"

#include "gpu/function/words.h"

/* It has no variant without a function, so the registry does not list it. */
static const rg_family family = {RG_GPU_KERNEL("function", tabulate), RG_TAKES_FUNCTION(TabulateParams, call),
                                 .cta.threads = TABULATE_THREADS};

regard_status rg_add_tabulate(rg_gpu_plan *plan, const rg_facts *facts) {
    return plan->function.table_count ? rg_add_stages(plan, &family, facts) : REGARD_OK;
}

regard_status rg_run_tabulate(const rg_gpu_plan *plan, const rg_call *call, const Call *c) {
    if (!plan->function.table_count || !call->problem.batch) return REGARD_OK;
    TabulateParams params = {*c};
    uint32_t ctas = rg_spread_ctas(plan, rg_most_table_entries(&plan->function, &call->problem), TABULATE_THREADS);
    return rg_launch_for_call(plan, call, rg_stage_of(plan, &family), ctas, false, &params);
}
