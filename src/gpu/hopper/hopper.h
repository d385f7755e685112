/* The host side of the hopper engine. engine.c lists its paths and chooses from the tables of families.c. For each run,
 * splits.c cuts the work, order.c orders it and launch.c launches. fp8.c is the whole path for an FP8 q. */
#ifndef RG_HOPPER_H
#define RG_HOPPER_H

#include "gpu/prologue.h"
#include "hopper/order_spec.h"
#include "hopper/spec.h"

/* ---- families.c ---- */

#define RG_HOPPER_KERNEL(kernel) RG_ENGINE_KERNEL(hopper, kernel), .min_target = 90, .max_target = 90

extern const rg_axis rg_hopper_consumers_axis;
extern const rg_family rg_hopper_forward_family, rg_hopper_paged_family, rg_hopper_backward_family,
    rg_hopper_key_gradients_family, rg_hopper_query_gradients_family, rg_hopper_sum_parts_family,
    rg_hopper_order_items_family;

static inline const rg_family *rg_hopper_forward(bool is_paged) {
    return is_paged ? &rg_hopper_paged_family : &rg_hopper_forward_family;
}

/* ---- splits.c ---- */

/* How a kernel walks an item: a step takes so many tokens of the other side, for one of so many heads. */
typedef struct {
    bool of_keys; /* the items are */
    int tokens;
    int64_t heads;
    double beside; /* the work of a kernel that takes the SMs that this one leaves, as a share of this one's */
} rg_hopper_steps;

u32 rg_hopper_count_splits(const rg_run *run, const WorkList *list, rg_hopper_steps steps);

/* ---- order.c ---- */

/* How one kernel of a run takes its work. */
typedef struct {
    const rg_stage *stage;
    WorkList list;
    u32 splits;   /* of each item */
    bool tickets; /* are drawn from a counter */
    u32 stagger;
    KeyOrder keys;
    bool pairs_turns;
    bool reorders; /* order_items comes first */
} rg_hopper_order;

bool rg_hopper_would_stage(const rg_run *run);
rg_tiling rg_hopper_forward_tiling(const rg_variant *forward, const rg_facts *facts);

/* What every kernel that takes query tiles is given, but for its call, counter and splits. */
TileWork rg_hopper_tile_work(const rg_run *run);

/* For the forward and query_gradients, and for the kernels that take key blocks. */
rg_hopper_order rg_hopper_order_tiles(const rg_run *run, const rg_family *family);
rg_hopper_order rg_hopper_order_key_blocks(const rg_run *run, const rg_family *family);

/* ---- launch.c ---- */

size_t rg_hopper_workspace_size(const void *plan, const rg_call *call);
regard_status rg_hopper_run(const void *plan, const rg_call *call);

/* rg_ragged_map for a view of the call, which may be empty. */
regard_status rg_hopper_map(const Call *c, View view, int heads, int dim, int rows, int gqa_shift, TensorMap *map);

/* ---- fp8.c ---- */

extern const rg_family rg_hopper_fp8_family;
extern const rg_path rg_hopper_fp8_path;

#endif
