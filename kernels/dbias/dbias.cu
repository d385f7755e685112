/* The gradient of the bias. It runs after ograd_dot_o, and serves every call.
 *
 * A CTA owns one tile of d_bias, or of its team's part. It makes dS again for every tile of scores that is summed into
 * its own, in a fixed order, so it needs no atomics, and its bits never vary. Each warp has 16 of the tile's queries.
 */
#include "dbias/spec.h"
#include "dbias/tile.h"
#include "math/fault.h"
#include "mma/tf32.h"
#include "score/gradient.h"
#include "score/row_stats.h"
#if MASKED
#include "score/cell_mask.h"
#endif

STATIC_ASSERT((SCORES & SCORE_BIAS) != 0, "dBias needs a bias");

enum { TILE = DBIAS_TILE, SCORES_EACH = TILE / 2, PANEL = 64 };

STATIC_ASSERT(BIAS_TILE_BYTES(TILE) <= DBIAS_SHARED, "the spec's size is too small");

INLINE int warp_row(void) { return (int)(thread_index() / 32 * 16); }

INLINE Matrix panel(u32 index) {
    return matrix_at(shared_address(shared_memory()) + index * 2 * TILE * PANEL, TILE, PANEL);
}

INLINE void load_panel(u32 index, GlobalRows global, int column) {
    matrix_load(panel(index), rows_from(global, 0, column), DBIAS_THREADS);
}

/* s = Q K^T and dp = dO V^T, a panel of the head dim at a time. */
INLINE void multiply(float *s, float *dp, const Call *call, const Place *at) {
    int kv_head = kv_head_of(call, at->head);
    floats_clear(s, SCORES_EACH);
    floats_clear(dp, SCORES_EACH);
    NO_UNROLL for (int column = 0; column < COLUMNS_OF(max_int(call->dim_qk, call->dim_v)); column += PANEL) {
        load_panel(0, global_rows(&call->q, at->sequence, at->q, at->row, at->head, COLUMNS_OF(call->dim_qk)), column);
        load_panel(1, global_rows(&call->k, at->sequence, at->kv, at->key, kv_head, COLUMNS_OF(call->dim_qk)), column);
        load_panel(2, global_rows(&call->d_o, at->sequence, at->q, at->row, at->head, COLUMNS_OF(call->dim_v)), column);
        load_panel(3, global_rows(&call->v, at->sequence, at->kv, at->key, kv_head, COLUMNS_OF(call->dim_v)), column);
        finish_loads(DBIAS_THREADS);
        if (IN_IS_F32) multiply_floats_across(s, panel(0), warp_row(), panel(1), 0);
        if (IN_IS_F32) multiply_floats_across(dp, panel(2), warp_row(), panel(3), 0);
        UNROLL for (int k = 0; !IN_IS_F32 && k < PANEL / 16; k++) {
            u32 a[4];
            fragment_load(a, panel(0), warp_row(), k);
            multiply_across(s, TILE, a, 1, panel(1), 0, k, 0);
            fragment_load(a, panel(2), warp_row(), k);
            multiply_across(dp, TILE, a, 1, panel(3), 0, k, 0);
        }
        sync_cta();
    }
}

INLINE void add_tile(float *sums, const OgradParams *p, const Place *at, Band band, Dropout dropout) {
    const Call *call = &p->call;
#if MASKED
    u32 cell = cell_at(&p->mask, &p->mask.by_query, plane_of(&p->mask.shape, at->sequence, at->head), at->row, at->key);
    if (cell == CELL_HIDDEN) return;
#endif
    ScoreHead head = score_head(call, at->sequence, at->head, band.rows, band.keys);
    ScorePlace place = place_of(QUAD_ROWS, at->row + warp_row(), at->key, TILE, (int)own_lane());
    float s[SCORES_EACH], dp[SCORES_EACH], deltas[2] = {0, 0};
    RowWeight rows[2];
    UNROLL for (int r = 0; r < 2; r++) rows[r] = row_stats(&deltas[r], p, at, query_of_score(place, 2 * r));
    multiply(s, dp, call, at);
    make_logits(s, s, call, &head, place);
    u64 kept = kept_scores(call, dropout, &head, place);
    UNROLL for (int i = 0; i < SCORES_EACH; i++) {
        s[i] = score_gradient(call, weight_in_row(rows[i / 2 % 2], s[i]), dp[i], deltas[i / 2 % 2], kept, i);
    }
    mask_scores(s, band, place, 0);
    WITH_MASK(mask_by_cell(s, &p->mask, cell, place, 0);)
    UNROLL for (int i = 0; i < SCORES_EACH; i++) sums[i] += s[i];
}

