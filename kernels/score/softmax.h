/* Online softmax on a warp's 16 rows of scores, in QUAD_ROWS. A logit is score * scale, with scale > 0.
 *
 * Softmax needs a reference close enough to the row's maximum, not the maximum itself. So a kernel may take the
 * maximum of the first block alone, and raise it only when a later block's sum shows that it has become too low. */
#ifndef SCORE_SOFTMAX_H
#define SCORE_SOFTMAX_H

#include "score/layout.h"
#include "score/spec.h"

/* P = exp(logit - top) / 2^P_SHIFT, and a thread's P of one block may add up to P_LIMIT. bf16 spends its range on
 * headroom of 2^36, and leaves room above and below for values of V from 1e-30 to 1e30.
 *
 * With an FP8 q, P is FP8. e4m3 then has headroom of 14 and reaches down to 2^-14; e5m2, of 224
 * and to 2^-24. fp32 has no shift, which would round the exponent. */
#if IN_IS_FP8
#define P_SHIFT (FP8_DTYPE == DTYPE_E4M3 ? -5 : -8)
#define P_LIMIT (FP8_DTYPE == DTYPE_E4M3 ? 448.0f : 57344.0f)
#elif MMA_DTYPE == DTYPE_F16 || IN_IS_F32
#define P_SHIFT 0
#define P_LIMIT 0x1p15f
#else
#define P_SHIFT 24
#define P_LIMIT 0x1p12f
#endif

/* In 16 bits, a thread's 64 logits that are at most so far above the reference keep within P_LIMIT. */
#define P_HEADROOM (P_SHIFT ? 20.0f : 6.0f)

typedef struct {
    float top[2]; /* the reference logit; finite even if the row has seen no key, so that P is 0 and not NaN */
    float sum[2]; /* of this thread's part of P */
} Rows;

INLINE float largest_own_score(const float *s, int columns, int r) {
    float even = s[score_index(r, 0)], odd = s[score_index(r, 1)];
    UNROLL for (int j = 2; j < columns / 4; j += 2) {
        even = max_float(even, s[score_index(r, j)]);
        odd = max_float(odd, s[score_index(r, j + 1)]);
    }
    return max_float(even, odd);
}

INLINE float largest_logit(const float *s, int columns, int r, float scale) {
    return multiply_rounded(quad_max(largest_own_score(s, columns, r)), scale);
}

INLINE void rows_begin(Rows *rows, const float *s, int columns, float scale) {
    UNROLL for (int r = 0; r < 2; r++) {
        rows->top[r] = max_float(largest_logit(s, columns, r, scale), LOWEST_FLOAT);
        rows->sum[r] = 0;
    }
}

/* What a sum is multiplied by when its reference changes. */
INLINE float reference_factor(float from, float to) { return fast_exp2((from - to) * LOG2_E); }

/* Gives row r a new reference, and returns the factor of its accumulator. */
INLINE float row_move(Rows *rows, int r, float moved) {
    float factor = reference_factor(rows->top[r], moved);
    rows->top[r] = moved;
    rows->sum[r] *= factor;
    return factor;
}

/* Moves the reference to the block's maximum, but not below lowest[2]. Rescales the sums, and the accumulator of `dim`
 * columns. */
INLINE void rows_move(Rows *rows, const float *lowest, float *o, int dim, const float *s, int columns, float scale) {
    float factor[2];
    UNROLL for (int r = 0; r < 2; r++) factor[r] =
        row_move(rows, r, max_float(largest_logit(s, columns, r, scale), lowest[r]));
    UNROLL for (int i = 0; i < dim / 2; i++) o[i] *= factor[i / 2 % 2];
}

INLINE void rows_raise(Rows *rows, float *o, int dim, const float *s, int columns, float scale) {
    rows_move(rows, rows->top, o, dim, s, columns, scale);
}

/* Behind a heavy key, FP8 weights underflow. So a reference that has come to lie far above the row's mean weight must
 * fall. This is the sum of `keys` weights whose mean is 2^-depth of the reference's. */
INLINE float light_sum(int keys, int depth) { return (float)keys * float_of_bits((u32)(127 - P_SHIFT - depth) << 23); }

/* How far it may fall: to 2^-20 of the whole row's sum. No weight that underflows then matters. */
INLINE float lowest_reference(float top, float sum) {
    float fall = fast_log2(sum) + (P_SHIFT - 20);
    return max_float(multiply_add(fall < 0 ? fall : 0, LN_2, top), LOWEST_FLOAT);
}

/* If so, P must be made with `fused` false. */
INLINE int rows_are_large(const Rows *rows) {
    return max_float(abs_float(rows->top[0]), abs_float(rows->top[1])) > LARGE_LOGIT;
}

/* P of one score in row r. `fused` is a constant. */
INLINE float rows_weight(const Rows *rows, int r, float score, float scale, int fused) {
    if (fused) return fast_exp2(multiply_add(score, scale * LOG2_E, multiply_add(rows->top[r], -LOG2_E, -P_SHIFT)));
    return fast_exp2(multiply_add(multiply_rounded(score, scale) - rows->top[r], LOG2_E, -P_SHIFT));
}

/* Makes P, as an A operand, for the columns [begin, end), and adds it to sums[2]. The scores stay as they are. */
INLINE void exponentiate(u32 *p, float *sums, const Rows *rows, const float *s, int begin, int end, float scale,
                         int fused) {
    UNROLL for (int i = begin / 4; i < end / 4; i++) {
        float x = rows_weight(rows, i % 2, s[2 * i], scale, fused);
        float y = rows_weight(rows, i % 2, s[2 * i + 1], scale, fused);
        sums[i % 2] = sums[i % 2] + x + y;
        p[i] = pack_pair(x, y);
    }
}

/* What the backward knows of a row's softmax: see stats.h. */
typedef struct {
    float reference, excess;
} RowWeight;

INLINE float weight_in_row(RowWeight row, float logit) {
    return fast_exp2(multiply_add(logit - row.reference, LOG2_E, -row.excess));
}

INLINE int is_large(float lse) { return abs_float(lse) > LARGE_LOGIT && abs_float(lse) < -MINUS_INFINITY; }

/* What was found from a row's own logits stands in for a large lse. But one that is above it by more than its rounding
 * comes from a merge over keys that this call lacks, and stays the reference. */
INLINE RowWeight found_or_given(RowWeight found, float lse) {
    RowWeight given = {lse, 0};
    float last_place = float_of_bits(bits_of_float(lse) & 0x7f800000u) * 0x1p-23f;
    return is_large(lse) && multiply_add(found.excess, LN_2, found.reference - lse) >= -0.75f * last_place ? found
                                                                                                           : given;
}

/* Gives a row's lse, and returns the factor that turns its accumulator into o. `sink` is -infinity if there is none. */
INLINE float finish_softmax(float *lse, float reference, float sum, float sink) {
    float top = max_float(reference, sink);
    float weight = float_of_bits((127 + P_SHIFT) << 23) * fast_exp2((reference - top) * LOG2_E);
    float total = multiply_add(sum, weight, fast_exp2((sink - top) * LOG2_E));
    *lse = multiply_add(fast_log2(total), LN_2, top);
    return total == 0 ? 0 : weight * fast_reciprocal(total);
}

INLINE float row_finish(float *lse, const Rows *rows, int r, float sink) {
    return finish_softmax(lse, rows->top[r], quad_sum(rows->sum[r]), sink);
}

INLINE void rows_finish(float *lse, float *factor, const Rows *rows, float sink) {
    UNROLL for (int r = 0; r < 2; r++) factor[r] = row_finish(&lse[r], rows, r, sink);
}

#endif
