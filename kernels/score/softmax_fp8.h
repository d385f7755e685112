/* FP8 attention on a warp's 16 rows, in the accumulator layout of mma and wgmma.
 *
 * Two permutations spare all shuffles. Each 16 keys enter P V in the order 0 1 8 9 2 3 10 11 and so on, in which a
 * thread holds their scores. And each 16 columns of V enter it as 0 2 4 .. 14 1 3 .. 15, which leaves each thread with
 * four adjacent columns of o.
 *
 * The FP8 tensor cores of sm_89 and sm_90 keep 13 bits of a score. That is plenty for P, but lse is held to fp32's
 * precision. So a call that asks for lse widens Q and K to f16, which is exact, and multiplies them as that. */
#ifndef SCORE_SOFTMAX_FP8_H
#define SCORE_SOFTMAX_FP8_H

#include "io/fp8.h"
#include "sum/rows_carry.h"

/* ---- Q and K ---- */

/* Turns a fragment of 32 FP8 columns into two of 16 f16 columns. Q and K get the same order of columns. */
INLINE void widen_fragment(u32 *wide, const u32 *narrow) {
    UNROLL for (int i = 0; i < 4; i++) {
        u32 pairs[2];
        unpack_fp8(pairs, narrow[i]);
        wide[i / 2 * 4 + i % 2] = pairs[0];
        wide[i / 2 * 4 + i % 2 + 2] = pairs[1];
    }
}

/* ---- P ---- */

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
 * threads then share their sums, so that a heavy key has this effect only once. Returns whether either row's may fall.
 */
INLINE int find_lowest(float *lowest, Rows *rows, const float *sums, float least) {
    int falls = 0;
    UNROLL for (int r = 0; r < 2; r++) {
        int is_light = quad_max(least - sums[r]) > 0;
        float whole = quad_sum(rows->sum[r]);
        float fallen = lowest_reference(rows->top[r], whole);
        lowest[r] = is_light ? fallen : rows->top[r];
        rows->sum[r] = is_light ? whole / 4 : rows->sum[r];
        falls |= is_light;
    }
    return falls;
}

/* ---- V ---- */

/* Turns 32 keys by 16 columns of V, as load_matrices_transposed gives them when each lane points at a key, into two B
 * operands: that of the even columns, then that of the odd ones. */
INLINE void transpose_values(u32 *b, const u32 *loaded) {
    UNROLL for (int i = 0; i < 4; i++) {
        b[i] = permute_bytes(loaded[i % 2 * 2], loaded[i % 2 * 2 + 1], i / 2 ? 0x7531 : 0x6420);
    }
}

/* ---- o ---- */

INLINE void store_rows_as(int dtype, char *const *rows, int columns, const float *o, int dim) {
    int bytes = dtype == DTYPE_BF16 || dtype == DTYPE_F16 ? 2 : 1;
    UNROLL for (int r = 0; r < 2; r++) {
        int end = rows[r] ? columns : 0;
        char *own = rows[r] + thread_index() % 4 * 4 * bytes;
        UNROLL for (int i = 0; i < dim / 16; i++) {
            const float *x = &o[8 * i + 2 * r];
            store_four_if(16 * i < end, dtype, own + 16 * i * bytes, x[0], x[4], x[1], x[5]);
        }
    }
    sync_warp(); /* or else ptxas makes a branch of the last store after all */
}

/* Writes a thread's two rows from an accumulator of `dim` columns, which it uses up, with the factors of rows_finish. A
 * row outside its sequence is NULL. `columns` is a multiple of 16. */
INLINE void store_fp8_output(const Fp8Call *fp8, Fp8Scales scales, char *const *rows, int columns, float *o, int dim,
                             const float *factor) {
    if (fp8->out_amax) {
        u32 magnitude = 0;
        UNROLL for (int r = 0; r < 2; r++) {
            u32 own = 0;
            UNROLL for (int j = 0; j < dim / 4; j++) own = larger_magnitude(own, o[score_index(r, j)]);
            magnitude = larger_magnitude(magnitude, rows[r] ? float_of_bits(own) * (factor[r] * scales.v) : 0);
        }
        report_magnitude(fp8, magnitude);
    }
    float scaled[2] = {factor[0] * scales.v * scales.out, factor[1] * scales.v * scales.out};
    UNROLL for (int i = 0; i < dim / 2; i++) o[i] *= scaled[i / 2 % 2];
    if (fp8->out_dtype == DTYPE_BF16)
        store_rows_as(DTYPE_BF16, rows, columns, o, dim);
    else if (fp8->out_dtype == DTYPE_F16)
        store_rows_as(DTYPE_F16, rows, columns, o, dim);
    else if (fp8->out_dtype == DTYPE_E4M3)
        store_rows_as(DTYPE_E4M3, rows, columns, o, dim);
    else
        store_rows_as(DTYPE_E5M2, rows, columns, o, dim);
}

#endif
