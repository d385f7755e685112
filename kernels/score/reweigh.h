/* Finds again what the rounding of a large lse has lost: a row's largest logit, and the sum of its weights.
 *
 * A warp walks the keys of its 16 rows, straight from global memory. It is slow, and rare. The logits come from the
 * tensor cores and hook.h, as in the main kernels, since at such sizes a last bit changes a weight. */
#ifndef SCORE_REWEIGH_H
#define SCORE_REWEIGH_H

#include "mma/tf32.h"
#include "score/hook.h"
#include "score/softmax.h"
#if MASKED
#include "score/cell_mask.h"
#endif

STATIC_ASSERT(SCORES == SCORE_ANY || SCORES & SCORE_FUNCTION,
              "one kernel serves every call with no function, so it asks the call for its features");

enum { REWEIGH_KEYS = 32, HOOK_KEYS = SCORES & SCORE_IS_LONG ? REWEIGH_KEYS : 16 };

/* Rows and keys past the sequence's end repeat the last one. */
#if IN_IS_F32
INLINE void multiply_from_memory(float *s, const Call *call, const Work *work, int row, int key, int lane) {
    const char *q = view_row(&call->q, work->sequence, work->q.start, work->head);
    const char *k = view_row(&call->k, work->sequence, work->kv.start, kv_head_of(call, work->head));
    floats_clear(s, REWEIGH_KEYS / 2);
    NO_UNROLL for (int panel = 0; panel < call->dim_qk; panel += DEPTH) {
        float own[REWEIGH_KEYS / 2];
        floats_clear(own, REWEIGH_KEYS / 2);
        NO_UNROLL for (int first = panel; first < min_int(panel + DEPTH, call->dim_qk); first += 8) {
            u32 a[4];
            UNROLL for (int i = 0; i < 4; i++) {
                const char *from = q + min_int(row + lane / 4 + 8 * (i % 2), work->q.length - 1) * call->q.token;
                a[i] = ((const u32 *)from)[first + lane % 4 + 4 * (i / 2)];
            }
            SplitFragment split = split_fragment(a);
            UNROLL for (int j = 0; j < REWEIGH_KEYS / 8; j++) {
                const u32 *from =
                    (const u32 *)(k + min_int(key + 8 * j + lane / 4, work->kv.length - 1) * call->k.token);
                u32 b[2] = {from[first + lane % 4], from[first + lane % 4 + 4]};
                multiply_split(&own[4 * j], &split, b, 0);
            }
        }
        UNROLL for (int i = 0; i < REWEIGH_KEYS / 2; i++) s[i] += own[i];
    }
}
#else
INLINE void multiply_from_memory(float *s, const Call *call, const Work *work, int row, int key, int lane) {
    const char *q = view_row(&call->q, work->sequence, work->q.start, work->head);
    const char *k = view_row(&call->k, work->sequence, work->kv.start, kv_head_of(call, work->head));
    floats_clear(s, REWEIGH_KEYS / 2);
    NO_UNROLL for (int first = 0; first < call->dim_qk; first += 16) {
        u32 a[4], b[2];
        int halves = first + 8 < call->dim_qk ? 2 : 1, column = first + 2 * (lane % 4);
        UNROLL for (int i = 0; i < 4; i++) {
            const char *from = q + min_int(row + lane / 4 + 8 * (i % 2), work->q.length - 1) * call->q.token;
            a[i] = i / 2 < halves ? pair_read(from + column_bytes(call->q.dim, column + 8 * (i / 2)), call->q.dim) : 0;
        }
        UNROLL for (int j = 0; j < REWEIGH_KEYS / 8; j++) {
            const char *from = k + min_int(key + 8 * j + lane / 4, work->kv.length - 1) * call->k.token;
            UNROLL for (int i = 0; i < 2; i++) b[i] =
                i < halves ? pair_read(from + column_bytes(call->k.dim, column + 8 * i), call->k.dim) : 0;
            mma(&s[4 * j], a, b);
        }
    }
}
#endif

/* Of a thread's two rows, over the keys that they see and the sink. A float would drift over very many keys. */
INLINE void sum_rows(float *tops, double *sums, const Call *call, const Work *work, int row,
                     int lane WITH_MASK(, const BuiltMask *mask)) {
    Band band = band_of_work(call, work);
    Range keys = band_keys(band, row, row + 16);
    ScoreHead head = score_head(call, work->sequence, work->head, band.rows, band.keys);
    float sink = call->sinks ? call->sinks[work->head] : MINUS_INFINITY;
    UNROLL for (int r = 0; r < 2; r++) {
        tops[r] = max_float(sink, LOWEST_FLOAT);
        sums[r] = sink != MINUS_INFINITY && lane % 4 == 0;
    }
    if (MASKED || SCORES & SCORE_FUNCTION) keys.begin &= -REWEIGH_KEYS; /* a step lies in one cell, and on even keys */
    NO_UNROLL for (int key = keys.begin; key < keys.end; key += REWEIGH_KEYS) {
#if MASKED
        u32 cell = cell_at(mask, &mask->by_query, plane_of(&mask->shape, work->sequence, work->head), row, key);
        if (cell == CELL_HIDDEN) continue;
#endif
        float s[REWEIGH_KEYS / 2];
        multiply_from_memory(s, call, work, row, key, lane);
        UNROLL for (int i = 0; i < REWEIGH_KEYS; i += HOOK_KEYS) {
            make_logits(&s[i / 2], &s[i / 2], call, &head, place_of(QUAD_ROWS, row, key + i, HOOK_KEYS, lane));
        }
        mask_scores(s, band, place_of(QUAD_ROWS, row, key, REWEIGH_KEYS, lane), MINUS_INFINITY);
        WITH_MASK(mask_by_cell(s, mask, cell, place_of(QUAD_ROWS, row, key, REWEIGH_KEYS, lane), MINUS_INFINITY);)
        UNROLL for (int r = 0; r < 2; r++) {
            float top = max_float(tops[r], quad_max(largest_own_score(s, REWEIGH_KEYS, r))), sum = 0;
            UNROLL for (int j = 0; j < REWEIGH_KEYS / 4; j++) sum += fast_exp2((s[score_index(r, j)] - top) * LOG2_E);
            sums[r] = sums[r] * reference_factor(tops[r], top) + sum;
            tops[r] = top;
        }
    }
}

/* The whole warp calls this for the rows from `row` on, and each lane gives the lse of the row `own` of those 16. */
INLINE RowWeight reweigh(const Call *call, const Work *work, int row, int own,
                         float lse WITH_MASK(, const BuiltMask *mask)) {
    RowWeight given = {lse, 0};
    if (!warp_any(is_large(lse))) return given;
    int lane = (int)thread_index_anew() % 32, source = own % 8 * 4 + own / 8;
    float tops[2];
    double sums[2];
    sum_rows(tops, sums, call, work, row, lane WITH_MASK(, mask));
    float upper = quad_sum((float)sums[0]), lower = quad_sum((float)sums[1]);
    RowWeight found = {float_of_bits(warp_read(bits_of_float(lane % 2 ? tops[1] : tops[0]), source)),
                       fast_log2(float_of_bits(warp_read(bits_of_float(lane % 2 ? lower : upper), source)))};
    return found_or_given(found, lse);
}

#endif
