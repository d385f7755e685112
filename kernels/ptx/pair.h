/* Pairs of CTAs: a launch with clusters of two. The even CTA of a pair is its leader.
 * Both CTAs lay out shared memory alike, so a CTA names the leader's mbarrier by the address of its own. */
#ifndef PTX_PAIR_H
#define PTX_PAIR_H

#include "math/tensor_map.h"
#include "ptx/arithmetic.h"

/* 0 in the leader, else 1. */
INLINE u32 pair_rank(void) { PTX_RETURN(u32, "=r", "mov.u32 %0, %%cluster_ctarank;", ); }

/* As sync_cta, for every thread of both CTAs. Warps must come whole. A CTA may touch the other's memory only
 * between two of these. */
INLINE void sync_pair(void) {
    asm volatile("barrier.cluster.arrive.release.aligned;\n"
                 "barrier.cluster.wait.acquire.aligned;" ::
                     : "memory");
}

/* One arrival for the whole warp, at the leader's mbarrier. This and the next order no ordinary access: they are for
 * handing over tensor memory, between the fences of tcgen05.h. */
INLINE void mbarrier_arrive_at_leader(u32 barrier) {
    asm volatile("{ .reg .pred p; .reg .b32 there;\n"
                 "mapa.shared::cluster.u32 there, %0, 0;\n"
                 "elect.sync _|p, 0xffffffff;\n"
                 "@p mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [there]; }" ::"r"(barrier)
                 : "memory");
}

/* As mbarrier_wait, on an mbarrier of this CTA at which either CTA may arrive. */
INLINE void mbarrier_wait_for_pair(u32 barrier, u32 parity) {
    asm volatile("{ .reg .pred p;\n"
                 "RETRY: mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 p, [%0], %1;\n"
                 "@!p bra RETRY; }" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

/* As tma_load, into this CTA's memory, but the bytes count at the leader's mbarrier. */
INLINE void tma_load_for_pair(u32 to, const TensorMap *map, const int *at, u32 barrier) {
    asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %7, 0;\n"
                 "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.cta_group::2"
                 " [%0], [%1, {%2, %3, %4, %5, %6}], [there]; }" ::"r"(to),
                 "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(barrier)
                 : "memory");
}

#endif
