#include "cpu/block.h"

void rg_take_score_scratch(const rg_job *job, rg_cpu_arena *arena, rg_score_scratch *scratch) {
    int nodes = rg_most_nodes(job->call);
    scratch->bias_rows = rg_cpu_take_rows(arena, job->problem->bias.dtype ? job->panel : 0, RG_KEY_TILE);
    scratch->bias = rg_cpu_take_rows(arena, job->problem->bias.dtype ? RG_KEY_TILE : 0, job->panel);
    scratch->cap_slopes = rg_cpu_take_rows(arena, job->problem->softcap != 0 || nodes ? RG_KEY_TILE : 0, job->panel);
    scratch->function_inputs = rg_cpu_take_rows(arena, job->call->wanted_arrays ? RG_KEY_TILE : 0, job->panel);
    scratch->strips = rg_cpu_take(arena, nodes, RG_STRIP_BYTES);
    scratch->dropout = rg_cpu_take_rows(arena, job->problem->dropout_p > 0 ? RG_KEY_TILE : 0, job->panel);
    scratch->shown = rg_cpu_take(arena, rg_has_mask(job), sizeof *scratch->shown);
}

int rg_block_capacity(const rg_job *job, int limit) {
    return (int)rg_round_up(rg_min((int64_t)job->queries.tokens * job->group, limit), job->panel);
}

float rg_score_scale(const rg_job *job, const rg_sequence *sequence, int kv_head) {
    const regard_problem *problem = job->problem;
    return (float)(problem->scale * rg_head_value(problem->q_descale, sequence->index, kv_head) *
                   rg_head_value(problem->k_descale, sequence->index, kv_head));
}

static void append_rows(const rg_job *job, int first_head, int heads, int64_t first_row, int count, rg_block *block) {
    int token = (int)(first_row / heads), head = (int)(first_row % heads), row = block->rows;
    block->rows += count;
    for (int padded = (int)rg_round_up(block->rows, job->panel); row < padded; row++) {
        block->token[row] = token;
        block->head[row] = first_head + head;
        if (row + 1 < block->rows && ++head == heads) {
            head = 0;
            token++;
        }
    }
}

void rg_make_block(const rg_job *job, const rg_sequence *sequence, int first_head, int heads, int64_t first_row,
                   int limit, rg_block *block) {
    block->sequence = *sequence;
    block->kv_head = first_head / job->group;
    block->kv_heads = 1;
    block->rows = 0;
    block->paired = job->bf16 && (job->call->pass == RG_BACKWARD || !rg_has_few_queries(job, sequence));
    block->scale = rg_score_scale(job, sequence, block->kv_head);
    int count = (int)rg_min((int64_t)sequence->q.length * heads - first_row, limit);
    append_rows(job, first_head, heads, first_row, count, block);
}

void rg_make_wide_block(const rg_job *job, const rg_sequence *sequence, int kv_head, int kv_heads, rg_block *block) {
    rg_make_block(job, sequence, kv_head * job->group, job->group, 0, RG_MAX_BLOCK, block);
    for (int each = block->rows; block->kv_heads < kv_heads; block->kv_heads++)
        append_rows(job, (kv_head + block->kv_heads) * job->group, job->group, 0, each, block);
}

/* ---- Rows ---- */

static rg_rows finish_rows(const regard_tensor *tensor, int dim, int count, int named, rg_addresses *room) {
    for (int i = named; i < count + RG_PREFETCH_ROWS; i++) room->address[i] = named ? room->address[named - 1] : NULL;
    return (rg_rows){room->address, count, dim, tensor->dtype, tensor->dim_stride};
}

rg_rows rg_query_rows(const rg_block *block, const regard_tensor *tensor, int dim, int row, int count,
                      rg_addresses *room) {
    int named = min_int(count + RG_PREFETCH_ROWS, block->rows - row);
    for (int i = 0; i < named; i++) room->address[i] = rg_query_address(block, tensor, row + i);
    return finish_rows(tensor, dim, min_int(count, named), named, room);
}

rg_rows rg_key_rows(const rg_job *job, const rg_sequence *sequence, int kv_head, const regard_tensor *tensor, int dim,
                    Range tile, int end, rg_addresses *room) {
    const regard_problem *problem = job->problem;
    int named = min_int(tile.end + RG_PREFETCH_ROWS, end) - tile.begin;
    int64_t step = tensor->token_stride * rg_dtype_bytes(tensor->dtype);
    for (int i = 0; i < named;) {
        int key = tile.begin + i, run = named - i;
        int64_t batch = sequence->index, token = sequence->kv.start + key;
        if (problem->page_table) {
            int page_size = (int)problem->page_size;
            batch = problem->page_table[sequence->index * problem->page_table_stride + key / page_size];
            token = key % page_size;
            run = min_int(run, page_size - (int)token);
        }
        char *first = rg_address(tensor, batch, token, kv_head);
        for (int j = 0; j < run; j++) room->address[i + j] = first + j * step;
        i += run;
    }
    return finish_rows(tensor, dim, tile.end - tile.begin, named, room);
}

