#include "test.h"

#if TARGET == 90
enum { BOX = 1024, FULL = 2 * BOX, EMPTY = FULL + 8, MAIL = FULL + 16, WORD = FULL + 24 };

/* Twice, each CTA loads one box of eight rows for both. Each gives the four boxes, and then a word from the other. */
TEST(pair_loads, 32) {
    u32 rank = pair_rank(), *out = params.out + rank * (BOX + 2);
    if (thread_index() == 0) {
        mbarrier_init(shared_at(FULL), 1);
        mbarrier_init(shared_at(EMPTY), 2);
        mbarrier_init(shared_at(MAIL), 1);
        mbarrier_init_fence();
    }
    sync_warp();
    sync_pair();
    for (u32 round = 0; round < 2; round++) {
        int at[5] = {0, (int)(16 * round + 8 * rank), 0, 0, 0};
        mbarrier_wait(shared_at(EMPTY), round ^ 1);
        if (thread_index() == 0) {
            mbarrier_arrive_expect(shared_at(FULL), 2 * BOX);
            tma_load_to_both(shared_at(rank * BOX), &params.map, at, shared_at(FULL));
        }
        mbarrier_wait(shared_at(FULL), round);
        copy_words(out + round * BOX / 2, shared_words(), BOX / 2, 32);
        fence_async_shared();
        sync_warp();
        mbarrier_arrive_at_both(shared_at(EMPTY));
    }
    if (thread_index() == 0) send_to_peer(shared_at(WORD), 70 + rank, shared_at(MAIL));
    mbarrier_wait_for_word(shared_at(MAIL), 0);
    out[BOX] = shared_words()[WORD / 4];
    out[BOX + 1] = address_within_cta(shared_at(0)) >> 18;
    sync_warp();
    sync_pair();
}
#elif TARGET / 10 == 10
enum { A = 0, B = 16384, LOADED = 32768, STORED = LOADED + 8, DONE = LOADED + 16, RESULT = LOADED + 24 };
enum { COLUMNS = 256, A_CELLS = 128 };

/* How to step through one product, as test_pairs.py lays it out. */
typedef struct {
    u64 a, b; /* descriptors for matrices at address 0 */
    u32 form, steps, a_step, b_step, a_in_cells, b_bytes;
    int b_at[2][5];
} Steps;

INLINE void multiply(const Steps *steps, u32 cells) {
    mbarrier_wait(shared_at(LOADED), 0);
    mbarrier_wait_for_pair(shared_at(STORED), 0);
    tensor_fence_after_sync();
    for (u32 i = 0; i < steps->steps; i++) {
        u64 a = steps->a + (shared_at(A) + i * steps->a_step) / 16;
        u64 b = steps->b + (shared_at(B) + i * steps->b_step) / 16;
        if (steps->a_in_cells)
            tensor_product_from_tmem(cells, i > 0, cells + A_CELLS + i * steps->a_step / 4, b, steps->form);
        else
            tensor_product(cells, i > 0, a, b, steps->form);
    }
    tensor_commit(shared_at(DONE));
}

/* out[256 x 128] = a[256 x 128] times the map's tensor. b holds the Steps. */
TEST(pair_product, 128) {
    const Steps *steps = (const Steps *)params.b;
    u32 rank = pair_rank(), thread = thread_index(), words[32];
    copy_words(shared_words() + A / 4, params.a + rank * 128 * 32, 128 * 32, 128);
    if (thread == 0) {
        mbarrier_init(shared_at(LOADED), 1);
        mbarrier_init(shared_at(STORED), 8);
        mbarrier_init(shared_at(DONE), 1);
        mbarrier_init_fence();
    }
    fence_async_shared();
    sync_warp();
    sync_pair();
    if (thread < 32) tensor_allocate(shared_at(RESULT), COLUMNS);
    tensor_fence_before_sync();
    sync_pair();
    tensor_fence_after_sync();

    u32 cells = shared_words()[RESULT / 4], own = cells + (thread / 32 * 32 << 16);
    if (thread == 0 && rank == 0) mbarrier_arrive_expect(shared_at(LOADED), 2 * steps->b_bytes);
    if (thread == 0) tma_load_for_pair(shared_at(B), &params.map, steps->b_at[rank], shared_at(LOADED));
    sync_warp();
    UNROLL for (int i = 0; i < 32; i++) words[i] = params.a[(rank * 128 + thread) * 32 + i];
    tensor_store(own + A_CELLS, words);
    tensor_wait_stores();
    tensor_fence_before_sync();
    mbarrier_arrive_at_leader(shared_at(STORED));
    if (thread == 0 && rank == 0) multiply(steps, cells);
    sync_warp();

    mbarrier_wait_for_pair(shared_at(DONE), 0);
    tensor_fence_after_sync();
    for (u32 column = 0; column < 128; column += 32) {
        float d[32];
        tensor_load(d, own + column);
        tensor_wait_loads();
        UNROLL for (int i = 0; i < 32; i++) params.out[(rank * 128 + thread) * 128 + column + i] = bits_of_float(d[i]);
    }
    tensor_fence_before_sync();
    sync_pair();
    tensor_fence_after_sync();
    if (thread < 32) tensor_free(cells, COLUMNS);
}

/* Each thread's six floats are x, a factor, an offset and two terms. */
TEST(two_floats, 32) {
    const float *in = (const float *)params.a + 6 * thread_index();
    float x[2] = {in[0], in[1]};
    multiply_add_two(x, in[2], in[3]);
    add_two(x, in + 4);
    for (int i = 0; i < 2; i++) params.out[2 * thread_index() + i] = bits_of_float(x[i]);
}
#endif
