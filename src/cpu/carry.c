#include "cpu/carry.h"

void rg_clear_carries(const rg_rows *output) {
    const rg_rows out = *output;
    for (int row = 0; row < out.count; row++)
        for (int d = 0; d < out.dim; d++) rg_store(out.address[row], out.dtype, d * out.stride, 0);
}

/* A sum that the output cannot hold stays where it is: later terms, or the scale, may bring it back in range. */
void rg_carry(const rg_rows *output, float *sums, ptrdiff_t row_step, ptrdiff_t dim_step) {
    const rg_rows out = *output;
    double largest = out.dtype == REGARD_F16 ? LARGEST_F16 : 0x1p127;
    for (int row = 0; row < out.count; row++)
        for (int d = 0; d < out.dim; d++) {
            float *sum = sums + row * row_step + d * dim_step;
            double total = rg_load(out.address[row], out.dtype, d * out.stride) + *sum;
            if (!(fabs(total) <= largest)) continue;
            rg_store(out.address[row], out.dtype, d * out.stride, total);
            *sum = (float)(total - rg_load(out.address[row], out.dtype, d * out.stride));
        }
}

void rg_take_back_carries(const rg_rows *output, float *sums, ptrdiff_t row_step) {
    const rg_rows out = *output;
    for (int row = 0; row < out.count; row++)
        for (int d = 0; d < out.dim; d++)
            sums[row * row_step + d] += (float)rg_load(out.address[row], out.dtype, d * out.stride);
}
