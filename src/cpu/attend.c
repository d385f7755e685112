#include "cpu/attend.h"

#include "cpu/walk.h"

/* Keys are taken in runs, whose results are added in double. The products for a few queries add a strip at a time. */
enum { MANY_RUN = RG_MOST_ADDITIONS * RG_KEY_TILE, FEW_RUN = RG_MOST_ADDITIONS * RG_PREFETCH_ROWS };
enum { TOTAL_MAX, TOTAL_SUM, TOTAL_O };

ptrdiff_t rg_partial_floats(const rg_job *job, int rows) { return rows * (job->v.pitch + 2); }

rg_partial rg_partial_at(const rg_job *job, float *memory, int rows) {
    float *max = memory + rows * job->v.pitch;
    return (rg_partial){memory, max, max + rows};
}

int rg_forward_capacity(const rg_job *job, int limit) { return max_int(rg_block_capacity(job, limit), RG_FEW_ROWS); }

void rg_take_attend_scratch(const rg_job *job, rg_cpu_arena *arena, rg_attend_scratch *scratch) {
    int rows = rg_forward_capacity(job, RG_MAX_BLOCK);
    rg_take_tile_scratch(job, arena, &scratch->tile);
    scratch->q = rg_take_queries(job, arena, job->qk, rg_block_capacity(job, RG_MAX_BLOCK));
    scratch->q_rows = rg_cpu_take_rows(arena, RG_FEW_ROWS, job->qk.pitch);
    scratch->o = rg_cpu_take_rows(arena, rows, job->v.width);
    scratch->scores = rg_cpu_take_rows(arena, RG_KEY_TILE, RG_FEW_PITCH);
    int long_rows = job->keys.tokens > MANY_RUN ? rows : job->keys.tokens > FEW_RUN ? RG_FEW_ROWS : 0;
    scratch->totals = rg_cpu_take(arena, long_rows, ((size_t)job->v.dim + TOTAL_O) * sizeof(double));
}

static void zero(float *values, int64_t rows, ptrdiff_t pitch) {
    memset(values, 0, (size_t)(rows * pitch) * sizeof(float));
}

/* ---- Many queries: lanes are queries ---- */

static void attend_panel(const rg_job *job, const rg_block *block, int row, Range tile,
                         const rg_attend_scratch *scratch, rg_partial out) {
    Range keys = rg_panel_keys(job, block, row, tile, &scratch->tile.scores);
    if (keys.end <= keys.begin) return;
    rg_scores scores = rg_panel_scores(job, block, row, keys, scratch->scores, job->panel);
    rg_multiply_keys(job, block, row, &scores, &scratch->tile.k, &scratch->q, block->scale);
    const float *dropout = rg_adjust_scores(job, block, row, &scores, &scratch->tile.scores);
    float keep[RG_MAX_PANEL] = {0};
    rg_softmax(job, block, &scores, dropout, out.max + row, out.sum + row, keep, &scratch->tile);
    rg_add_weighted_keys(job, block, &scores, &scratch->tile.v, scratch->o + (ptrdiff_t)row * job->v.width, keep,
                         &scratch->tile);
}

static void attend_many(const rg_job *job, const rg_block *block, Range keys, const rg_attend_scratch *scratch,
                        rg_partial out) {
    rg_load_queries(job, block, &job->problem->q, &scratch->q, &scratch->tile);
    zero(scratch->o, rg_round_up(block->rows, job->panel), job->v.width);
    for (Range tile = rg_next_tile(job, block, keys.begin, keys); tile.begin < keys.end;
         tile = rg_next_tile(job, block, tile.end, keys)) {
        rg_load_tile(job, block, tile, &scratch->tile);
        for (int row = 0; row < block->rows; row += job->panel) attend_panel(job, block, row, tile, scratch, out);
        rg_finish_tile(job, block, &scratch->tile);
    }
    rg_columns_to_rows(job, scratch->o, block->rows, job->v, out.o);
}

