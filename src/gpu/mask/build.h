/* regard_build_mask on a GPU. */
#ifndef RG_GPU_MASK_BUILD_H
#define RG_GPU_MASK_BUILD_H

#include "gpu/variant.h"
#include "mask/recipe.h"

extern const rg_family rg_build_mask_family;

/* For a recipe whose memory has been checked. The first one compiles the kernel, and the others only launch. */
regard_status rg_build_mask_on_gpu(const rg_recipe *recipe);

#endif
