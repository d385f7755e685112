/* Deals out the backward. A unit is one KV head of one sequence, with all the query heads that read it.
 *
 * The order of every sum is fixed: dQ takes its key tiles first to last, and dK and dV take their query blocks last to
 * first. Three schedules keep that order, so they give the same bits:
 *
 *   - whole: a worker takes a unit. It needs the least memory traffic, and enough units to keep the workers even.
 *   - diagonal: a unit's scores are cut into square cells, and round r runs those whose key index minus query index is
 *     r. They share no query and no key, so they need no lock, and no score is computed twice.
 *   - split: dQ and dK with dV are separate items, each of some rows or some keys. Every score is computed twice, but
 * no item follows another, so it serves when the workers far outnumber the units and the rounds would be thin. */
#include "cpu/backward_schedule.h"
#include "cpu/carry.h"
#include "cpu/deltas.h"
#include "cpu/normalisers.h"
#include "cpu/padding.h"
#include "cpu/passes.h"
#include "cpu/score_gradients.h"
#include "cpu/touch.h"

_Static_assert(RG_BACKWARD_BLOCK % RG_KEY_TILE == 0, "a square cell must hold whole blocks and whole tiles");

typedef struct {
    const rg_job *job;
    rg_gradient_scratch *scratch;
    int64_t *first_item;          /* for whole units, the order of the sequences */
    float *key_sums, *query_sums; /* query_sums, rows of job->qk.pitch, carry dQ from one round to the next */
    int64_t key_sum_rows;
    double *array_sums;
    rg_schedule schedule;
    int round; /* of the diagonal schedule */
} backward;

/* Rows of every token and head; a count that overflows is too large for any arena. */
static int64_t all_rows(const rg_job *job, const Lengths *lengths, int64_t heads) {
    int64_t rows;
    return __builtin_mul_overflow(rg_all_tokens(job, lengths), heads, &rows) ? INT64_MAX : rows;
}

static backward lay_out(const rg_job *job, rg_cpu_arena *arena) {
    backward pass = {.job = job, .key_sum_rows = all_rows(job, &job->keys, job->heads_kv)};
    int64_t query_rows = all_rows(job, &job->queries, job->problem->heads_q), query_sum_rows = query_rows;
    if (!rg_may_use_diagonals(job)) {
        pass.key_sum_rows = rg_min(pass.key_sum_rows, (int64_t)job->slots * job->keys.tokens);
        query_sum_rows = 0;
    }
    pass.scratch = rg_cpu_take(arena, job->slots, sizeof *pass.scratch);
    pass.first_item = rg_cpu_take(arena, job->batch + 1, sizeof(int64_t));
    rg_normaliser *normalisers = rg_cpu_take(arena, query_rows, sizeof *normalisers);
    float *corrections = rg_cpu_take(arena, rg_has_corrections(job) ? query_rows : 0, sizeof(float));
    for (int slot = 0; slot < job->workers; slot++) {
        rg_gradient_scratch scratch = {.normalisers = normalisers, .corrections = corrections};
        rg_take_gradient_scratch(job, arena, &scratch);
        if (pass.scratch) pass.scratch[slot] = scratch;
    }
    pass.key_sums = rg_cpu_take_rows(arena, pass.key_sum_rows, rg_key_sums_pitch(job));
    pass.query_sums = rg_cpu_take_rows(arena, query_sum_rows, job->qk.pitch);
    pass.array_sums = rg_take_array_sums(job, arena);
    return pass;
}

/* ---- One unit ---- */

typedef struct {
    rg_sequence sequence;
    int kv_head;
    int64_t rows; /* of queries */
} unit;

static unit unit_at(const rg_job *job, int sequence, int64_t kv_head) {
    unit part = {rg_sequence_at(job, sequence), (int)kv_head, 0};
    part.rows = (int64_t)part.sequence.q.length * job->group;
    return part;
}

/* Where a unit's tokens start, when those of all units lie one after another. */
static int64_t place(const rg_job *job, const unit *part, const Lengths *lengths, Span span) {
    int64_t before = rg_tokens_before(lengths, part->sequence.index, span);
    return before * job->heads_kv + (int64_t)part->kv_head * span.length;
}

static rg_key_sums key_sums_of(const backward *pass, const unit *part) {
    const rg_job *job = pass->job;
    int64_t row = place(job, part, &job->keys, part->sequence.kv);
    return (rg_key_sums){pass->key_sums + row * rg_key_sums_pitch(job), part->sequence.kv.length};
}

