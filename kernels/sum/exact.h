/* A sum of floats that is exact, and so does not depend on the order of its atomic additions.
 *
 * It is a number in fixed point that spans all of fp32. Word i counts units of 2^(32 i - 149), and has room for 2^31
 * terms. The last word counts the terms that are not finite. */
#ifndef SUM_EXACT_H
#define SUM_EXACT_H

#include "ptx/ptx.h"
#include "score/pass_spec.h"

INLINE void exact_clear(u64 *sum) { UNROLL for (int i = 0; i < EXACT_WORDS; i++) sum[i] = 0; }

INLINE void exact_add(u64 *sum, float term) {
    u32 bits = bits_of_float(term), exponent = bits >> 23 & 255, shift = exponent ? exponent - 1 : 0;
    if (exponent == 255) {
        atomic_add_wide(&sum[EXACT_WORDS - 1], 1);
        return;
    }
    u64 size = (u64)((bits & 0x7fffff) | (exponent ? 0x800000 : 0)) << shift % 32;
    UNROLL for (u32 i = 0; i < 2; i++) {
        u64 part = (u32)(size >> 32 * i);
        if (part) atomic_add_wide(&sum[shift / 32 + i], bits >> 31 ? 0 - part : part);
    }
}

/* From the top, so that words that cancel do so before anything is rounded. */
INLINE float exact_round(const u64 *sum) {
    double total = 0;
    for (int i = EXACT_WORDS - 2; i >= 0; i--) total = total * 0x1p32 + (double)(i64)sum[i];
    return sum[EXACT_WORDS - 1] ? float_of_bits(0x7fffffffu) : (float)(total * 0x1p-149);
}

#endif
