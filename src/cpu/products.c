#include "cpu/products.h"

#include "cpu/ahead.h"
#include "cpu/subnormals.h"

#define EIGHT_ONES 1, 1, 1, 1, 1, 1, 1, 1
const float rg_keep_all[RG_MAX_PANEL] = {EIGHT_ONES, EIGHT_ONES, EIGHT_ONES, EIGHT_ONES};

/* A panel's sum over keys waits for the next panel's softmax, since a matrix unit works beside the vector units. */
struct rg_backlog {
    rg_product product; /* of no rows, if none waits */
    float keep[RG_MAX_PANEL];
    float *weights; /* the half of paired_weights that was written last */
    rg_ahead ahead;
};

/* Of the pairs along a row. */
static ptrdiff_t pair_pitch(rg_row_shape shape) { return rg_pitch(shape.width / 2); }

/* In fp32. */
static float *row_of_key(const rg_operand *keys, int key) { return keys->rows + key % RG_KEY_TILE * keys->shape.pitch; }

/* ---- Memory ---- */

static rg_operand take_keys(const rg_job *job, rg_cpu_arena *arena, rg_row_shape shape, bool sums_over_keys) {
    int64_t floats = rg_min(RG_KEY_TILE, job->keys.tokens) * shape.pitch;
    if (job->bf16) floats = rg_max(floats, (RG_KEY_TILE + job->bf16->grain) * pair_pitch(shape));
    rg_operand keys = {.shape = shape, .rows = rg_cpu_take_rows(arena, 1, floats)};
    if (job->bf16 && sums_over_keys) keys.columns = rg_cpu_take_rows(arena, shape.width, RG_TILE_PAIRS);
    if (job->bf16) keys.has_subnormal = rg_cpu_take(arena, 1, sizeof(bool));
    return keys;
}

void rg_take_tile_scratch(const rg_job *job, rg_cpu_arena *arena, rg_tile_scratch *scratch) {
    bool forward = job->call->pass == RG_FORWARD;
    scratch->k = take_keys(job, arena, job->qk, !forward);
    scratch->v = take_keys(job, arena, job->v, forward);
    scratch->staging = rg_cpu_take_rows(arena, 2 * job->panel, rg_max(job->qk.pitch, job->v.pitch));
    rg_take_score_scratch(job, arena, &scratch->scores);
    scratch->paired_weights = rg_cpu_take_rows(arena, job->bf16 ? 2 * RG_TILE_PAIRS : 0, job->panel);
    scratch->backlog = rg_cpu_take(arena, job->bf16 != NULL, sizeof *scratch->backlog);
}

rg_operand rg_take_queries(const rg_job *job, rg_cpu_arena *arena, rg_row_shape shape, int rows) {
    rg_operand queries = {.shape = shape, .columns = rg_cpu_take_rows(arena, rows, shape.width)};
    if (job->call->pass == RG_BACKWARD) queries.rows = rg_cpu_take_rows(arena, rows, shape.pitch);
    if (job->bf16) queries.has_subnormal = rg_cpu_take(arena, 1, sizeof(bool));
    return queries;
}

/* ---- Loading ---- */

static void zero_rows(float *rows, ptrdiff_t pitch, int begin, int end) {
    if (begin < end) memset(rows + begin * pitch, 0, (size_t)((end - begin) * pitch) * sizeof(float));
}

static void pair_queries(const rg_job *job, const rg_rows *rows, int row, const rg_operand *to, float *staging) {
    int pairs = to->shape.width / 2, lanes = job->bf16->lanes;
    ptrdiff_t pitch = pair_pitch(to->shape);
    *to->has_subnormal |= job->bf16->copy_rows(rows, staging, pitch);
    rg_rows_to_columns(job, staging, rows->count, (rg_row_shape){pairs, pairs, pitch},
                       to->columns + (ptrdiff_t)row * pairs);
    for (int pair = 0; to->rows && pair < job->panel / 2; pair++) {
        const float *first = staging + (pair + pair / lanes * lanes) * pitch;
        job->bf16->pair_rows(first, first + lanes * pitch, to->shape.width,
                             to->rows + (row / 2 + pair) * to->shape.pitch);
    }
}

void rg_load_queries(const rg_job *job, const rg_block *block, const regard_tensor *tensor, const rg_operand *to,
                     const rg_tile_scratch *scratch) {
    rg_row_shape shape = to->shape;
    if (block->paired) *to->has_subnormal = false;
    for (int row = 0; row < block->rows; row += job->panel) {
        rg_addresses room;
        rg_rows rows = rg_query_rows(block, tensor, shape.dim, row, job->panel, &room);
        if (block->paired) {
            pair_queries(job, &rows, row, to, scratch->staging);
            continue;
        }
        float *floats = to->rows ? to->rows + row * shape.pitch : scratch->staging;
        job->path->load_rows(&rows, floats, shape.pitch);
        rg_rows_to_columns(job, floats, rows.count, shape, to->columns + (ptrdiff_t)row * shape.width);
    }
}