/* ---- Columns ---- */

void rg_rows_to_columns(const rg_job *job, float *rows, int count, rg_row_shape shape, float *columns) {
    int panel = job->panel;
    memset(rows + count * shape.pitch, 0, (size_t)((rg_round_up(count, panel) - count) * shape.pitch) * sizeof(float));
    for (ptrdiff_t row = 0; row < count; row += panel)
        job->path->transpose(rows + row * shape.pitch, shape.pitch, panel, shape.width, columns + row * shape.width,
                             panel);
}

void rg_columns_to_rows(const rg_job *job, const float *columns, int count, rg_row_shape shape, float *rows) {
    int panel = job->panel;
    for (ptrdiff_t row = 0; row < count; row += panel)
        job->path->transpose(columns + row * shape.width, panel, shape.width, panel, rows + row * shape.pitch,
                             shape.pitch);
}

/* ---- Scores ---- */

rg_scores rg_panel_scores(const rg_job *job, const rg_block *block, int row, Range keys, float *values,
                          ptrdiff_t pitch) {
    int queries = min_int(job->panel, block->rows - row);
    return (rg_scores){values,           pitch, keys.begin, keys.end - keys.begin, queries, block->token + row,
                       block->head + row};
}

static void add_bias(const rg_job *job, const rg_block *block, int row, const rg_scores *scores,
                     const rg_score_scratch *scratch) {
    regard_tensor bias = job->problem->bias;
    bias.data = (char *)bias.data + scores->first_key * bias.dim_stride * rg_dtype_bytes(bias.dtype);
    rg_addresses room;
    rg_rows rows = rg_query_rows(block, &bias, scores->keys, row, scores->queries, &room);
    job->path->load_rows(&rows, scratch->bias_rows, RG_KEY_TILE);
    rg_row_shape shape = {scores->keys, (int)rg_round_up(scores->keys, 4), RG_KEY_TILE};
    rg_rows_to_columns(job, scratch->bias_rows, scores->queries, shape, scratch->bias);
    job->path->add_bias(scores, scratch->bias, bias.dtype == REGARD_BOOL);
}

static void add_alibi(const rg_job *job, const rg_sequence *sequence, const rg_scores *scores) {
    float slopes[RG_MAX_PANEL];
    for (int lane = 0; lane < job->panel; lane++)
        slopes[lane] = rg_head_value(job->problem->alibi_slopes, sequence->index, scores->head[lane]);
    job->path->add_alibi(scores, slopes, window_diagonal(job->window, sequence->q.length, sequence->kv.length));
}

/* A cap beyond these limits acts as they do, and its inverse would leave the range of a float. */
static float usable_cap(double cap) { return (float)fmin(fmax(fabs(cap), 1e-30), 1e30); }

const float *rg_adjust_scores(const rg_job *job, const rg_block *block, int row, const rg_scores *scores,
                              const rg_score_scratch *scratch) {
    const regard_problem *problem = job->problem;
    const rg_sequence *sequence = &block->sequence;
    if (problem->softcap != 0) job->path->softcap(scores, usable_cap(problem->softcap), scratch->cap_slopes);
    float *slopes = job->score && job->score->slope != RG_ONE_NODE ? scratch->cap_slopes : NULL;
    if (job->score) {
        float *inputs = job->call->wanted_arrays ? scratch->function_inputs : NULL;
        job->path->apply_function(scores, &(rg_function_run){job->score, scratch->strips, sequence->index, inputs,
                                                             slopes, problem->softcap != 0});
    }
    if (problem->bias.dtype) add_bias(job, block, row, scores, scratch);
    if (problem->alibi_slopes.data) add_alibi(job, sequence, scores);
    Range tokens = rg_tokens_of(block, row, scores->queries);
    if (!band_covers(sequence->band, tokens.begin, tokens.end - tokens.begin, scores->first_key, scores->keys))
        job->path->mask(scores, sequence->band);
    if (rg_has_mask(job) && scratch->shown->is_partial) job->path->keep_shown(scores, scratch->shown);
    if (slopes) job->path->hide_slopes(scores, slopes);
    if (problem->dropout_p == 0) return NULL;
    float kept = (float)(1 / (1 - problem->dropout_p));
    job->path->draw_dropout(scores, job->dropout, sequence->index, kept, scratch->dropout);
    return scratch->dropout + (ptrdiff_t)(scores->first_key % 16) * job->panel;
}
