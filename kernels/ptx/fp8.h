/* 8-bit floats, from sm_89 on. FP8_DTYPE, if defined, is their type. A word holds four, the first in its lowest byte.
 */
#ifndef PTX_FP8_H
#define PTX_FP8_H

#include "math/language.h"
#include "math/variant.h"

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
#define PACK_FOUR(type, four, a, b, c, d) \
    asm("{ .reg .b16 low, high;\n" \
        "cvt.rn.satfinite." type "x2.f32 low, %2, %1;\n" \
        "cvt.rn.satfinite." type "x2.f32 high, %4, %3;\n" \
        "mov.b32 %0, {low, high}; }" \
        : "=r"(four) : "f"(a), "f"(b), "f"(c), "f"(d))
/* clang-format on */

/* Rounds to nearest even, into either FP8 type: `dtype` should be a constant. What is too large, infinity too, becomes
 * the largest finite value. */
INLINE u32 pack_fp8_as(int dtype, float a, float b, float c, float d) {
    u32 four;
    if (dtype == DTYPE_E4M3)
        PACK_FOUR("e4m3", four, a, b, c, d);
    else
        PACK_FOUR("e5m2", four, a, b, c, d);
    return four;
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
INLINE void mma_fp8(float *d, const u32 *a, const u32 *b) {
    asm("mma.sync.aligned.m16n8k32.row.col.f32." PTX_FP8 "." PTX_FP8 ".f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

#if TARGET == 90
#include "ptx/wgmma.h"

/* As WGMMA_SS and WGMMA_RS, but with a[64 x 32] and b[32 x n], which are always K-major, and with A's registers as for
 * mma_fp8. d keeps only 13 bits of its fraction, so a long sum must be carried on outside it. */
#define WGMMA_FP8_SS(n, d, add, a, b) WGMMA_FORM(WGMMA_FP8_SS_, n, d, add, a, b)
#define WGMMA_FP8_RS(n, d, add, a, b) WGMMA_FORM(WGMMA_FP8_RS_, n, d, add, a, b)

/* clang-format off */
#define WGMMA_FP8_HEAD(n, add) \
    "{ .reg .pred p; setp.ne.b32 p, %" #add ", 0;\n" \
    "wgmma.mma_async.sync.aligned.m64n" #n "k32.f32." PTX_FP8 "." PTX_FP8 " {%0" ACC_##n(WGMMA_TEXT, _) "}, "
#define WGMMA_FP8_SS_(n, d, add, a, b, i0, i1, i2, i3, i4, i5, i6) \
    asm volatile(WGMMA_FP8_HEAD(n, i0) "%" #i1 ", %" #i2 ", p, 1, 1; }" \
                 : "+f"((d)[0]) ACC_##n(WGMMA_REGISTER, d) \
                 : "r"((int)(add)), "l"(a), "l"(b))
#define WGMMA_FP8_RS_(n, d, add, a, b, i0, i1, i2, i3, i4, i5, i6) \
    asm volatile(WGMMA_FP8_HEAD(n, i0) "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", p, 1, 1; }" \
                 : "+f"((d)[0]) ACC_##n(WGMMA_REGISTER, d) \
                 : "r"((int)(add)), "r"((a)[0]), "r"((a)[1]), "r"((a)[2]), "r"((a)[3]), "l"(b))
/* clang-format on */
#endif
#endif

#endif
