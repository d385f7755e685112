/* dBias and dSink. Both are sums across sequences or heads, which the main pass gives to different workers. Here an
 * item owns a piece of the output and computes all its terms again, in a fixed order. */
#include "cpu/gradients.h"

/* An axis of dBias, in steps of a sequence, a head, a block of queries or a tile of keys. */
typedef struct {
    int size, step;
    bool summed;
} axis;

enum { KEYS, QUERIES, HEADS, BATCH, AXES };

typedef struct {
    const rg_job *job;
    const rg_gradient_scratch *scratch;
    axis axes[AXES];
} extra_pass;

static int pieces(axis along) { return along.summed ? 1 : divide_up(along.size, along.step); }

static void add_tile_terms(const rg_job *job, const rg_block *block, Range tile, const rg_gradient_scratch *scratch) {
    rg_load_tile(job, block, tile, &scratch->tile);
    for (int first = 0; first < block->rows; first += job->panel) {
        Range keys = rg_differentiate_panel(job, block, first, tile, scratch, true);
        int end = min_int(first + job->panel, block->rows);
        for (int key = keys.begin; key < keys.end; key++) {
            const float *terms = scratch->d_scores + (ptrdiff_t)(key - tile.begin) * RG_SCORE_PITCH;
            double *sums = scratch->d_bias + (ptrdiff_t)(key % RG_KEY_TILE) * RG_BACKWARD_BLOCK;
            for (int row = first; row < end; row++) sums[row] += terms[row];
        }
    }
}

static void add_head_terms(const rg_job *job, const rg_sequence *sequence, int head, const Range ranges[AXES],
                           const rg_gradient_scratch *scratch) {
    int end = min_int(ranges[QUERIES].end, sequence->q.length);
    for (int token = ranges[QUERIES].begin; token < end; token += RG_BACKWARD_BLOCK) {
        rg_block block;
        rg_make_block(job, sequence, head, 1, token, RG_BACKWARD_BLOCK, &block);
        Range keys = rg_overlap(ranges[KEYS], rg_visible_keys(&block, 0, block.rows));
        if (keys.end > keys.begin) rg_load_block(job, &block, scratch);
        for (Range tile = rg_tile_from(keys.begin, keys); tile.begin < keys.end; tile = rg_tile_from(tile.end, keys))
            add_tile_terms(job, &block, tile, scratch);
    }
}

/* The sums are a tile by a block, into which a summed axis has been folded. That axis is finished here. */
static void store_piece(const extra_pass *pass, const Range ranges[AXES], double *sums) {
    const regard_tensor *d_bias = &pass->job->call->d_bias;
    bool sum_keys = pass->axes[KEYS].summed, sum_queries = pass->axes[QUERIES].summed;
    int keys = sum_keys ? 1 : ranges[KEYS].end - ranges[KEYS].begin;
    int rows = sum_queries ? 1 : ranges[QUERIES].end - ranges[QUERIES].begin;
    for (int i = RG_BACKWARD_BLOCK; sum_keys && i < RG_KEY_TILE * RG_BACKWARD_BLOCK; i++)
        sums[i % RG_BACKWARD_BLOCK] += sums[i];
    for (int i = 0; sum_queries && i < keys * RG_BACKWARD_BLOCK; i++)
        if (i % RG_BACKWARD_BLOCK) sums[i - i % RG_BACKWARD_BLOCK] += sums[i];
    for (int row = 0; row < rows; row++) {
        char *to = rg_address(d_bias, ranges[BATCH].begin, ranges[QUERIES].begin + row, ranges[HEADS].begin);
        for (int key = 0; key < keys; key++)
            rg_store(to, d_bias->dtype, (ranges[KEYS].begin + key) * d_bias->dim_stride,
                     sums[key * RG_BACKWARD_BLOCK + row]);
    }
}

static void bias_item(void *context, int worker, int64_t item) {
    const extra_pass *pass = context;
    const rg_gradient_scratch *scratch = &pass->scratch[worker];
    Range ranges[AXES];
    for (int i = 0; i < AXES; i++) {
        axis along = pass->axes[i];
        int begin = (int)(item % pieces(along)) * along.step;
        ranges[i] = (Range){begin, along.summed ? along.size : min_int(begin + along.step, along.size)};
        item /= pieces(along);
    }
    memset(scratch->d_bias, 0, sizeof(double) * RG_KEY_TILE * RG_BACKWARD_BLOCK);
    for (int b = ranges[BATCH].begin; b < ranges[BATCH].end; b++) {
        rg_sequence sequence = rg_sequence_at(pass->job, b);
        for (int head = ranges[HEADS].begin; head < ranges[HEADS].end; head++)
            add_head_terms(pass->job, &sequence, head, ranges, scratch);
    }
    store_piece(pass, ranges, scratch->d_bias);
}

void rg_bias_gradient(const rg_job *job, const rg_gradient_scratch *scratch) {
    const regard_tensor *d_bias = &job->call->d_bias;
    if (!d_bias->data) return;
    extra_pass pass = {job,
                       scratch,
                       {
                           [KEYS] = {job->keys.tokens, RG_KEY_TILE, d_bias->dim_stride == 0},
                           [QUERIES] = {job->queries.tokens, RG_BACKWARD_BLOCK, d_bias->token_stride == 0},
                           [HEADS] = {(int)job->problem->heads_q, 1, d_bias->head_stride == 0},
                           [BATCH] = {job->batch, 1, d_bias->batch_stride == 0},
                       }};
    int64_t items = 1;
    for (int i = 0; i < AXES; i++) items *= pieces(pass.axes[i]);
    rg_for_each(job, items, bias_item, &pass);
}

static void sink_item(void *context, int worker, int64_t head) {
    const extra_pass *pass = context;
    const rg_job *job = pass->job;
    const rg_gradient_scratch *scratch = &pass->scratch[worker];
    double sink = job->problem->sinks[head], sum = 0;
    for (int b = 0; b < job->batch; b++) {
        rg_sequence sequence = rg_sequence_at(job, b);
        for (int token = 0; token < sequence.q.length; token += RG_BACKWARD_BLOCK) {
            rg_block block;
            rg_make_block(job, &sequence, (int)head, 1, token, RG_BACKWARD_BLOCK, &block);
            rg_load_statistics(job, &block, scratch);
            for (int row = 0; row < block.rows; row++) {
                double weight = sink > scratch->top[row] ? 1 : exp(sink - scratch->top[row]);
                sum -= weight * scratch->share[row] * scratch->delta[row];
            }
        }
    }
    job->call->d_sinks[head] = (float)sum;
}

void rg_sink_gradient(const rg_job *job, const rg_gradient_scratch *scratch) {
    extra_pass pass = {.job = job, .scratch = scratch};
    if (job->call->d_sinks) rg_for_each(job, job->problem->heads_q, sink_item, &pass);
}
