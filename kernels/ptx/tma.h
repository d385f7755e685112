/* mbarriers and the copy engine (TMA), from sm_90 on. */
#ifndef PTX_TMA_H
#define PTX_TMA_H

#include "math/tensor_map.h"

/* ---- mbarriers: 8 bytes of shared memory each ---- */

INLINE void mbarrier_init(u32 barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INLINE void mbarrier_init_fence(void) { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

INLINE void mbarrier_arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/* One arrival for the whole warp, with no branch. All lanes must call it. */
INLINE void mbarrier_arrive_warp(u32 barrier) {
    asm volatile(
        "{ .reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(barrier)
        : "memory");
}

/* Arrives, and keeps the phase open until TMA has delivered `bytes`: whole boxes, their out-of-bounds parts included.
 */
INLINE void mbarrier_arrive_expect(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

/* The same with no arrival, which must follow. */
INLINE void mbarrier_expect(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

/* Arrives once all that this thread has started by copy_async has landed. The thread goes on at once. */
INLINE void mbarrier_arrive_after_copies(u32 barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

/* Waits while the open phase has this parity, 0 or 1. On a fresh barrier, 1 passes at once. */
INLINE void mbarrier_wait(u32 barrier, u32 parity) {
    asm volatile("{ .reg .pred p;\n"
                 "RETRY: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
                 "@!p bra RETRY; }" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

/* ---- Fences between ordinary accesses and those of TMA and wgmma ---- */

INLINE void fence_async_shared(void) { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void fence_async_global(void) { asm volatile("fence.proxy.async.global;" ::: "memory"); }

/* ---- Copies. One thread issues each. ---- */

/* How soon L2 may drop what a copy touches. Normal is no hint at all, which is faster than a hint that says so. */
INLINE u64 evict_normal(void) { return 0; }
INLINE u64 evict_first(void) { return 1; }

#define PTX_EVICT_FIRST "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;\n"
/* clang-format off */
#define PTX_COPY(policy, name, operands, ...) \
    if (policy) asm volatile(PTX_EVICT_FIRST name ".L2::cache_hint " operands ", policy; }" :: __VA_ARGS__ : "memory"); \
    else asm volatile(name " " operands ";" :: __VA_ARGS__ : "memory")
/* clang-format on */

INLINE void tma_prefetch_map(const TensorMap *map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }

/* One box of a map of rank 5; `at` has its coordinates, innermost first. Out of bounds, a load gives zeros and a
 * store is dropped. Addresses are computed modulo 2^64. */
INLINE void tma_load(u32 to, const TensorMap *map, const int *at, u32 barrier, u64 policy) {
    PTX_COPY(policy, "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes",
             "[%0], [%1, {%2, %3, %4, %5, %6}], [%7]", "r"(to), "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]),
             "r"(at[3]), "r"(at[4]), "r"(barrier));
}

INLINE void tma_store(const TensorMap *map, const int *at, u32 from, u64 policy) {
    PTX_COPY(policy, "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group", "[%0, {%1, %2, %3, %4, %5}], [%6]",
             "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(from));
}

/* Contiguous bytes. The addresses and the count are multiples of 16. */
INLINE void bulk_load(u32 to, const void *from, u32 bytes, u32 barrier, u64 policy) {
    PTX_COPY(policy, "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes", "[%0], [%1], %2, [%3]",
             "r"(to), "l"(from), "r"(bytes), "r"(barrier));
}

INLINE void bulk_store(void *to, u32 from, u32 bytes) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from), "r"(bytes)
                 : "memory");
}

INLINE void bulk_add_floats(void *to, u32 from, u32 bytes) {
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to), "r"(from),
                 "r"(bytes)
                 : "memory");
}

/* These cover the calling thread's tma_store, bulk_store and bulk_add_floats. The waits are for all that it has
 * committed: until their shared memory has been read, or until they are written. Even then other SMs see the writes
 * only after fence_gpu. */
INLINE void bulk_commit(void) { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
INLINE void bulk_wait_read(void) { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
INLINE void bulk_wait_written(void) { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

#endif
