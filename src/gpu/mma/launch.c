/* Lays out a run's workspace, orders its work, fills the kernels' parameters, and launches. */
#include <math.h>

#include "gpu/fp8.h"
#include "gpu/mma/mma.h"
#include "problem/error.h"

typedef struct {
    const rg_gpu_plan *plan;
    const rg_call *call;
    rg_work work;
    u32 splits; /* this and the next: see DqdkdvParams */
    float *records;
    size_t workspace_bytes;
} run;

/* A record is as large as so many tiles of sums. */
static u32 record_tiles(const rg_work *work) {
    return (u32)(2 * work->key_list.tile_size / work->query_list.tile_size);
}

/* Under a causal mask the longest item is twice the mean, so the SMs need about two each to end together. */
static u32 count_splits(const rg_gpu_plan *plan, const regard_problem *p, uint64_t key_blocks) {
    uint64_t wanted = (uint64_t)plan->device.multiprocessors * 19 / 10;
    if (key_blocks == 0 || key_blocks >= wanted) return 1;
    return (u32)min_int(divide_up((int)wanted, (int)key_blocks), (int)(p->heads_q / p->heads_kv));
}

static void lay_out(const rg_gpu_plan *plan, const rg_call *call, run *r) {
    rg_arena arena = rg_arena_over(call->run.workspace);
    *r = (run){.plan = plan, .call = call};
    rg_work_lay_out(&plan->prologue, call, &arena, &r->work);
    if (call->pass == RG_BACKWARD) {
        r->work.zeroed_bytes = (u32)rg_mma_sum_bytes(&plan->variants[RG_MMA_MAIN]);
        r->work.zeroed = rg_arena_take(&arena, r->work.entries, r->work.zeroed_bytes);
        const WorkList *keys = &r->work.key_list;
        uint64_t key_blocks = (uint64_t)keys->capacity * keys->heads;
        r->splits = count_splits(plan, &call->problem, key_blocks);
        if (r->splits > 1)
            r->records = rg_arena_take(&arena, key_blocks * r->splits * 2 * (u32)keys->tile_size, r->work.zeroed_bytes);
    }
    r->workspace_bytes = rg_arena_bytes(&arena);
}

size_t rg_mma_workspace_size(const void *plan, const rg_call *call) {
    run r;
    lay_out(plan, call, &r);
    return r.workspace_bytes;
}

/* The most that the list may have. */
static uint32_t tickets_of(const WorkList *list) { return list->capacity * list->heads; }

static regard_status launch(const run *r, int kernel, uint32_t blocks, const void *params) {
    if (blocks == 0) return REGARD_OK;
    return rg_kernel_launch(&r->plan->kernels[kernel], blocks, r->work.ticket && r->plan->prologue.overlap,
                            r->call->run.stream, params);
}

static regard_status run_forward(const run *r) {
    const regard_problem *problem = &r->call->problem;
    MmaForwardParams p = {.list = r->work.query_list, .first_rows_first = rg_bounds_left_only(problem)};
    const Call *c = &p.call;
    rg_gpu_call(r->call, &p.call);
    if (!c->q.data && !r->call->out_amax) return REGARD_OK;
    p.fp8 = rg_fp8_call(r->call);
    p.scale = c->scale == 0 ? 1 : fabsf(c->scale);
    p.q_factor = c->scale / p.scale;

    /* The K and V of a section of heads stay in L2 while it is worked on; they get a third of it. */
    p.list.section_heads = (u32)c->group;
    p.list.section_keys = (u32)(r->plan->device.l2_bytes / 3 / (2 * (c->dim_qk + c->dim_v)));
    RG_TRY(rg_prologue_run(&r->plan->prologue, r->call, c, &r->work));
    return launch(r, RG_MMA_MAIN, rg_blocks_for(&p.list, &c->queries), &p);
}

