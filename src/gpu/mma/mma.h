/* The host side of the mma engine. engine.c lists its paths and chooses from the tables of families.c; launch.c runs.
 * f32.c does all three for fp32.
 */
#ifndef RG_MMA_H
#define RG_MMA_H

#include "gpu/prologue.h"
#include "gpu/scores.h"
#include "mma/spec.h"

/* Of the general path, and of that for fp32. */
enum {
    RG_MMA_FEATURES = RG_SCORE_FEATURES | RG_SINKS | RG_PADDED | RG_PACKED | RG_MASK,
    RG_MMA_FORWARD_FEATURES = RG_MMA_FEATURES | RG_BATCH_INVARIANT | RG_MAX_LOGIT,
    RG_MMA_BACKWARD_FEATURES =
        RG_MMA_FEATURES | RG_DETERMINISTIC | RG_D_LSE | RG_D_BIAS | RG_D_SINKS | RG_D_ALIBI_SLOPES
};

extern const rg_family rg_mma_forward_family, rg_mma_paged_family, rg_mma_fp8_family, rg_mma_dqdkdv_family,
    rg_mma_convert_family, rg_mma_f32_forward_family, rg_mma_f32_backward_family;
extern const rg_path rg_mma_f32_path;

rg_cta rg_mma_forward_cta(const rg_variant *v);

regard_status rg_mma_choose(const rg_facts *facts, const rg_device *device, void *state);
size_t rg_mma_workspace_size(const void *plan, const rg_call *call);
regard_status rg_mma_run(const void *plan, const rg_call *call);

#endif
