#include "gpu/mask/pack.h"

#include <math.h>

#include "gpu/decode/decode.h"
#include "gpu/gpu_call.h"
#include "problem/built_mask.h"
#include "problem/dtype.h"
#include "problem/error.h"
#include "problem/integers.h"

enum { MOST_CELLS = 1 << 29 }; /* that differ. Slots and CTAs then have numbers. */

const rg_family rg_pack_mask_family = {RG_GPU_KERNEL("mask", pack_mask), .cta = {PACK_THREADS, PACK_SHARED}};

static const rg_axis bias_axis =
    RG_NAMED_AXIS(IN_DTYPE, in_dtype, {DTYPE_BF16, "bf16"}, {DTYPE_F16, "f16"}, {DTYPE_F32, "f32"});

const rg_family rg_pack_floats_family = {RG_KERNEL(gpu, pack_floats, "mask/pack_mask.cu", "regard_pack_mask"),
                                         .axes = {&bias_axis}, .cta = {PACK_THREADS, PACK_SHARED}};

bool rg_can_pack(const rg_facts *facts, uint32_t features) {
    return !(facts->features & ~features) && !rg_is_fp8(facts->q_dtype) && facts->kv_dtype == facts->q_dtype &&
           facts->layout_class == RG_ALIGNED;
}

regard_status rg_choose_packed(const rg_path *general, const rg_facts *facts, const rg_device *device,
                               rg_gpu_plan *plan) {
    rg_facts masked = *facts;
    masked.bias_dtype = 0;
    masked.features = (facts->features & ~(uint32_t)RG_BIAS) | RG_MASK;
    plan->masked_path = rg_decode_path.is_for(&masked) ? &rg_decode_path : general;
    RG_TRY(plan->masked_path->choose(&masked, device, plan));
    return rg_add_stages(plan, facts->bias_dtype == REGARD_BOOL ? &rg_pack_mask_family : &rg_pack_floats_family,
                         &(rg_facts){.q_dtype = facts->bias_dtype});
}

static double count_slots(const MaskShape *shape, PackedSide side) {
    return (double)plane_count(shape) * side.lines * side.line_slots;
}

/* Beside a key with a bias of 0, one with -2^127 or less has no weight. The lowest values of f32 and bf16 are that
 * low; a score could make up for f16's. Under a band, a row's zeros may all be out of sight. */
static void lay_out_floats(const regard_problem *p, const MaskShape *shape, PackParams *pack, rg_arena *arena) {
    bool has_band = p->window_left != BAND_UNBOUNDED || p->window_right != BAND_UNBOUNDED;
    i64 items = plane_count(shape) * pack->by_query.lines * pack->by_query.records;
    pack->highest_low = has_band ? -INFINITY : -0x1p127f;
    pack->findings = rg_arena_take(arena, (uint64_t)items, sizeof(Findings));
    pack->verdict = rg_arena_take(arena, VERDICTS, sizeof(u32));
}

/* Only a backward has the side by key, which comes last. */
bool rg_lay_out_packing(const rg_call *call, rg_packing *l) {
    const regard_problem *p = &call->problem;
    View bias = rg_gpu_view(&p->bias);
    int rows = (int)p->seq_q, keys = (int)p->seq_kv;
    *l = (rg_packing){.pack = {.bias = bias, .by_query = packed_side(rows, bias.token, keys, bias.dim)},
                      .masked = *call};
    if (call->pass == RG_BACKWARD) l->pack.by_key = packed_side(keys, bias.dim, rows, bias.token);

    regard_mask *mask = &l->masked.problem.mask;
    *mask = (regard_mask){.kind = REGARD_MASK_DENSE,
                          .flags = (bias.batch ? REGARD_MASK_BY_BATCH : 0) | (bias.head ? REGARD_MASK_BY_HEAD : 0),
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
    if (p->bias.dtype != REGARD_BOOL) lay_out_floats(p, &shape, &l->pack, &arena);
    l->masked.run.workspace = rg_arena_take(&arena, 0, 1);
    l->masked.problem.bias = (regard_tensor){0};
    l->own_bytes = rg_arena_bytes(arena);
    return true;
}

size_t rg_packing_bytes(const rg_packing *packing, size_t more) {
    size_t bytes = 0;
    return __builtin_add_overflow(packing->own_bytes, more, &bytes) ? SIZE_MAX : bytes;
}

/* A large batch of short sequences has a CTA for each, and an SM holds the more of those the smaller they are. */
static regard_status pack(const rg_gpu_plan *plan, const rg_call *call, PackParams *p) {
    rg_stage stage = *rg_stage_of(plan, p->verdict ? &rg_pack_floats_family : &rg_pack_mask_family);
    const BuiltMask *mask = &p->mask;
    p->warps = clamp_int(max_int(mask->by_query.line_count, mask->by_key.line_count), 1, PACK_THREADS / 32);
    stage.cta.threads = 32 * p->warps;
    i64 planes = plane_count(&mask->shape);
    p->items[0] = planes * p->by_query.lines * p->by_query.records;
    p->items[1] = planes * p->by_key.lines * p->by_key.records;
    if (!p->bias.data) p->items[0] = p->items[1] = 0;
    RG_TRY(rg_launch_stage(plan, &stage, (uint32_t)(p->items[0] + p->items[1]), false, call->run.stream, p));
    bool counts = call->pass == RG_BACKWARD;
    if (!counts && !p->verdict) return REGARD_OK;

    p->totals = 1;
    p->warps = PACK_THREADS / 32;
    stage.cta.threads = PACK_THREADS;
    p->items[0] = !counts || mask->by_query.record_count == 1 ? 0 : planes * mask->by_query.line_count;
    p->items[1] = !counts || mask->by_key.record_count == 1 ? 0 : planes * mask->by_key.line_count;
    i64 ctas = rg_divide_up(p->items[0] + p->items[1], p->warps) + (p->verdict != NULL);
    return rg_launch_stage(plan, &stage, (uint32_t)ctas, p->bias.data != NULL, call->run.stream, p);
}

/* The other path's first launch does not overlap the packing. */
regard_status rg_run_packed(const rg_gpu_plan *plan, rg_packing *packing) {
    packing->pack.mask = rg_built_mask(&packing->masked.problem.mask);
    RG_TRY(pack(plan, &packing->masked, &packing->pack));
    return plan->masked_path->run(plan, &packing->masked);
}
