/* regard_append on the CPU. */
#ifndef RG_CPU_APPEND_H
#define RG_CPU_APPEND_H

#include "append/spec.h"
#include "regard.h"

regard_status rg_cpu_append(const regard_resources *run, const AppendParams *params);

#endif
