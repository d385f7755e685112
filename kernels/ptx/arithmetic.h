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

/* The body of a function that is one instruction with no side effect. */
/* clang-format off */
#define PTX_RETURN(Type, constraint, text, ...) \
    Type result; \
    asm(text : constraint(result) : __VA_ARGS__); \
    return result
#define PTX_PACK(type) "cvt.rn." type "x2.f32 %0, %2, %1;"
#define PTX_F16_HALF(which) "{ .reg .f16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, " which "; }"
/* clang-format on */

/* These flush subnormal inputs and results to zero. */
INLINE float fast_exp2(float x) { PTX_RETURN(float, "=f", "ex2.approx.ftz.f32 %0, %1;", "f"(x)); }
INLINE float fast_log2(float x) { PTX_RETURN(float, "=f", "lg2.approx.ftz.f32 %0, %1;", "f"(x)); }
INLINE float fast_reciprocal(float x) { PTX_RETURN(float, "=f", "rcp.approx.ftz.f32 %0, %1;", "f"(x)); }
INLINE float fast_tanh(float x) { PTX_RETURN(float, "=f", "tanh.approx.f32 %0, %1;", "f"(x)); }

/* The lowest n bits set; all 32 when n >= 32. */
INLINE u32 low_bits(u32 n) { PTX_RETURN(u32, "=r", "bmsk.clamp.b32 %0, 0, %1;", "r"(n)); }

INLINE int leading_zeros(u32 x) { return __clz((int)x); }

/* The compiler takes these for changed here. So what follows from them is not made once before a loop, and kept. It is
 * also to words what pin_floats of wgmma.h is to floats. */
INLINE void pin_words(u32 *registers, int count) {
    UNROLL for (int i = 0; i < count; i++) asm volatile("" : "+r"(registers[i])::"memory");
}

/* These four, whatever MMA_DTYPE is. */
INLINE u32 pack_f16_pair(float low, float high) { PTX_RETURN(u32, "=r", PTX_PACK("f16"), "f"(low), "f"(high)); }
INLINE u32 pack_bf16_pair(float low, float high) { PTX_RETURN(u32, "=r", PTX_PACK("bf16"), "f"(low), "f"(high)); }
INLINE float f16_pair_low(u32 pair) { PTX_RETURN(float, "=f", PTX_F16_HALF("low"), "r"(pair)); }
INLINE float f16_pair_high(u32 pair) { PTX_RETURN(float, "=f", PTX_F16_HALF("high"), "r"(pair)); }

#if MMA_DTYPE == DTYPE_F16
#define PTX_ELEMENT "f16"

INLINE float pair_low(u32 pair) { return f16_pair_low(pair); }
INLINE float pair_high(u32 pair) { return f16_pair_high(pair); }
INLINE u32 pack_pair(float low, float high) { return pack_f16_pair(low, high); }
#elif MMA_DTYPE == DTYPE_BF16
#define PTX_ELEMENT "bf16"

INLINE float pair_low(u32 pair) { return __uint_as_float(pair << 16); }
INLINE float pair_high(u32 pair) { return __uint_as_float(pair & 0xffff0000u); }
INLINE u32 pack_pair(float low, float high) { return pack_bf16_pair(low, high); }
#endif

#endif
