/* From the arguments of regard_append to what the CPU and a GPU take. */
#ifndef RG_PROBLEM_APPEND_H
#define RG_PROBLEM_APPEND_H

#include "append/spec.h"
#include "regard.h"

/* Checks `given`, and leaves it normalised in `args`. */
regard_status rg_read_append(const regard_append_args *given, regard_append_args *args, AppendParams *params);

#endif
