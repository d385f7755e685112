/* A large lse has lost to rounding some or all of the log of its row's sum: at -1e9 it is just the top score. So such a
 * row's top and sum are found again, from the scores that the backward will compute. If they account for lse, they take
 * its place. If they fall short, lse came from a merge with keys that this call lacks, and is all there is to go by. */
#include "cpu/normalisers.h"

#include <float.h>

#include "cpu/walk.h"

/* The sum of exp(score - top) for each row of a block. */
typedef struct {
    float top[RG_BACKWARD_BLOCK];
    double sum[RG_BACKWARD_BLOCK];
} row_sums;

static bool has_large_lse(const rg_job *job, const rg_sequence *sequence) {
    const regard_tensor *lse = &job->call->lse;
    bool found = false;
    for (int64_t head = 0; sequence->q.length && head < job->problem->heads_q; head++) {
        const float *values = (const float *)rg_address(lse, sequence->index, sequence->q.start, head);
        for (int token = 0; token < sequence->q.length; token++)
            found |= rg_is_large(values[token * lse->token_stride]);
    }
    return found;
}

static void add_panel(const rg_job *job, const rg_block *block, int row, Range tile, const rg_gradient_scratch *scratch,
                      row_sums *sums) {
    Range keys = rg_panel_keys(job, block, row, tile, &scratch->tile.scores);
    if (keys.end <= keys.begin || !rg_any_large(scratch->top + row, job->panel)) return;
    rg_scores scores = rg_panel_scores(job, block, row, keys, scratch->weights, RG_SCORE_PITCH);
    rg_score_panel(job, block, row, &scores, scratch);
    float added[RG_MAX_PANEL] = {0}, keep[RG_MAX_PANEL];
    job->path->softmax(&scores, NULL, sums->top + row, added, keep);
    for (int i = 0; i < scores.queries; i++) sums->sum[row + i] = sums->sum[row + i] * keep[i] + added[i];
}

static void sum_rows(const rg_job *job, const rg_block *block, const rg_gradient_scratch *scratch, row_sums *sums) {
    const float *sinks = job->problem->sinks;
    for (int row = 0; row < RG_BACKWARD_BLOCK; row++) {
        float sink = sinks && row < block->rows ? sinks[block->head[row]] : -INFINITY;
        sums->top[row] = fmaxf(sink, LOWEST_FLOAT);
        sums->sum[row] = sink > -INFINITY;
    }
    rg_load_queries(job, block, &job->problem->q, &scratch->q, &scratch->tile);
    Range keys = rg_visible_keys(block, 0, block->rows);
    for (Range tile = rg_next_tile(job, block, keys.begin, keys); tile.begin < keys.end;
         tile = rg_next_tile(job, block, tile.end, keys)) {
        rg_load_tile(job, block, tile, &scratch->tile);
        for (int row = 0; row < block->rows; row += job->panel) add_panel(job, block, row, tile, scratch, sums);
    }
}

/* lse was rounded by up to half a unit in its last place. A quarter more covers the forward's sum and logarithm. */
static rg_normaliser choose(float lse, float top, double sum) {
    double unit = ldexp(FLT_EPSILON, ilogbf(lse));
    bool is_whole_row = ((double)top - lse) + log(sum) >= -0.75 * unit;
    return is_whole_row ? (rg_normaliser){top, (float)(1 / sum)} : (rg_normaliser){lse, 1};
}

static void search_block(const rg_job *job, const rg_block *block, const rg_gradient_scratch *scratch) {
    float *lse = scratch->top;
    for (int row = 0; row < rg_round_up(block->rows, job->panel); row++)
        lse[row] = *(const float *)rg_query_address(block, &job->call->lse, row);
    if (!rg_any_large(lse, block->rows)) return;
    row_sums sums;
    sum_rows(job, block, scratch, &sums);
    for (int row = 0; row < block->rows; row++)
        if (rg_is_large(lse[row]))
            scratch->normalisers[rg_row_index(job, block, row)] = choose(lse[row], sums.top[row], sums.sum[row]);
}

void rg_find_normalisers(const rg_job *job, const rg_gradient_scratch *scratch, int64_t *first_item) {
    rg_visit_blocks(job, scratch, first_item, has_large_lse, search_block);
}