static float *query_sums_of(const backward *pass, const unit *part, int64_t row) {
    const rg_job *job = pass->job;
    return pass->query_sums + (place(job, part, &job->queries, part->sequence.q) * job->group + row) * job->qk.pitch;
}

/* The first row of the last block before `end`. */
static int64_t last_block(const rg_job *job, int64_t end) {
    return rg_round_up(end, rg_backward_rows(job)) - rg_backward_rows(job);
}

static void make_block(const rg_job *job, const unit *part, int64_t row, rg_block *block) {
    rg_make_block(job, &part->sequence, part->kv_head * job->group, job->group, row, rg_backward_rows(job), block);
}

static size_t bytes_of(int64_t rows, ptrdiff_t pitch) { return (size_t)(rows * pitch) * sizeof(float); }

static void store_scaled(const rg_job *job, const rg_rows *rows, float *from, ptrdiff_t pitch, double factor,
                         bool carried) {
    if (carried) rg_take_back_carries(rows, from, pitch);
    float factors[RG_MAX_BLOCK];
    for (int row = 0; row < rows->count; row++) factors[row] = (float)factor;
    job->path->store_rows(rows, from, pitch, factors);
}

static void clear_dq_carries(const rg_job *job, const rg_block *block) {
    if (!rg_carries_dq(job, &block->sequence)) return;
    rg_addresses room;
    rg_rows dq = rg_query_rows(block, &job->call->dq, job->qk.dim, 0, block->rows, &room);
    rg_clear_carries(&dq);
}

static void store_dq(const rg_job *job, const rg_block *block, float *sums) {
    rg_addresses room;
    rg_rows dq = rg_query_rows(block, &job->call->dq, job->qk.dim, 0, block->rows, &room);
    store_scaled(job, &dq, sums, job->qk.pitch, job->problem->scale, rg_carries_dq(job, &block->sequence));
}

static void clear_dk_dv(const rg_job *job, const unit *part, Range keys, rg_key_sums sums) {
    for (Range tile = rg_tile_from(keys.begin, keys); tile.begin < keys.end; tile = rg_tile_from(tile.end, keys)) {
        memset(rg_sums_of_key(job, sums, tile.begin), 0, bytes_of(tile.end - tile.begin, rg_key_sums_pitch(job)));
        if (!rg_carries_dk_dv(job, &part->sequence)) continue;
        rg_addresses room;
        rg_rows dk =
            rg_key_rows(job, &part->sequence, part->kv_head, &job->call->dk, job->qk.dim, tile, tile.end, &room);
        rg_clear_carries(&dk);
        rg_rows dv =
            rg_key_rows(job, &part->sequence, part->kv_head, &job->call->dv, job->v.dim, tile, tile.end, &room);
        rg_clear_carries(&dv);
    }
}

static void store_dk_dv(const rg_job *job, const unit *part, Range keys, rg_key_sums key_sums) {
    ptrdiff_t pitch = rg_key_sums_pitch(job);
    bool carried = rg_carries_dk_dv(job, &part->sequence);
    for (Range tile = rg_tile_from(keys.begin, keys); tile.begin < keys.end; tile = rg_tile_from(tile.end, keys)) {
        float *sums = rg_sums_of_key(job, key_sums, tile.begin);
        rg_addresses room;
        rg_rows dk =
            rg_key_rows(job, &part->sequence, part->kv_head, &job->call->dk, job->qk.dim, tile, keys.end, &room);
        store_scaled(job, &dk, sums, pitch, job->problem->scale, carried);
        rg_rows dv =
            rg_key_rows(job, &part->sequence, part->kv_head, &job->call->dv, job->v.dim, tile, keys.end, &room);
        store_scaled(job, &dv, sums + job->qk.width, pitch, 1, carried);
    }
}

/* Memory that the worker has used before is in its cache, and costs no page faults. So its units share their rows. */
static float *working_rows(const backward *pass, const unit *part, int worker) {
    int64_t each = pass->schedule.longest_kv;
    if (pass->job->workers * each > pass->key_sum_rows) return key_sums_of(pass, part).rows;
    return pass->key_sums + worker * each * rg_key_sums_pitch(pass->job);
}

