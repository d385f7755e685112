#include "gpu/run.h"

#include "problem/built_mask.h"
#include "problem/integers.h"

/* A capacity too large for tickets is refused by the run. */
static WorkList lay_out_list(const regard_problem *p, bool on_keys, int tile_size, rg_arena *arena) {
    int64_t tokens = on_keys ? p->seq_kv : p->seq_q, tiles = (tokens + tile_size - 1) / tile_size;
    int64_t capacity = p->batch * tiles, filled = p->batch < tokens ? p->batch : tokens;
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
    run.query_list = lay_out_list(p, false, rows, arena);
    run.query_list.heads >>= run.tiling.gqa_shift;
    if (rg_has_lengths(p) || call->pass == RG_BACKWARD) run.ticket = rg_arena_take(arena, 1, sizeof(u32));
    if (rg_has_lengths(p)) run.first_query_tiles = rg_arena_take(arena, (uint64_t)p->batch, sizeof(u32));
    if (call->pass == RG_FORWARD) return run;

    run.key_list = lay_out_list(p, true, plan->tiling.key_rows, arena);
    run.key_list.query_tiles = run.query_list.tiles;
    run.stats_tiles = rg_count_items(&run.query_list);
    run.stats = rg_arena_take(arena, run.stats_tiles, STATS_BYTES((size_t)rows));
    run.entries = (uint64_t)((p->cu_seqlens_q ? 1 : p->batch) * p->seq_q) * (uint64_t)p->heads_q;
    run.excess = rg_arena_take(arena, run.entries, sizeof(float));
    run.turns = rg_arena_take(arena, run.stats_tiles, sizeof(u32));
    if (p->sinks) run.sink_terms = rg_arena_take(arena, run.stats_tiles, (size_t)rows / 16 * sizeof(float));
    return run;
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
