/* Products of pairs on vectors. The vector header must define vec_dot. */
#ifndef RG_CPU_KERNELS_DOTS_H
#define RG_CPU_KERNELS_DOTS_H

#define PRODUCT_STEP vec_dot
#include "cpu/kernels/product.h"

enum { GRAIN = 8 }; /* pairs are transposed four at a time */

static __attribute__((noinline)) void multiply(const rg_product *product) {
    multiply_blocks(product, product->a_row_step, 1);
}

/* They need the same units as the softmax, so a product beside it is done at once. */
typedef struct {
    char nothing;
} product_steps;

VECTOR_INLINE void begin_steps(product_steps *steps, const rg_product *product) {
    (void)steps;
    if (product) multiply(product);
}

VECTOR_INLINE void take_step(product_steps *steps) { (void)steps; }
VECTOR_INLINE void end_steps(product_steps *steps) { (void)steps; }

#endif
