/* The further passes over the scores that follow any engine's main kernels: for the largest logit, and for the
 * gradients of a score function's arrays and of ALiBi's slopes. */
#ifndef RG_GPU_SCORE_PASSES_H
#define RG_GPU_SCORE_PASSES_H

#include "gpu/run.h"

extern const rg_family rg_largest_logits_family, rg_score_gradients_family, rg_settle_sums_family;

/* Adds those that the facts ask for. */
regard_status rg_add_score_passes(rg_gpu_plan *plan, const rg_facts *facts);

/* Before the main kernels, zeroes the sums of those gradients, if the plan has any. */
regard_status rg_clear_gradients(const rg_run *run);

/* Runs those that the plan has. */
regard_status rg_run_score_passes(const rg_run *run);

#endif