/* ---- A few queries: lanes run along the head dim ---- */

enum { STREAMS = 8 };

static bool is_readable(const regard_tensor *tensor, rg_row_shape shape) {
    return tensor->dim_stride == 1 && shape.dim == shape.width;
}

int rg_block_heads(const rg_job *job, const rg_sequence *sequence, int limit) {
    const regard_tensor *k = &job->problem->k, *v = &job->problem->v;
    if (!rg_has_few_queries(job, sequence) || !is_readable(k, job->qk) || !is_readable(v, job->v)) return 1;
    if (k->head_stride >= (int64_t)RG_KEY_TILE * job->qk.dim) return 1; /* each head is a long run already */
    if (job->problem->mask.flags & REGARD_MASK_BY_HEAD) return 1;       /* each takes only its own tiles */
    int heads = min_int(limit, RG_FEW_ROWS / max_int(sequence->q.length * job->group, 1));
    while (job->heads_kv % heads) heads--;
    return heads;
}

typedef struct {
    rg_addresses rows;
    char *ahead[RG_KEY_TILE];
} few_room;

/* A strip of several heads is long, so the next one is requested. One head's next tile is requested from several places
 * in turn, since the processor follows a few streams faster than one. */
static int key_ahead(const rg_block *block, int key) {
    if (block->kv_heads > 1) return key + RG_PREFETCH_ROWS;
    return RG_KEY_TILE + key % STREAMS * (RG_KEY_TILE / STREAMS) + key / STREAMS;
}

/* Points the product at a tile of the keys up to `end`. Rows that it cannot read in place are moved to `buffer`. */
static void aim(const rg_job *job, const rg_block *block, const regard_tensor *tensor, rg_row_shape shape, Range tile,
                int end, float *buffer, few_room *room, rg_few_product *product) {
    Range reach = {tile.begin, min_int(tile.end + RG_KEY_TILE, end)};
    rg_rows rows = rg_key_rows(job, &block->sequence, block->kv_head, tensor, shape.dim, reach, reach.end, &room->rows);
    char **address = room->rows.address;
    for (int key = 0; key < RG_KEY_TILE; key++)
        room->ahead[key] = address[min_int(key_ahead(block, key), rows.count - 1)];
    rows.count = tile.end - tile.begin;
    if (!is_readable(tensor, shape)) {
        job->path->load_rows(&rows, buffer, shape.pitch);
        for (int key = 0; key < RG_KEY_TILE; key++)
            room->ahead[key] = address[key] = (char *)(buffer + min_int(key, rows.count - 1) * shape.pitch);
        rows = (rg_rows){address, rows.count, shape.width, REGARD_F32, 1};
    }
    product->keys = rows;
    product->ahead = room->ahead;
    product->head_stride = tensor->head_stride;
}

static void scores_to_weights(const rg_job *job, const rg_block *block, Range tile, const rg_attend_scratch *scratch,
                              rg_partial out) {
    float keep[RG_FEW_ROWS];
    for (int row = 0; row < block->rows; row += job->panel) {
        if (rg_has_mask(job)) rg_shown_keys(job, block, row, tile, scratch->tile.scores.shown);
        rg_scores scores = rg_panel_scores(job, block, row, tile, scratch->scores + row, RG_FEW_PITCH);
        const float *dropout = rg_adjust_scores(job, block, row, &scores, &scratch->tile.scores);
        job->path->softmax(&scores, dropout, out.max + row, out.sum + row, keep + row);
    }
    for (int row = 0; row < block->rows; row++) {
        float *o = out.o + row * job->v.pitch;
        if (keep[row] != 1) job->path->blend(o, 0, o, keep[row], job->v.width);
    }
}