/* The places of some keys of one tile. */
static Range places_of(int first_key, int keys) {
    return (Range){first_key % RG_KEY_TILE, first_key % RG_KEY_TILE + keys};
}

/* The pairs that a sum over these places reads. */
static Range pairs_of(const rg_job *job, Range places) {
    int grain = job->bf16->grain;
    return (Range){(places.begin & -grain) / 2, ((places.end + grain - 1) & -grain) / 2};
}

static void pair_keys(const rg_job *job, const rg_rows *rows, Range places, const rg_operand *to, float *staging) {
    rg_row_shape shape = to->shape;
    ptrdiff_t pitch = pair_pitch(shape);
    *to->has_subnormal = job->bf16->copy_rows(rows, to->rows + places.begin * pitch, pitch);
    if (!to->columns) return;
    Range pairs = pairs_of(job, places);
    zero_rows(to->rows, pitch, 2 * pairs.begin, places.begin);
    zero_rows(to->rows, pitch, places.end, 2 * pairs.end);
    for (int pair = pairs.begin; pair < pairs.end; pair++) {
        const float *first = to->rows + 2 * pitch * pair;
        job->bf16->pair_rows(first, first + pitch, shape.width, staging + (pair - pairs.begin) * shape.pitch);
    }
    job->path->transpose(staging, shape.pitch, pairs.end - pairs.begin, shape.width, to->columns + pairs.begin,
                         RG_TILE_PAIRS);
}

static void load_keys(const rg_job *job, const rg_block *block, const regard_tensor *tensor, Range tile,
                      const rg_operand *to, float *staging) {
    const rg_sequence *sequence = &block->sequence;
    rg_addresses room;
    rg_rows rows = rg_key_rows(job, sequence, block->kv_head, tensor, to->shape.dim, tile, sequence->kv.length, &room);
    if (block->paired) {
        pair_keys(job, &rows, places_of(tile.begin, rows.count), to, staging);
    } else {
        job->path->load_rows(&rows, row_of_key(to, tile.begin), to->shape.pitch);
    }
}

void rg_load_tile(const rg_job *job, const rg_block *block, Range tile, const rg_tile_scratch *scratch) {
    load_keys(job, block, &job->problem->k, tile, &scratch->k, scratch->staging);
    load_keys(job, block, &job->problem->v, tile, &scratch->v, scratch->staging);
    if (!block->paired) return;
    scratch->backlog->product.rows = 0;
    scratch->backlog->weights = scratch->paired_weights;
    rg_look_ahead(job, block, tile, &scratch->backlog->ahead);
}

/* ---- Sums along the head dim ---- */

static void multiply_pairs(const rg_job *job, const rg_product *product, bool a_has_subnormal, bool b_has_subnormal) {
    job->bf16->multiply(product);
    if (a_has_subnormal) rg_add_subnormals_of_a(product, job->panel);
    if (b_has_subnormal) rg_add_subnormals_of_b(product, job->panel);
}

void rg_multiply_keys(const rg_job *job, const rg_block *block, int row, const rg_scores *out, const rg_operand *keys,
                      const rg_operand *queries, float factor) {
    enum { PIECE = 128 }; /* one longer sum rounds too much for fp32 inputs */
    rg_row_shape shape = keys->shape;
    rg_product product = {.c = out->values,
                          .c_pitch = out->pitch,
                          .a_depth_step = 1,
                          .b_pitch = job->panel,
                          .rows = out->keys,
                          .factor = factor};
    if (block->paired) {
        product.a_row_step = pair_pitch(shape);
        product.a = keys->rows + out->first_key % RG_KEY_TILE * product.a_row_step;
        product.b = queries->columns + (ptrdiff_t)row * (shape.width / 2);
        product.depth = ((shape.dim + job->bf16->grain - 1) & -job->bf16->grain) / 2;
        multiply_pairs(job, &product, *keys->has_subnormal, *queries->has_subnormal);
        return;
    }
    product.a_row_step = shape.pitch;
    for (int first = 0; first < shape.dim; first += PIECE) {
        product.a = row_of_key(keys, out->first_key) + first;
        product.b = queries->columns + (ptrdiff_t)row * shape.width + (ptrdiff_t)first * job->panel;
        product.depth = min_int(shape.dim - first, PIECE);
        product.adds = first > 0;
        job->path->multiply(&product);
    }
}

/* ---- Weights ---- */

