/* Lays out a run's workspace, fills the kernels' parameters, and launches. */
#include "gpu/dbias.h"
#include "gpu/hopper/hopper.h"
#include "gpu/mask/guard.h"
#include "gpu/score_pass.h"
#include "gpu/scores.h"
#include "gpu/staged_bias.h"
#include "problem/error.h"
#include "problem/integers.h"

/* One main kernel's launch, and the sum of the parts that its splits leave. */
typedef struct {
    rg_hopper_order order;
    SumPartsParams sum;
} sweep;

typedef struct {
    rg_run run;
    sweep tiles, key_blocks; /* the first for the forward and query_gradients */
    TicketCounter *counter;
    char *sums;
    OrderParams reorder;
    BiasParts bias_parts;
    AlignBiasParams align;
    rg_call with_aligned_bias;
} layout;

static uint64_t count_tickets(const sweep *s) { return rg_count_items(&s->order.list) * s->order.splits; }

static void lay_out_parts(sweep *s, int strips, int dim, rg_arena *arena) {
    s->sum = (SumPartsParams){.list = s->order.list, .splits = s->order.splits, .strips = strips, .dim = dim};
    if (s->order.reorders) { /* the device then chooses a few items to cut */
        s->sum.list = (WorkList){.capacity = MOST_CUT, .heads = 1};
        s->sum.splits = CUT_SPLITS;
    }
    if (s->sum.splits > 1)
        s->sum.records = rg_arena_take(arena, rg_count_items(&s->sum.list) * s->sum.splits,
                                       (size_t)strips * SPLIT_RECORD_BYTES(dim));
}

static uint64_t count_sum_pairs(const regard_problem *p) {
    Lengths queries = {p->cu_seqlens_q, NULL, (int)p->seq_q}, keys = {p->cu_seqlens_kv, NULL, (int)p->seq_kv};
    return sum_pairs_before(&queries, &keys, (int)p->batch, queries.tokens, keys.tokens);
}

static void lay_out(const rg_gpu_plan *plan, const rg_call *call, layout *l) {
    bool forward = call->pass == RG_FORWARD, two_passes = rg_stage_of(plan, &rg_hopper_query_gradients_family);
    *l = (layout){.run = rg_start_run(plan, call)};
    rg_arena *arena = &l->run.arena;
    if (rg_hopper_would_stage(&l->run)) l->align = rg_lay_out_aligned_bias(&l->run, &l->with_aligned_bias);
    if (forward || two_passes) {
        l->tiles.order = rg_hopper_order_tiles(&l->run, forward ? rg_hopper_forward(call->problem.page_table)
                                                                : &rg_hopper_query_gradients_family);
        const rg_variant *v = &l->tiles.order.stage->variant;
        lay_out_parts(&l->tiles, forward ? 4 * v->consumers : 8, forward ? v->dim_v : v->dim_qk, arena);
        l->tiles.sum.is_softmax = forward;
        if (l->tiles.order.tickets) l->counter = rg_arena_take(arena, 1, sizeof(TicketCounter));
    }
    if (forward) return;

    l->bias_parts = rg_lay_out_dbias(&l->run);
    l->key_blocks.order =
        rg_hopper_order_key_blocks(&l->run, two_passes ? &rg_hopper_key_gradients_family : &rg_hopper_backward_family);
    int keys = plan->tiling.key_rows, width = l->key_blocks.order.stage->variant.dim_qk;
    lay_out_parts(&l->key_blocks, keys / 8, width, arena);
    if (!two_passes && call->problem.mask.kind)
        l->run.claims = rg_arena_take(arena, l->run.stats_tiles, sizeof(Claims));
    if (l->key_blocks.order.reorders) {
        l->reorder.loads = rg_arena_take(arena, count_tickets(&l->key_blocks), sizeof(ItemLoad));
        l->reorder.draws = rg_arena_take(arena, count_tickets(&l->key_blocks) + EXTRA_DRAWS, sizeof(Draw));
        l->key_blocks.sum.items = l->reorder.cut = rg_arena_take(arena, 1, sizeof(u32));
    }
    if (!two_passes && call->problem.seq_kv > keys)
        l->sums = rg_arena_take(arena, count_sum_pairs(&call->problem),
                                (size_t)call->problem.heads_q * BACKWARD_PAIR_BYTES((size_t)width));
}