/* Against all of its keys, which completes its dQ. */
static void run_block(const rg_job *job, const rg_block *block, const rg_gradient_scratch *scratch, rg_key_sums sums,
                      rg_wanted wanted) {
    rg_load_block(job, block, scratch);
    memset(scratch->dq, 0, bytes_of(rg_round_up(block->rows, job->panel), job->qk.width));
    clear_dq_carries(job, block);
    rg_add_gradients(job, block, rg_visible_keys(block, 0, block->rows), scratch, sums, wanted);
    rg_columns_to_rows(job, scratch->dq, block->rows, job->qk, scratch->q.rows);
    store_dq(job, block, scratch->q.rows);
}

/* ---- The whole schedule ---- */

/* Under a window a unit's keys share their rows: no block sees more than the band's width and its own tokens. */
static rg_key_sums working_sums(const backward *pass, const unit *part, int worker) {
    int64_t seen =
        rg_max((int64_t)part->sequence.band.end - part->sequence.band.first, 0) + rg_backward_rows(pass->job);
    int ring = (int)rg_min(rg_round_up(seen, RG_KEY_TILE), part->sequence.kv.length);
    return (rg_key_sums){working_rows(pass, part, worker), ring};
}

/* The keys of `held` have sums, and those after it are stored. Moves it back to `wanted`; keys in between get zeros. */
static void hold_keys(const rg_job *job, const unit *part, rg_key_sums sums, Range *held, Range wanted) {
    store_dk_dv(job, part, (Range){max_int(held->begin, wanted.end), held->end}, sums);
    Range unseen = {wanted.end, held->begin};
    for (Range tile = rg_tile_from(unseen.begin, unseen); tile.begin < unseen.end;
         tile = rg_tile_from(tile.end, unseen)) {
        clear_dk_dv(job, part, tile, sums);
        store_dk_dv(job, part, tile, sums);
    }
    clear_dk_dv(job, part, (Range){wanted.begin, min_int(wanted.end, held->begin)}, sums);
    *held = wanted;
}

static void run_unit(void *context, int worker, int64_t item) {
    const backward *pass = context;
    const rg_job *job = pass->job;
    const rg_gradient_scratch *scratch = &pass->scratch[worker];
    unit part = unit_at(job, (int)pass->first_item[item / job->heads_kv], item % job->heads_kv);
    rg_key_sums sums = working_sums(pass, &part, worker);
    Range held = {part.sequence.kv.length, part.sequence.kv.length};
    for (int64_t row = last_block(job, part.rows); row >= 0; row -= rg_backward_rows(job)) {
        rg_block block;
        make_block(job, &part, row, &block);
        Range keys = rg_visible_keys(&block, 0, block.rows);
        if (keys.begin < keys.end) hold_keys(job, &part, sums, &held, keys);
        run_block(job, &block, scratch, sums, RG_DQ_DK_DV);
    }
    hold_keys(job, &part, sums, &held, (Range){0, 0});
}

static void run_whole(backward *pass) {
    rg_order_sequences(pass->job, pass->first_item);
    rg_for_each(pass->job, (int64_t)pass->job->batch * pass->job->heads_kv, run_unit, pass);
}

/* ---- The diagonal schedule ---- */

/* The query indices of a sequence's cells in this round. */
static Range cells_in_round(const backward *pass, const rg_sequence *sequence) {
    int64_t offset = (int64_t)pass->round * pass->schedule.cell;
    if (offset + pass->schedule.cell <= sequence->band.first || offset - pass->schedule.cell + 1 >= sequence->band.end)
        return (Range){0, 0};
    int begin = max_int(-pass->round, 0);
    int end = min_int(divide_up(sequence->q.length, pass->schedule.cell),
                      divide_up(sequence->kv.length, pass->schedule.cell) - pass->round);
    return (Range){begin, max_int(begin, end)};
}

/* Clearing and storing go by stripes, each of a cell's queries and the keys of the same numbers. */
static Range stripes(const backward *pass, const rg_sequence *sequence) {
    return (Range){0, divide_up(max_int(sequence->q.length, sequence->kv.length), pass->schedule.cell)};
}

typedef Range (*cell_list)(const backward *pass, const rg_sequence *sequence);

typedef struct {
    unit part;
    int64_t first_row, end_row;
    Range keys;
} cell;

