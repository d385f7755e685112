/* Which scores dropout keeps: a pure function of (seed, offset, batch, head, query, key) that never changes.
 * docs/reference/dropout.md defines it, with test vectors.
 *
 * One Philox call serves a patch: the queries {2a, 2a + 1, 2a + 8, 2a + 9} and keys {2c, 2c + 1, 2c + 8, 2c + 9} of a
 * 16 x 16 block, where blocks start at multiples of 16 from the sequence's start. The eight scores that a thread holds
 * of such a block of an mma or wgmma accumulator lie in one patch, whether its rows are queries or keys:
 *
 *     DropoutPatch patch = dropout_patch(dropout, b, h, query, key);  (of any of the eight)
 *     keep = dropout_patch_keeps(patch, query + 8 * m, key + 8 * n + e);  (rows are queries; m, n, e in {0, 1})
 *     keep = dropout_patch_keeps(patch, query + 8 * n + e, key + 8 * m);  (rows are keys)
 *
 * dropout_patch_keeps reads only bits 0 and 3 of its positions. Give it positions within the block, with bit 3 known
 * at compile time, and the choice of a word costs nothing. */
#ifndef MATH_DROPOUT_H
#define MATH_DROPOUT_H

#include "math/language.h"

typedef struct {
    u32 x, y, z, w;
} PhiloxWords;

/* Philox4x32-10 (Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3", 2011). */
INLINE PhiloxWords philox(PhiloxWords counter, u32 key_low, u32 key_high) {
    UNROLL for (int step = 0; step < 10; step++) {
        u64 first = (u64)counter.x * 0xD2511F53u, second = (u64)counter.z * 0xCD9E8D57u;
        PhiloxWords next = {(u32)(second >> 32) ^ counter.y ^ key_low, (u32)second,
                            (u32)(first >> 32) ^ counter.w ^ key_high, (u32)first};
        counter = next;
        key_low += 0x9E3779B9u;
        key_high += 0xBB67AE85u;
    }
    return counter;
}

/* The same for every score of a call. */
typedef struct {
    u32 key_low, key_high;
    u32 threshold;
} Dropout;

/* For p in [0, 1). */
INLINE u32 dropout_threshold(double p) { return (u32)(p * 4294967296.0); }

/* The offset goes into the key, so that any two offsets give unrelated masks however large the problem is. */
INLINE Dropout dropout_make(u64 seed, u64 offset, u32 threshold) {
    PhiloxWords counter = {(u32)offset, (u32)(offset >> 32), 0, 0};
    PhiloxWords key = philox(counter, (u32)seed, (u32)(seed >> 32));
    Dropout dropout = {key.x, key.y, threshold};
    return dropout;
}

typedef struct {
    PhiloxWords bytes; /* one for each of the 16 scores */
    u32 least_kept;    /* in [0, 256] */
} DropoutPatch;

/* A position without its bits 0 and 3: the same for the four queries, or keys, of a patch. */
INLINE u32 dropout_patch_origin(int position) { return (u32)position & ~9u; }

/* The patch that holds this score. `head` is the query head. */
INLINE DropoutPatch dropout_patch(Dropout dropout, int batch, int head, int query, int key) {
    PhiloxWords counter = {dropout_patch_origin(key), dropout_patch_origin(query), (u32)head, (u32)batch};
    PhiloxWords bytes = philox(counter, dropout.key_low, dropout.key_high);
    /* A byte alone resolves p to 1/256, so the patch rounds its limit up with the probability that remains. The xor of
     * all four words is independent of any three, which makes each score's probability exact to 2^-32. */
    u32 dither = bytes.x ^ bytes.y ^ bytes.z ^ bytes.w;
    DropoutPatch patch = {bytes, (dropout.threshold >> 24) + (dither < dropout.threshold << 8 ? 1u : 0u)};
    return patch;
}

INLINE int dropout_patch_keeps(DropoutPatch patch, int query, int key) {
    u32 near_queries = key & 8 ? patch.bytes.y : patch.bytes.x;
    u32 far_queries = key & 8 ? patch.bytes.w : patch.bytes.z;
    u32 word = query & 8 ? far_queries : near_queries;
    return (word >> (16 * (query & 1) + 8 * (key & 1)) & 255u) >= patch.least_kept;
}

/* One score, at the price of a whole patch. */
INLINE int dropout_keeps(Dropout dropout, int batch, int head, int query, int key) {
    return dropout_patch_keeps(dropout_patch(dropout, batch, head, query, key), query, key);
}

#endif
