/* Arithmetic, and pairs of 16-bit elements. */
#ifndef PTX_ARITHMETIC_H
#define PTX_ARITHMETIC_H

#include "math/language.h"
#include "math/variant.h"

INLINE float float_of_bits(u32 bits) { return __uint_as_float(bits); }
INLINE u32 bits_of_float(float x) { return __float_as_uint(x); }

/* Passes over a NaN. */
INLINE float max_float(float a, float b) { return fmaxf(a, b); }
INLINE float abs_float(float x) { return fabsf(x); }
INLINE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }

/* Never fused with an addition that follows. */
INLINE float multiply_rounded(float a, float b) { return __fmul_rn(a, b); }

/* These flush subnormal inputs and results to zero. */
INLINE float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

INLINE float fast_log2(float x) {
    float y;
    asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

INLINE float fast_reciprocal(float x) {
    float y;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

INLINE float fast_tanh(float x) {
    float y;
    asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

/* The lowest n bits set; all 32 when n >= 32. */
INLINE u32 low_bits(u32 n) {
    u32 bits;
    asm("bmsk.clamp.b32 %0, 0, %1;" : "=r"(bits) : "r"(n));
    return bits;
}

INLINE int leading_zeros(u32 x) { return __clz((int)x); }

/* These three, whatever MMA_DTYPE is. */
INLINE u32 pack_f16_pair(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

INLINE u32 pack_bf16_pair(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

INLINE float f16_pair_low(u32 pair) {
    float x;
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, low; }" : "=f"(x) : "r"(pair));
    return x;
}

#ifdef MMA_DTYPE
#if MMA_DTYPE == DTYPE_F16
#define PTX_ELEMENT "f16"

INLINE float pair_low(u32 pair) { return f16_pair_low(pair); }

INLINE float pair_high(u32 pair) {
    float x;
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, high; }" : "=f"(x) : "r"(pair));
    return x;
}
#else
#define PTX_ELEMENT "bf16"

INLINE float pair_low(u32 pair) { return __uint_as_float(pair << 16); }
INLINE float pair_high(u32 pair) { return __uint_as_float(pair & 0xffff0000u); }
#endif

INLINE u32 pack_pair(float low, float high) {
    u32 pair;
    asm("cvt.rn." PTX_ELEMENT "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}
#endif

#endif
