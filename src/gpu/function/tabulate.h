/* The kernel that fills a score function's tables. */
#ifndef RG_GPU_FUNCTION_TABULATE_H
#define RG_GPU_FUNCTION_TABULATE_H

#include "gpu/plan.h"

extern const rg_family rg_tabulate_family;

/* These two do nothing unless the plan's function has tables. */
regard_status rg_add_tabulate(rg_gpu_plan *plan, const rg_facts *facts);

/* The launch after this one must not start early, since nothing keeps a table's load behind a kernel's wait. */
regard_status rg_run_tabulate(const rg_gpu_plan *plan, const rg_call *call, const Call *c);

/* For a kernel whose threads share out so many elements. */
uint32_t rg_spread_ctas(const rg_gpu_plan *plan, int64_t elements);

#endif
