/* The host side of the mma engine. engine.c lists its paths and chooses from the tables of families.c; launch.c runs.
 * f32.c does all three for fp32.
 */
#ifndef RG_MMA_H
#define RG_MMA_H

#include "gpu/prologue.h"
#include "mma/spec.h"

extern const rg_family rg_mma_forward_family, rg_mma_paged_family, rg_mma_fp8_family, rg_mma_dqdkdv_family, rg_mma_convert_family,
    rg_mma_f32_forward_family, rg_mma_f32_backward_family;
extern const rg_path rg_mma_f32_path;

rg_cta rg_mma_forward_cta(const rg_variant *v);

regard_status rg_mma_choose(const rg_facts *facts, const rg_device *device, void *state);
size_t rg_mma_workspace_size(const void *plan, const rg_call *call);
regard_status rg_mma_run(const void *plan, const rg_call *call);

#endif
