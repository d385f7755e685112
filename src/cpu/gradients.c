#include "cpu/gradients.h"

#include "cpu/carry.h"
#include "cpu/walk.h"

/* On the band's edge, dK and dV take keys in strips, each with only the queries that see it. Every path's block of
 * registers or tiles divides this. */
static int edge_strip(const rg_block *block) { return block->paired ? RG_MAX_GRAIN : 24; }

void rg_take_gradient_scratch(const rg_job *job, rg_cpu_arena *arena, rg_gradient_scratch *scratch) {
    int rows = rg_block_capacity(job, rg_backward_rows(job));
    int64_t keys = rg_round_up(rg_min(RG_KEY_TILE, job->keys.tokens), job->bf16 ? job->bf16->grain : 1);
    rg_take_tile_scratch(job, arena, &scratch->tile);
    scratch->q = rg_take_queries(job, arena, job->qk, rows);
    scratch->d_o = rg_take_queries(job, arena, job->v, rows);
    scratch->dq = rg_cpu_take_rows(arena, rows, job->qk.width);
    scratch->top = rg_cpu_take_rows(arena, rows, 1);
    scratch->share = rg_cpu_take_rows(arena, rows, 1);
    scratch->delta = rg_cpu_take_rows(arena, rows, 1);
    scratch->weights = rg_cpu_take_rows(arena, keys, RG_SCORE_PITCH);
    scratch->d_scores = rg_cpu_take_rows(arena, keys, RG_SCORE_PITCH);
    scratch->panel_scores = rg_cpu_take_rows(arena, job->bf16 ? 2 * RG_KEY_TILE : 0, job->panel);
    scratch->d_bias =
        rg_cpu_take(arena, job->problem->bias.dtype ? RG_KEY_TILE : 0, RG_BACKWARD_BLOCK * sizeof(double));
}

typedef struct {
    const rg_job *job;
    const rg_gradient_scratch *scratch;
    const int64_t *first_item;
    rg_block_visitor visit;
} block_pass;

static void visit_item(void *context, int worker, int64_t item) {
    const block_pass *pass = context;
    const rg_job *job = pass->job;
    rg_sequence sequence = rg_sequence_at(job, rg_find_item(job, pass->first_item, &item));
    rg_block block;
    rg_make_block(job, &sequence, (int)(item % job->heads_kv) * job->group, job->group,
                  item / job->heads_kv * RG_BACKWARD_BLOCK, RG_BACKWARD_BLOCK, &block);
    pass->visit(job, &block, &pass->scratch[worker]);
}

void rg_visit_blocks(const rg_job *job, const rg_gradient_scratch *scratch, int64_t *first_item,
                     bool (*takes)(const rg_job *job, const rg_sequence *sequence), rg_block_visitor visit) {
    first_item[0] = 0;
    for (int b = 0; b < job->batch; b++) {
        rg_sequence sequence = rg_sequence_at(job, b);
        int64_t rows = !takes || takes(job, &sequence) ? (int64_t)sequence.q.length * job->group : 0;
        first_item[b + 1] = first_item[b] + rg_divide_up(rows, RG_BACKWARD_BLOCK) * job->heads_kv;
    }
    block_pass pass = {job, scratch, first_item, visit};
    rg_for_each(job, first_item[job->batch], visit_item, &pass);
}

/* `loaded` is the rows of dO, if they are at hand in fp32. */
static void load_statistics(const rg_job *job, const rg_block *block, const float *loaded,
                            const rg_gradient_scratch *scratch) {
    const rg_call *call = job->call;
    ptrdiff_t pitch = job->v.pitch;
    float *o_rows = scratch->tile.staging, *staged = o_rows + job->panel * pitch;
    for (int first = 0; first < block->rows; first += job->panel) {
        rg_addresses room;
        const float *d_o_rows = loaded ? loaded + first * pitch : staged;
        if (!loaded) {
            rg_rows d_o = rg_query_rows(block, &call->d_o, job->v.dim, first, job->panel, &room);
            job->path->load_rows(&d_o, staged, pitch);
        }
        rg_rows o = rg_query_rows(block, &call->o, job->v.dim, first, job->panel, &room);
        job->path->load_rows(&o, o_rows, pitch);
        for (int i = 0, row = first; i < job->panel; i++, row++) {
            float lse = i < o.count ? *(const float *)rg_query_address(block, &call->lse, row) : INFINITY, delta = 0;
            if (!isinf(lse)) {
                delta = job->path->dot(o_rows + i * pitch, d_o_rows + i * pitch, job->v.width);
                if (call->d_lse.dtype) delta -= *(const float *)rg_query_address(block, &call->d_lse, row);
                if (rg_has_corrections(job)) delta += scratch->corrections[rg_row_index(job, block, row)];
            }
            rg_normaliser normaliser = {isinf(lse) ? INFINITY : lse, 1};
            if (rg_is_large(lse)) normaliser = scratch->normalisers[rg_row_index(job, block, row)];
            scratch->top[row] = normaliser.top;
            scratch->share[row] = normaliser.share;
            scratch->delta[row] = delta;
        }
    }
}