static cell find_cell(const backward *pass, int64_t item, cell_list list, int key_shift) {
    const rg_job *job = pass->job;
    int sequence = rg_find_item(job, pass->first_item, &item);
    cell found = {.part = unit_at(job, sequence, item % job->heads_kv)};
    int index = list(pass, &found.part.sequence).begin + (int)(item / job->heads_kv);
    int64_t rows = (int64_t)pass->schedule.cell * job->group;
    found.first_row = rg_min(index * rows, found.part.rows);
    found.end_row = rg_min(found.first_row + rows, found.part.rows);
    found.keys.begin = min_int((index + key_shift) * pass->schedule.cell, found.part.sequence.kv.length);
    found.keys.end = min_int(found.keys.begin + pass->schedule.cell, found.part.sequence.kv.length);
    return found;
}

static void clear_stripe(void *context, int worker, int64_t item) {
    (void)worker;
    const backward *pass = context;
    cell at = find_cell(pass, item, stripes, 0);
    memset(query_sums_of(pass, &at.part, at.first_row), 0, bytes_of(at.end_row - at.first_row, pass->job->qk.pitch));
    for (int64_t row = at.first_row; row < at.end_row; row += rg_backward_rows(pass->job)) {
        rg_block block;
        make_block(pass->job, &at.part, row, &block);
        clear_dq_carries(pass->job, &block);
    }
    clear_dk_dv(pass->job, &at.part, at.keys, key_sums_of(pass, &at.part));
}

static void run_cell(void *context, int worker, int64_t item) {
    const backward *pass = context;
    const rg_job *job = pass->job;
    const rg_gradient_scratch *scratch = &pass->scratch[worker];
    cell at = find_cell(pass, item, cells_in_round, pass->round);
    for (int64_t row = last_block(job, at.end_row); row >= at.first_row; row -= rg_backward_rows(job)) {
        rg_block block;
        make_block(job, &at.part, row, &block);
        Range keys = rg_overlap(at.keys, rg_visible_keys(&block, 0, block.rows));
        if (!rg_has_work(job, &block, keys)) continue;
        /* By way of q's rows, which have room for whole panels. */
        float *sums = query_sums_of(pass, &at.part, row);
        memcpy(scratch->q.rows, sums, bytes_of(block.rows, job->qk.pitch));
        rg_rows_to_columns(job, scratch->q.rows, block.rows, job->qk, scratch->dq);
        rg_load_block(job, &block, scratch);
        rg_add_gradients(job, &block, keys, scratch, key_sums_of(pass, &at.part), RG_DQ_DK_DV);
        rg_columns_to_rows(job, scratch->dq, block.rows, job->qk, scratch->q.rows);
        memcpy(sums, scratch->q.rows, bytes_of(block.rows, job->qk.pitch));
    }
}

static void store_stripe(void *context, int worker, int64_t item) {
    (void)worker;
    const backward *pass = context;
    cell at = find_cell(pass, item, stripes, 0);
    for (int64_t row = at.first_row; row < at.end_row; row += rg_backward_rows(pass->job)) {
        rg_block block;
        make_block(pass->job, &at.part, row, &block);
        store_dq(pass->job, &block, query_sums_of(pass, &at.part, row));
    }
    store_dk_dv(pass->job, &at.part, at.keys, key_sums_of(pass, &at.part));
}

static void for_each_cell(backward *pass, cell_list list, rg_work work) {
    const rg_job *job = pass->job;
    pass->first_item[0] = 0;
    for (int b = 0; b < job->batch; b++) {
        rg_sequence sequence = rg_sequence_at(job, b);
        Range cells = list(pass, &sequence);
        pass->first_item[b + 1] = pass->first_item[b] + (int64_t)(cells.end - cells.begin) * job->heads_kv;
    }
    rg_for_each(job, pass->first_item[job->batch], work, pass);
}

static void run_diagonals(backward *pass) {
    for_each_cell(pass, stripes, clear_stripe);
    int end = divide_up(pass->schedule.longest_kv, pass->schedule.cell);
    for (pass->round = 1 - divide_up(pass->schedule.longest_q, pass->schedule.cell); pass->round < end; pass->round++)
        for_each_cell(pass, cells_in_round, run_cell);
    for_each_cell(pass, stripes, store_stripe);
}

/* ---- The split schedule ---- */

/* Carries come at the ends of a block's tiles, so a sequence that has any keeps its blocks whole. */
static int rows_of_an_item(const backward *pass, const rg_sequence *sequence) {
    return rg_carries_dq(pass->job, sequence) ? rg_backward_rows(pass->job) : pass->schedule.rows_each;
}

