/* The further pass over the scores that may follow any engine's main kernels: for the largest logit, or for the
 * gradients of a score function's arrays and of ALiBi's slopes. Each function does nothing for a call that wants none.
 */
#ifndef RG_GPU_SCORE_PASS_H
#define RG_GPU_SCORE_PASS_H

#include "gpu/run.h"

extern const rg_family rg_score_pass_family, rg_score_pass_f32_family;

regard_status rg_add_score_pass(rg_gpu_plan *plan, const rg_facts *facts);

/* Before the main kernels, and after them. */
regard_status rg_clear_gradients(const rg_run *run);
regard_status rg_run_score_pass(const rg_run *run);

#endif
