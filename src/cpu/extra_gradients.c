/* dBias and dSink. Both are sums across sequences or heads, which the main pass gives to different workers. Here an
 * item owns a piece of the output and computes all its terms again, in a fixed order. */
#include "cpu/gradients.h"
#include "cpu/walk.h"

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
    Band reach; /* holds every sequence's band */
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

/* The piece's queries that see any of its keys. */
static Range seeing_queries(Band band, const Range ranges[AXES]) {
    if (ranges[KEYS].begin >= band.keys) return (Range){0, 0};
    return rg_overlap(ranges[QUERIES], band_rows(band, ranges[KEYS].begin, ranges[KEYS].end));
}

/* The blocks start where the piece's rows do, or whole blocks later, so a query has one place in the sums. */
static void add_head_terms(const rg_job *job, const rg_sequence *sequence, int head, Range queries, Range piece_keys,
                           const rg_gradient_scratch *scratch) {
    bool skips = rg_has_mask(job) && piece_keys.end - piece_keys.begin <= RG_KEY_TILE;
    for (int token = 0; queries.begin < queries.end; queries.begin = token + RG_BACKWARD_BLOCK) {
        if (skips) queries.begin = rg_next_seeing_query(job, sequence->index, head, piece_keys.begin, queries);
        if (queries.begin == queries.end) return;
        token = queries.begin / RG_BACKWARD_BLOCK * RG_BACKWARD_BLOCK;
        rg_block block;
        rg_make_block(job, sequence, head, 1, token, min_int(queries.end - token, RG_BACKWARD_BLOCK), &block);
        Range keys = rg_overlap(piece_keys, rg_visible_keys(&block, 0, block.rows));
        Range tile = rg_next_tile(job, &block, keys.begin, keys);
        if (tile.begin < keys.end) rg_load_block(job, &block, scratch);
        for (; tile.begin < keys.end; tile = rg_next_tile(job, &block, tile.end, keys))
            add_tile_terms(job, &block, tile, scratch);
    }
}

static void add_piece_terms(const extra_pass *pass, const Range ranges[AXES], const rg_gradient_scratch *scratch) {
    Range seen = seeing_queries(pass->reach, ranges);
    for (int b = ranges[BATCH].begin; seen.begin < seen.end && b < ranges[BATCH].end; b++) {
        rg_sequence sequence = rg_sequence_at(pass->job, b);
        Range queries = seeing_queries(sequence.band, ranges);
        for (int head = ranges[HEADS].begin; queries.begin < queries.end && head < ranges[HEADS].end; head++)
            add_head_terms(pass->job, &sequence, head, queries, ranges[KEYS], scratch);
    }
}

/* How much of a tile or a block the sums can use. Never 0, since an empty sum is stored too. */
static int extent(axis along) { return clamp_int(along.size, 1, along.step); }

/* The sums are a tile by a block, into which a summed axis has been folded. That axis is finished here. */
static void store_piece(const extra_pass *pass, const Range ranges[AXES], double *sums) {
    const regard_tensor *d_bias = &pass->job->call->d_bias;
    bool sum_keys = pass->axes[KEYS].summed, sum_queries = pass->axes[QUERIES].summed;
    int keys = sum_keys ? 1 : ranges[KEYS].end - ranges[KEYS].begin;
    int rows = sum_queries ? 1 : ranges[QUERIES].end - ranges[QUERIES].begin;
    int used_keys = extent(pass->axes[KEYS]), used_rows = extent(pass->axes[QUERIES]);
    for (ptrdiff_t key = 1; sum_keys && key < used_keys; key++)
        for (int row = 0; row < used_rows; row++) sums[row] += sums[key * RG_BACKWARD_BLOCK + row];
    for (ptrdiff_t key = 0; sum_queries && key < keys; key++)
        for (int row = 1; row < used_rows; row++) sums[key * RG_BACKWARD_BLOCK] += sums[key * RG_BACKWARD_BLOCK + row];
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
    for (ptrdiff_t key = 0; key < extent(pass->axes[KEYS]); key++)
        memset(scratch->d_bias + key * RG_BACKWARD_BLOCK, 0, (size_t)extent(pass->axes[QUERIES]) * sizeof(double));
    add_piece_terms(pass, ranges, scratch);
    store_piece(pass, ranges, scratch->d_bias);
}

static Band enclosing_band(const rg_job *job) {
    Band all = {0, 0, BAND_UNBOUNDED, -BAND_UNBOUNDED};
    for (int b = 0; b < job->batch; b++) {
        Band one = rg_sequence_at(job, b).band;
        all = (Band){max_int(all.rows, one.rows), max_int(all.keys, one.keys), min_int(all.first, one.first),
                     max_int(all.end, one.end)};
    }
    return all;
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
                       },
                       enclosing_band(job)};
    int64_t items = 1;
    for (int i = 0; i < AXES; i++) items *= pieces(pass.axes[i]);
    rg_for_each(job, items, bias_item, &pass);
}

static void sink_item(void *context, int worker, int64_t head) {
    const extra_pass *pass = context;
    const rg_job *job = pass->job;
    const rg_gradient_scratch *scratch = &pass->scratch[worker];
    double sum = 0;
    for (int b = 0; b < job->batch; b++) {
        rg_sequence sequence = rg_sequence_at(job, b);
        for (int token = 0; token < sequence.q.length; token += RG_BACKWARD_BLOCK) {
            rg_block block;
            rg_make_block(job, &sequence, (int)head, 1, token, RG_BACKWARD_BLOCK, &block);
            rg_load_statistics(job, &block, scratch);
            for (int row = 0; row < block.rows; row++)
                sum -= rg_sink_weight(job, &block, row, scratch) * scratch->delta[row];
        }
    }
    job->call->d_sinks[head] = (float)sum;
}

void rg_sink_gradient(const rg_job *job, const rg_gradient_scratch *scratch) {
    extra_pass pass = {.job = job, .scratch = scratch};
    if (job->call->d_sinks) rg_for_each(job, job->problem->heads_q, sink_item, &pass);
}
