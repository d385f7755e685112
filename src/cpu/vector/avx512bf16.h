/* Needs AVX-512's F, BW, DQ and BF16. */
#ifndef RG_CPU_VECTOR_AVX512BF16_H
#define RG_CPU_VECTOR_AVX512BF16_H

#include "cpu/vector/avx512.h"

#ifdef RG_EMULATE_AVX512
#include "emulated_bf16.h" /* the tests supply it */
#endif

VECTOR_INLINE vec vec_dot(float a, vec b, vec c) { return _mm512_dpbf16_ps(c, (__m512bh)vec_splat(a), (__m512bh)b); }

VECTOR_INLINE vec vec_pair(vec first, vec second) {
    const terms order = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                         8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    return (vec)_mm512_permutexvar_epi16((__m512i)order, (__m512i)_mm512_cvtne2ps_pbh(second, first));
}

#define HAS_MASKED_LOAD
VECTOR_INLINE terms terms_load_first(const term *from, int count) {
    return (terms)_mm512_maskz_loadu_epi16((__mmask32)((1ull << count) - 1), from);
}

/* With products this fast the exponential is much of the time, and these instructions save a quarter of it. The
 * fraction of -inf is 0. The polynomial is the minimax fit of 2^f on [0, 1], with a relative error of 9e-8. */
#define HAS_OWN_EXP
VECTOR_INLINE vec vec_exp(vec x) {
    vec power = x * 1.44269504f, f = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    vec y = vec_fma(f, vec_splat(0.00186713052f), vec_splat(0.00901702885f));
    y = vec_fma(f, y, vec_splat(0.0557999127f));
    y = vec_fma(f, y, vec_splat(0.240164444f));
    y = vec_fma(f, y, vec_splat(0.693151295f));
    return _mm512_scalef_ps(vec_fma(f, y, vec_splat(1)), power);
}

#endif
