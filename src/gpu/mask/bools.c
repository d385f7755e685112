#include "gpu/mask/bools.h"

#include "gpu/decode/decode.h"
#include "gpu/gpu_call.h"
#include "mask/pack_spec.h"
#include "problem/built_mask.h"
#include "problem/error.h"
#include "problem/integers.h"

enum { MOST_CELLS = 1 << 29 }; /* that differ. Slots and CTAs then have numbers. */

const rg_family rg_pack_mask_family = {RG_GPU_KERNEL("mask", pack_mask), .cta = {PACK_THREADS, PACK_SHARED}};

/* Whatever it cannot serve goes on to the general path, which reads a bool for each score. */
bool rg_bools_is_for(const rg_facts *facts) {
    return facts->bias_dtype == REGARD_BOOL && !(facts->features & ~(uint32_t)RG_BOOLS_BACKWARD_FEATURES) &&
           RG_DTYPE_BIT(facts->q_dtype) & RG_HALF_DTYPES && facts->kv_dtype == facts->q_dtype &&
           facts->layout_class == RG_ALIGNED;
}

regard_status rg_bools_choose(const rg_path *general, const rg_facts *facts, const rg_device *device,
                              rg_gpu_plan *plan) {
    rg_facts masked = *facts;
    masked.bias_dtype = 0;
    masked.features = (facts->features & ~(uint32_t)RG_BIAS) | RG_MASK;
    plan->under_bools = rg_decode_path.is_for(&masked) ? &rg_decode_path : general;
    RG_TRY(plan->under_bools->choose(&masked, device, plan));
    return rg_add_stages(plan, &rg_pack_mask_family, facts);
}

typedef struct {
    PackParams pack; /* but for its mask and its items */
    rg_call masked;  /* with the rest of the workspace */
    size_t own_bytes;
} layout;

static double count_slots(const MaskShape *shape, PackedSide side) {
    return (double)plane_count(shape) * side.lines * side.line_slots;
}

/* Only a backward has the side by key, which comes last. False if the mask is too large. */
static bool lay_out(const rg_call *call, layout *l) {
    const regard_problem *p = &call->problem;
    View bools = rg_gpu_view(&p->bias);
    int rows = (int)p->seq_q, keys = (int)p->seq_kv;
    *l = (layout){.pack = {.bools = bools, .by_query = packed_side(rows, bools.token, keys, bools.dim)},
                  .masked = *call};
    if (call->pass == RG_BACKWARD) l->pack.by_key = packed_side(keys, bools.dim, rows, bools.token);

    regard_mask *mask = &l->masked.problem.mask;
    *mask = (regard_mask){.kind = REGARD_MASK_DENSE,
                          .flags = (bools.batch ? REGARD_MASK_BY_BATCH : 0) | (bools.head ? REGARD_MASK_BY_HEAD : 0),
                          .batch = p->batch,
                          .heads = p->heads_q,
                          .seq_q = rows,
                          .seq_kv = keys};
    MaskShape shape = rg_mask_shape(mask);
    double by_query = count_slots(&shape, l->pack.by_query), by_key = count_slots(&shape, l->pack.by_key);
    if (by_query > MOST_CELLS || by_key > MOST_CELLS || (double)plane_count(&shape) * rows * keys > 0x1p60)
        return false;
    mask->bitmaps = shape.slots = (int)rg_max((int64_t)by_query, (int64_t)by_key);
    mask->bytes =
        (size_t)(call->pass == RG_BACKWARD ? cells_bytes(&shape) : MASK_HEAD_BYTES + side_bytes(&shape, rows, keys));

    rg_arena arena = rg_arena_over(call->run.workspace);
    mask->data = rg_arena_take(&arena, 1, mask->bytes);
    l->masked.run.workspace = rg_arena_take(&arena, 0, 1);
    l->masked.problem.bias = (regard_tensor){0};
    l->own_bytes = rg_arena_bytes(arena);
    return true;
}

size_t rg_bools_workspace_size(const void *state, const rg_call *call) {
    const rg_gpu_plan *plan = state;
    layout l;
    size_t bytes = 0;
    bool fits = lay_out(call, &l) &&
                !__builtin_add_overflow(l.own_bytes, plan->under_bools->workspace_size(plan, &l.masked), &bytes);
    return fits ? bytes : SIZE_MAX;
}

/* A large batch of short sequences has a CTA for each, and an SM holds the more of those the smaller they are. */
static regard_status pack(const rg_gpu_plan *plan, const rg_call *call, PackParams *p) {
    rg_stage sized = *rg_stage_of(plan, &rg_pack_mask_family), *stage = &sized;
    const BuiltMask *mask = &p->mask;
    p->warps = clamp_int(max_int(mask->by_query.line_count, mask->by_key.line_count), 1, PACK_THREADS / 32);
    sized.cta.threads = 32 * p->warps;
    i64 planes = plane_count(&mask->shape);
    p->items[0] = planes * p->by_query.lines * p->by_query.records;
    p->items[1] = planes * p->by_key.lines * p->by_key.records;
    if (!p->bools.data) p->items[0] = p->items[1] = 0;
    RG_TRY(rg_launch_stage(plan, stage, (uint32_t)(p->items[0] + p->items[1]), false, call->run.stream, p));
    if (call->pass == RG_FORWARD) return REGARD_OK;

    p->totals = 1;
    p->items[0] = mask->by_query.record_count == 1 ? 0 : planes * mask->by_query.line_count;
    p->items[1] = mask->by_key.record_count == 1 ? 0 : planes * mask->by_key.line_count;
    i64 ctas = rg_divide_up(p->items[0] + p->items[1], p->warps);
    return rg_launch_stage(plan, stage, (uint32_t)ctas, p->bools.data != NULL, call->run.stream, p);
}

/* The other path's first launch does not overlap the packing. */
regard_status rg_bools_run(const void *state, const rg_call *call) {
    const rg_gpu_plan *plan = state;
    layout l;
    lay_out(call, &l);
    l.pack.mask = rg_built_mask(&l.masked.problem.mask);
    RG_TRY(pack(plan, call, &l.pack));
    return plan->under_bools->run(plan, &l.masked);
}
