/* Needs Armv8.6's BF16. */
#ifndef RG_CPU_VECTOR_NEONBF16_H
#define RG_CPU_VECTOR_NEONBF16_H

#include "cpu/vector/neon.h"

VECTOR_INLINE vec vec_dot(vec a, vec b, vec c) {
    return vbfdotq_f32(c, vreinterpretq_bf16_f32(b), vreinterpretq_bf16_f32(a));
}

VECTOR_INLINE vec vec_pair(vec first, vec second) {
    uint16x8_t low = vreinterpretq_u16_bf16(vcvtq_low_bf16_f32(first));
    return vreinterpretq_f32_u16(vzip1q_u16(low, vreinterpretq_u16_bf16(vcvtq_low_bf16_f32(second))));
}

#endif
