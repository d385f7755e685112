/* The register-blocked product behind all five matrix products of attention. */
#ifndef RG_CPU_KERNELS_PRODUCT_H
#define RG_CPU_KERNELS_PRODUCT_H

#include "cpu/kernels/math.h"

/* c plus a float of a times a vector of b. */
#ifndef PRODUCT_STEP
#define PRODUCT_STEP(a, b, c) vec_fma(vec_splat(a), b, c)
#endif

/* The sums start from zero and meet c at the end, which keeps the rounding error of a long sum small. */
VECTOR_INLINE void multiply_block(const rg_product *product, int first, int rows, ptrdiff_t row_step,
                                  ptrdiff_t depth_step) {
    vec sums[PRODUCT_ROWS][PANEL_VECTORS];
    UNROLLED
    for (int i = 0; i < rows; i++) {
        UNROLLED
        for (int n = 0; n < PANEL_VECTORS; n++) sums[i][n] = (vec){0};
    }
    const float *a = product->a + first * row_step, *b = product->b;
    ptrdiff_t b_pitch = product->b_pitch, c_pitch = product->c_pitch;
#pragma GCC unroll 2
    for (int left = product->depth; left > 0; left--, a += depth_step, b += b_pitch) {
        vec operands[PANEL_VECTORS];
        UNROLLED
        for (ptrdiff_t n = 0; n < PANEL_VECTORS; n++) operands[n] = vec_load(b + n * LANES);
        UNROLLED
        for (int i = 0; i < rows; i++) {
            float x = a[i * row_step];
            UNROLLED
            for (int n = 0; n < PANEL_VECTORS; n++) sums[i][n] = PRODUCT_STEP(x, operands[n], sums[i][n]);
        }
    }
    float *c = product->c + first * c_pitch;
    const float *keep = product->keep;
    UNROLLED
    for (ptrdiff_t n = 0; n < PANEL_VECTORS; n++) {
        float *column = c + n * LANES;
        if (keep) {
            vec kept = vec_load(keep + n * LANES);
            UNROLLED
            for (int i = 0; i < rows; i++)
                vec_store(column + i * c_pitch, vec_fma(vec_load(column + i * c_pitch), kept, sums[i][n]));
        } else if (product->adds) {
            vec factor = vec_splat(product->factor);
            UNROLLED
            for (int i = 0; i < rows; i++)
                vec_store(column + i * c_pitch, vec_fma(sums[i][n], factor, vec_load(column + i * c_pitch)));
        } else {
            vec factor = vec_splat(product->factor);
            UNROLLED
            for (int i = 0; i < rows; i++) vec_store(column + i * c_pitch, sums[i][n] * factor);
        }
    }
}

VECTOR_INLINE void multiply_blocks(const rg_product *product, ptrdiff_t row_step, ptrdiff_t depth_step) {
    int row = 0, rows = product->rows;
    /* Blocks of under 4 rows cannot hide the latency of their sums, so 8 rows are better done as 4 and 4 than 6 and 2.
     */
    for (; rows - row >= PRODUCT_ROWS && (PRODUCT_ROWS != 6 || rows - row != 8); row += PRODUCT_ROWS)
        multiply_block(product, row, PRODUCT_ROWS, row_step, depth_step);
    for (; PRODUCT_ROWS > 4 && rows - row >= 4; row += 4) multiply_block(product, row, 4, row_step, depth_step);
    for (; row < rows; row++) multiply_block(product, row, 1, row_step, depth_step);
}

#endif