static size_t size_of(const rg_gpu_plan *plan, const rg_call *call) {
    layout l;
    lay_out(plan, call, &l);
    return rg_arena_bytes(l.run.arena);
}

size_t rg_hopper_workspace_size(const void *plan, const rg_call *call) {
    return rg_size_at_any_bias_address(size_of, plan, call);
}

/* TMA may touch a map's base even for a box that is wholly out of bounds, so an empty tensor borrows an address. */
regard_status rg_hopper_map(const Call *c, View view, int heads, int dim, int rows, int gqa_shift, TensorMap *map) {
    if (!view.data) view.data = c->q.data ? c->q.data : c->k.data;
    return rg_ragged_map(&view, heads, dim, 2, 128, rows, gqa_shift, map);
}

static regard_status map_keys_and_values(const Call *c, View k, View v, int rows, TensorMap *k_map, TensorMap *v_map) {
    RG_TRY(rg_hopper_map(c, k, c->heads_kv, c->dim_qk, rows, 0, k_map));
    return rg_hopper_map(c, v, c->heads_kv, c->dim_v, rows, 0, v_map);
}

static regard_status launch(const rg_run *run, const sweep *s, bool pdl, const void *params) {
    return rg_run_stage(run, s->order.stage, rg_persistent_ctas(run, count_tickets(s)), pdl, params);
}

static regard_status sum_parts(const rg_run *run, const sweep *s) {
    if (s->sum.splits <= 1) return REGARD_OK;
    uint32_t ctas = (uint32_t)rg_count_items(&s->sum.list) *
                    (u32)(s->sum.strips / SUM_PARTS_WARPS * s->sum.dim / SUM_PARTS_COLUMNS);
    return rg_run_stage(run, rg_stage_of(run->plan, &rg_hopper_sum_parts_family), ctas, true, &s->sum);
}

static void describe_tiles(const layout *l, TileWork *work) {
    *work = rg_hopper_tile_work(&l->run);
    work->counter = l->counter;
    work->splits = l->tiles.order.splits;
    rg_gpu_call(l->run.call, &work->call);
}

/* A box lies within a page and within a block. A walk under a left bound may start at any multiple of PAGED_KEYS. */
static int box_rows_of(const regard_problem *p, const rg_variant *v) {
    bool starts_anywhere = !v->masked && p->window_left < rg_max(p->seq_q, p->seq_kv);
    if (p->page_size % PAGED_KEYS || p->page_count == 0) return 0;
    return p->page_size % LARGE_BOX || v->block_n % LARGE_BOX || starts_anywhere ? PAGED_KEYS : LARGE_BOX;
}

static regard_status describe_cache(const regard_problem *problem, const rg_variant *v, ForwardParams *p) {
    const Call *c = &p->work.call;
    PagedCache *cache = &p->cache;
    *cache = (PagedCache){rg_gpu_pages(problem), box_rows_of(problem, v), rg_gpu_head_values(problem->k_descale),
                          rg_gpu_head_values(problem->v_descale)};
    p->k = p->v = p->q; /* with no boxes these are only prefetched */
    if (!cache->box_rows) return REGARD_OK;
    int bytes = v->kv_dtype ? 1 : 2;
    RG_TRY(rg_paged_map(&c->k, cache->pages, c->heads_kv, bytes * c->dim_qk, cache->box_rows, &p->k));
    return rg_paged_map(&c->v, cache->pages, c->heads_kv, bytes * c->dim_v, cache->box_rows, &p->v);
}

