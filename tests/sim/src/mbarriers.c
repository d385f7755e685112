/* mbarriers. The state is kept beside shared memory, where a tag shows whether something has overwritten it. */
#include "machine.h"

enum { TAG = 0x7ff0ba22, COUNT_LIMIT = (1 << 20) - 1 };

typedef struct {
    u32 address, arrivals, pending, phase;
    i64 pending_bytes;
} Mbarrier;

typedef struct {
    u32 tag, index;
} Handle;

static Handle *handle_at(const Block *block, u32 address) {
    return (Handle *)shared_pointer(block, "an mbarrier", address, sizeof(Handle), sizeof(Handle));
}

static Mbarrier *find(const Block *block, u32 address) {
    const Handle *handle = handle_at(block, address);
    Mbarrier *all = block->mbarriers.items;
    if (handle->tag != TAG || handle->index >= block->mbarriers.count || all[handle->index].address != address)
        fault("the mbarrier at shared offset %u of block %u is not initialised, or has been overwritten",
              address - SHARED_START, block->index);
    return &all[handle->index];
}

void mbarrier_check(const Block *block, u32 barrier) { find(block, barrier); }

void mbarrier_report(const Block *block, u32 barrier) {
    const Mbarrier *found = find(block, barrier);
    report("the mbarrier at shared offset %u, whose phase %u lacks %u of %u arrivals and %lld bytes",
           barrier - SHARED_START, found->phase, found->pending, found->arrivals, found->pending_bytes);
}

static u32 lanes_waiting(const Warp *warp, u32 barrier) {
    u32 lanes = 0;
    for (u32 left = warp->alive & ~warp->runnable & ~warp->arrived; left; left &= left - 1) {
        const Thread *thread = &warp->lanes[__builtin_ctz(left)];
        if (thread->state == AT_MBARRIER && thread->barrier == barrier) lanes |= lane_bit(thread);
    }
    return lanes;
}

bool mbarrier_is_awaited(const Block *block, u32 barrier) {
    for (u32 warp = 0; warp < block->warp_count; warp++)
        if (lanes_waiting(&block->warps[warp], barrier)) return true;
    return false;
}

static void count(Block *block, u32 address, u32 arrivals, i64 bytes) {
    Mbarrier *barrier = find(block, address);
    if (arrivals > barrier->pending)
        fault("over-arrival at the mbarrier at shared offset %u: phase %u has all %u arrivals, and lacks %lld bytes",
              address - SHARED_START, barrier->phase, barrier->arrivals, barrier->pending_bytes);
    barrier->pending -= arrivals;
    barrier->pending_bytes += bytes;
    if (barrier->pending_bytes > COUNT_LIMIT || barrier->pending_bytes < -COUNT_LIMIT)
        fault("the mbarrier at shared offset %u counts %lld bytes, which is 2^20 or more", address - SHARED_START,
              barrier->pending_bytes);
    if (barrier->pending || barrier->pending_bytes) return;
    barrier->phase++;
    barrier->pending = barrier->arrivals;
    machine.progress++;
    for (Warp *warp = block->warps; warp < block->warps + block->warp_count; warp++)
        wake(warp, lanes_waiting(warp, address));
}

void mbarrier_count_arrival(Block *block, u32 barrier) { count(block, barrier, 1, 0); }
void mbarrier_deliver(Block *block, u32 barrier, u32 bytes) { count(block, barrier, 0, -(i64)bytes); }

void mbarrier_init(u32 barrier, u32 arrivals) {
    Block *block = machine.thread->block;
    if (arrivals < 1 || arrivals > COUNT_LIMIT) fault("an mbarrier has %u arrivals, but needs 1 to 2^20 - 1", arrivals);
    *handle_at(block, barrier) = (Handle){TAG, (u32)block->mbarriers.count};
    *(Mbarrier *)list_append(&block->mbarriers, sizeof(Mbarrier)) = (Mbarrier){barrier, arrivals, .pending = arrivals};
}

void mbarrier_arrive(u32 barrier) { mbarrier_arrive_expect(barrier, 0); }

void mbarrier_arrive_expect(u32 barrier, u32 bytes) {
    count(machine.thread->block, barrier, 1, bytes);
    yield();
}

void mbarrier_expect(u32 barrier, u32 bytes) { count(machine.thread->block, barrier, 0, bytes); }

static void arrive_once(Warp *warp) {
    require_same_value(warp);
    count(warp->block, warp->lanes[0].operands.value, 1, 0);
}

void mbarrier_arrive_warp(u32 barrier) { warp_instruction(__func__, arrive_once, (Operands){.value = barrier}); }

/* A woken thread looks again, so that it misses a phase that has come and gone, as on the hardware. */
void mbarrier_wait(u32 barrier, u32 parity) {
    Thread *thread = machine.thread;
    if (parity > 1) fault("the parity is %u, but must be 0 or 1", parity);
    thread->barrier = barrier;
    thread->parity = parity;
    while (find(thread->block, barrier)->phase % 2 == parity) suspend(AT_MBARRIER);
}