/* Keys up to `end` are requested ahead. */
static void attend_few(const rg_job *job, const rg_block *block, Range keys, int end, const rg_attend_scratch *scratch,
                       rg_partial out) {
    zero(out.o, block->rows, job->v.pitch);
    few_room room;
    rg_rows q = rg_query_rows(block, &job->problem->q, job->qk.dim, 0, block->rows, &room.rows);
    job->path->load_rows(&q, scratch->q_rows, job->qk.pitch);
    float scales[RG_FEW_ROWS];
    for (int head = 0; head < block->kv_heads; head++)
        scales[head] = rg_score_scale(job, &block->sequence, block->kv_head + head);

    rg_few_product scoring = {.scores = scratch->scores,
                              .rows = scratch->q_rows,
                              .pitch = job->qk.pitch,
                              .heads = block->kv_heads,
                              .queries = block->rows / block->kv_heads,
                              .scales = scales};
    rg_few_product weighing = scoring;
    weighing.rows = out.o;
    weighing.pitch = job->v.pitch;
    for (Range tile = rg_next_tile(job, block, keys.begin, keys); tile.begin < keys.end;
         tile = rg_next_tile(job, block, tile.end, keys)) {
        aim(job, block, &job->problem->k, job->qk, tile, end, scratch->tile.k.rows, &room, &scoring);
        job->path->score_few(&scoring);
        scores_to_weights(job, block, tile, scratch, out);
        aim(job, block, &job->problem->v, job->v, tile, end, scratch->tile.v.rows, &room, &weighing);
        job->path->weigh_few(&weighing);
    }
}

/* ---- Runs of keys ---- */

static void attend_run(const rg_job *job, const rg_block *block, Range keys, int end, const rg_attend_scratch *scratch,
                       rg_partial out) {
    for (int64_t row = rg_round_up(block->rows, job->panel) - 1; row >= 0; row--) {
        out.max[row] = LOWEST_FLOAT;
        out.sum[row] = 0;
    }
    keys.end = max_int(keys.end, keys.begin);
    if (rg_has_few_queries(job, &block->sequence)) {
        attend_few(job, block, keys, end, scratch, out);
    } else {
        attend_many(job, block, keys, scratch, out);
    }
}

static double *total_of(const rg_job *job, const rg_attend_scratch *scratch, int row) {
    return scratch->totals + row * ((ptrdiff_t)job->v.dim + TOTAL_O);
}

/* A run of which the row sees nothing changes none of its bits. */
static void add_run(const rg_job *job, rg_partial run, int row, double *total) {
    const float *o = run.o + row * job->v.pitch;
    double max = rg_larger((float)total[TOTAL_MAX], run.max[row]);
    double kept = exp(total[TOTAL_MAX] - max), added = exp(run.max[row] - max);
    total[TOTAL_MAX] = max;
    total[TOTAL_SUM] = total[TOTAL_SUM] * kept + run.sum[row] * added;
    for (int d = 0; d < job->v.dim; d++) total[TOTAL_O + d] = total[TOTAL_O + d] * kept + o[d] * added;
}

static void attend_runs(const rg_job *job, const rg_block *block, Range keys, Range run,
                        const rg_attend_scratch *scratch, rg_partial out) {
    for (int row = 0; row < block->rows; row++) {
        double *total = total_of(job, scratch, row);
        total[TOTAL_MAX] = LOWEST_FLOAT;
        for (int i = TOTAL_SUM; i < TOTAL_O + job->v.dim; i++) total[i] = 0;
    }
    for (; run.begin < keys.end; run = (Range){run.end, run.end + (run.end - run.begin)}) {
        Range own = rg_overlap(run, keys);
        if (rg_next_tile(job, block, own.begin, own).begin >= own.end) continue;
        attend_run(job, block, own, keys.end, scratch, out);
        for (int row = 0; row < block->rows; row++) add_run(job, out, row, total_of(job, scratch, row));
    }
    for (int row = 0; row < block->rows; row++) {
        const double *total = total_of(job, scratch, row);
        out.max[row] = (float)total[TOTAL_MAX];
        out.sum[row] = (float)total[TOTAL_SUM];
        for (int d = 0; d < job->v.dim; d++) out.o[row * job->v.pitch + d] = (float)total[TOTAL_O + d];
    }
}