void rg_load_statistics(const rg_job *job, const rg_block *block, const rg_gradient_scratch *scratch) {
    load_statistics(job, block, NULL, scratch);
}

void rg_load_block(const rg_job *job, const rg_block *block, const rg_gradient_scratch *scratch) {
    rg_load_queries(job, block, &job->call->d_o, &scratch->d_o, &scratch->tile);
    load_statistics(job, block, block->paired ? NULL : scratch->d_o.rows, scratch);
    rg_load_queries(job, block, &job->problem->q, &scratch->q, &scratch->tile);
}

/* The forward sums the dot products of a few queries in another order, and a large score's last bits are not small. */
static void rescore_few(const rg_job *job, const rg_block *block, int row, const rg_scores *scores,
                        const rg_gradient_scratch *scratch) {
    enum { STRIP = RG_PREFETCH_ROWS };
    const regard_problem *problem = job->problem;
    float strip[STRIP][RG_FEW_PITCH], *queries = scratch->tile.staging, *keys = queries + job->panel * job->qk.pitch;
    rg_addresses room;
    rg_rows q = rg_query_rows(block, &problem->q, job->qk.dim, row, job->panel, &room);
    job->path->load_rows(&q, queries, job->qk.pitch);
    char *address[STRIP];
    for (int first = 0; first < scores->keys; first += STRIP) {
        int count = min_int(STRIP, scores->keys - first);
        Range part = {scores->first_key + first, scores->first_key + first + count};
        rg_rows k = rg_key_rows(job, &block->sequence, block->kv_head, &problem->k, job->qk.dim, part, part.end, &room);
        job->path->load_rows(&k, keys, job->qk.pitch);
        for (int i = 0; i < STRIP; i++) address[i] = (char *)(keys + min_int(i, count - 1) * job->qk.pitch);
        job->path->score_few(&(rg_few_product){.scores = (float *)strip,
                                               .rows = queries,
                                               .pitch = job->qk.pitch,
                                               .keys = {address, count, job->qk.width, REGARD_F32, 1},
                                               .ahead = address,
                                               .heads = 1,
                                               .queries = scores->queries,
                                               .scales = &block->scale});
        for (int i = 0; i < count; i++)
            memcpy(scores->values + (first + i) * scores->pitch, strip[i], (size_t)scores->queries * sizeof(float));
    }
}

const float *rg_score_panel(const rg_job *job, const rg_block *block, int row, const rg_scores *scores,
                            const rg_gradient_scratch *scratch) {
    rg_multiply_keys(job, block, row, scores, &scratch->tile.k, &scratch->q, block->scale);
    if (rg_has_few_queries(job, &block->sequence) && rg_any_large(scratch->top + row, scores->queries))
        rescore_few(job, block, row, scores, scratch);
    return rg_adjust_scores(job, block, row, scores, &scratch->tile.scores);
}

Range rg_differentiate_panel(const rg_job *job, const rg_block *block, int row, Range tile,
                             const rg_gradient_scratch *scratch, bool of_bias) {
    Range keys = rg_panel_keys(job, block, row, tile, &scratch->tile.scores);
    if (keys.end <= keys.begin) return (Range){tile.begin, tile.begin};
    ptrdiff_t at =
        (ptrdiff_t)(keys.begin - tile.begin) * RG_SCORE_PITCH + (of_bias ? row : rg_weight_floats(block, row));
    rg_scores scores = rg_panel_scores(job, block, row, keys, scratch->weights + at, RG_SCORE_PITCH);
    rg_scores d_scores = rg_panel_scores(job, block, row, keys, scratch->d_scores + at, RG_SCORE_PITCH);
    if (block->paired && !of_bias) {
        scores.values = scratch->panel_scores;
        d_scores.values = scratch->panel_scores + (ptrdiff_t)RG_KEY_TILE * job->panel;
        scores.pitch = d_scores.pitch = job->panel;
    }
    rg_multiply_keys(job, block, row, &d_scores, &scratch->tile.v, &scratch->d_o, 1);
    rg_score_gradients gradients = {
        .d_scores = d_scores.values,
        .top = scratch->top + row,
        .share = scratch->share + row,
        .delta = scratch->delta + row,
        .dropout = rg_score_panel(job, block, row, &scores, scratch),
        .cap_slopes = rg_has_slopes(job) && !of_bias ? scratch->tile.scores.cap_slopes : NULL,
    };
    if (of_bias) {
        job->path->differentiate(&scores, &gradients);
    } else {
        rg_differentiate(job, block, &scores, &gradients, scratch->weights + at, scratch->d_scores + at, RG_SCORE_PITCH,
                         &scratch->tile);
    }
    return keys;
}

