/* A row's dS adds up to its dLSE, less its sink's part. What it adds up to beyond that is the error of delta.
 * math/delta.h says which rows are worth the walk. */
#include "cpu/deltas.h"

#include "cpu/walk.h"
#include "math/delta.h"

static void load_row(const rg_job *job, const rg_block *block, const regard_tensor *tensor, int row, float *to) {
    rg_addresses room;
    rg_rows one = rg_query_rows(block, tensor, job->v.dim, row, 1, &room);
    job->path->load_rows(&one, to, job->v.pitch);
}

/* Of the terms of a row's delta. */
static float sum_of_squares(const rg_job *job, const rg_block *block, int row, float *staging) {
    float *o = staging, *d_o = staging + job->v.pitch;
    load_row(job, block, &job->call->o, row, o);
    load_row(job, block, &job->call->d_o, row, d_o);
    for (int i = 0; i < job->v.width; i++) o[i] *= d_o[i];
    return job->path->dot(o, o, job->v.width);
}

/* ---- The walk ---- */

typedef struct {
    double weights[RG_BACKWARD_BLOCK], gradients[RG_BACKWARD_BLOCK];
} row_sums;

/* Dropout goes into dP here, so that the weights are left as they were before it. */
static void add_panel(const rg_job *job, const rg_block *block, int row, Range tile, const rg_gradient_scratch *scratch,
                      row_sums *sums) {
    Range keys = rg_panel_keys(job, block, row, tile, &scratch->tile.scores);
    if (keys.end <= keys.begin) return;
    rg_scores scores = rg_panel_scores(job, block, row, keys, scratch->weights, RG_SCORE_PITCH);
    rg_scores d_scores = rg_panel_scores(job, block, row, keys, scratch->d_scores, RG_SCORE_PITCH);
    rg_multiply_keys(job, block, row, &d_scores, &scratch->tile.v, &scratch->d_o, 1);
    const float *dropout = rg_score_panel(job, block, row, &scores, scratch);
    for (ptrdiff_t key = 0; dropout && key < scores.keys; key++)
        for (int i = 0; i < scores.queries; i++)
            d_scores.values[key * RG_SCORE_PITCH + i] *= dropout[key * job->panel + i];
    job->path->differentiate(&scores, &(rg_score_gradients){.d_scores = d_scores.values,
                                                            .top = scratch->top + row,
                                                            .share = scratch->share + row,
                                                            .delta = scratch->delta + row});
    for (ptrdiff_t key = 0; key < scores.keys; key++) {
        for (int i = 0; i < scores.queries; i++) {
            sums->weights[row + i] += scores.values[key * RG_SCORE_PITCH + i];
            sums->gradients[row + i] += d_scores.values[key * RG_SCORE_PITCH + i];
        }
    }
}

static void find_errors(const rg_job *job, const rg_block *block, const rg_gradient_scratch *scratch, float *errors) {
    const rg_call *call = job->call;
    row_sums sums = {0};
    Range keys = rg_visible_keys(block, 0, block->rows);
    for (Range tile = rg_next_tile(job, block, keys.begin, keys); tile.begin < keys.end;
         tile = rg_next_tile(job, block, tile.end, keys)) {
        rg_load_tile(job, block, tile, &scratch->tile);
        for (int row = 0; row < block->rows; row += job->panel) add_panel(job, block, row, tile, scratch, &sums);
    }
    for (int row = 0; row < block->rows; row++) {
        double sink = job->problem->sinks ? rg_sink_weight(job, block, row, scratch) : 0;
        double whole = sums.weights[row] + sink, gradients = sums.gradients[row] - sink * scratch->delta[row];
        double d_lse = call->d_lse.dtype ? *(const float *)rg_query_address(block, &call->d_lse, row) : 0;
        float error = (float)(gradients / whole - d_lse),
              squares = sum_of_squares(job, block, row, scratch->tile.staging);
        bool is_whole = is_whole_row((float)whole, scratch->top[row]);
        errors[row] = is_whole && is_rounding(error, squares, call->o.dtype) ? error : 0;
    }
}

