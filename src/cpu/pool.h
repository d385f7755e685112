/* The library's own threads, for callers who bring none. */
#ifndef RG_CPU_POOL_H
#define RG_CPU_POOL_H

#include "regard.h"

/* The machine's cores, and those that this thread may run on and the process's quota pays for; at least 1. */
int rg_online_cores(void);
int rg_available_cores(void);

/* Runs tasks 0 to count - 1 on the run's parallel_for, or on the library's threads if it has none. A lone task stays on
 * the calling thread. */
void rg_run_tasks(const regard_resources *run, int64_t count, regard_task task, void *context);

#endif
