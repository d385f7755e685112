/* The host side of the hopper engine. choice.c decides, engine.c loads, and launch.c runs. */
#ifndef RG_HOPPER_H
#define RG_HOPPER_H

#include "gpu/plan.h"
#include "hopper/spec.h"

/* ---- families.c: the compiled shapes ---- */

extern const rg_family rg_hopper_forward_family, rg_hopper_backward_family, rg_hopper_key_gradients_family,
    rg_hopper_query_gradients_family, rg_hopper_sum_parts_family;

/* A variant's values, in the order of its family's axes. A family has the first few of these. */
enum { RG_H_DTYPE, RG_H_DIM_QK, RG_H_DIM_V, RG_H_SCORES, RG_H_BLOCK_N, RG_H_CONSUMERS, RG_H_SKEW };

/* ---- choice.c: every tuning rule ---- */

/* The kernels of a plan. The second is another forward with the same tiles, or query_gradients, or has no family. */
enum { RG_HOPPER_MAIN, RG_HOPPER_SECOND, RG_HOPPER_SUM_PARTS };

rg_gpu_choice rg_hopper_choose(const rg_facts *facts);

/* How one kernel of a run takes its work. */
typedef struct {
    int kernel;
    bool tickets, first_rows_first;
    u32 splits, section_heads, section_keys, stagger;
    KeyOrder keys;
} rg_hopper_order;

/* For the forward and query_gradients, and for the kernels that take blocks of keys. */
rg_hopper_order rg_hopper_order_tiles(const rg_gpu_plan *plan, const rg_call *call, const WorkList *list);
rg_hopper_order rg_hopper_order_items(const rg_gpu_plan *plan, const rg_call *call, const WorkList *list);

/* ---- launch.c ---- */

size_t rg_hopper_workspace_size(const void *plan, const rg_call *call);
regard_status rg_hopper_run(const void *plan, const rg_call *call);

/* rg_ragged_map for a view of the call, which may be empty. */
regard_status rg_hopper_map(const Call *c, View view, int heads, int dim, int rows, int gqa_shift, TensorMap *map);

/* ---- fp8.c: all of the above for an FP8 q ---- */

extern const rg_family rg_hopper_fp8_family;

rg_gpu_choice rg_hopper_choose_fp8(const rg_facts *facts);
size_t rg_hopper_fp8_workspace_size(const void *plan, const rg_call *call);
regard_status rg_hopper_fp8_run(const void *plan, const rg_call *call);

#endif
