/* The further intrinsics of the avx512bf16 path, a lane at a time, as Intel's manual defines them. */
#ifndef TESTS_EMULATED_BF16_H
#define TESTS_EMULATED_BF16_H

#include <math.h>

static inline vec flushed(vec x) { return (vec)((words)x & ((words)(((words)x & 0x7F800000u) != 0) | 0x80000000u)); }

/* The high halves are added first. */
static inline vec emulated_dot(vec c, words a, words b) {
    c = flushed(vec_fma(flushed((vec)(a & 0xFFFF0000u)), flushed((vec)(b & 0xFFFF0000u)), flushed(c)));
    return flushed(vec_fma(flushed((vec)(a << 16)), flushed((vec)(b << 16)), c));
}

static inline terms emulated_narrow(vec high, vec low) {
    terms result;
    for (int i = 0; i < 2 * LANES; i++) {
        uint32_t x = ((words)flushed(i < LANES ? low : high))[i % LANES];
        result[i] = (uint16_t)((x & 0x7FFFFFFFu) > 0x7F800000u ? x >> 16 | 0x40 : (x + 0x7FFF + (x >> 16 & 1)) >> 16);
    }
    return result;
}

static inline terms emulated_permute(terms order, terms x) {
    terms result;
    for (int i = 0; i < 2 * LANES; i++) result[i] = x[order[i] % (2 * LANES)];
    return result;
}

static inline terms emulated_masked_load(uint32_t mask, const term *from) {
    terms result;
    for (int i = 0; i < 2 * LANES; i++) result[i] = mask >> i & 1 ? from[i] : 0;
    return result;
}

/* The subtraction rounds down too, so it never gives 1. */
static inline vec emulated_fraction(vec x) {
    for (int i = 0; i < LANES; i++) {
        float fraction = isinf(x[i]) ? 0 : x[i] - floorf(x[i]);
        x[i] = fraction == 1 ? 0x1.fffffep-1f : fraction;
    }
    return x;
}

static inline vec emulated_scale(vec x, vec power) {
    for (int i = 0; i < LANES; i++) x[i] = isnan(power[i]) ? power[i] : x[i] * exp2f(floorf(power[i]));
    return x;
}

#undef _mm512_reduce_ps
#define _mm512_dpbf16_ps(c, a, b) emulated_dot(c, (words)(a), (words)(b))
#define _mm512_cvtne2ps_pbh emulated_narrow
#define _mm512_permutexvar_epi16(order, x) emulated_permute((terms)(order), (terms)(x))
#define _mm512_maskz_loadu_epi16 emulated_masked_load
#define _mm512_reduce_ps(x, mode) emulated_fraction(x)
#define _mm512_scalef_ps emulated_scale

#endif
