/* The tensor cores of sm_100 to sm_107 and their tensor memory, always shared by a pair of CTAs (pair.h).
 *
 * A CTA's tensor memory has 128 lanes of 512 columns, and a cell is a word. An address is lane << 16 | column.
 * Warp w reaches only the 32 lanes from 32 (w % 4) on, each thread one of them. */
#ifndef PTX_TCGEN05_H
#define PTX_TCGEN05_H

#include "math/language.h"

/* ---- Allocation: one whole warp of each CTA calls these. `columns` is a power of two from 32 to 512. ---- */

/* Writes the address to the word of shared memory at `result`. The CTA can allocate no more after it. */
INLINE void tensor_allocate(u32 result, u32 columns) {
    asm volatile("tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [%0], %1;\n"
                 "tcgen05.relinquish_alloc_permit.cta_group::2.sync.aligned;" ::"r"(result),
                 "r"(columns)
                 : "memory");
}

/* Both CTAs must be done with the memory, and must free it before they exit. */
INLINE void tensor_free(u32 address, u32 columns) {
    asm volatile("tcgen05.dealloc.cta_group::2.sync.aligned.b32 %0, %1;" ::"r"(address), "r"(columns) : "memory");
}

/* ---- Between registers and tensor memory: 32 columns, by a whole warp with one address ---- */

/* clang-format off */
#define TENSOR_FOUR(as, w, i) as((w)[i]), as((w)[(i) + 1]), as((w)[(i) + 2]), as((w)[(i) + 3])
#define TENSOR_WORDS(as, w) \
    TENSOR_FOUR(as, w, 0), TENSOR_FOUR(as, w, 4), TENSOR_FOUR(as, w, 8), TENSOR_FOUR(as, w, 12), \
    TENSOR_FOUR(as, w, 16), TENSOR_FOUR(as, w, 20), TENSOR_FOUR(as, w, 24), TENSOR_FOUR(as, w, 28)
#define TENSOR_TEXT \
    "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15," \
    " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}"
/* clang-format on */

/* The values may be used at once, but the TMEM may be written again only after tensor_wait_loads. */
INLINE void tensor_load(float *values, u32 address) {
    asm volatile("tcgen05.ld.sync.aligned.32x32b.x32.b32 " TENSOR_TEXT ", [%32];"
                 : TENSOR_WORDS("=f", values)
                 : "r"(address)
                 : "memory");
}

INLINE void tensor_store(u32 address, const u32 *words) {
    asm volatile("tcgen05.st.sync.aligned.32x32b.x32.b32 [%32], " TENSOR_TEXT ";" ::TENSOR_WORDS("r", words),
                 "r"(address)
                 : "memory");
}

INLINE void tensor_wait_loads(void) { asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory"); }
INLINE void tensor_wait_stores(void) { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }

/* A thread that hands TMEM over fences before it arrives at a barrier, and the one that takes them after it waits. */
INLINE void tensor_fence_before_sync(void) { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
INLINE void tensor_fence_after_sync(void) { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

/* ---- FP8 products. One thread of the leader issues each. ----
 *
 * d[256 x n] = a[256 x k] b[k x n], plus d if `add`; `form` is the instruction descriptor. At the same addresses, each
 * CTA holds 128 rows of d and of a, and n / 2 columns of b; the leader has the first. A row of d is a lane.
 * Products run in order only if they have the same d. */

INLINE void tensor_product(u32 d, int add, u64 a, u64 b, u32 form) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0;\n"
                 "tcgen05.mma.cta_group::2.kind::f8f6f4 [%0], %2, %3, %4, p; }" ::"r"(d),
                 "r"(add), "l"(a), "l"(b), "r"(form)
                 : "memory");
}

/* A row of a is a lane of tensor memory, with four elements in a cell, the first in its lowest byte. */
INLINE void tensor_product_from_tmem(u32 d, int add, u32 a, u64 b, u32 form) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0;\n"
                 "tcgen05.mma.cta_group::2.kind::f8f6f4 [%0], [%2], %3, %4, p; }" ::"r"(d),
                 "r"(add), "r"(a), "l"(b), "r"(form)
                 : "memory");
}

/* Once all of this thread's earlier products are done, the mbarrier gets one arrival in each of the two CTAs. */
INLINE void tensor_commit(u32 barrier) {
    asm volatile("tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64"
                 " [%0], %1;" ::"r"(barrier),
                 "h"((u16)3)
                 : "memory");
}

/* ---- Two floats in one instruction, which these chips also have ---- */

/* x[i] = x[i] * factor + offset */
INLINE void multiply_add_two(float *x, float factor, float offset) {
    asm("{ .reg .b64 x, f, o; mov.b64 x, {%0, %1}; mov.b64 f, {%2, %2}; mov.b64 o, {%3, %3};\n"
        "fma.rn.f32x2 x, x, f, o; mov.b64 {%0, %1}, x; }"
        : "+f"(x[0]), "+f"(x[1])
        : "f"(factor), "f"(offset));
}

/* sums[i] += x[i] */
INLINE void add_two(float *sums, const float *x) {
    asm("{ .reg .b64 s, x; mov.b64 s, {%0, %1}; mov.b64 x, {%2, %3};\n"
        "add.rn.f32x2 s, s, x; mov.b64 {%0, %1}, s; }"
        : "+f"(sums[0]), "+f"(sums[1])
        : "f"(x[0]), "f"(x[1]));
}

#endif