/* Among the rows of its sequence and KV head. */
static int64_t first_row_of(const rg_job *job, const rg_block *block) {
    return (int64_t)block->token[0] * job->group + block->head[0] % job->group;
}

/* The block's rows that see any of the keys. */
static Range rows_that_see(const rg_job *job, const rg_block *block, Range keys) {
    Range tokens = band_rows(block->sequence.band, keys.begin, keys.end);
    int64_t first_row = first_row_of(job, block);
    int64_t begin = (int64_t)tokens.begin * job->group - first_row, end = (int64_t)tokens.end * job->group - first_row;
    return (Range){(int)rg_min(rg_max(begin, 0), block->rows), (int)rg_min(rg_max(end, 0), block->rows)};
}

/* The keys of a strip that the panel does not see, but a neighbour does, must have weights and gradients of 0. */
static void clear_unseen(const rg_job *job, const rg_block *block, int row, Range tile, Range seen,
                         const rg_gradient_scratch *scratch) {
    int reach = rg_has_mask(job) ? RG_KEY_TILE : edge_strip(block);
    Range margins[2] = {{seen.begin - reach, seen.begin}, {seen.end, seen.end + reach}};
    size_t bytes = (size_t)rg_weight_floats(block, job->panel) * sizeof(float);
    for (int side = 0; side < 2; side++) {
        Range keys = rg_overlap(margins[side], tile);
        for (ptrdiff_t key = keys.begin - tile.begin; key < keys.end - tile.begin; key++) {
            memset(scratch->weights + key * RG_SCORE_PITCH + rg_weight_floats(block, row), 0, bytes);
            memset(scratch->d_scores + key * RG_SCORE_PITCH + rg_weight_floats(block, row), 0, bytes);
        }
    }
}

static void add_dk_dv(const rg_job *job, const rg_block *block, Range tile, int strip_keys, Range of_rows,
                      const rg_gradient_scratch *scratch, rg_key_sums key_sums) {
    for (int key = tile.begin; key < tile.end; key += strip_keys) {
        ptrdiff_t at = (ptrdiff_t)(key - tile.begin) * RG_SCORE_PITCH;
        rg_key_strip strip = {scratch->d_scores + at, rg_sums_of_key(job, key_sums, key), RG_SCORE_PITCH,
                              rg_key_sums_pitch(job), min_int(strip_keys, tile.end - key)};
        Range rows = rg_overlap(of_rows, rows_that_see(job, block, (Range){key, key + strip.keys}));
        if (rows.end <= rows.begin) continue;
        rg_add_weighted_queries(job, block, strip, rows, &scratch->q);
        strip.weights = scratch->weights + at;
        strip.sums += job->qk.width;
        rg_add_weighted_queries(job, block, strip, rows, &scratch->d_o);
    }
}

enum { MOST_PANELS = 2 * RG_BACKWARD_BLOCK / 4 }; /* a panel has at least one vector of 4 lanes */

