/* The kernel that fills a score function's tables. */
#ifndef RG_GPU_FUNCTION_TABULATE_H
#define RG_GPU_FUNCTION_TABULATE_H

#include "gpu/plan.h"

/* These two do nothing unless the plan's function has tables. */
regard_status rg_add_tabulate(rg_gpu_plan *plan, const rg_facts *facts);

/* The launch after this one must not start early, since nothing keeps a table's load behind a kernel's wait. */
regard_status rg_run_tabulate(const rg_gpu_plan *plan, const rg_call *call, const Call *c);

#endif
