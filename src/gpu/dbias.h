/* The pass that makes dBias after a backward's main kernels, for any path that has run ograd_dot_o. */
#ifndef RG_GPU_DBIAS_H
#define RG_GPU_DBIAS_H

#include "dbias/spec.h"
#include "gpu/run.h"

extern const rg_family rg_dbias_family, rg_dbias_f32_family, rg_batch_dbias_family, rg_sum_bias_family;

/* These three do nothing for a call without d_bias. The second takes the pass's workspace. */
regard_status rg_add_dbias(rg_gpu_plan *plan, const rg_facts *facts);
BiasParts rg_lay_out_dbias(rg_run *run);
regard_status rg_run_dbias(const rg_run *run, const Call *c, BiasParts parts);

/* Takes room for so many teams' parts, with every axis. */
BiasParts rg_lay_out_bias_parts(rg_arena *arena, const regard_problem *p, int teams);

/* Leaves out of them each token axis that d_bias lacks. */
BiasParts rg_fit_bias_parts(BiasParts parts, const regard_tensor *d_bias);

/* Adds the parts up into d_bias, if there are any. */
regard_status rg_sum_bias_parts(const rg_gpu_plan *plan, const Call *c, BiasParts parts, void *stream);

#endif