/* Whether there are runs, and where they start, depends on the sequence alone, as `keys` does for a few queries. */
void rg_attend(const rg_job *job, const rg_block *block, Range keys, const rg_attend_scratch *scratch, rg_partial out) {
    bool few = rg_has_few_queries(job, &block->sequence);
    int length = few ? FEW_RUN : MANY_RUN, step = few ? RG_KEY_TILE : MANY_RUN, first = keys.begin / step * step;
    if (few)
        zero(scratch->scores, clamp_int(keys.end - keys.begin, 0, RG_KEY_TILE), RG_FEW_PITCH); /* for unused lanes */
    if (rg_keys_of_a_query(&block->sequence) <= length || (few && keys.end <= first + length)) {
        attend_run(job, block, keys, keys.end, scratch, out);
    } else {
        attend_runs(job, block, keys, (Range){first, first + length}, scratch, out);
    }
}

/* ---- From partial results to outputs ---- */

void rg_merge(const rg_job *job, int rows, rg_partial into, rg_partial from) {
    for (int row = 0; row < rows; row++) {
        float max = rg_larger(into.max[row], from.max[row]);
        float kept = expf(into.max[row] - max), added = expf(from.max[row] - max);
        into.max[row] = max;
        into.sum[row] = into.sum[row] * kept + from.sum[row] * added;
        job->path->blend(into.o + row * job->v.pitch, kept, from.o + row * job->v.pitch, added, job->v.width);
    }
}

/* Stores the row's lse and largest logit, and returns what turns its weights into probabilities. */
static float normalise(const rg_job *job, const rg_block *block, int row, float max, float sum) {
    float share = 1;
    if (job->call->max_logit.dtype)
        *(float *)rg_query_address(block, &job->call->max_logit, row) = sum == 0                    ? -INFINITY
                                                                        : isnan(sum) && !isinf(max) ? NAN
                                                                                                    : max;
    if (job->problem->sinks) {
        float sink = job->problem->sinks[block->head[row]], peak = rg_larger(max, sink);
        share = expf(max - peak);
        sum = sum * share + expf(sink - peak);
        max = peak;
    }
    if (job->call->lse.dtype) *(float *)rg_query_address(block, &job->call->lse, row) = max + logf(sum);
    return sum == 0 ? 0 : share / sum;
}

static float largest_magnitude(const float *values, int count) {
    float largest = 0;
    for (int i = 0; i < count; i++) largest = rg_larger(largest, fabsf(values[i]));
    return largest;
}

float rg_finish(const rg_job *job, const rg_block *block, rg_partial partial) {
    float factors[RG_MAX_BLOCK], amax = 0;
    for (int row = 0; row < block->rows; row++) {
        float v_descale = rg_head_value(job->problem->v_descale, block->sequence.index, block->head[row] / job->group);
        factors[row] = v_descale * normalise(job, block, row, partial.max[row], partial.sum[row]);
        if (job->call->out_amax)
            amax = rg_larger(amax, fabsf(factors[row]) * largest_magnitude(partial.o + row * job->v.pitch, job->v.dim));
        if (job->call->out_scale) factors[row] *= *job->call->out_scale;
        if (!rg_saturates_f16(job->call)) continue;
        float *values = partial.o + row * job->v.pitch;
        for (int64_t d = 0; d < job->v.dim; d++) values[d] = saturate_f16(values[d] * factors[row]);
        factors[row] = 1;
    }
    rg_addresses room;
    rg_rows o = rg_query_rows(block, &job->call->o, job->v.dim, 0, block->rows, &room);
    job->path->store_rows(&o, partial.o, job->v.pitch, factors);
    return amax;
}
