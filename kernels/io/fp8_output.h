/* The output of a forward with an FP8 q: o in any of four types, and its largest magnitude. */
#ifndef IO_FP8_OUTPUT_H
#define IO_FP8_OUTPUT_H

#include "io/fp8.h"

/* The bits of magnitudes are ordered as their values are, with NaN on top. */
INLINE u32 larger_magnitude(u32 magnitude, float x) {
    u32 other = bits_of_float(x) & 0x7fffffffu;
    return other > magnitude ? other : magnitude;
}

/* The whole warp adds its lanes' magnitudes to out_amax. */
INLINE void report_magnitude(const Fp8Call *fp8, u32 magnitude) {
    UNROLL for (int distance = 16; distance > 0; distance /= 2) {
        magnitude = larger_magnitude(magnitude, warp_exchange(float_of_bits(magnitude), distance));
    }
    /* ptxas would wrap a branch around an atomic whose address it knows to be the same in every lane. */
    u32 lane = thread_index() % 32;
    atomic_max_if(lane == 0, fp8->out_amax + lane, magnitude);
    sync_warp();
}

/* Rounds as many values as fill a word of o: two, or four. `dtype` should be a constant. */
INLINE u32 pack_output(int dtype, const float *x) {
    if (dtype == DTYPE_BF16) return pack_bf16_pair(x[0], x[1]);
    if (dtype == DTYPE_F16) return pack_f16_pair(saturate_f16(x[0]), saturate_f16(x[1]));
    return pack_fp8_as(dtype, x[0], x[1], x[2], x[3]);
}

INLINE void store_rows_as(int dtype, char *const *rows, int columns, const float *o, int dim) {
    int bytes = DTYPE_BYTES(dtype);
    UNROLL for (int r = 0; r < 2; r++) {
        int end = rows[r] ? columns : 0;
        char *own = rows[r] + thread_index() % 4 * 4 * bytes;
        UNROLL for (int i = 0; i < dim / 16; i++) {
            const float *x = &o[8 * i + 2 * r], four[4] = {x[0], x[4], x[1], x[5]};
            u32 word = pack_output(dtype, four);
            if (bytes == 1) global_store_word_if(16 * i < end, own + 16 * i, word);
            if (bytes == 2) global_store_pair_if(16 * i < end, own + 32 * i, word, pack_output(dtype, four + 2));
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
