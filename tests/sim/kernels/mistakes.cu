/* Kernels that are wrong, each in one way. They run on the simulator alone. */
#include "test.h"

enum { BARRIER = 8192 }; /* its offset in shared memory */

INLINE u32 make_barrier(u32 arrivals) {
    if (thread_index() == 0) mbarrier_init(shared_at(BARRIER), arrivals);
    sync_cta();
    return shared_at(BARRIER);
}

/* ---- Accesses. n[0] is an offset in bytes, or the offending value. ---- */

INLINE char *byte_of(void *memory, const Test *test) { return (char *)memory + test->n[0]; }

TEST(load, 32) { params.out[0] = *(u32 *)byte_of(params.a, &params); }
TEST(store, 32) { *(u32 *)byte_of(params.a, &params) = 1; }
TEST(store_words, 32) { global_store_words(byte_of(params.a, &params), (u32[4]){0}); }
TEST(atomic, 32) { atomic_add_float((float *)byte_of(params.a, &params), 1); }
TEST(shared_load, 32) { params.out[thread_index()] = ((u32 *)byte_of(shared_memory(), &params))[thread_index()]; }
TEST(shared_store, 32) { *(u32 *)byte_of(shared_memory(), &params) = 1; }
TEST(load_matrices, 32) { load_matrices((u32[4]){0}, shared_at((u32)params.n[0])); }
TEST(copy_async, 32) { copy_async(shared_at(0), byte_of(params.a, &params), 1); }
TEST(bulk_store, 32) { bulk_store(byte_of(params.a, &params), shared_at(0), 32); }
TEST(divide, 32) { params.out[0] = 7 / params.n[0]; }
TEST(shift, 32) { params.out[0] = 1u << params.n[0]; }

TEST(index, 32) {
    u32 registers[4] = {0};
    params.out[0] = registers[params.n[0]];
}

/* ---- Races. Each means to copy a's 32 words to out. ---- */

TEST(no_copy_wait, 32) {
    if (thread_index() < 8) copy_async(shared_at(16 * thread_index()), params.a + 4 * thread_index(), 1);
    copy_commit();
    sync_warp();
    params.out[thread_index()] = shared_words()[0] == params.a[0] ? params.a[thread_index()] : shared_words()[0];
    sync_warp();
    COPY_WAIT(0);
}

TEST(no_mbarrier_wait, 32) {
    u32 barrier = make_barrier(1);
    if (thread_index() == 0) {
        mbarrier_arrive_expect(barrier, 128);
        bulk_load(shared_at(0), params.a, 128, barrier, evict_normal());
    }
    for (int i = 0; i < 8; i++) sync_warp();
    copy_words(params.out, shared_words(), 32, 32);
    mbarrier_wait(barrier, 0);
}

TEST(no_bulk_wait, 32) {
    copy_words(shared_words(), params.a, 32, 32);
    fence_async_shared();
    sync_warp();
    if (thread_index() == 0) bulk_store(params.out, shared_at(0), 128);
    bulk_commit();
    for (int i = 0; i < 8; i++) sync_warp();
    shared_words()[thread_index()] = 0;
    bulk_wait_read();
}

/* Replaces d by a product of zeros. */
INLINE void start_product(float *d, const u32 *a, int fence_shared, int fence_registers) {
    shared_words()[thread_index()] = 0;
    if (fence_shared) fence_async_shared();
    sync_cta();
    if (fence_registers) wgmma_fence();
    WGMMA_RS(16, d, 0, a, (u64)shared_at(0) >> 4, 0);
    wgmma_commit();
}

TEST(no_wgmma_wait, 128) {
    float d[8] = {1};
    u32 a[4] = {0};
    start_product(d, a, 1, 1);
    if (thread_index() < 32) params.out[thread_index()] = params.a[thread_index()] + (u32)d[0];
    WGMMA_WAIT(0);
}

TEST(no_sync_cta, 64) {
    if (thread_index() >= 32) shared_words()[thread_index() - 32] = params.a[thread_index() - 32];
    if (thread_index() < 32) params.out[thread_index()] = shared_words()[thread_index()];
}

TEST(no_sync_warp, 32) {
    if (thread_index() == 0)
        for (int i = 0; i < 32; i++) shared_words()[i] = params.a[i];
    params.out[thread_index()] = shared_words()[thread_index()];
}

TEST(no_order_of_blocks, 32) { params.out[thread_index()] = cta_index() == 1 ? params.a[thread_index()] : 0; }

/* ---- Broken rules ---- */

TEST(no_async_fence, 128) { start_product((float[8]){0}, (u32[4]){0}, 0, 1); }
TEST(no_wgmma_fence, 128) { start_product((float[8]){0}, (u32[4]){0}, 1, 0); }
TEST(exit_in_wgmma, 128) { start_product((float[8]){0}, (u32[4]){0}, 1, 1); }
TEST(exit_in_load, 32) { bulk_load(shared_at(0), params.a, 16, make_barrier(1), evict_normal()); }

TEST(changed_operand, 128) {
    float d[8];
    u32 a[4] = {0};
    start_product(d, a, 1, 1);
    a[2] = 1;
    WGMMA_WAIT(0);
}

TEST(diverged, 32) {
    if (thread_index() < 16)
        warp_any(1);
    else
        warp_exchange(1, 1);
}

TEST(partial_warp, 32) {
    if (thread_index() < 16) warp_any(1);
}

TEST(overwritten_barrier, 32) {
    u32 barrier = make_barrier(32);
    shared_words()[BARRIER / 4] = 0;
    mbarrier_arrive(barrier);
}

TEST(over_arrival, 32) { mbarrier_arrive_expect(make_barrier(1), 16); }
TEST(barrier_counts, 96) {
    if (thread_index() < 64) barrier_sync(1, thread_index() < 32 ? 96 : 64);
}

/* ---- Waits that never end ---- */

INLINE void await_bytes(u32 barrier) {
    if (thread_index() == 0) mbarrier_arrive_expect(barrier, 48);
    mbarrier_wait(barrier, 0); /* the report names this line */
}

TEST(deadlock, 96) {
    u32 barrier = make_barrier(1);
    if (thread_index() < 32) await_bytes(barrier);
    if (thread_index() / 32 == 1) barrier_sync(5, 64);
    while (thread_index() == 66 && load_acquire(params.a + 3) != 9) {
    }
}

TEST(wait_for_last_block, 32) {
    if (cta_index() == cta_count() - 1) atomic_add(params.a, 1);
    while (load_acquire(params.a) == 0) {
    }
}

TEST(too_many_registers, 384) {
    if (thread_index() < 128)
        REGISTERS_SHRINK_TO(40);
    else
        REGISTERS_GROW_TO(240);
    sync_cta();
}

TEST(endless, 32) {
    while (params.n[0] == 0) {
    }
}
