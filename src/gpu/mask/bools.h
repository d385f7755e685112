/* The path for a boolean bias. A run packs it into a mask in its workspace, and goes on as a call with that mask would.
 */
#ifndef RG_GPU_MASK_BOOLS_H
#define RG_GPU_MASK_BOOLS_H

#include "gpu/wide/wide.h"

extern const rg_family rg_pack_mask_family;

enum {
    RG_BOOLS_FEATURES = RG_BIAS | RG_DROPOUT | RG_SINKS | RG_PADDED,
    RG_BOOLS_BACKWARD_FEATURES = RG_BOOLS_FEATURES | RG_DETERMINISTIC | RG_D_LSE | RG_D_SINKS
};

/* All fields of the path but `choose`, which calls rg_bools_choose with the engine's two paths for such head dims. */
#define RG_BOOLS_PATH                                                                                                  \
    .name = "bools",                                                                                                   \
    .capabilities[RG_FORWARD] = {RG_WIDE_HALF_Q, .kv_dtypes = RG_HALF_DTYPES, .features = RG_BOOLS_FEATURES,           \
                                 .layout_class = RG_ALIGNED},                                                          \
    .capabilities[RG_BACKWARD] = {RG_WIDE_HALF_Q, .kv_dtypes = RG_HALF_DTYPES, .features = RG_BOOLS_BACKWARD_FEATURES, \
                                  .layout_class = RG_ALIGNED},                                                         \
    .is_for = rg_bools_is_for, .workspace_size = rg_bools_workspace_size, .run = rg_bools_run

bool rg_bools_is_for(const rg_facts *facts);
regard_status rg_bools_choose(const rg_path *decode, const rg_path *general, const rg_facts *facts,
                              const rg_device *device, rg_gpu_plan *plan);
size_t rg_bools_workspace_size(const void *plan, const rg_call *call);
regard_status rg_bools_run(const void *plan, const rg_call *call);

#endif
