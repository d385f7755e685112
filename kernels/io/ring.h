/* A ring of buffers in shared memory, between one thread that fills them and warps that read them.
 * Each side keeps its own Ring. */
#ifndef IO_RING_H
#define IO_RING_H

#include "ptx/ptx.h"

typedef struct {
    u64 full, empty; /* mbarriers */
} Slot;

typedef struct {
    u32 slots, stages; /* constant */
    u32 stage, parity;
} Ring;

INLINE void slots_init(Slot *slots, int count, u32 writers, u32 readers) {
    UNROLL for (int i = 0; i < count; i++) {
        mbarrier_init(shared_address(&slots[i].full), writers);
        mbarrier_init(shared_address(&slots[i].empty), readers);
    }
}

INLINE u32 full_of(const Slot *slot) { return shared_address(&slot->full); }
INLINE u32 empty_of(const Slot *slot) { return shared_address(&slot->empty); }

/* Waits until a barrier's phase of this number is over. Phase -1 always is. */
INLINE void await(u32 barrier, u32 phase) { mbarrier_wait(barrier, phase & 1); }

INLINE Ring ring_make(const Slot *slots, u32 stages) {
    Ring ring = {shared_address(slots), stages, 0, 0};
    return ring;
}

INLINE u32 ring_full(const Ring *ring) { return ring->slots + ring->stage * (u32)sizeof(Slot); }
INLINE u32 ring_empty(const Ring *ring) { return ring_full(ring) + (u32)sizeof(u64); }
INLINE void ring_wait_full(const Ring *ring) { mbarrier_wait(ring_full(ring), ring->parity); }
INLINE void ring_wait_empty(const Ring *ring) { mbarrier_wait(ring_empty(ring), ring->parity ^ 1); }

INLINE void ring_advance(Ring *ring) {
    if (ring->stages == 1 || ++ring->stage == ring->stages) {
        ring->stage = 0;
        ring->parity ^= 1;
    }
}

/* The warp's lanes are done with their own loads and stores of a buffer. If TMA or wgmma is to read it, the thread that
 * waits on the barrier runs the fence_async_shared, and so spares this warp the wait for its stores. */
INLINE void hand_over(u32 barrier) {
    sync_warp();
    mbarrier_arrive_warp(barrier);
}

/* A whole warp is done with the buffer. */
INLINE void ring_release(Ring *ring) {
    mbarrier_arrive_warp(ring_empty(ring));
    ring_advance(ring);
}

INLINE void skip_block(Ring *ring) {
    ring_wait_full(ring);
    ring_release(ring);
}

#endif