static void run_keys(const backward *pass, int worker, const unit *part, Range keys) {
    const rg_job *job = pass->job;
    rg_key_sums sums = {working_rows(pass, part, worker), part->sequence.kv.length};
    Range tokens = band_rows(part->sequence.band, keys.begin, keys.end);
    if (tokens.end <= tokens.begin) tokens = (Range){0, 0};
    clear_dk_dv(job, part, keys, sums);
    for (int64_t row = last_block(job, (int64_t)tokens.end * job->group);
         row + rg_backward_rows(job) > (int64_t)tokens.begin * job->group; row -= rg_backward_rows(job)) {
        rg_block block;
        make_block(job, part, row, &block);
        Range seen = rg_overlap(keys, rg_visible_keys(&block, 0, block.rows));
        if (!rg_has_work(job, &block, seen)) continue;
        rg_load_block(job, &block, &pass->scratch[worker]);
        rg_add_gradients(job, &block, seen, &pass->scratch[worker], sums, RG_DK_DV);
    }
    store_dk_dv(job, part, keys, sums);
}

/* A sequence's keys come first, and then its rows, last to first: under a causal mask each starts with its longest. */
static void run_part(void *context, int worker, int64_t item) {
    const backward *pass = context;
    const rg_job *job = pass->job;
    int sequence = rg_find_item(job, pass->first_item, &item);
    unit part = unit_at(job, sequence, item % job->heads_kv);
    int keys = part.sequence.kv.length, keys_each = pass->schedule.keys_each;
    int64_t index = item / job->heads_kv, key_items = divide_up(keys, keys_each);
    if (index < key_items) {
        run_keys(pass, worker, &part, (Range){(int)index * keys_each, min_int(((int)index + 1) * keys_each, keys)});
        return;
    }
    int rows_each = rows_of_an_item(pass, &part.sequence);
    int64_t row = rg_round_up(part.rows, rows_each) - (index - key_items + 1) * rows_each;
    rg_block block;
    rg_make_block(job, &part.sequence, part.kv_head * job->group, job->group, row, rows_each, &block);
    run_block(job, &block, &pass->scratch[worker], (rg_key_sums){NULL, 0}, RG_DQ);
}

static void run_split(backward *pass) {
    const rg_job *job = pass->job;
    pass->first_item[0] = 0;
    for (int b = 0; b < job->batch; b++) {
        unit part = unit_at(job, b, 0);
        int64_t items = divide_up(part.sequence.kv.length, pass->schedule.keys_each) +
                        rg_divide_up(part.rows, rows_of_an_item(pass, &part.sequence));
        pass->first_item[b + 1] = pass->first_item[b] + items * job->heads_kv;
    }
    rg_for_each(job, pass->first_item[job->batch], run_part, pass);
}

/* ---- The pass ---- */

size_t rg_cpu_backward_bytes(const rg_job *job) {
    rg_cpu_arena arena = rg_cpu_arena_at(job, NULL);
    lay_out(job, &arena);
    return rg_cpu_arena_bytes(&arena);
}

void rg_cpu_backward(const rg_job *job) {
    const rg_call *call = job->call;
    rg_cpu_arena arena = rg_cpu_arena_at(job, call->run.workspace);
    backward pass = lay_out(job, &arena);
    pass.schedule = rg_schedule_backward(job);
    rg_touch_outputs(job);
    rg_find_normalisers(job, pass.scratch, pass.first_item);
    rg_find_corrections(job, pass.scratch, pass.first_item);
    switch (pass.schedule.kind) {
    case RG_WHOLE: run_whole(&pass); break;
    case RG_DIAGONAL: run_diagonals(&pass); break;
    case RG_SPLIT: run_split(&pass); break;
    }
    rg_fill_padding(job, &call->dq, &job->queries, job->problem->heads_q, job->qk.dim, 0);
    rg_fill_padding(job, &call->dk, &job->keys, job->heads_kv, job->qk.dim, 0);
    rg_fill_padding(job, &call->dv, &job->keys, job->heads_kv, job->v.dim, 0);
    rg_bias_gradient(job, pass.scratch);
    rg_sink_gradient(job, pass.scratch);
    rg_slope_gradient(job, pass.scratch);
    rg_array_gradients(job, pass.scratch, pass.array_sums);
}