/* Key blocks of one head that run together share Q, dO and the sums in L2, and under a window they are all alike.
 * Otherwise a section needs several heads, so that its longest blocks start early. Ordered blocks of one head wait for
 * each other, so their tickets go round many heads. */
static void order_key_blocks(const run *r, DqdkdvParams *p) {
    const regard_problem *problem = &r->call->problem;
    bool alike = problem->window_left + problem->window_right < problem->seq_q / 2;
    p->last_keys_first = !p->deterministic && rg_bounds_left_only(problem);
    p->by_head = alike;
    p->list.section_heads = p->deterministic ? 16 : alike ? 1 : 4;
    if (!alike) p->list.section_keys = (u32)(r->plan->device.l2_bytes / 8 / (8 * p->call.dim_qk) / p->call.group);
}

static regard_status describe_dbias(const run *r, const Call *c, DbiasParams *p, uint32_t *blocks) {
    const View *out = &c->d_bias;
    *p = (DbiasParams){.call = *c,
                       .key_tiles = out->dim ? (u32)divide_up(c->keys.tokens, DBIAS_TILE) : 1,
                       .query_tiles = out->token ? (u32)divide_up(c->queries.tokens, DBIAS_TILE) : 1,
                       .heads = out->head ? (u32)c->heads_q : 1,
                       .stats = r->work.stats,
                       .stats_rows = r->work.query_list.tile_size,
                       .stats_tiles = r->work.query_list.tiles,
                       .first_query_tiles = r->work.first_query_tiles};
    double tiles = out->data ? (double)p->key_tiles * p->query_tiles * p->heads * (out->batch ? c->batch : 1) : 0;
    if (tiles >= 0x1p30)
        return rg_fail(REGARD_UNSUPPORTED, "d_bias has %.0f tiles; a GPU call must have fewer than 2^30", tiles);
    *blocks = (uint32_t)tiles;
    return REGARD_OK;
}

static regard_status run_backward(const run *r) {
    const rg_work *work = &r->work;
    DqdkdvParams p = {.list = work->key_list,
                      .stats = work->stats,
                      .sums = (float *)work->zeroed,
                      .turns = work->turns,
                      .ticket = work->ticket,
                      .deterministic = (r->call->problem.flags & REGARD_DETERMINISTIC) != 0,
                      .splits = r->splits,
                      .records = r->records};
    const Call *c = &p.call;
    rg_gpu_call(r->call, &p.call);
    order_key_blocks(r, &p);
    ConvertParams convert = {*c, work->query_list, p.sums, 0, false};
    convert.list.section_heads = (u32)c->heads_q; /* the heads of a token are usually adjacent in memory */
    DbiasParams dbias;
    uint32_t dbias_blocks = 0;
    RG_TRY(describe_dbias(r, c, &dbias, &dbias_blocks));

    RG_TRY(rg_prologue_run(&r->plan->prologue, r->call, c, work));
    RG_TRY(launch(r, RG_MMA_MAIN,
                  (uint32_t)min_int((int)(tickets_of(&p.list) * p.splits), r->plan->device.multiprocessors), &p));
    RG_TRY(launch(r, RG_MMA_CONVERT, rg_blocks_for(&convert.list, &c->queries), &convert));
    if (p.splits > 1) {
        convert = (ConvertParams){*c, p.list, p.records, p.splits, p.last_keys_first};
        RG_TRY(launch(r, RG_MMA_CONVERT, tickets_of(&p.list) * record_tiles(work), &convert));
    }
    if (dbias_blocks)
        RG_TRY(rg_kernel_launch(&r->plan->kernels[RG_MMA_DBIAS], dbias_blocks, false, r->call->run.stream, &dbias));
    return rg_finish_sinks(&r->plan->prologue, r->call, c, work);
}

regard_status rg_mma_run(const void *plan, const rg_call *call) {
    run r;
    lay_out(plan, call, &r);
    return call->pass == RG_FORWARD ? run_forward(&r) : run_backward(&r);
}
