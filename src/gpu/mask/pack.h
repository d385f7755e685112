/* Packs a bias into a mask in a run's workspace, for the paths of bools.h and floats.h. */
#ifndef RG_GPU_MASK_PACK_H
#define RG_GPU_MASK_PACK_H

#include "gpu/plan.h"
#include "mask/pack_spec.h"

extern const rg_family rg_pack_mask_family, rg_pack_floats_family;

/* The fields of rg_capabilities, but for the features, of a path that does so. */
#define RG_PACKS_FOR(dtypes)                                                                                           \
    .q_dtypes = (dtypes), .kv_dtypes = (dtypes), .dim_qk = {8, 256}, .dim_v = {8, 256}, .layout_class = RG_ALIGNED

/* Whether the call has no other features, and its dtypes and layout allow it. */
bool rg_can_pack(const rg_facts *facts, uint32_t features);

/* The stages that pack, and those of the call with a mask and no bias: the decode path's, or else `general`'s. */
regard_status rg_choose_packed(const rg_path *general, const rg_facts *facts, const rg_device *device,
                               rg_gpu_plan *plan);

typedef struct {
    PackParams pack; /* but for its items */
    rg_call masked;  /* with the rest of the workspace */
    size_t own_bytes;
} rg_packing;

/* False if the mask is too large. */
bool rg_lay_out_packing(const rg_call *call, rg_packing *packing);

/* With `more` bytes for the path that follows. SIZE_MAX after an overflow. */
size_t rg_packing_bytes(const rg_packing *packing, size_t more);

/* Packs, and runs the masked call. */
regard_status rg_run_packed(const rg_gpu_plan *plan, rg_packing *packing);

#endif
