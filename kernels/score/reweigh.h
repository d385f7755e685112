/* Finds again what the rounding of a large lse has lost: a row's largest logit, and the sum of its weights. In
 * the same walk it finds what the rounding of o has taken from delta.
 *
 * A warp walks the keys of its 16 rows, straight from global memory. It is slow, and rare. The logits come from the
 * tensor cores and hook.h, as in the main kernels, since at such sizes a last bit changes a weight. */
#ifndef SCORE_REWEIGH_H
#define SCORE_REWEIGH_H

#include "mask/bits.h"
#include "math/delta.h"
#include "mma/tf32.h"
#include "score/gradient.h"
#include "score/softmax.h"
#if MASKED
#include "score/cell_mask.h"
#endif

STATIC_ASSERT(SCORES == SCORE_ANY || SCORES & SCORE_FUNCTION,
              "one kernel serves every call with no function, so it asks the call for its features");

enum { REWEIGH_KEYS = 32, HOOK_KEYS = SCORES & SCORE_IS_LONG ? REWEIGH_KEYS : 16 };

typedef struct {
    const View *rows, *keys;
    int dim, count; /* of keys; a constant */
} Factors;

/* Rows and keys past the sequence's end repeat the last one. */
#if IN_IS_F32
INLINE void multiply_from_memory(float *s, const Call *call, Factors of, const Work *work, int row, int key, int lane) {
    const char *q = view_row(of.rows, work->sequence, work->q.start, work->head);
    const char *k = view_row(of.keys, work->sequence, work->kv.start, kv_head_of(call, work->head));
    floats_clear(s, of.count / 2);
    NO_UNROLL for (int panel = 0; panel < of.dim; panel += DEPTH) {
        float own[REWEIGH_KEYS / 2];
        floats_clear(own, of.count / 2);
        NO_UNROLL for (int first = panel; first < min_int(panel + DEPTH, of.dim); first += 8) {
            u32 a[4];
            UNROLL for (int i = 0; i < 4; i++) {
                const char *from = q + min_int(row + lane / 4 + 8 * (i % 2), work->q.length - 1) * of.rows->token;
                a[i] = ((const u32 *)from)[first + lane % 4 + 4 * (i / 2)];
            }
            SplitFragment split = split_fragment(a);
            UNROLL for (int j = 0; j < of.count / 8; j++) {
                const u32 *from =
                    (const u32 *)(k + min_int(key + 8 * j + lane / 4, work->kv.length - 1) * of.keys->token);
                u32 b[2] = {from[first + lane % 4], from[first + lane % 4 + 4]};
                multiply_split(&own[4 * j], &split, b, 0);
            }
        }
        UNROLL for (int i = 0; i < of.count / 2; i++) s[i] += own[i];
    }
}
#else
INLINE void multiply_from_memory(float *s, const Call *call, Factors of, const Work *work, int row, int key, int lane) {
    const char *q = view_row(of.rows, work->sequence, work->q.start, work->head);
    const char *k = view_row(of.keys, work->sequence, work->kv.start, kv_head_of(call, work->head));
    floats_clear(s, of.count / 2);
    NO_UNROLL for (int first = 0; first < of.dim; first += 16) {
        u32 a[4], b[2];
        int halves = first + 8 < of.dim ? 2 : 1, column = first + 2 * (lane % 4);
        UNROLL for (int i = 0; i < 4; i++) {
            const char *from = q + min_int(row + lane / 4 + 8 * (i % 2), work->q.length - 1) * of.rows->token;
            a[i] =
                i / 2 < halves ? pair_read(from + column_bytes(of.rows->dim, column + 8 * (i / 2)), of.rows->dim) : 0;
        }
        UNROLL for (int j = 0; j < of.count / 8; j++) {
            const char *from = k + min_int(key + 8 * j + lane / 4, work->kv.length - 1) * of.keys->token;
            UNROLL for (int i = 0; i < 2; i++) b[i] =
                i < halves ? pair_read(from + column_bytes(of.keys->dim, column + 8 * i), of.keys->dim) : 0;
            mma(&s[4 * j], a, b);
        }
    }
}
#endif

/* Of a thread's two rows, over the keys that they see and the sink. A float would drift over very many weights. */
typedef struct {
    float tops[2];
    double weights[2];
    float dots[2], errors[2]; /* dO . o as it is given; the weights times dP less that */
} RowSums;

/* For 16 keys. */
INLINE void add_errors(RowSums *sums, const float *weights, const Call *call, const Work *work, const ScoreHead *head,
                       ScorePlace at) {
    Factors factors = {&call->d_o, &call->v, call->dim_v, 16};
    float dp[8];
    u64 kept = kept_scores(call, call_dropout(call), head, at);
    multiply_from_memory(dp, call, factors, work, at.query, at.key, at.lane);
    UNROLL for (int i = 0; i < 8; i++) {
        sums->errors[i / 2 % 2] += score_gradient(call, weights[i], dp[i], sums->dots[i / 2 % 2], kept, i);
    }
}

/* Of the row `own` of a warp's 16, from the quad that has it. */
INLINE float of_own_row(const float *values, int own, int lane) {
    return float_of_bits(warp_read(bits_of_float(lane % 2 ? values[1] : values[0]), own % 8 * 4 + own / 8));
}

