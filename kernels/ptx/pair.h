/* Pairs of CTAs: a launch with clusters of two. The even CTA of a pair is its leader.
 * Both CTAs lay out shared memory alike, so a CTA names a place in the other's by the address of its own. */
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

#if TARGET == 90
/* In a pair, an address also says whose memory it is. A wgmma descriptor has no room for that. */
INLINE u32 address_within_cta(u32 address) { return address & 0xffffff; }

/* As mbarrier_arrive_warp, at this mbarrier of both CTAs. */
INLINE void mbarrier_arrive_at_both(u32 barrier) {
    asm volatile("{ .reg .pred p; .reg .b32 there;\n"
                 "mapa.shared::cluster.u32 there, %0, %1;\n"
                 "elect.sync _|p, 0xffffffff;\n"
                 "@p mbarrier.arrive.shared::cta.b64 _, [%0];\n"
                 "@p mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(barrier),
                 "r"(pair_rank() ^ 1)
                 : "memory");
}

/* As tma_load, into the memory of both CTAs. The bytes count at each one's mbarrier. */
INLINE void tma_load_to_both(u32 to, const TensorMap *map, const int *at, u32 barrier) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(to),
                 "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(barrier), "h"((u16)3)
                 : "memory");
}

/* Stores a word in the other CTA's memory, and arrives at its mbarrier. */
INLINE void send_to_peer(u32 address, u32 word, u32 barrier) {
    asm volatile("{ .reg .b32 place, there;\n"
                 "mapa.shared::cluster.u32 place, %0, %3;\n"
                 "mapa.shared::cluster.u32 there, %2, %3;\n"
                 "st.shared::cluster.u32 [place], %1;\n"
                 "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [there]; }" ::"r"(address),
                 "r"(word), "r"(barrier), "r"(pair_rank() ^ 1)
                 : "memory");
}

/* As mbarrier_wait, and then what send_to_peer has stored can be read. */
INLINE void mbarrier_wait_for_word(u32 barrier, u32 parity) {
    asm volatile("{ .reg .pred p;\n"
                 "RETRY: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], %1;\n"
                 "@!p bra RETRY; }" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}
#else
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

#endif
