/* The softmax of softmax.h with P in FP8, whose narrow range makes the reference fall as well as rise. */
#ifndef SCORE_SOFTMAX_FP8_H
#define SCORE_SOFTMAX_FP8_H

#include "score/softmax.h"

/* Makes P, as an A operand, for the columns [begin, end), which are multiples of 32, and adds it to sums[2]. The scores
 * stay as they are. Returns whether any P may have been too large for its type; the sums of eight tell that cheaply. */
INLINE int exponentiate_fp8(u32 *p, float *sums, const Rows *rows, const float *s, int begin, int end, float scale,
                            int fused) {
    int saturates = 0;
    UNROLL for (int i = begin / 16; i < end / 16; i++) {
        int r = i % 2, step = i / 2;
        float x[8], sum = 0;
        UNROLL for (int j = 0; j < 8; j++) {
            x[j] = rows_weight(rows, r, s[score_index(r, 8 * step + j)], scale, fused);
            sum = j ? sum + x[j] : x[j];
        }
        p[4 * step + r] = pack_fp8(x[0], x[1], x[2], x[3]);
        p[4 * step + r + 2] = pack_fp8(x[4], x[5], x[6], x[7]);
        sums[r] += sum;
        saturates |= sum > P_LIMIT;
    }
    return saturates;
}

/* The same for a whole block whose maximum the rows have taken. */
INLINE void exponentiate_block(u32 *p, float *sums, const Rows *rows, const float *s, int columns, float scale) {
    if (warp_any(rows_are_large(rows)))
        exponentiate_fp8(p, sums, rows, s, 0, columns, scale, 0);
    else
        exponentiate_fp8(p, sums, rows, s, 0, columns, scale, 1);
}

/* The least that a thread's sum should grow by in a block of `columns` keys, on average over a run. At that mean, what
 * underflows in e4m3 is at most 3% of the sum. Behind one heavy key, three threads of four fall short at once. */
INLINE float least_block_sum(int columns) { return light_sum(columns / 4, 10); }

/* Gives lowest[2] for rows_move: a row's reference may fall if one of its threads has sums[r] below `least`. The
 * threads then share their sums, so that a heavy key has this effect only once. */
INLINE void find_lowest(float *lowest, Rows *rows, const float *sums, float least) {
    UNROLL for (int r = 0; r < 2; r++) {
        int is_light = quad_max(least - sums[r]) > 0;
        float whole = quad_sum(rows->sum[r]);
        float fallen = lowest_reference(rows->top[r], whole);
        lowest[r] = is_light ? fallen : rows->top[r];
        rows->sum[r] = is_light ? whole / 4 : rows->sum[r];
    }
}

/* ---- For a kernel that takes no maximum in most blocks ----
 *
 * Real logits spread over most of e4m3's range. So the reference does not sit at the maximum, but as high as the light
 * keys allow, which leaves the most room for heavy ones to come. */

/* The largest P of a run's first block is half the usual. More would let later heavy keys pass unnoticed. */
INLINE void leave_room(Rows *rows) { UNROLL for (int r = 0; r < 2; r++) rows->top[r] += LN_2; }

/* Where the `level`, which is the least sum of the row's threads, would be four times `least`. But the block's
 * `largest` logit gets at most the usual P, or in e4m3 eight times that. A level that overflowed says nothing, and nor
 * does that of large logits. */
INLINE float roomy_reference(const Rows *rows, int r, float largest, float level, float least) {
    float top = rows->top[r], lowest = lowest_reference(top, quad_sum(rows->sum[r]));
    float rise = fast_log2(level) - fast_log2(4 * least), slack = FP8_DTYPE == DTYPE_E4M3 ? 3 * LN_2 : 0;
    float wanted = multiply_add(rise < 128 ? rise : -3, LN_2, top);
    int large = max_float(abs_float(top), abs_float(largest)) > LARGE_LOGIT;
    float plain = level < least ? lowest : top;
    return max_float(largest - (large ? 0 : slack), large ? plain : max_float(lowest, wanted));
}

/* As rows_move, given the sums[2] that the rows came to with the block's P. The threads of a light row share their
 * sums. Returns whether the block has a heavy key, one above the new reference. */
INLINE int rows_make_room(Rows *rows, const float *sums, float least, float *o, int dim, const float *s, int columns,
                          float scale) {
    float factor[2];
    int is_heavy = 0;
    UNROLL for (int r = 0; r < 2; r++) {
        float shared = quad_sum(rows->sum[r]) / 4, largest = largest_logit(s, columns, r, scale);
        float level = -quad_max(-sums[r]), moved = roomy_reference(rows, r, largest, level, least);
        is_heavy |= largest > moved;
        if (level < least) rows->sum[r] = shared;
        factor[r] = row_move(rows, r, moved);
    }
    UNROLL for (int i = 0; i < dim / 2; i++) o[i] *= factor[i / 2 % 2];
    return is_heavy;
}

#endif
