/* 8-bit floats, from sm_89 on. FP8_DTYPE, if defined, is their type. A word holds four, the first in its lowest byte.
 */
#ifndef PTX_FP8_H
#define PTX_FP8_H

#include "ptx/mma.h"

/* Byte i of the result is the one that the i-th hex digit of `selector` names, from the right: 0 to 3 are those of
 * `low`, and 4 to 7 those of `high`. Every target has this. */
INLINE u32 permute_bytes(u32 low, u32 high, u32 selector) { return __byte_perm(low, high, selector); }

#if defined(FP8_DTYPE) && TARGET >= 89
#if FP8_DTYPE == DTYPE_E4M3
#define PTX_FP8 "e4m3"
#else
#define PTX_FP8 "e5m2"
#endif

/* clang-format off */
#define PTX_PACK_FOUR(type) \
    "{ .reg .b16 low, high; cvt.rn.satfinite." type "x2.f32 low, %2, %1;\n" \
    "cvt.rn.satfinite." type "x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
/* clang-format on */

/* Rounds to nearest even, into either FP8 type: `dtype` should be a constant. What is too large, infinity too, becomes
 * the largest finite value. */
INLINE u32 pack_fp8_as(int dtype, float a, float b, float c, float d) {
    if (dtype == DTYPE_E4M3) {
        PTX_RETURN(u32, "=r", PTX_PACK_FOUR("e4m3"), "f"(a), "f"(b), "f"(c), "f"(d));
    }
    PTX_RETURN(u32, "=r", PTX_PACK_FOUR("e5m2"), "f"(a), "f"(b), "f"(c), "f"(d));
}

INLINE u32 pack_fp8(float a, float b, float c, float d) { return pack_fp8_as(FP8_DTYPE, a, b, c, d); }

/* Gives two pairs of f16, whatever MMA_DTYPE is. They are exact. */
INLINE void unpack_fp8(u32 *pairs, u32 four) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;\n"
        "cvt.rn.f16x2." PTX_FP8 "x2 %0, low;\n"
        "cvt.rn.f16x2." PTX_FP8 "x2 %1, high; }"
        : "=r"(pairs[0]), "=r"(pairs[1])
        : "r"(four));
}

/* d[16 x 8] += a[16 x 32] b[32 x 8]. d is as for mma. With g = lane / 4 and c = 4 (lane % 4):
 *   a[i] is row g + 8 (i % 2), four columns from c + 16 (i / 2);
 *   b[i] is column g, four rows from c + 16 i.
 * It needs NVRTC 12.4. */
INLINE void mma_fp8(float *d, const u32 *a, const u32 *b) { PTX_MMA(32, PTX_FP8, d, a, b); }
#endif

#endif
