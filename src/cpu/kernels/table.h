/* All the kernels, for the vector header that was included first. */
#ifndef RG_CPU_KERNELS_TABLE_H
#define RG_CPU_KERNELS_TABLE_H

#include "cpu/kernels/few.h"
#include "cpu/kernels/function.h"
#include "cpu/kernels/product.h"
#include "cpu/kernels/rows.h"
#include "cpu/kernels/scores.h"
#include "cpu/kernels/transpose.h"

static __attribute__((noinline)) void multiply_by_rows(const rg_product *product) {
    multiply_blocks(product, product->a_row_step, 1);
}

static __attribute__((noinline)) void multiply_by_columns(const rg_product *product) {
    multiply_blocks(product, 1, product->a_depth_step);
}

static void multiply(const rg_product *product) {
    if (product->a_depth_step == 1) {
        multiply_by_rows(product);
    } else {
        multiply_by_columns(product);
    }
}

#define PATH_TABLE(path_name)                                                                                          \
    {                                                                                                                  \
        .name = (path_name), .panel = PANEL, .load_rows = load_rows, .store_rows = store_rows, .transpose = transpose, \
        .dot = dot, .blend = blend, .multiply = multiply, .score_few = score_few, .weigh_few = weigh_few,              \
        .softcap = softcap, .add_bias = add_bias, .add_alibi = add_alibi, .mask = mask, .keep_shown = keep_shown,      \
        .draw_dropout = draw_dropout, .softmax = softmax, .differentiate = differentiate,                              \
        .apply_function = apply_function, .hide_slopes = hide_slopes, .add_array_gradients = add_array_gradients,      \
    }

#endif
