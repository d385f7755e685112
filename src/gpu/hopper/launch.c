/* Lays out a run's workspace, fills the kernels' parameters, and launches. */
#include <math.h>

#include "gpu/hopper/hopper.h"
#include "problem/error.h"

/* One main kernel's share of a run. */
typedef struct {
    rg_hopper_order order;
    WorkList list;
    SumPartsParams sum;
} stage;

typedef struct {
    const rg_gpu_plan *plan;
    const rg_call *call;
    rg_work work;
    stage tiles, items; /* the first for the forward and query_gradients */
    TicketCounter *counter;
    char *sums;
    size_t workspace_bytes;
} run;

static const int *values_of(const run *r, const stage *s) { return r->plan->variants[s->order.kernel].values; }

static uint64_t count_tickets(const stage *s) { return (uint64_t)s->list.capacity * s->list.heads * s->order.splits; }

static void lay_out_stage(stage *s, WorkList list, int strips, int dim, rg_arena *arena) {
    s->list = list;
    s->list.section_heads = s->order.section_heads;
    s->list.section_keys = s->order.section_keys;
    s->sum = (SumPartsParams){.list = s->list, .splits = s->order.splits, .strips = strips, .dim = dim};
    if (s->order.splits > 1)
        s->sum.records = rg_arena_take(arena, count_tickets(s), (size_t)strips * SPLIT_RECORD_BYTES(dim));
}

static uint64_t count_sum_pairs(const regard_problem *p) {
    Lengths queries = {p->cu_seqlens_q, NULL, (int)p->seq_q}, keys = {p->cu_seqlens_kv, NULL, (int)p->seq_kv};
    return sum_pairs_before(&queries, &keys, (int)p->batch, queries.tokens, keys.tokens);
}

static void lay_out(const rg_gpu_plan *plan, const rg_call *call, run *r) {
    const int *values = plan->variants[RG_HOPPER_MAIN].values;
    bool forward = call->pass == RG_FORWARD, wide = BACKWARD_IS_WIDE(values[RG_H_DIM_QK]);
    rg_arena arena = rg_arena_over(call->run.workspace);
    *r = (run){.plan = plan, .call = call};
    rg_work_lay_out(&plan->prologue, call, &arena, &r->work);
    if (forward || wide) {
        r->tiles.order = rg_hopper_order_tiles(plan, call, &r->work.query_list);
        lay_out_stage(&r->tiles, r->work.query_list, forward ? 4 * values[RG_H_CONSUMERS] : 8,
                      values[forward ? RG_H_DIM_V : RG_H_DIM_QK], &arena);
        r->tiles.sum.is_softmax = forward;
        if (r->tiles.order.tickets) r->counter = rg_arena_take(&arena, 1, sizeof(TicketCounter));
    }
    if (!forward) {
        r->items.order = rg_hopper_order_items(plan, call, &r->work.key_list);
        lay_out_stage(&r->items, r->work.key_list, r->work.key_list.tile_size / 8, values[RG_H_DIM_QK], &arena);
        if (!wide && call->problem.seq_kv > r->work.key_list.tile_size)
            r->sums = rg_arena_take(&arena, count_sum_pairs(&call->problem),
                                    (size_t)call->problem.heads_q * BACKWARD_PAIR_BYTES((size_t)values[RG_H_DIM_QK]));
    }
    r->workspace_bytes = rg_arena_bytes(&arena);
}

size_t rg_hopper_workspace_size(const void *plan, const rg_call *call) {
    run r;
    lay_out(plan, call, &r);
    return r.workspace_bytes;
}

/* TMA may touch a map's base even for a box that is wholly out of bounds, so an empty tensor borrows an address. */
regard_status rg_hopper_map(const Call *c, View view, int heads, int dim, int rows, int gqa_shift, TensorMap *map) {
    if (!view.data) view.data = c->q.data ? c->q.data : c->k.data;
    return rg_ragged_map(&view, heads, dim, rows, gqa_shift, map);
}

static regard_status map_keys_and_values(const Call *c, View k, View v, int rows, TensorMap *k_map, TensorMap *v_map) {
    RG_TRY(rg_hopper_map(c, k, c->heads_kv, c->dim_qk, rows, 0, k_map));
    return rg_hopper_map(c, v, c->heads_kv, c->dim_v, rows, 0, v_map);
}

/* One block for each SM, or for each ticket if those are fewer. */
static regard_status launch(const run *r, const stage *s, bool overlap, const void *params) {
    uint64_t tickets = count_tickets(s), most = (uint64_t)r->plan->device.multiprocessors;
    if (tickets == 0) return REGARD_OK;
    return rg_kernel_launch(&r->plan->kernels[s->order.kernel], (uint32_t)(tickets < most ? tickets : most), overlap,
                            r->call->run.stream, params);
}