static void add_tile(const rg_job *job, const rg_block *block, Range tile, const rg_gradient_scratch *scratch,
                     rg_key_sums key_sums, rg_wanted wanted) {
    int tokens = block->token[block->rows - 1] + 1 - block->token[0];
    bool on_edge = !band_covers(block->sequence.band, block->token[0], tokens, tile.begin, tile.end - tile.begin);
    Range runs[MOST_PANELS]; /* of the rows of neighbouring panels that see the tile; only a mask makes several */
    int run_count = 0;
    rg_load_tile(job, block, tile, &scratch->tile);
    for (int row = 0; row < block->rows; row += job->panel) {
        Range keys = rg_differentiate_panel(job, block, row, tile, scratch, false);
        if (keys.end == keys.begin) continue;
        if (!run_count || runs[run_count - 1].end != row) runs[run_count++].begin = row;
        runs[run_count - 1].end = row + job->panel;
        if ((on_edge || rg_has_mask(job)) && wanted & RG_DK_DV) clear_unseen(job, block, row, tile, keys, scratch);
        if (!(wanted & RG_DQ)) continue;
        float *values = scratch->d_scores + (ptrdiff_t)(keys.begin - tile.begin) * RG_SCORE_PITCH + row;
        rg_scores d_scores = rg_panel_scores(job, block, row, keys, values, RG_SCORE_PITCH);
        rg_add_weighted_keys(job, block, &d_scores, &scratch->tile.k, scratch->dq + (ptrdiff_t)row * job->qk.width,
                             rg_keep_all, &scratch->tile);
    }
    rg_finish_tile(job, block, &scratch->tile);
    for (int i = 0; wanted & RG_DK_DV && i < run_count; i++)
        add_dk_dv(job, block, tile, on_edge ? edge_strip(block) : RG_KEY_TILE, runs[i], scratch, key_sums);
}

static void carry_dq(const rg_job *job, const rg_block *block, float *columns) {
    for (int row = 0; row < block->rows; row += job->panel) {
        rg_addresses room;
        rg_rows dq = rg_query_rows(block, &job->call->dq, job->qk.dim, row, job->panel, &room);
        rg_carry(&dq, columns + (ptrdiff_t)row * job->qk.width, 1, job->panel);
    }
}

static void carry_dk_dv(const rg_job *job, const rg_block *block, Range tile, float *sums) {
    const rg_sequence *sequence = &block->sequence;
    rg_addresses room;
    rg_rows dk = rg_key_rows(job, sequence, block->kv_head, &job->call->dk, job->qk.dim, tile, tile.end, &room);
    rg_carry(&dk, sums, rg_key_sums_pitch(job), 1);
    rg_rows dv = rg_key_rows(job, sequence, block->kv_head, &job->call->dv, job->v.dim, tile, tile.end, &room);
    rg_carry(&dv, sums + job->qk.width, rg_key_sums_pitch(job), 1);
}

/* After the last tile before each fixed place. Under a mask that is the last one taken, if more come later. */
static bool is_time_for_dq(const rg_job *job, const rg_block *block, Range tile) {
    int between = rg_keys_between_carries(job);
    if (!rg_has_mask(job)) return tile.end % between == 0;
    Range keys = rg_visible_keys(block, 0, block->rows), next = rg_next_tile(job, block, tile.end, keys);
    return next.begin < keys.end && next.begin / between != tile.begin / between;
}

static bool is_time_for_dk_dv(const rg_job *job, const rg_block *block) {
    int64_t first_row = first_row_of(job, block);
    return rg_carries_dk_dv(job, &block->sequence) && first_row && first_row % rg_rows_between_carries(job) == 0;
}

/* A mask may leave the tile's keys too few terms to need a carry. */
static bool has_long_sums(const rg_job *job, const rg_block *block, Range tile) {
    if (!rg_has_mask(job)) return true;
    int64_t blocks_of_a_cell = rg_divide_up((int64_t)CELL * job->group, rg_backward_rows(job));
    return rg_cells_that_see(job, block, tile) > rg_additions_between_carries(job) / blocks_of_a_cell;
}

bool rg_has_work(const rg_job *job, const rg_block *block, Range keys) {
    if (keys.end <= keys.begin) return false;
    return rg_next_tile(job, block, keys.begin, keys).begin < keys.end || is_time_for_dk_dv(job, block);
}

/* Sums are carried at fixed places in the sequence, so that every schedule gives the same bits. */
void rg_add_gradients(const rg_job *job, const rg_block *block, Range keys, const rg_gradient_scratch *scratch,
                      rg_key_sums key_sums, rg_wanted wanted) {
    bool of_dq = wanted & RG_DQ && rg_carries_dq(job, &block->sequence);
    for (Range tile = rg_next_tile(job, block, keys.begin, keys); tile.begin < keys.end;
         tile = rg_next_tile(job, block, tile.end, keys)) {
        add_tile(job, block, tile, scratch, key_sums, wanted);
        if (of_dq && is_time_for_dq(job, block, tile)) carry_dq(job, block, scratch->dq);
    }
    if (!(wanted & RG_DK_DV) || !is_time_for_dk_dv(job, block)) return;
    for (Range tile = rg_tile_from(keys.begin, keys); tile.begin < keys.end; tile = rg_tile_from(tile.end, keys))
        if (has_long_sums(job, block, tile)) carry_dk_dv(job, block, tile, rg_sums_of_key(job, key_sums, tile.begin));
}
