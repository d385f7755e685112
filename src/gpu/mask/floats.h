/* The path for a float bias that may be a mask, which only the device can tell. A run packs it, and launches the
 * kernels of both the call with that mask and the call with the bias. Those that the verdict is against find no work.
 */
#ifndef RG_GPU_MASK_FLOATS_H
#define RG_GPU_MASK_FLOATS_H

#include "gpu/mask/pack.h"

enum {
    RG_FLOATS_FEATURES = RG_BIAS | RG_DROPOUT,
    RG_FLOATS_BACKWARD_FEATURES = RG_FLOATS_FEATURES | RG_DETERMINISTIC | RG_D_LSE
};

/* All fields of the path but `choose`, which calls rg_floats_choose with the engine's general path. */
#define RG_FLOATS_PATH(dtypes)                                                                                         \
    .name = "floats", .capabilities[RG_FORWARD] = {RG_PACKS_FOR(dtypes), .features = RG_FLOATS_FEATURES},              \
    .capabilities[RG_BACKWARD] = {RG_PACKS_FOR(dtypes), .features = RG_FLOATS_BACKWARD_FEATURES},                      \
    .is_for = rg_floats_is_for, .workspace_size = rg_floats_workspace_size, .run = rg_floats_run

bool rg_floats_is_for(const rg_facts *facts);
regard_status rg_floats_choose(const rg_path *general, const rg_facts *facts, const rg_device *device,
                               rg_gpu_plan *plan);
size_t rg_floats_workspace_size(const void *plan, const rg_call *call);
regard_status rg_floats_run(const void *plan, const rg_call *call);

#endif
