/* A warpgroup's asynchronous matrix product, on sm_90 alone. */
#ifndef PTX_WGMMA_H
#define PTX_WGMMA_H

#include "ptx/fp8.h"

INLINE void wgmma_fence(void) { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit(void) { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/* Waits until at most `pending` of the latest committed groups are unfinished. */
#define WGMMA_WAIT(pending) asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"((int)(pending)) : "memory")

/* The compiler does not know that wgmma is asynchronous. These emit nothing; they keep it from moving a read of the
 * registers above a wait, or a write below a fence. */
INLINE void pin_floats(float *registers, int count) {
    UNROLL for (int i = 0; i < count; i++) asm volatile("" : "+f"(registers[i])::"memory");
}

/* d[64 x n] = a[64 x 16] b[16 x n] + (add ? d : 0). n must expand to a plain number, a multiple of 16 up to 256.
 *
 * b is a 64-bit matrix descriptor. So is a in the SS form; in the RS form it is four registers, laid out within each
 * warp as for mma. A `transposed` flag is 0 when the operand's rows in shared memory run along the 16 (K-major), and 1
 * when they run along the 64 or the n (MN-major).
 *
 * d[i] is row 16 warp + lane / 4 + 8 (i / 2 % 2), column 8 (i / 4) + 2 (lane % 4) + i % 2. */
#define WGMMA_SS(n, d, add, a, a_transposed, b, b_transposed)                                                          \
    WGMMA_FORM(WGMMA_SS_, n, HALF, d, add, a, a_transposed, b, b_transposed)
#define WGMMA_RS(n, d, add, a, b, b_transposed) WGMMA_FORM(WGMMA_RS_, n, HALF, d, add, a, b, b_transposed)

/* The same in FP8, with a[64 x 32] and b[32 x n], which are always K-major, and with A's registers as for mma_fp8.
 * d keeps only 13 bits of its fraction, so a long sum must be carried on outside it. */
#define WGMMA_FP8_SS(n, d, add, a, b) WGMMA_FORM(WGMMA_SS_, n, FP8, d, add, a, 0, b, 0)
#define WGMMA_FP8_RS(n, d, add, a, b) WGMMA_FORM(WGMMA_RS_, n, FP8, d, add, a, b, 0)

/* clang-format off */
#define WGMMA_HALF_TYPES "k16.f32." PTX_ELEMENT "." PTX_ELEMENT
#define WGMMA_FP8_TYPES "k32.f32." PTX_FP8 "." PTX_FP8
#define WGMMA_HALF_FLAGS(transposed) "p, 1, 1, " transposed "; }"
#define WGMMA_FP8_FLAGS(transposed) "p, 1, 1; }"
#define WGMMA_FORM(form, n, ...) WGMMA_APPLY(form, n, __VA_ARGS__, AFTER_##n)
#define WGMMA_APPLY(form, ...) form(__VA_ARGS__)
#define WGMMA_TEXT(d, i) ", %" #i
#define WGMMA_REGISTER(d, i) , "+f"((d)[i])
#define WGMMA_HEAD(n, kind, add) \
    "{ .reg .pred p; setp.ne.b32 p, %" #add ", 0;\n" \
    "wgmma.mma_async.sync.aligned.m64n" #n WGMMA_##kind##_TYPES " {%0" ACC_##n(WGMMA_TEXT, _) "}, "
#define WGMMA_SS_(n, kind, d, add, a, ta, b, tb, i0, i1, i2, i3, i4, i5, i6) \
    asm volatile(WGMMA_HEAD(n, kind, i0) "%" #i1 ", %" #i2 ", " WGMMA_##kind##_FLAGS("%" #i3 ", %" #i4) \
                 : "+f"((d)[0]) ACC_##n(WGMMA_REGISTER, d) \
                 : "r"((int)(add)), "l"(a), "l"(b), "n"((int)(ta)), "n"((int)(tb)))
#define WGMMA_RS_(n, kind, d, add, a, b, tb, i0, i1, i2, i3, i4, i5, i6) \
    asm volatile(WGMMA_HEAD(n, kind, i0) "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", " \
                 WGMMA_##kind##_FLAGS("%" #i6) \
                 : "+f"((d)[0]) ACC_##n(WGMMA_REGISTER, d) \
                 : "r"((int)(add)), "r"((a)[0]), "r"((a)[1]), "r"((a)[2]), "r"((a)[3]), "l"(b), "n"((int)(tb)))

/* ACC_n applies F to the accumulator indices from 1 to n / 2 - 1. AFTER_n numbers the asm operands that follow them. */
#define ACC_16(F, d) F(d, 1) F(d, 2) F(d, 3) F(d, 4) F(d, 5) F(d, 6) F(d, 7)
#define ACC_32(F, d) ACC_16(F, d) F(d, 8) F(d, 9) F(d, 10) F(d, 11) F(d, 12) F(d, 13) F(d, 14) F(d, 15)
#define ACC_48(F, d) ACC_32(F, d) F(d, 16) F(d, 17) F(d, 18) F(d, 19) F(d, 20) F(d, 21) F(d, 22) F(d, 23)
#define ACC_64(F, d) ACC_48(F, d) F(d, 24) F(d, 25) F(d, 26) F(d, 27) F(d, 28) F(d, 29) F(d, 30) F(d, 31)
#define ACC_80(F, d) ACC_64(F, d) F(d, 32) F(d, 33) F(d, 34) F(d, 35) F(d, 36) F(d, 37) F(d, 38) F(d, 39)
#define ACC_96(F, d) ACC_80(F, d) F(d, 40) F(d, 41) F(d, 42) F(d, 43) F(d, 44) F(d, 45) F(d, 46) F(d, 47)
#define ACC_112(F, d) ACC_96(F, d) F(d, 48) F(d, 49) F(d, 50) F(d, 51) F(d, 52) F(d, 53) F(d, 54) F(d, 55)
#define ACC_128(F, d) ACC_112(F, d) F(d, 56) F(d, 57) F(d, 58) F(d, 59) F(d, 60) F(d, 61) F(d, 62) F(d, 63)
#define ACC_144(F, d) ACC_128(F, d) F(d, 64) F(d, 65) F(d, 66) F(d, 67) F(d, 68) F(d, 69) F(d, 70) F(d, 71)
#define ACC_160(F, d) ACC_144(F, d) F(d, 72) F(d, 73) F(d, 74) F(d, 75) F(d, 76) F(d, 77) F(d, 78) F(d, 79)
#define ACC_176(F, d) ACC_160(F, d) F(d, 80) F(d, 81) F(d, 82) F(d, 83) F(d, 84) F(d, 85) F(d, 86) F(d, 87)
#define ACC_192(F, d) ACC_176(F, d) F(d, 88) F(d, 89) F(d, 90) F(d, 91) F(d, 92) F(d, 93) F(d, 94) F(d, 95)
#define ACC_208(F, d) ACC_192(F, d) F(d, 96) F(d, 97) F(d, 98) F(d, 99) F(d, 100) F(d, 101) F(d, 102) F(d, 103)
#define ACC_224(F, d) ACC_208(F, d) F(d, 104) F(d, 105) F(d, 106) F(d, 107) F(d, 108) F(d, 109) F(d, 110) F(d, 111)
#define ACC_240(F, d) ACC_224(F, d) F(d, 112) F(d, 113) F(d, 114) F(d, 115) F(d, 116) F(d, 117) F(d, 118) F(d, 119)
#define ACC_256(F, d) ACC_240(F, d) F(d, 120) F(d, 121) F(d, 122) F(d, 123) F(d, 124) F(d, 125) F(d, 126) F(d, 127)
#define AFTER_16 8, 9, 10, 11, 12, 13, 14
#define AFTER_32 16, 17, 18, 19, 20, 21, 22
#define AFTER_48 24, 25, 26, 27, 28, 29, 30
#define AFTER_64 32, 33, 34, 35, 36, 37, 38
#define AFTER_80 40, 41, 42, 43, 44, 45, 46
#define AFTER_96 48, 49, 50, 51, 52, 53, 54
#define AFTER_112 56, 57, 58, 59, 60, 61, 62
#define AFTER_128 64, 65, 66, 67, 68, 69, 70
#define AFTER_144 72, 73, 74, 75, 76, 77, 78
#define AFTER_160 80, 81, 82, 83, 84, 85, 86
#define AFTER_176 88, 89, 90, 91, 92, 93, 94
#define AFTER_192 96, 97, 98, 99, 100, 101, 102
#define AFTER_208 104, 105, 106, 107, 108, 109, 110
#define AFTER_224 112, 113, 114, 115, 116, 117, 118
#define AFTER_240 120, 121, 122, 123, 124, 125, 126
#define AFTER_256 128, 129, 130, 131, 132, 133, 134
/* clang-format on */

#endif
