/* From the caller's structs to a checked rg_call. Nothing is formatted unless a check fails. */
#ifndef RG_VALIDATE_H
#define RG_VALIDATE_H

#include "math/fault.h"
#include "problem/call.h"
#include "problem/operand.h"

/* Checks and normalises the problem alone, and starts `views`. Follows no pointer to a tensor. */
regard_status rg_read_problem(const regard_problem *given, regard_problem *problem, rg_views *views);

/* The same for a whole call. `args` are the pass's; NULL stands for the layout of regard_output_layout. */
regard_status rg_read_call(rg_pass pass, const regard_problem *problem, const void *args, rg_call *call,
                           rg_views *views);

/* What only a run can check: NULL tensors, the resources, overlaps and, on the CPU, lengths, page ids and the mask. */
regard_status rg_check_run(const rg_call *call, rg_views *views, size_t workspace_bytes);

/* Fails with the words for a bad offset, length or page id, unless there is none. */
regard_status rg_refuse_fault(Fault fault);
const char *rg_fault_argument(int argument);

/* For a problem from rg_read_problem. */
void rg_output_layout(const regard_problem *problem, regard_layout *layout);

/* Checks a merge, and normalises its tensors as call.h describes. */
regard_status rg_read_merge(const regard_merge_args *given, regard_merge_args *args);

/* ---- Steps that those share ---- */

regard_status rg_read_device(int32_t type, int32_t *index);
regard_status rg_read_window(regard_problem *p);
regard_status rg_check_size(const char *name, int64_t size, int least);
regard_status rg_check_elements(const char *name, rg_shape shape);

/* The resources, NULL tensors and overlaps. */
regard_status rg_check_memory(const regard_resources *run, rg_views *views, size_t workspace_bytes);

#endif
