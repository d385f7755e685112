#include "gpu/run.h"

#include "gpu/function/words.h"
#include "problem/built_mask.h"
#include "problem/integers.h"

/* A capacity too large for tickets is refused by the run. */
static WorkList lay_out_list(const regard_problem *p, bool on_keys, int tile_size, int least_tokens, rg_arena *arena) {
    int64_t tokens = on_keys ? p->seq_kv : p->seq_q, tiles = (tokens + tile_size - 1) / tile_size;
    int64_t capacity = p->batch * tiles, filled = rg_min(p->batch, tokens / least_tokens);
    if (on_keys ? p->cu_seqlens_kv : p->cu_seqlens_q) capacity = (tokens + filled * (tile_size - 1)) / tile_size;
    WorkList list = {.capacity = capacity < INT32_MAX ? (u32)capacity : INT32_MAX,
                     .tiles = (u32)tiles,
                     .query_tiles = (u32)tiles,
                     .tile_size = tile_size,
                     .heads = (u32)(on_keys ? p->heads_kv : p->heads_q),
                     .section_heads = 1};
    if (rg_has_lengths(p)) {
        list.entries = rg_arena_take(arena, list.capacity, sizeof(WorkEntry));
        list.count = rg_arena_take(arena, 1, sizeof(u32));
    }
    return list;
}

/* A deterministic call adds up its terms exactly, so that their order does not matter. */
static void lay_out_gradients(rg_run *run) {
    const rg_call *call = run->call;
    for (int i = 0; i < SUMMED_GRADIENTS; i++) {
        Gradient *gradient = &run->gradients[i];
        if (i == SLOPES_GRADIENT)
            *gradient = (Gradient){call->d_alibi_slopes, NULL,
                                   run->plan->sums_slopes * call->problem.batch * call->problem.heads_q};
        else if (call->wanted_arrays >> i & 1)
            *gradient = (Gradient){call->d_arrays ? call->d_arrays[i] : NULL, NULL, rg_gradient_elements(call, i)};
        if (gradient->count && call->problem.flags & REGARD_DETERMINISTIC)
            gradient->exact = rg_arena_take(&run->arena, (uint64_t)gradient->count, EXACT_WORDS * sizeof(u64));
    }
}

rg_run rg_start_run(const rg_gpu_plan *plan, const rg_call *call) {
    const regard_problem *p = &call->problem;
    rg_run run = {.plan = plan, .call = call, .tiling = plan->tiling, .arena = rg_arena_over(call->run.workspace)};
    if (p->mask.kind) run.mask = rg_built_mask(&p->mask);
    if (run.mask.shape.flags & MASK_BY_HEAD) {
        run.tiling.query_rows <<= run.tiling.gqa_shift;
        run.tiling.gqa_shift = 0;
    }
    int rows = run.tiling.query_rows;
    rg_arena *arena = &run.arena;
    rg_take_function_memory(&plan->function, p, arena);
    run.query_list = lay_out_list(p, false, rows, run.tiling.decoded + 1, arena);
    run.query_list.heads >>= run.tiling.gqa_shift;
    if (rg_has_lengths(p) || call->pass == RG_BACKWARD) run.ticket = rg_arena_take(arena, 1, sizeof(u32));
    if (rg_has_lengths(p)) run.first_query_tiles = rg_arena_take(arena, (uint64_t)p->batch, sizeof(u32));
    if (p->page_table && rg_has_query_lengths(p)) run.decodes = rg_lay_out_decodes(plan, p, arena);
    if (call->pass == RG_FORWARD) return run;

    run.key_list = lay_out_list(p, true, plan->tiling.key_rows, 1, arena);
    run.key_list.query_tiles = run.query_list.tiles;
    run.stats_tiles = rg_count_items(&run.query_list);
    run.stats = rg_arena_take(arena, run.stats_tiles, STATS_BYTES((size_t)rows));
    run.entries = (uint64_t)((p->cu_seqlens_q ? 1 : p->batch) * p->seq_q) * (uint64_t)p->heads_q;
    run.excess = rg_arena_take(arena, run.entries, sizeof(float));
    run.turns = rg_arena_take(arena, run.stats_tiles, sizeof(u32));
    if (p->sinks) run.sink_terms = rg_arena_take(arena, run.stats_tiles, (size_t)rows / 16 * sizeof(float));
    lay_out_gradients(&run);
    return run;
}

OgradParams rg_stats_params(const rg_run *run, const Call *c) {
    return (OgradParams){.call = *c,
                         .list = run->query_list,
                         .stats = run->stats,
                         .excess = run->excess,
                         .turns = run->turns,
                         .ticket = run->ticket,
                         .sink_terms = run->sink_terms,
                         .first_query_tiles = run->first_query_tiles,
                         .zeroed = run->zeroed,
                         .zeroed_bytes = run->zeroed_bytes,
                         .mask = run->mask,
                         .claims = run->claims};
}

uint32_t rg_ctas_for(const WorkList *list, const Lengths *lengths) {
    enum { SPARE_TILES = 64 };
    int64_t tiles = lengths->offsets ? rg_min(list->capacity, 2 * (int64_t)list->tiles + SPARE_TILES) : list->capacity;
    return (uint32_t)tiles * list->heads;
}

uint32_t rg_persistent_ctas(const rg_run *run, uint64_t tickets) {
    uint64_t most = (uint64_t)run->plan->device.multiprocessors;
    return (uint32_t)(tickets < most ? tickets : most);
}

WorkList rg_query_sections(const rg_run *run, int l2_divisor, int element_bytes) {
    const regard_problem *p = &run->call->problem;
    WorkList list = run->query_list;
    list.section_heads = (u32)(p->heads_q / p->heads_kv) >> run->tiling.gqa_shift;
    list.section_keys = (u32)(run->plan->device.l2_bytes / l2_divisor / (element_bytes * (p->dim_qk + p->dim_v)));
    return list;
}