static regard_status sum_parts(const run *r, const stage *s) {
    if (s->order.splits <= 1) return REGARD_OK;
    return rg_kernel_launch(&r->plan->kernels[RG_HOPPER_SUM_PARTS],
                            s->list.capacity * s->list.heads * (u32)s->sum.strips, true, r->call->run.stream, &s->sum);
}

static void describe_tiles(const run *r, TileWork *work) {
    *work = (TileWork){.list = r->tiles.list,
                       .counter = r->counter,
                       .first_rows_first = r->tiles.order.first_rows_first,
                       .gqa_shift = r->plan->prologue.tiling.gqa_shift,
                       .splits = r->tiles.order.splits};
    rg_gpu_call(r->call, &work->call);
}

static regard_status run_forward(const run *r) {
    const int *values = values_of(r, &r->tiles);
    ForwardParams p = {.records = r->tiles.sum.records, .scale = 1, .q_factor = 1};
    const Call *c = &p.work.call;
    describe_tiles(r, &p.work);
    if (!c->q.data) return REGARD_OK;
    if (c->scores & SCORE_SOFTCAP) p.scale = c->softcap;
    if (!(c->scores & ~SCORE_DROPOUT)) {
        p.scale = c->scale == 0 ? 1 : fabsf(c->scale);
        p.q_factor = c->scale / p.scale;
    }

    int shift = p.work.gqa_shift;
    int kv_rows = FORWARD_KV_ROWS(values[RG_H_CONSUMERS], values[RG_H_BLOCK_N], values[RG_H_SKEW], shift);
    RG_TRY(rg_hopper_map(c, c->q, c->heads_q, c->dim_qk, 64, shift, &p.q));
    RG_TRY(rg_hopper_map(c, c->o, c->heads_q, c->dim_v, 64, shift, &p.o));
    RG_TRY(map_keys_and_values(c, c->k, c->v, kv_rows, &p.k, &p.v));
    RG_TRY(rg_prologue_run(&r->plan->prologue, r->call, c, &r->work));
    RG_TRY(launch(r, &r->tiles, p.work.list.entries != NULL, &p));
    return sum_parts(r, &r->tiles);
}

static regard_status run_backward(const run *r) {
    QueryGradientsParams second = {.stats = r->work.stats, .records = r->tiles.sum.records};
    BackwardParams p = {.list = r->items.list,
                        .stats = r->work.stats,
                        .sums = r->sums,
                        .turns = r->work.turns,
                        .ticket = r->work.ticket,
                        .records = r->items.sum.records,
                        .splits = r->items.order.splits,
                        .order = r->items.order.keys,
                        .deterministic = (r->call->problem.flags & REGARD_DETERMINISTIC) != 0,
                        .stagger = r->items.order.stagger};
    const Call *c = &p.call;
    rg_gpu_call(r->call, &p.call);

    RG_TRY(rg_hopper_map(c, c->q, c->heads_q, c->dim_qk, 64, 0, &p.q));
    RG_TRY(rg_hopper_map(c, c->d_o, c->heads_q, c->dim_v, 64, 0, &p.d_o));
    RG_TRY(rg_hopper_map(c, c->dq, c->heads_q, c->dim_qk, 64, 0, &p.dq));
    RG_TRY(map_keys_and_values(c, c->k, c->v, 64, &p.k, &p.v));
    RG_TRY(map_keys_and_values(c, c->dk, c->dv, 64, &p.dk, &p.dv));
    if (count_tickets(&r->tiles)) {
        second.q = p.q;
        second.d_o = p.d_o;
        describe_tiles(r, &second.work);
        RG_TRY(map_keys_and_values(c, c->k, c->v, values_of(r, &r->tiles)[RG_H_BLOCK_N], &second.k, &second.v));
    }
    RG_TRY(rg_prologue_run(&r->plan->prologue, r->call, c, &r->work));
    RG_TRY(launch(r, &r->items, true, &p));
    RG_TRY(launch(r, &r->tiles, count_tickets(&r->items) > 0, &second));
    RG_TRY(sum_parts(r, &r->items));
    RG_TRY(sum_parts(r, &r->tiles));
    return rg_finish_sinks(&r->plan->prologue, r->call, c, &r->work);
}

regard_status rg_hopper_run(const void *plan, const rg_call *call) {
    run r;
    lay_out(plan, call, &r);
    return call->pass == RG_FORWARD ? run_forward(&r) : run_backward(&r);
}
