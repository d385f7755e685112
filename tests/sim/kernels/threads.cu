#include "test.h"

TEST(indices, 96) {
    u32 *out = params.out + 3 * (cta_index() * 96 + thread_index());
    out[0] = thread_index();
    out[1] = cta_index();
    out[2] = cta_count();
}

TEST(shuffles, 64) {
    u32 x = params.a[thread_index()], *out = params.out + 11 * thread_index();
    UNROLL for (int i = 0; i < 5; i++) out[i] = bits_of_float(warp_exchange(float_of_bits(x), 1 << i));
    out[5] = warp_read(x, (int)(x % 32));
    out[6] = (u32)warp_uniform((int)(thread_index() / 32));
    out[7] = warp_ballot((int)(x & 6));
    out[8] = (u32)warp_any(thread_index() == 37);
    shared_words()[thread_index()] = x;
    sync_warp();
    out[9] = shared_words()[thread_index() ^ 31];
    out[10] = warp_or(x % 4 ? 0 : 1u << x / 4 % 32);
}

TEST(sync_cta, 256) {
    pause_clocks(thread_index() / 32 * 500);
    shared_words()[thread_index()] = params.a[thread_index()];
    sync_cta();
    params.out[thread_index()] = shared_words()[255 - thread_index()];
}

/* Two warps hand n[0] rows, one at a time, to two others. A fifth takes no part. */
TEST(named_barriers, 160) {
    enum { FULL = 1, EMPTY = 15 };
    u32 own = thread_index() % 64;
    for (int row = 0; row < params.n[0] && thread_index() < 128; row++) {
        if (thread_index() < 64) {
            shared_words()[own] = params.a[64 * row + own];
            barrier_arrive(FULL, 128);
            barrier_sync(EMPTY, 128);
        } else {
            barrier_sync(FULL, 128);
            params.out[64 * row + own] = shared_words()[63 - own];
            barrier_arrive(EMPTY, 128);
        }
    }
}

TEST(write_late, 32) {
    let_next_kernel_start();
    pause_clocks(200000);
    params.out[thread_index()] = params.a[thread_index()];
}

TEST(write_early, 32) {
    if (params.n[0]) let_next_kernel_start();
    store_for_next_kernel(&params.out[thread_index()], params.a[thread_index()]);
    sync_cta();
    let_next_kernel_start();
    pause_clocks(200000);
}

TEST(read_at_once, 32) {
    params.out[thread_index()] = params.a[thread_index()];
    wait_for_previous_kernel();
}

TEST(read_after_wait, 32) {
    wait_for_previous_kernel();
    params.out[thread_index()] = params.a[thread_index()];
}

#if TARGET == 90
TEST(elect, 64) { UNROLL for (int i = 0; i < 2; i++) params.out[64 * i + thread_index()] = (u32)elect_one(); }

TEST(registers, 384) {
    u32 x = params.a[thread_index()];
    if (warp_uniform((int)thread_index() / 128) == 0) {
        REGISTERS_SHRINK_TO(24);
        params.out[thread_index()] = x + 24;
    } else {
        REGISTERS_GROW_TO(240);
        params.out[thread_index()] = x + 240;
    }
}
#endif
