/* Over an FP8 cache the products are in f16. */
#ifndef DECODE_WIDEN_H
#define DECODE_WIDEN_H

#include "score/layout.h"

/* What widen's results must be multiplied by. */
#define WIDEN_FACTOR (KV_DTYPE == DTYPE_E4M3 && TARGET < 89 ? 256.0f : 1.0f)

/* Four of FP8 to two pairs of f16. e5m2 is the upper byte of an f16. So is e4m3, one bit lower, but for its NaN. */
INLINE void widen(u32 *pairs, u32 four) {
#if KV_DTYPE == DTYPE_E4M3 && TARGET >= 89
    unpack_fp8(pairs, four);
#else
    UNROLL for (int i = 0; i < 2; i++) {
        u32 bytes = permute_bytes(four, 0, i ? 0x3424 : 0x1404), size = bytes >> 1 & 0x3f803f80;
        u32 nan = (size + 0x00800080) & 0x40004000;
        pairs[i] = KV_DTYPE == DTYPE_E5M2 ? bytes : (bytes & 0x80008000) | size | nan;
    }
#endif
}

/* Turns row r of q from bf16 into f16, with its largest element near 2^14. That is exact down to 2^-31 of the largest.
 * Returns the power of two that undoes the scaling. */
INLINE float convert_row(u32 *q, int dim, int r) {
    float largest = 0;
    UNROLL for (int i = r; i < dim / 4; i += 2) {
        largest = max_float(
            largest, max_float(abs_float(float_of_bits(q[i] << 16)), abs_float(float_of_bits(q[i] & 0xffff0000u))));
    }
    u32 exponent = (u32)clamp_int((int)(bits_of_float(quad_max(largest)) >> 23), 15, 254);
    float factor = float_of_bits((2 * 127 + 14 - exponent) << 23);
    UNROLL for (int i = r; i < dim / 4; i += 2) {
        q[i] = pack_pair(float_of_bits(q[i] << 16) * factor, float_of_bits(q[i] & 0xffff0000u) * factor);
    }
    return float_of_bits((exponent - 14) << 23);
}

#endif
