/* The paths for head dims above 256. families.c has their shapes. tiles.c is the path for whole calls and their
 * backward, and cache.c that for the calls which the decode path would get. */
#ifndef RG_GPU_WIDE_H
#define RG_GPU_WIDE_H

#include "gpu/plan.h"
#include "wide/spec.h"

enum { RG_MOST_NARROW_DIM = 256, RG_MOST_WIDE_DIM = 512, RG_MOST_LATENT_DIM = 576 };

/* As RG_HALF_Q. */
#define RG_WIDE_HALF_Q .q_dtypes = RG_HALF_DTYPES, .dim_qk = {8, RG_MOST_WIDE_DIM}, .dim_v = {8, RG_MOST_WIDE_DIM}

static inline bool rg_is_wide(const rg_facts *facts) {
    return facts->dim_qk > RG_MOST_NARROW_DIM || facts->dim_v > RG_MOST_NARROW_DIM;
}

/* ---- families.c ---- */

extern const rg_family rg_hopper_wide_family, rg_hopper_wide_cache_family, rg_mma_wide_family, rg_mma_wide_cache_family;

/* The one for a run over a cache: for latents if its v lies in its k. NULL if the plan is not a wide one. */
const rg_stage *rg_wide_cache_stage(const rg_gpu_plan *plan, const regard_problem *p);

/* ---- tiles.c and cache.c ---- */

extern const rg_path rg_hopper_wide_path, rg_mma_wide_path, rg_hopper_wide_cache_path, rg_mma_wide_cache_path;

#endif
