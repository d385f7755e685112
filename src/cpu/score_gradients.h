/* The gradients of ALiBi's slopes and of a score function's arrays, each a pass of its own. */
#ifndef RG_CPU_SCORE_GRADIENTS_H
#define RG_CPU_SCORE_GRADIENTS_H

#include "cpu/gradients.h"

double *rg_take_array_sums(const rg_job *job, rg_cpu_arena *arena);

/* `scratch` has an entry for each worker. */
void rg_slope_gradient(const rg_job *job, const rg_gradient_scratch *scratch);
void rg_array_gradients(const rg_job *job, const rg_gradient_scratch *scratch, double *sums);

#endif
