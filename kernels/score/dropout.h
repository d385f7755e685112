/* The dropout of math/dropout.h on a warp's scores, in either layout of quads. */
#ifndef SCORE_DROPOUT_H
#define SCORE_DROPOUT_H

#include "math/dropout.h"
#include "score/head.h"

/* A ScorePlace must begin at a query and a key that are multiples of this. */
#define SCORE_ALIGNMENT (SCORES & SCORE_NEEDS_ONE_HEAD ? 16 : 1)

/* Reads device memory that an earlier kernel may have written. All lanes must call it. */
INLINE Dropout call_dropout(const Call *call) {
    const DropoutSource *source = &call->dropout;
    Dropout none = {0, 0, 0};
    if (!uses(call, SCORE_DROPOUT)) return none;
    Dropout made = dropout_make(source->seed + (source->more_seed ? *source->more_seed : 0),
                                source->offset + (source->more_offset ? *source->more_offset : 0), source->threshold);
    made.key_low = (u32)warp_uniform((int)made.key_low); /* so that the rounds' keys take no thread's registers */
    made.key_high = (u32)warp_uniform((int)made.key_high);
    return made;
}

INLINE float keep_scale(const Call *call) { return SCORES & SCORE_DROPOUT ? call->dropout.keep_scale : 1; }

/* dropout_patch_keeps for the patch of this thread's scores in one slice of 16 columns, four bytes at a time. Two
 * threads share the patch: see own_share. */
INLINE u32 patch_bits(Dropout dropout, const ScoreHead *head, ScorePlace at, int slice) {
    int transposed = at.layout == QUAD_COLUMNS;
    int query = query_of_score(at, 0) + (transposed ? 16 * slice : 0);
    int key = key_of_score(at, 0) + (transposed ? 0 : 16 * slice);
    DropoutPatch patch = dropout_patch(dropout, head->sequence, head->head, query, key);
    u32 words[4] = {patch.bytes.x, transposed ? patch.bytes.y : patch.bytes.z,
                    transposed ? patch.bytes.z : patch.bytes.y, patch.bytes.w};

    /* A byte is kept if adding 256 - least_kept to it carries. The top bits are added apart from the rest. */
    u32 high = patch.least_kept <= 128 ? ~0u : 0, low = (256 - patch.least_kept - (high & 128)) * 0x01010101u, bits = 0;
    UNROLL for (int i = 0; i < 4; i++) {
        u32 sum = (words[i] & 0x7f7f7f7fu) + low, carries = (words[i] & high) | (sum & (words[i] | high));
        bits |= (carries & 0x80808080u) >> (7 - 2 * i);
    }
    return bits | bits >> (transposed ? 15 : 7);
}

/* The bits of this thread's eight scores. The other eight are those of the next row, in lane ^ 4. */
INLINE u64 own_share(u32 bits, ScorePlace at) {
    return bits >> (at.lane & 4) * (at.layout == QUAD_COLUMNS ? 2 : 4) & 255;
}

/* Bit i is set if this thread's score i is kept. All lanes must call it. */
INLINE u64 kept_scores(const Call *call, Dropout dropout, const ScoreHead *head, ScorePlace at) {
    if (!uses(call, SCORE_DROPOUT)) return ~0ull;
    u64 kept = 0;
    int slices = at.columns / 16, odd = at.lane / 4 % 2;
    UNROLL for (int slice = 0; slice + 1 < slices; slice += 2) { /* the two threads make one patch each */
        u32 made = patch_bits(dropout, head, at, slice + odd);
        u32 other = bits_of_float(warp_exchange(float_of_bits(made), 4));
        kept |= (own_share(odd ? other : made, at) | own_share(odd ? made : other, at) << 8) << 8 * slice;
    }
    if (slices % 2) kept |= own_share(patch_bits(dropout, head, at, slices - 1), at) << 8 * (slices - 1);
    return kept;
}

/* Zeroes what is dropped among the columns [begin, end) of a packed P. */
INLINE void drop_pairs(u32 *p, int begin, int end, u64 kept) {
    UNROLL for (int i = begin / 4; (SCORES & SCORE_DROPOUT) && i < end / 4; i++) {
        if (!(kept >> 2 * i & 1)) p[i] &= 0xffff0000u;
        if (!(kept >> 2 * i & 2)) p[i] &= 0x0000ffffu;
    }
}

/* The same for `count` weights in fp32. */
INLINE void drop_weights(float *p, int count, u64 kept) {
    UNROLL for (int i = 0; (SCORES & SCORE_DROPOUT) && i < count; i++) p[i] = kept >> i & 1 ? p[i] : 0;
}

#endif
