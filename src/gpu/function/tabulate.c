#include "gpu/function/tabulate.h"

#include "gpu/function/words.h"
#include "score/pass_spec.h"

const rg_family rg_tabulate_family = {RG_GPU_KERNEL("function", tabulate), RG_TAKES_FUNCTION(TabulateParams, call),
                                      .cta.threads = SPREAD_THREADS};

regard_status rg_add_tabulate(rg_gpu_plan *plan, const rg_facts *facts) {
    return plan->function.table_count ? rg_add_stages(plan, &rg_tabulate_family, facts) : REGARD_OK;
}

uint32_t rg_spread_ctas(const rg_gpu_plan *plan, int64_t elements) {
    enum { CTAS_OF_AN_SM = 8 };
    return (uint32_t)min_i64(elements / SPREAD_THREADS + (elements % SPREAD_THREADS != 0),
                             (i64)CTAS_OF_AN_SM * plan->device.multiprocessors);
}

regard_status rg_run_tabulate(const rg_gpu_plan *plan, const rg_call *call, const Call *c) {
    if (!plan->function.table_count || !call->problem.batch) return REGARD_OK;
    TabulateParams params = {*c};
    uint32_t ctas = rg_spread_ctas(plan, rg_most_table_entries(&plan->function, &call->problem));
    return rg_launch_for_call(plan, call, rg_stage_of(plan, &rg_tabulate_family), ctas, false, &params);
}
