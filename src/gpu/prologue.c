#include "gpu/prologue.h"

#include "gpu/schedule.h"
#include "problem/dtype.h"
#include "problem/error.h"
#include "problem/integers.h"

/* ---- Families ---- */

static bool ograd_block(const int *values, rg_block *block) {
    *block = (rg_block){OGRAD_THREADS(values[1]), 0};
    return true;
}

static bool sum_sinks_block(const int *values, rg_block *block) {
    (void)values;
    *block = (rg_block){SUM_SINKS_THREADS, SUM_SINKS_SHARED};
    return true;
}

static const rg_choice tile_rows[] = {{32, "m32"}, {64, "m64"}, {128, "m128"}, {0, NULL}};
static const rg_choice strided[] = {{0, ""}, {1, "strided"}, {0, NULL}};
static const rg_choice any_scores[] = {{SCORE_ANY, ""}, {0, NULL}};
static const rg_axis ograd_axes[] = {
    {"IN_DTYPE", rg_dtype_choices}, {"TILE_ROWS", tile_rows}, {"STRIDED", strided}, {"SCORES", any_scores}};

const rg_family rg_ograd_family = {"gpu", "ograd_dot_o", "score/ograd_dot_o.cu", "regard_ograd_dot_o", 80,
                                   0,     ograd_axes,    RG_COUNT(ograd_axes),   ograd_block};
const rg_family rg_sum_sinks_family = {"gpu", "sum_sinks", "score/sum_sinks.cu", "regard_sum_sinks", 80, 0,
                                       NULL,  0,           sum_sinks_block};

/* ---- Plans ---- */

enum { SCHEDULE, OGRAD, SUM_SINKS, STEPS };

/* A step that is not needed has no family. */
static void choose(const rg_facts *facts, rg_tiling tiling, rg_variant variants[STEPS]) {
    bool backward = facts->pass == RG_BACKWARD;
    bool schedules = facts->features & (RG_PADDED | RG_PACKED) || rg_is_fp8(facts->q_dtype);
    variants[SCHEDULE] = (rg_variant){schedules ? &rg_schedule_family : NULL, {0}};
    variants[OGRAD] = (rg_variant){backward ? &rg_ograd_family : NULL,
                                   {facts->q_dtype, tiling.query_rows, facts->layout_class == RG_STRIDED, SCORE_ANY}};
    variants[SUM_SINKS] = (rg_variant){facts->features & RG_D_SINKS ? &rg_sum_sinks_family : NULL, {0}};
}

void rg_prologue_name(const rg_facts *facts, rg_tiling tiling, char *names, size_t capacity) {
    rg_variant variants[STEPS];
    choose(facts, tiling, variants);
    for (int i = 0; i < STEPS; i++)
        if (variants[i].family) rg_variant_append_name(&variants[i], names, capacity);
}

regard_status rg_prologue_load(const rg_facts *facts, const rg_device *device, rg_tiling tiling,
                               rg_prologue *prologue) {
    rg_variant variants[STEPS];
    rg_kernel *kernels[STEPS] = {&prologue->schedule, &prologue->ograd, &prologue->sum_sinks};
    *prologue = (rg_prologue){.tiling = tiling, .overlap = device->target >= 90};
    choose(facts, tiling, variants);
    for (int i = 0; i < STEPS; i++)
        if (variants[i].family) RG_TRY(rg_variant_load(&variants[i], facts->device_index, kernels[i]));
    return REGARD_OK;
}

/* ---- Workspace ---- */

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

void rg_work_lay_out(const rg_prologue *prologue, const rg_call *call, rg_arena *arena, rg_work *work) {
    const regard_problem *p = &call->problem;
    int rows = prologue->tiling.query_rows;
    *work = (rg_work){.query_list = lay_out_list(p, false, rows, arena)};
    work->query_list.heads >>= prologue->tiling.gqa_shift;
    if (rg_has_lengths(p) || call->pass == RG_BACKWARD) work->ticket = rg_arena_take(arena, 1, sizeof(u32));
    if (rg_has_lengths(p)) work->first_query_tiles = rg_arena_take(arena, (uint64_t)p->batch, sizeof(u32));
    if (call->pass == RG_FORWARD) return;

    work->key_list = lay_out_list(p, true, prologue->tiling.key_rows, arena);
    work->key_list.query_tiles = work->query_list.tiles;
    work->stats_tiles = (uint64_t)work->query_list.capacity * work->query_list.heads;
    work->stats = rg_arena_take(arena, work->stats_tiles, STATS_BYTES((size_t)rows));
    work->entries = (uint64_t)((p->cu_seqlens_q ? 1 : p->batch) * p->seq_q) * (uint64_t)p->heads_q;
    work->excess = rg_arena_take(arena, work->entries, sizeof(float));
    work->turns = rg_arena_take(arena, work->stats_tiles, sizeof(u32));
    if (p->sinks) work->sink_terms = rg_arena_take(arena, work->stats_tiles, (size_t)rows / 16 * sizeof(float));
}

/* ---- Runs ---- */

uint32_t rg_blocks_for(const WorkList *list, const Lengths *lengths) {
    enum { SPARE_TILES = 64 };
    int64_t tiles = lengths->offsets ? rg_min(list->capacity, 2 * (int64_t)list->tiles + SPARE_TILES) : list->capacity;
    return (uint32_t)tiles * list->heads;
}

static OgradParams ograd_params(const Call *c, const rg_work *work) {
    OgradParams params = {*c,           work->query_list,  work->stats,      work->excess,
                          work->turns,  work->ticket,      work->sink_terms, work->first_query_tiles,
                          work->zeroed, work->zeroed_bytes};
    params.list.section_heads = (u32)c->heads_q; /* the heads of a token are usually adjacent in memory */
    return params;
}

regard_status rg_prologue_run(const rg_prologue *prologue, const rg_call *call, const Call *gpu_call,
                              const rg_work *work) {
    RG_TRY(rg_check_tile_count((uint64_t)work->query_list.capacity * work->query_list.heads, gpu_call));
    RG_TRY(rg_check_tile_count((uint64_t)work->key_list.capacity * work->key_list.heads, gpu_call));
    bool schedules = call->pass == RG_FORWARD ? work->ticket || call->out_amax : rg_has_lengths(&call->problem);
    if (schedules) RG_TRY(rg_schedule_run(&prologue->schedule, call, gpu_call, work));
    if (call->pass == RG_FORWARD) return REGARD_OK;

    OgradParams params = ograd_params(gpu_call, work);
    uint32_t blocks = work->stats_tiles ? rg_blocks_for(&work->query_list, &gpu_call->queries) : 1;
    return rg_kernel_launch(&prologue->ograd, blocks, schedules && prologue->overlap, call->run.stream, &params);
}

regard_status rg_finish_sinks(const rg_prologue *prologue, const rg_call *call, const Call *gpu_call,
                              const rg_work *work) {
    if (!call->d_sinks) return REGARD_OK;
    OgradParams params = ograd_params(gpu_call, work);
    return rg_kernel_launch(&prologue->sum_sinks, (uint32_t)gpu_call->heads_q, false, call->run.stream, &params);
}
