/* Lays out a run's workspace, orders its work, fills the kernels' parameters, and launches. */
#include "gpu/dbias.h"
#include "gpu/fp8.h"
#include "gpu/mask/guard.h"
#include "gpu/mma/mma.h"
#include "gpu/score_pass.h"
#include "gpu/scores.h"
#include "gpu/staged_bias.h"
#include "problem/error.h"

/* Under a causal mask the longest item is twice the mean, so the SMs need about two each to end together. */
static u32 count_splits(const rg_gpu_plan *plan, const regard_problem *p, uint64_t key_blocks) {
    uint64_t wanted = (uint64_t)plan->device.multiprocessors * 19 / 10;
    if (key_blocks == 0 || key_blocks >= wanted) return 1;
    return (u32)min_int(divide_up((int)wanted, (int)key_blocks), (int)(p->heads_q / p->heads_kv));
}

/* Fills the backward's parameters that live in the workspace, and returns those of dBias. */
static BiasParts lay_out_backward(rg_run *run, DqdkdvParams *p) {
    uint64_t key_blocks = rg_count_items(&run->key_list);
    run->zeroed_bytes = (u32)sizeof(float) * (u32)rg_stage_of(run->plan, &rg_mma_dqdkdv_family)->variant.dim_qk;
    run->zeroed = rg_arena_take(&run->arena, run->entries, run->zeroed_bytes);
    *p = (DqdkdvParams){.list = run->key_list,
                        .stats = run->stats,
                        .sums = (float *)run->zeroed,
                        .turns = run->turns,
                        .ticket = run->ticket,
                        .splits = count_splits(run->plan, &run->call->problem, key_blocks),
                        .mask = run->mask};
    if (p->splits > 1)
        p->records = rg_arena_take(&run->arena, key_blocks * p->splits * 2 * (u32)p->list.tile_size, run->zeroed_bytes);
    return rg_lay_out_dbias(run);
}

static size_t size_of(const rg_gpu_plan *plan, const rg_call *call) {
    rg_run run = rg_start_run(plan, call);
    DqdkdvParams p;
    if (call->pass == RG_BACKWARD) lay_out_backward(&run, &p);
    return rg_arena_bytes(run.arena);
}

size_t rg_mma_workspace_size(const void *plan, const rg_call *call) {
    return rg_size_at_any_bias_address(size_of, plan, call);
}

/* For any path. */
static regard_status run_forward(const rg_run *run) {
    const rg_call *call = run->call;
    MmaForwardParams p = {.list = rg_query_sections(run, 3, call->problem.q.dtype == REGARD_F32 ? 4 : 2),
                          .first_rows_first = rg_first_rows_first(&call->problem, BAND_UNBOUNDED),
                          .fp8 = rg_fp8_call(call),
                          .mask = run->mask,
                          .pages = rg_gpu_pages(&call->problem)};
    const Call *c = &p.call;
    rg_gpu_call(call, &p.call);
    if (!c->q.data && !call->out_amax) return REGARD_OK;
    rg_take_sign(c->scale, &p.scale, &p.q_factor);
    RG_TRY(rg_run_prologue(run, c));
    RG_TRY(rg_run_stage(run, &run->plan->stages[0], rg_ctas_for(&p.list, &c->queries), run->ticket != NULL, &p));
    return rg_finish_decodes(run);
}

/* Key blocks of one head that run together share Q, dO and the sums in L2, and under a window they are all alike.
 * Otherwise a section needs several heads, so that its longest ones start early. Ordered key blocks of one head wait
 * for each other, so their tickets go round many heads. */
static void order_key_blocks(const rg_run *run, DqdkdvParams *p) {
    const regard_problem *problem = &run->call->problem;
    bool alike = problem->window_left + problem->window_right < problem->seq_q / 2;
    p->deterministic = (problem->flags & REGARD_DETERMINISTIC) != 0;
    p->last_keys_first = !p->deterministic && rg_first_rows_first(problem, BAND_UNBOUNDED);
    p->by_head = alike;
    p->list.section_heads = p->deterministic ? 16 : alike ? 1 : 4;
    if (!alike) p->list.section_keys = (u32)(run->plan->device.l2_bytes / 8 / (8 * p->call.dim_qk) / p->call.group);
}

static regard_status run_backward(rg_run *run) {
    const rg_gpu_plan *plan = run->plan;
    DqdkdvParams p;
    const Call *c = &p.call;
    BiasParts parts = lay_out_backward(run, &p);
    rg_gpu_call(run->call, &p.call);
    order_key_blocks(run, &p);

    uint64_t key_blocks = rg_count_items(&p.list);
    RG_TRY(rg_run_prologue(run, c));
    RG_TRY(rg_run_stage(run, rg_stage_of(plan, &rg_mma_dqdkdv_family), rg_persistent_ctas(run, key_blocks * p.splits),
                        true, &p));

    const rg_stage *converter = rg_stage_of(plan, &rg_mma_convert_family);
    DqdkdvParams dq = {.call = *c, .list = run->query_list, .sums = p.sums};
    dq.list.section_heads = (u32)c->heads_q; /* the heads of a token are usually adjacent in memory */
    RG_TRY(rg_run_stage(run, converter, rg_ctas_for(&dq.list, &c->queries), true, &dq));

    /* The same kernel adds up the records of dK and dV. Each is as large as so many query tiles of sums. */
    u32 record_tiles = (u32)(2 * plan->tiling.key_rows / plan->tiling.query_rows);
    if (p.splits > 1) RG_TRY(rg_run_stage(run, converter, (u32)key_blocks * record_tiles, true, &p));
    RG_TRY(rg_run_dbias(run, c, parts));
    return rg_finish_sinks(run, c);
}

regard_status rg_mma_run(const void *plan, const rg_call *call) {
    rg_run run = rg_start_run(plan, call);
    RG_TRY(call->pass == RG_FORWARD ? run_forward(&run) : run_backward(&run));
    RG_TRY(rg_run_score_pass(&run));
    return rg_guard_mask(plan, call);
}