static regard_status run_forward(const layout *l) {
    const rg_run *run = &l->run;
    const rg_variant *v = &l->tiles.order.stage->variant;
    ForwardParams p = {.records = l->tiles.sum.records, .mask = run->mask};
    const Call *c = &p.work.call;
    describe_tiles(l, &p.work);
    if (!c->q.data) return REGARD_OK;
    bool only_descales = v->kv_dtype && !c->scores; /* the hook then applies the scale too */
    rg_take_sign(only_descales ? 1 : rg_scale_after_hook(c), &p.scale, &p.q_factor);

    int shift = p.work.gqa_shift, box = v->masked ? CELL : FORWARD_KV_ROWS(v->consumers, v->block_n, v->skew, shift);
    RG_TRY(rg_hopper_map(c, c->q, c->heads_q, c->dim_qk, 64, shift, &p.q));
    RG_TRY(rg_hopper_map(c, c->o, c->heads_q, c->dim_v, 64, shift, &p.o));
    RG_TRY(v->paged ? describe_cache(&run->call->problem, v, &p) : map_keys_and_values(c, c->k, c->v, box, &p.k, &p.v));
    RG_TRY(rg_run_prologue(run, c));
    RG_TRY(launch(run, &l->tiles, run->ticket || run->plan->function.table_count, &p));
    RG_TRY(rg_finish_decodes(run));
    return sum_parts(run, &l->tiles);
}

static regard_status order_items(const layout *l, const Call *c) {
    const rg_run *run = &l->run;
    OrderParams p = l->reorder;
    p.call = *c;
    p.list = l->key_blocks.order.list;
    p.mask = run->mask;
    p.ctas = (u32)run->plan->device.multiprocessors;
    return rg_run_stage(run, rg_stage_of(run->plan, &rg_hopper_order_items_family), 1, p.list.entries != NULL, &p);
}

static regard_status run_backward(const layout *l) {
    const rg_run *run = &l->run;
    const rg_hopper_order *order = &l->key_blocks.order;
    QueryGradientsParams second = {.stats = run->stats, .records = l->tiles.sum.records, .mask = run->mask};
    BackwardParams p = {.list = order->list,
                        .stats = run->stats,
                        .sums = l->sums,
                        .turns = run->turns,
                        .ticket = run->ticket,
                        .records = l->key_blocks.sum.records,
                        .splits = order->splits,
                        .order = order->keys,
                        .deterministic = (run->call->problem.flags & REGARD_DETERMINISTIC) != 0,
                        .pairs_turns = order->pairs_turns,
                        .stagger = order->stagger,
                        .mask = run->mask,
                        .claims = run->claims,
                        .draws = l->reorder.draws,
                        .extra_draws = order->reorders ? EXTRA_DRAWS : 0};
    const Call *c = &p.call;
    rg_gpu_call(run->call, &p.call);

    RG_TRY(rg_hopper_map(c, c->q, c->heads_q, c->dim_qk, 64, 0, &p.q));
    RG_TRY(rg_hopper_map(c, c->d_o, c->heads_q, c->dim_v, 64, 0, &p.d_o));
    RG_TRY(rg_hopper_map(c, c->dq, c->heads_q, c->dim_qk, 64, 0, &p.dq));
    RG_TRY(map_keys_and_values(c, c->k, c->v, 64, &p.k, &p.v));
    RG_TRY(map_keys_and_values(c, c->dk, c->dv, 64, &p.dk, &p.dv));
    if (count_tickets(&l->tiles)) {
        second.q = p.q;
        second.d_o = p.d_o;
        describe_tiles(l, &second.work);
        RG_TRY(map_keys_and_values(c, c->k, c->v, l->tiles.order.stage->variant.block_n, &second.k, &second.v));
    }
    RG_TRY(rg_run_lists(run, c));
    if (order->reorders) RG_TRY(order_items(l, c));
    RG_TRY(rg_run_stats(run, c, order->reorders));
    RG_TRY(launch(run, &l->key_blocks, true, &p));
    RG_TRY(launch(run, &l->tiles, count_tickets(&l->key_blocks) > 0, &second));
    RG_TRY(sum_parts(run, &l->key_blocks));
    RG_TRY(sum_parts(run, &l->tiles));
    RG_TRY(rg_run_dbias(run, c, l->bias_parts));
    return rg_finish_sinks(run, c);
}

regard_status rg_hopper_run(const void *plan, const rg_call *call) {
    layout l;
    lay_out(plan, call, &l);
    RG_TRY(rg_align_bias(&l.run, &l.align));
    RG_TRY(call->pass == RG_FORWARD ? run_forward(&l) : run_backward(&l));
    RG_TRY(rg_run_score_pass(&l.run));
    return rg_guard_mask(plan, call);
}
