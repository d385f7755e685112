/* Needs Armv8.6's BF16. */
#ifndef RG_CPU_VECTOR_NEONBF16_H
#define RG_CPU_VECTOR_NEONBF16_H

#include "cpu/vector/neon.h"

/* By element, so that no vector unit is spent on a broadcast. With the intrinsic, gcc builds a vector first. */
VECTOR_INLINE vec vec_dot(float a, vec b, vec c) {
    __asm__("bfdot %0.4s, %1.8h, %2.2h[0]" : "+w"(c) : "w"(b), "w"(a));
    return c;
}

/* clang 14 fails on a zip of the intrinsic's results. */
VECTOR_INLINE uint16x8_t to_low_half(vec x) {
    uint16x8_t rounded;
    __asm__("bfcvtn %0.4h, %1.4s" : "=w"(rounded) : "w"(x));
    return rounded;
}

VECTOR_INLINE vec vec_pair(vec first, vec second) {
    return vreinterpretq_f32_u16(vzip1q_u16(to_low_half(first), to_low_half(second)));
}

#endif