void rg_correct_deltas(const rg_job *job, const rg_block *block, const rg_gradient_scratch *scratch) {
    float errors[RG_BACKWARD_BLOCK];
    find_errors(job, block, scratch, errors);
    for (int row = 0; row < block->rows; row++) scratch->delta[row] += errors[row];
}

/* ---- Which blocks need it ---- */

static bool is_empty(const rg_job *job, const rg_block *block, int row) {
    return isinf(*(const float *)rg_query_address(block, &job->call->lse, row));
}

/* It compares the first and the last of each 16 rows that see a key. A lone row counts as alike. */
static bool has_alike_rows(const rg_job *job, const rg_block *block, float *staging) {
    float *one = staging, *other = staging + job->v.pitch;
    for (int row = 0; row < block->rows; row += 16) {
        int first = row, last = min_int(row + 16, block->rows) - 1;
        while (first < last && is_empty(job, block, first)) first++;
        while (first < last && is_empty(job, block, last)) last--;
        load_row(job, block, &job->call->o, first, one);
        load_row(job, block, &job->call->o, last, other);
        float sum = 0;
        for (int i = 0; i < job->v.dim; i++) sum += likeness(one[i], other[i]);
        if (sum > 0) return true;
    }
    return false;
}

static float mean_key(const rg_job *job, const rg_block *block, Range keys, int sample, float *staging) {
    const rg_sequence *sequence = &block->sequence;
    int diagonal =
        block->token[0] + (job->problem->flags & REGARD_TOP_LEFT ? 0 : sequence->kv.length - sequence->q.length);
    float *mean = staging, *key = staging + job->qk.pitch, largest = 0;
    memset(mean, 0, (size_t)job->qk.width * sizeof(float));
    for (int i = 0; i < SAMPLE_KEYS; i++) {
        rg_addresses room;
        int at = sampled_key(sample, i, keys, diagonal);
        rg_rows one = rg_key_rows(job, sequence, block->kv_head, &job->problem->k, job->qk.dim, (Range){at, at + 1},
                                  at + 1, &room);
        job->path->load_rows(&one, key, job->qk.pitch);
        job->path->blend(mean, 1, key, 1.0f / SAMPLE_KEYS, job->qk.width);
    }
    for (int i = 0; i < job->qk.dim; i++) largest = fmaxf(largest, fabsf(mean[i]));
    return largest;
}

static bool needs_walk(const rg_job *job, const rg_block *block, float *staging) {
    Range keys = rg_visible_keys(block, 0, block->rows);
    if (keys.end <= keys.begin || !has_alike_rows(job, block, staging)) return false;
    float squares = 0, mean = 0;
    for (int row = 0; row < block->rows; row++) squares = fmaxf(squares, sum_of_squares(job, block, row, staging));
    for (int sample = 0; sample < DELTA_SAMPLES; sample++)
        mean = fmaxf(mean, mean_key(job, block, keys, sample, staging));
    return rounding_shows(block->scale, squares, mean);
}

static void search_block(const rg_job *job, const rg_block *block, const rg_gradient_scratch *scratch) {
    for (int row = 0; row < block->rows; row++) scratch->corrections[rg_row_index(job, block, row)] = 0;
    if (!needs_walk(job, block, scratch->tile.staging)) return;
    float errors[RG_BACKWARD_BLOCK];
    rg_load_block(job, block, scratch);
    find_errors(job, block, scratch, errors);
    for (int row = 0; row < block->rows; row++) scratch->corrections[rg_row_index(job, block, row)] = errors[row];
}

void rg_find_corrections(const rg_job *job, const rg_gradient_scratch *scratch, int64_t *first_item) {
    if (rg_has_corrections(job)) rg_visit_blocks(job, scratch, first_item, NULL, search_block);
}
