/* Which runs can take their bias through score/staged_bias.h, and the copy that lets more of them. */
#ifndef RG_GPU_STAGED_BIAS_H
#define RG_GPU_STAGED_BIAS_H

#include "gpu/run.h"

extern const rg_family rg_align_bias_family;

/* Whether every 8 keys of a row of the bias are 16 aligned bytes that may be read. */
bool rg_can_stage_bias(const rg_run *run);

/* For a run that would stage its bias if it could. Where only the layout of a shared bias keeps it from that, this
 * takes room for an aligned copy, and makes `own` the run's call, with that bias. */
AlignBiasParams rg_lay_out_aligned_bias(rg_run *run, rg_call *own);

/* A workspace's size must not depend on an address, and whether a bias is staged does. This gives the larger. */
size_t rg_size_at_any_bias_address(size_t (*size_of)(const rg_gpu_plan *, const rg_call *), const rg_gpu_plan *plan,
                                   const rg_call *call);

/* Makes the copy, if there is one. */
regard_status rg_align_bias(const rg_run *run, const AlignBiasParams *params);

#endif
