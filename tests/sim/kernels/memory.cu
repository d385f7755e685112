#include "test.h"

/* Each lane's 16 bytes go to shared memory, and come back to the opposite lane. */
TEST(vectors, 32) {
    u32 lane = thread_index_anew(), words[4];
    float floats[4];
    global_load_words(words, params.a + 4 * lane);
    UNROLL for (int i = 0; i < 4; i++) floats[i] = float_of_bits(words[i]);
    shared_store_floats(shared_at(16 * lane), floats);
    shared_store_volatile(shared_at(512 + 8 * lane), floats[3], floats[2]);
    sync_warp();
    shared_load_floats(floats, shared_at(16 * (31 - lane)));
    UNROLL for (int i = 0; i < 4; i++) words[i] = bits_of_float(floats[i]);
    global_store_words(params.out + 8 * lane, words);
    UNROLL for (int i = 0; i < 4; i++) words[i] = shared_load_word(shared_at(512 + 8 * (31 - lane) + i % 2 * 4));
    global_store_words(params.out + 8 * lane + 4, words);
}

/* a has 32 rows of 16 bytes, and b the row that each lane names. */
TEST(load_matrices, 32) {
    u32 four[4], row = shared_at(16 * params.b[thread_index()]);
    copy_words(shared_words(), params.a, 128, 32);
    sync_warp();
    if (params.n[0])
        load_matrices_transposed(four, row);
    else
        load_matrices(four, row);
    global_store_words(params.out + 4 * thread_index(), four);
}

#if TARGET >= 90
TEST(store_matrices, 32) {
    u32 four[4];
    global_load_words(four, params.a + 4 * thread_index());
    store_matrices(shared_at(16 * params.b[thread_index()]), four);
    sync_warp();
    copy_words(params.out, shared_words(), 128, 32);
}
#endif

/* Two groups of copies, each read as soon as it must have landed. b says which are valid. */
TEST(copy_async, 32) {
    UNROLL for (u32 i = thread_index(); i < 64; i += 32) {
        prefetch_sector(params.a + 4 * i);
        if (i < 32)
            copy_async(shared_at(16 * i), params.a + 4 * i, (int)params.b[i]);
        else
            copy_async_with_policy(shared_at(16 * i), params.a + 4 * i, (int)params.b[i], copy_policy(1));
        copy_commit();
    }
    COPY_WAIT(1);
    sync_warp();
    copy_words(params.out, shared_words(), 128, 32);
    COPY_WAIT(0);
    sync_warp();
    copy_words(params.out + 128, shared_words() + 128, 128, 32);
}

/* Each thread draws a global and a shared ticket. a holds a counter, a sum of ones and a sum of subnormals. */
TEST(atomics, 64) {
    u32 *out = params.out + 3 * (64 * cta_index() + thread_index());
    if (thread_index() < 2) shared_store_word(shared_at(4 * thread_index()), 0);
    sync_cta();
    out[0] = atomic_add(params.a, 2);
    out[1] = atomic_add(shared_words(), 1);
    atomic_add_float((float *)params.a + 1, 1);
    atomic_add_float((float *)params.a + 2, float_of_bits(1));
    atomic_add_float((float *)shared_words() + 1, 0.5f);
    sync_cta();
    out[2] = shared_words()[1];
}

/* Each thread adds a pair of b's words to a's first pair, and one word to its second. */
TEST(wide_atomics, 64) {
    const u32 *own = params.b + 2 * (64 * cta_index() + thread_index());
    prefetch_near(own);
    atomic_add_wide((u64 *)params.a, global_load_constant_pair(own));
    atomic_add_wide((u64 *)params.a + 1, global_load_constant(own + 1));
}

/* Each thread has four words, and b's two lowest bits say whether to store the first and the last two. */
TEST(store_if, 32) {
    u32 *own = params.a + 4 * thread_index(), choice = params.b[thread_index()];
    global_store_word_if((int)(choice & 1), own, 1);
    global_store_pair_if((int)(choice & 2), own + 2, 2, 3);
}

TEST(atomic_max, 64) { atomic_max_if((int)thread_index() % 2, params.a, params.b[64 * cta_index() + thread_index()]); }

#if TARGET >= 90
/* Each block adds its 128 floats of b to a. */
TEST(vector_atomics, 32) {
    atomic_add_floats((float *)params.a + 4 * thread_index(),
                      (const float *)params.b + 128 * cta_index() + 4 * thread_index());
}
#endif

/* Blocks extend a sequence in the order of their tickets. a holds the tickets drawn and the blocks done. */
TEST(chain, 32) {
    if (thread_index() > 0) return;
    u32 ticket = atomic_add(params.a, 1);
    while (load_acquire(params.a + 1) < ticket) {
    }
    params.out[ticket] = ticket ? 3 * params.out[ticket - 1] : 1;
    fence_gpu();
    atomic_add(params.a + 1, 1);
}

TEST(discard, 32) {
    if (thread_index() == 0) discard_line(params.out + 32);
}
