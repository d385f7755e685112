#include "io/ragged.h"
#include "test.h"

#if TARGET >= 90
enum { BOX_LIMIT = 16384 }; /* barriers lie beyond */

INLINE void init_barrier(u32 barrier, u32 arrivals) {
    if (thread_index() == 0) mbarrier_init(barrier, arrivals);
    mbarrier_init_fence();
    fence_async_shared();
    sync_cta();
}

/* One thread streams n[0] rows of 256 bytes through one buffer to two warps, which release it in different ways. */
TEST(ring, 96) {
    u32 full = shared_at(256), empty = shared_at(264);
    init_barrier(full, 1);
    init_barrier(empty, 1 + 32);
    for (u32 row = 0; row < (u32)params.n[0] && thread_index() <= 64; row++) {
        if (thread_index() == 64) {
            mbarrier_wait(empty, row % 2 ^ 1);
            mbarrier_expect(full, 208);
            bulk_load(shared_at(0), params.a + 64 * row, 208, full, evict_first());
            mbarrier_arrive_expect(full, 48);
            bulk_load(shared_at(208), params.a + 64 * row + 52, 48, full, evict_normal());
            continue;
        }
        mbarrier_wait(full, row % 2);
        params.out[64 * row + thread_index()] = shared_words()[thread_index()];
        fence_async_shared();
        sync_warp();
        if (thread_index() < 32)
            mbarrier_arrive_warp(empty);
        else
            mbarrier_arrive(empty);
    }
}

/* One warp copies 512 bytes, and another passes them on. */
TEST(copies_arrive, 64) {
    u32 full = shared_at(512), lane = thread_index() % 32;
    init_barrier(full, 32);
    if (thread_index() < 32) {
        copy_async(shared_at(16 * lane), params.a + 4 * lane, 1);
        mbarrier_arrive_after_copies(full);
    }
    mbarrier_wait(full, 0);
    for (u32 i = lane; thread_index() >= 32 && i < 128; i += 32) params.out[i] = shared_words()[i];
}

/* Stores 64 floats and adds them again; then overwrites the source, and reads the result back. */
TEST(bulk_stores, 32) {
    copy_words(shared_words(), params.a, 64, 32);
    fence_async_shared();
    sync_warp();
    if (thread_index() > 0) return;
    bulk_store(params.out, shared_at(0), 256);
    bulk_commit();
    bulk_wait_written();
    fence_async_global();
    bulk_add_floats(params.out + 4, shared_at(0), 240);
    bulk_commit();
    bulk_wait_read();
    for (int i = 0; i < 64; i++) shared_words()[i] = 0;
    bulk_wait_written();
    fence_async_global();
    for (int i = 0; i < 64; i++) params.out[64 + i] = load_acquire(params.out + i);
}

/* With n[6], stores a's n[5] bytes as a box. Otherwise loads a box, and gives the bytes as they lie. */
INLINE void move_box(const Test *test, const int *at) {
    u32 barrier = shared_at(BOX_LIMIT);
    int bytes = test->n[5];
    if (test->n[6]) copy_words(shared_words(), test->a, bytes / 4, 32);
    init_barrier(barrier, 1);
    if (thread_index() == 0) {
        tma_prefetch_map(&test->map);
        if (test->n[6]) {
            tma_store(&test->map, at, shared_at(0), evict_first());
            bulk_commit();
            bulk_wait_read();
        } else {
            mbarrier_arrive_expect(barrier, (u32)bytes);
            tma_load(shared_at(0), &test->map, at, barrier, evict_normal());
        }
    }
    if (test->n[6]) return;
    mbarrier_wait(barrier, 0);
    copy_words(test->out, shared_words(), bytes / 4, 32);
}

/* n begins with the coordinates. */
TEST(box, 32) { move_box(&params, params.n); }

/* b holds the View. n begins with the sequence, its start and length, the head and the row, and ends with the column.
 */
TEST(ragged_box, 32) {
    const int *n = params.n;
    Span span = {n[1], n[2]};
    Origin origin = origin_of((const View *)params.b, n[0], span, n[3]);
    int at[5] = {n[7], origin.head, origin.row + n[4], origin.low, origin.high};
    move_box(&params, at);
}
#endif