/* Hands out the half of paired_weights that the waiting product does not read, with zeros around the scores' keys. */
static rg_paired_scores paired_scores(const rg_job *job, const rg_scores *scores, const rg_tile_scratch *scratch) {
    rg_backlog *backlog = scratch->backlog;
    rg_request_ahead(&backlog->ahead);
    bool second = backlog->weights == scratch->paired_weights;
    backlog->weights = scratch->paired_weights + (second ? RG_TILE_PAIRS * job->panel : 0);
    Range places = places_of(scores->first_key, scores->keys), pairs = pairs_of(job, places);
    zero_rows(backlog->weights, job->panel, pairs.begin, places.begin / 2);
    zero_rows(backlog->weights, job->panel, (places.end + 1) / 2, pairs.end);
    return (rg_paired_scores){.by_keys = backlog->weights, .beside = backlog->product.rows ? &backlog->product : NULL};
}

void rg_softmax(const rg_job *job, const rg_block *block, const rg_scores *scores, const float *dropout, float *max,
                float *sum, float *keep, const rg_tile_scratch *scratch) {
    if (!block->paired) {
        job->path->softmax(scores, dropout, max, sum, keep);
        return;
    }
    rg_paired_scores out = paired_scores(job, scores, scratch);
    job->bf16->softmax(scores, dropout, max, sum, keep, &out);
    scratch->backlog->product.rows = 0;
}

void rg_differentiate(const rg_job *job, const rg_block *block, const rg_scores *scores,
                      const rg_score_gradients *gradients, float *weights, float *d_scores, ptrdiff_t pitch,
                      const rg_tile_scratch *scratch) {
    if (!block->paired) {
        job->path->differentiate(scores, gradients);
        return;
    }
    rg_paired_scores out = paired_scores(job, scores, scratch);
    out.weights = weights;
    out.d_scores = d_scores;
    out.pitch = pitch;
    job->bf16->differentiate(scores, gradients, &out);
    scratch->backlog->product.rows = 0;
}

/* ---- Sums across tokens ---- */

void rg_add_weighted_keys(const rg_job *job, const rg_block *block, const rg_scores *weights, const rg_operand *keys,
                          float *columns, const float *keep, const rg_tile_scratch *scratch) {
    if (!block->paired) {
        job->path->multiply(&(rg_product){.c = columns,
                                          .c_pitch = job->panel,
                                          .a = row_of_key(keys, weights->first_key),
                                          .a_row_step = 1,
                                          .a_depth_step = keys->shape.pitch,
                                          .b = weights->values,
                                          .b_pitch = weights->pitch,
                                          .rows = keys->shape.dim,
                                          .depth = weights->keys,
                                          .keep = keep});
        return;
    }
    rg_backlog *backlog = scratch->backlog;
    Range pairs = pairs_of(job, places_of(weights->first_key, weights->keys));
    memcpy(backlog->keep, keep, sizeof backlog->keep);
    backlog->product = (rg_product){.c = columns,
                                    .c_pitch = job->panel,
                                    .a = keys->columns + pairs.begin,
                                    .a_row_step = RG_TILE_PAIRS,
                                    .a_depth_step = 1,
                                    .b = backlog->weights + (ptrdiff_t)pairs.begin * job->panel,
                                    .b_pitch = job->panel,
                                    .rows = keys->shape.dim,
                                    .depth = pairs.end - pairs.begin,
                                    .keep = backlog->keep};
    if (!*keys->has_subnormal) return;
    multiply_pairs(job, &backlog->product, true, false);
    backlog->product.rows = 0;
}

void rg_finish_tile(const rg_job *job, const rg_block *block, const rg_tile_scratch *scratch) {
    if (block->paired && scratch->backlog->product.rows) job->bf16->multiply(&scratch->backlog->product);
}

void rg_add_weighted_queries(const rg_job *job, const rg_block *block, rg_key_strip strip, Range rows,
                             const rg_operand *queries) {
    rg_row_shape shape = queries->shape;
    if (block->paired && rows.end <= rows.begin) return;
    if (block->paired) rows = (Range){(rows.begin & -job->panel) / 2, ((rows.end + job->panel - 1) & -job->panel) / 2};
    rg_product product = {.c_pitch = strip.sum_pitch,
                          .a = strip.weights + rows.begin,
                          .a_row_step = strip.weight_pitch,
                          .a_depth_step = 1,
                          .b_pitch = shape.pitch,
                          .rows = strip.keys,
                          .depth = rows.end - rows.begin,
                          .keep = rg_keep_all};
    for (int column = 0; column < shape.width; column += job->panel) {
        product.c = strip.sums + column;
        product.b = queries->rows + rows.begin * shape.pitch + column;
        if (block->paired) {
            multiply_pairs(job, &product, false, *queries->has_subnormal);
        } else {
            job->path->multiply(&product);
        }
    }
}
