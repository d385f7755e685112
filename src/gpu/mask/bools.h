/* The path for a boolean bias. A run packs it into a mask in its workspace, and goes on as a call with that mask would.
 */
#ifndef RG_GPU_MASK_BOOLS_H
#define RG_GPU_MASK_BOOLS_H

#include "gpu/mask/pack.h"

enum {
    RG_BOOLS_FEATURES = RG_BIAS | RG_DROPOUT | RG_SINKS | RG_PADDED,
    RG_BOOLS_BACKWARD_FEATURES = RG_BOOLS_FEATURES | RG_DETERMINISTIC | RG_D_LSE | RG_D_SINKS
};

/* All fields of the path but `choose`, which calls rg_choose_packed with the engine's general path. */
#define RG_BOOLS_PATH(dtypes)                                                                                          \
    .name = "bools", .capabilities[RG_FORWARD] = {RG_PACKS_FOR(dtypes), .features = RG_BOOLS_FEATURES},                \
    .capabilities[RG_BACKWARD] = {RG_PACKS_FOR(dtypes), .features = RG_BOOLS_BACKWARD_FEATURES},                       \
    .is_for = rg_bools_is_for, .workspace_size = rg_bools_workspace_size, .run = rg_bools_run

bool rg_bools_is_for(const rg_facts *facts);
size_t rg_bools_workspace_size(const void *plan, const rg_call *call);
regard_status rg_bools_run(const void *plan, const rg_call *call);

#endif
