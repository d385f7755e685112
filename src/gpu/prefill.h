/* The path for a paged cache with many queries. The engine's general forward takes the sequences that have many, and
 * the decode kernels then take the others. Each kernel tells its own from the lengths on the device. */
#ifndef RG_GPU_PREFILL_H
#define RG_GPU_PREFILL_H

#include "gpu/decode/decode.h"

/* All fields of the path but `is_for` and `choose`, which call the next two. */
#define RG_PREFILL_PATH(cache_dtypes)                                                                                  \
    .name = "prefill",                                                                                                 \
    .capabilities[RG_FORWARD] = {RG_HALF_Q, .kv_dtypes = (cache_dtypes), .features = RG_CACHE_FEATURES,                \
                                 .layout_class = RG_ALIGNED},                                                          \
    .workspace_size = rg_prefill_workspace_size, .run = rg_prefill_run

/* `forward` is the engine's family for pages. */
bool rg_prefill_is_for(const rg_family *forward, const rg_facts *facts);

/* The general path sets the tiling's `decoded`. */
regard_status rg_prefill_choose(const rg_path *general, const rg_facts *facts, const rg_device *device,
                                rg_gpu_plan *plan);

size_t rg_prefill_workspace_size(const void *plan, const rg_call *call);
regard_status rg_prefill_run(const void *plan, const rg_call *call);

#endif
