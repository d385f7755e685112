/* Products of fp32 matrices, to fp32's accuracy, on the tensor cores. A matrix is as in matrix.h, where an element
 * counts as two columns, so a panel is 32 elements wide.
 *
 * An operand is split into a high and a low part of TF32, and three of their four products are made. The tensor cores
 * round their sums towards zero, so they add up only DEPTH terms, and those sums are added in fp32.
 *
 * With ONE_PRODUCT an operand is only rounded to TF32. */
#ifndef MMA_TF32_H
#define MMA_TF32_H

#include "mma/matrix.h"
#include "score/layout.h"

enum { DEPTH = 32 };

typedef struct {
    u32 high[4], low[4];
} SplitFragment;

/* The high part is rounded to nearest, so that what is lost has no bias. mma_tf32 cuts the low one itself. */
INLINE void split_float(u32 *high, u32 *low, u32 bits) {
    /* The sum of bits may turn a NaN into 0, which the low part makes up for. Without that, half a unit is added as a
     * float, and mma_tf32 cuts the rest. */
    *high = ONE_PRODUCT
                ? bits_of_float(multiply_add(float_of_bits(bits & 0xff800000u), 1.0f / 2048, float_of_bits(bits)))
                : (bits + 0x1000u) & 0xffffe000u;
    *low = bits_of_float(float_of_bits(bits) - float_of_bits(*high));
}

INLINE SplitFragment split_fragment(const u32 *four) {
    SplitFragment split;
    UNROLL for (int i = 0; i < 4; i++) split_float(&split.high[i], &split.low[i], four[i]);
    return split;
}

/* d += a b, as in mma_tf32. With `is_transposed`, a constant, d gets the bits of the product with a and b exchanged. */
INLINE void multiply_split(float *d, const SplitFragment *a, const u32 *b, int is_transposed) {
    u32 high[2], low[2];
    UNROLL for (int i = 0; i < 2; i++) split_float(&high[i], &low[i], b[i]);
    if (!ONE_PRODUCT) {
        mma_tf32(d, is_transposed ? a->high : a->low, is_transposed ? low : high);
        mma_tf32(d, is_transposed ? a->low : a->high, is_transposed ? high : low);
    }
    mma_tf32(d, a->high, high);
}

INLINE Matrix panel_of(Matrix m, int panel) { return matrix_at(m.address + (u32)(panel * m.rows) * 128, m.rows, 64); }

/* sums += the fragment a, times the transpose of the k-th 8 elements of the panel's rows. */
INLINE void multiply_by_panel(float *sums, const u32 *a, Matrix panel, int k, int is_transposed) {
    SplitFragment split = split_fragment(a);
    UNROLL for (int i = 0; i < panel.rows / 16; i++) {
        u32 b[4];
        load_matrices(b, chunk_address(panel, across_offset(panel), 16 * (u32)i, 2 * (u32)k));
        multiply_split(&sums[8 * i], &split, &b[0], is_transposed);
        multiply_split(&sums[8 * i + 4], &split, &b[2], is_transposed);
    }
}

/* out += a's 16 rows from `row` on, times the transpose of all b's rows, of which there are at most 64. */
INLINE void multiply_floats_across(float *out, Matrix a, int row, Matrix b, int is_transposed) {
    NO_UNROLL for (int panel = 0; panel < a.dim / 64; panel++) { /* unrolled, it spills */
        float own[32];
        floats_clear(own, b.rows / 2);
        UNROLL for (int k = 0; k < DEPTH / 8; k++) {
            u32 four[4];
            fragment_load(four, panel_of(a, panel), row, k);
            multiply_by_panel(own, four, panel_of(b, panel), k, is_transposed);
        }
        UNROLL for (int i = 0; i < b.rows / 2; i++) out[i] += own[i];
    }
}

/* The same bits from the first 16 rows of a tensor, for a kernel whose shared memory has no room for them. */
INLINE void multiply_global_across(float *out, GlobalRows a, Matrix b, int is_transposed) {
    int lane = (int)(thread_index_anew() % 32);
    NO_UNROLL for (int panel = 0; 64 * panel < a.columns; panel++) {
        float own[32];
        u32 words[DEPTH / 2];
        UNROLL for (int i = 0; i < DEPTH / 2; i++) {
            int row = lane / 4 + 8 * (i % 2), chunk = 8 * panel + i / 2;
            words[i] = row < a.rows && 8 * chunk < a.columns ? ((const u32 *)global_chunk(a, row, chunk))[lane % 4] : 0;
        }
        floats_clear(own, b.rows / 2);
        UNROLL for (int k = 0; k < DEPTH / 8; k++) {
            multiply_by_panel(own, &words[4 * k], panel_of(b, panel), k, is_transposed);
        }
        UNROLL for (int i = 0; i < b.rows / 2; i++) out[i] += own[i];
    }
}

/* out += weights b, where the weights are an accumulator of DEPTH columns, and b has as many rows. Past `dim`
 * elements its rows hold zeros.
 *
 * The terms are taken in the order in which a thread holds the weights. So that it can load 16 bytes of b at a time,
 * `out` has its columns in an order of its own, which floats_write undoes. Its rows are as in any accumulator. */
INLINE void multiply_floats_down(float *out, const float *weights, Matrix b, int dim) {
    u32 lane = thread_index_anew() % 32;
    SplitFragment split[DEPTH / 8];
    UNROLL for (int k = 0; k < DEPTH / 8; k++) {
        const float *own = &weights[4 * k];
        u32 four[4] = {bits_of_float(own[0]), bits_of_float(own[2]), bits_of_float(own[1]), bits_of_float(own[3])};
        split[k] = split_fragment(four);
    }
    UNROLL for (int panel = 0; panel < b.dim / 64; panel++) {
        if (b.dim >= 256 && DEPTH * panel >= dim) continue; /* the branch also keeps ptxas from spilling */
        float own[16];
        floats_clear(own, 16);
        UNROLL for (int k = 0; k < DEPTH / 8; k++) {
            float rows[2][4];
            UNROLL for (u32 i = 0; i < 2; i++) {
                u32 offset = chunk_offset(b, lane % 4 * 2 + i, lane / 4);
                shared_load_floats(rows[i], chunk_address(b, offset, 8 * (u32)k, 8 * (u32)panel));
            }
            UNROLL for (int i = 0; i < 4; i++) {
                u32 two[2] = {bits_of_float(rows[0][i]), bits_of_float(rows[1][i])};
                multiply_split(&own[4 * i], &split[k], two, 0);
            }
        }
        UNROLL for (int i = 0; i < 16; i++) out[16 * panel + i] += own[i];
    }
}

/* Writes such an `out` of `dim` elements to the tensor's first 16 rows. A thread's two rows have a factor each. */
INLINE void floats_write(GlobalRows tensor, const float *values, int dim, const float *factors) {
    int lane = (int)(thread_index_anew() % 32);
    UNROLL for (int i = 0; i < dim / 8; i++) {
        int r = i / 2 % 2, row = lane / 4 + 8 * r, chunk = i / 4 * 8 + lane % 4 * 2 + i % 2;
        u32 four[4];
        UNROLL for (int j = 0; j < 4; j++) four[j] = bits_of_float(values[i / 4 * 16 + 4 * j + i % 4] * factors[r]);
        if (row < tensor.rows && 8 * chunk < tensor.columns) global_store_words(global_chunk(tensor, row, chunk), four);
    }
    sync_warp();
}

#endif
