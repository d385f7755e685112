/* A warp's matrix product. */
#ifndef PTX_MMA_H
#define PTX_MMA_H

#include "ptx/arithmetic.h"

/* clang-format off */
#define PTX_MMA(k, type, d, a, b) \
    asm("mma.sync.aligned.m16n8k" #k ".row.col.f32." type "." type ".f32" \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"((d)[0]), "+f"((d)[1]), "+f"((d)[2]), "+f"((d)[3]) \
        : "r"((a)[0]), "r"((a)[1]), "r"((a)[2]), "r"((a)[3]), "r"((b)[0]), "r"((b)[1]))
/* clang-format on */

#ifdef MMA_DTYPE
/* d[16 x 8] += a[16 x 16] b[16 x 8]. With g = lane / 4 and c = 2 (lane % 4):
 *   d[i] is row g + 8 (i / 2), column c + i % 2;
 *   a[i] is row g + 8 (i % 2), columns c + 8 (i / 2) and the next;
 *   b[i] is column g, rows c + 8 i and the next. */
INLINE void mma(float *d, const u32 *a, const u32 *b) { PTX_MMA(16, PTX_ELEMENT, d, a, b); }
#endif

/* d[16 x 8] += a[16 x 8] b[8 x 8], of floats whose last 13 bits count for nothing. d is as above. With t = lane % 4:
 *   a[i] is row g + 8 (i % 2), column t + 4 (i / 2);
 *   b[i] is column g, row t + 4 i. */
INLINE void mma_tf32(float *d, const u32 *a, const u32 *b) { PTX_MMA(8, "tf32", d, a, b); }

#endif
