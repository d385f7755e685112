/* Under a mask, the decode kernel keeps its walk in shared memory: which blocks are on their way to the ring. */
#ifndef DECODE_ARRIVALS_H
#define DECODE_ARRIVALS_H

#include "decode/masked.h"

/* Each warp has one in shared memory, so as to leave its registers to the hot loop. */
typedef struct ALIGNED(16) {
    int arriving[DECODE_STAGES - 1]; /* the blocks that are on their way to the ring, the oldest first */
    int cell;
    int attended; /* keys */
} Walk;

STATIC_ASSERT(sizeof(Walk) == DECODE_WALK_BYTES && DECODE_STAGES == 3, "two blocks are on their way");

INLINE Walk *own_walk(void) { return (Walk *)((char *)shared_memory() + WALKS_OFFSET) + thread_index_anew() / 32; }

/* Every lane stores the same. */
INLINE void keep_walk(Walk walk) {
    sync_warp();
    *own_walk() = walk;
    sync_warp();
}

/* Returns the first block. */
INLINE int begin_walk(const DecodeParams *p, const Split *split) {
    Walk walk = {{NO_KEY, NO_KEY}, MANY_CELLS, 0};
    int key = block_below(p, split, split->keys.end, &walk.cell);
    keep_walk(walk);
    return key;
}

/* The block `requested` is about to be, and `*next` follows it. Returns the one that arrives now. */
INLINE int advance_walk(const DecodeParams *p, const Split *split, int requested, int *next) {
    int cell = own_walk()->cell;
    *next = block_below(p, split, requested, &cell);
    Walk before = *own_walk(), after = {{before.arriving[1], requested}, cell, before.attended};
    keep_walk(after);
    return before.arriving[0];
}

INLINE int blocks_are_arriving(void) { return min_int(own_walk()->arriving[0], own_walk()->arriving[1]) != NO_KEY; }

/* Returns the keys that were attended to before it. */
INLINE int count_block(void) {
    Walk walk = *own_walk();
    walk.attended += KEYS;
    keep_walk(walk);
    return walk.attended - KEYS;
}

/* ---- At the widest dim, the first words of q wait in shared memory while the walk needs their registers ---- */

INLINE u32 aside_address(int word) {
    return shared_address(shared_memory()) + ASIDE_OFFSET + (u32)word * 4 * THREADS + 16 * thread_index_anew();
}

INLINE void put_aside(const u32 *q) {
    UNROLL for (int i = 0; i < DECODE_WORDS_ASIDE(DIM); i += 4) {
        float four[4] = {float_of_bits(q[i]), float_of_bits(q[i + 1]), float_of_bits(q[i + 2]),
                         float_of_bits(q[i + 3])};
        shared_store_floats(aside_address(i), four);
    }
}

INLINE void take_back(u32 *q) {
    UNROLL for (int i = 0; i < DECODE_WORDS_ASIDE(DIM); i += 4) {
        float four[4];
        shared_load_floats(four, aside_address(i));
        UNROLL for (int j = 0; j < 4; j++) q[i + j] = bits_of_float(four[j]);
    }
}

#endif