/* Along one axis, what is summed into the CTA's tile: the `size` from `first` on, or everything. */
INLINE Range summed(i64 stride, int first, int size, int count) {
    Range range = {first, stride ? min_int(first + size, count) : count};
    return range;
}

INLINE void add_sequence(float *sums, const OgradParams *p, Place own, int sequence, Dropout dropout) {
    const Call *call = &p->call;
    if (sequence_is_bad(&call->queries, &call->keys, sequence)) {
        UNROLL for (int i = 0; i < SCORES_EACH; i++) sums[i] = float_of_bits(SPOILT_BITS);
        return;
    }
    Place at = {sequence, 0, 0, 0, sequence_span(&call->queries, sequence), sequence_span(&call->keys, sequence)};
    Band band = band_make(call->window, at.q.length, at.kv.length);
    Range heads = summed(call->d_bias.head, own.head, 1, call->heads_q);
    Range rows = summed(call->d_bias.token, own.row, TILE, band.rows);
    Range keys = summed(call->d_bias.dim, own.key, TILE, band.keys);
    if (keys.begin >= keys.end) return;
    Range seeing = band_rows(band, keys.begin, keys.end);
    rows.end = min_int(rows.end, seeing.end);
    NO_UNROLL for (at.row = max_int(rows.begin, seeing.begin / TILE * TILE); at.row < rows.end; at.row += TILE) {
        Range seen = band_keys(band, at.row, at.row + TILE);
        int end = min_int(keys.end, seen.end);
        NO_UNROLL for (at.key = max_int(keys.begin, seen.begin / TILE * TILE); at.key < end; at.key += TILE) {
            NO_UNROLL for (at.head = heads.begin; at.head < heads.end; at.head++) add_tile(sums, p, &at, band, dropout);
        }
    }
}

/* From sm_100 on, a third CTA would leave too few registers. */
KERNEL(regard_dbias, DBIAS_THREADS, TARGET >= 100 ? 2 : DBIAS_CTAS(IN_DTYPE), DbiasParams) {
    const Call *call = &params.stats.call;
    const View *out = &call->d_bias;
    u32 key_tiles = dbias_tiles(out->dim, call->keys.tokens, TILE), row = cta_index() / key_tiles;
    u32 query_tiles = dbias_tiles(out->token, call->queries.tokens, TILE), head = row / query_tiles;
    u32 heads = dbias_tiles(out->head, call->heads_q, 1), key = cta_index() % key_tiles;
    Place own = {(int)(head / heads), (int)(head % heads), (int)(row % query_tiles) * TILE, (int)key * TILE};
    Dropout dropout = call_dropout(call);
    float sums[SCORES_EACH];
    floats_clear(sums, SCORES_EACH);
    NO_UNROLL for (int b = own.sequence; b < call->batch; b += params.parts.teams)
        add_sequence(sums, &params.stats, own, b, dropout);
    BiasTile tile = {view_row(out, own.sequence, own.row, own.head) + own.key * out->dim,
                     out->token,
                     out->dim,
                     params.parts.sums.data ? DTYPE_F32 : call->bias_dtype,
                     call->queries.tokens - own.row,
                     call->keys.tokens - own.key};
    store_bias_tile(tile, (float *)shared_memory(), sums, TILE);
}
