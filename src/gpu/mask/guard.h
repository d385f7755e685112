/* The last stage of a plan with a mask: see mask/guard.cu. */
#ifndef RG_GPU_MASK_GUARD_H
#define RG_GPU_MASK_GUARD_H

#include "gpu/plan.h"

extern const rg_family rg_guard_mask_family;

/* Neither does anything without a mask, and a run launches nothing where the declared sizes show that all is well. */
regard_status rg_add_mask_guard(rg_gpu_plan *plan, const rg_facts *facts);
regard_status rg_guard_mask(const rg_gpu_plan *plan, const rg_call *call);

#endif