/* It gives up, and so leaves sums of less than the whole, once half of the rows have a logit above `heavy` in one step.
 * That is for the row `own`. */
INLINE void sum_rows(RowSums *sums, const Call *call, const Work *work, int row, int lane, int own, float heavy,
                     int corrects WITH_MASK(, const BuiltMask *mask)) {
    Band band = band_of_work(call, work);
    Range keys = band_keys(band, row, row + 16);
    ScoreHead head = score_head(call, work->sequence, work->head, band.rows, band.keys);
    Factors factors = {&call->q, &call->k, call->dim_qk, REWEIGH_KEYS};
    float sink = call->sinks ? call->sinks[work->head] : MINUS_INFINITY;
    UNROLL for (int r = 0; r < 2; r++) {
        int has_sink = sink != MINUS_INFINITY && lane % 4 == 0;
        sums->tops[r] = max_float(sink, LOWEST_FLOAT);
        sums->weights[r] = has_sink;
        sums->errors[r] = has_sink ? -sums->dots[r] : 0;
    }
    keys.begin &= -REWEIGH_KEYS; /* a step lies in one cell of a mask, and on whole patches of dropout */
    NO_UNROLL for (int key = keys.begin; key < keys.end; key += REWEIGH_KEYS) {
#if MASKED
        u32 cell = cell_at(mask, &mask->by_query, plane_of(&mask->shape, work->sequence, work->head), row, key);
        if (cell == CELL_HIDDEN) continue;
#endif
        ScorePlace at = place_of(QUAD_ROWS, row, key, REWEIGH_KEYS, lane);
        float s[REWEIGH_KEYS / 2];
        multiply_from_memory(s, call, factors, work, row, key, lane);
        UNROLL for (int i = 0; i < REWEIGH_KEYS; i += HOOK_KEYS) {
            make_logits(&s[i / 2], &s[i / 2], call, &head, place_of(QUAD_ROWS, row, key + i, HOOK_KEYS, lane));
        }
        mask_scores(s, band, at, MINUS_INFINITY);
        WITH_MASK(mask_by_cell(s, mask, cell, at, MINUS_INFINITY);)
        float largest[2];
        UNROLL for (int r = 0; r < 2; r++) largest[r] = quad_max(largest_own_score(s, REWEIGH_KEYS, r));
        if (!IN_IS_F32 && count_bits(warp_ballot(of_own_row(largest, own, lane) > heavy)) >= 16) return;
        UNROLL for (int r = 0; r < 2; r++) {
            float top = max_float(sums->tops[r], largest[r]), sum = 0;
            float factor = reference_factor(sums->tops[r], top);
            UNROLL for (int j = 0; j < REWEIGH_KEYS / 4; j++) {
                s[score_index(r, j)] = fast_exp2((s[score_index(r, j)] - top) * LOG2_E);
                sum += s[score_index(r, j)];
            }
            sums->weights[r] = sums->weights[r] * factor + sum;
            sums->errors[r] *= factor;
            sums->tops[r] = top;
        }
        UNROLL for (int i = 0; !IN_IS_F32 && corrects && i < REWEIGH_KEYS; i += 16) {
            add_errors(sums, &s[i / 2], call, work, &head, place_of(QUAD_ROWS, row, key + i, 16, lane));
        }
    }
}

typedef struct {
    RowWeight weight;
    float correction; /* of delta */
} Reweighed;

/* The whole warp calls this for the rows from `row` on. Each lane gives the lse of the row `own` of those 16, and gets
 * that row's results. If it `corrects`, `dots` has dO . o for the two rows of the lane's quad. */
INLINE Reweighed reweigh(const Call *call, const Work *work, int row, int own, float lse, int corrects,
                         const float *dots WITH_MASK(, const BuiltMask *mask)) {
    Reweighed result = {{lse, 0}, 0};
    int has_large = warp_any(is_large(lse));
    if (!corrects && !has_large) return result;

    /* Rows that share a key of an eighth of their weight are alike too, but unfused attention does no better there. */
    float heavy = has_large ? -MINUS_INFINITY : lse - 3 * LN_2;
    int lane = (int)thread_index_anew() % 32;
    RowSums sums = {{0, 0}, {0, 0}, {dots[0], dots[1]}, {0, 0}};
    sum_rows(&sums, call, work, row, lane, own, heavy, corrects WITH_MASK(, mask));
    float weights[2], errors[2];
    UNROLL for (int r = 0; r < 2; r++) {
        weights[r] = quad_sum((float)sums.weights[r]);
        errors[r] = quad_sum(sums.errors[r]) * fast_reciprocal(weights[r]);
    }
    RowWeight found = {of_own_row(sums.tops, own, lane), fast_log2(of_own_row(weights, own, lane))};
    float error = of_own_row(errors, own, lane);
    result.weight = found_or_given(found, lse);
    float whole = weight_in_row(result.weight, found.reference) * fast_exp2(found.excess);
    if (corrects && is_whole_row(whole, lse)) result.correction = error;
    return result;
}

#endif
