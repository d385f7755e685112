/* Gives each team of workers an equal share of all key blocks, by the real lengths.
 *
 * Items are laid end to end, by sequence, then tile of tokens, then bundle of heads. Each takes a place for each of its
 * key blocks, and item_cost more. Every CTA adds these up for itself, so no kernel has to run first. */
#ifndef DECODE_SHARES_H
#define DECODE_SHARES_H

#include "decode/shape.h"
#include "work/report.h"
#include "work/warp_sums.h"

typedef struct {
    int index;
    Span q; /* empty if the sequence is spoilt, or another launch's */
    int first_key;
    Band band;
} Sequence;

typedef struct {
    Sequence sequence;
    int token, item; /* the first token, and which of its team * bundles items this is */
    Range keys;
    int is_first, count; /* of the item's splits; a later split knows only that there are several */
    u32 partial;         /* the number of the first row's */
} Split;

INLINE Sequence sequence_at(const DecodeParams *p, int index, int *spoils) {
    Extent q = sequence_extent(&p->call.queries, index), kv = sequence_extent(&p->call.keys, index);
    int is_bad = q.spoils | kv.spoils, rows = q.span.length, keys = is_bad ? 0 : kv.span.length;
    *spoils |= is_bad;
    if (is_bad || rows < p->division.least_queries || rows > p->division.most_queries) rows = 0;
    Sequence sequence = {index, {q.span.start, rows}, kv.span.start, band_make(p->call.window, rows, keys)};
    return sequence;
}

#if MASKED
/* Narrows the keys to those from the first seen cell of the sequence's first line to the last, as under padding. */
INLINE Range trim_keys(const BuiltMask *mask, int sequence, Range keys) {
    enum { RECORD_KEYS = RECORD_CELLS * CELL };
    const MaskRecord *records = record_of(&mask->by_query, plane_of(&mask->shape, sequence, 0), 0, 0);
    int low = keys.begin / RECORD_KEYS, high = (keys.end - 1) / RECORD_KEYS;
    u32 lowest = records[low].seen, highest = records[high].seen;
    NO_UNROLL while (!lowest && low < high) lowest = records[++low].seen;
    NO_UNROLL while (!highest && low < high) highest = records[--high].seen;
    int begin = low * RECORD_KEYS + (lowest ? 31 - leading_zeros(lowest & -lowest) : 0) * CELL;
    int end = high * RECORD_KEYS + (32 - leading_zeros(highest)) * CELL;
    Range seen = {clamp_int(begin, keys.begin, keys.end), min_int(end, keys.end)};
    return seen;
}
#endif

/* Of the tile that starts at `token`. A mask counts where one line has all of a sequence's rows, unless the cuts must
 * not depend on it: fixed ones, and those from which faults.h tells who reports a bad page. */
INLINE Range keys_of_tile(const DecodeParams *p, const Sequence *sequence, int token) {
    const Division *d = &p->division;
    Range keys = band_keys(sequence->band, token, token + d->tile_tokens);
#if MASKED
    const MaskShape *shape = &p->mask.shape;
    if (sequence->q.length <= d->tile_tokens && !(shape->flags & MASK_BY_HEAD) && !d->fixed_splits && !p->pages.table &&
        keys.begin < keys.end && keys.end <= shape->seq_kv && shape->seq_q > 0)
        return trim_keys(&p->mask, sequence->index, keys);
#endif
    return keys;
}

/* An item that sees no key still has one, which writes its rows. */
INLINE int blocks_of(Range keys) { return divide_up(max_int(keys.end - keys.begin, 1), KEYS); }

INLINE u64 places_of_sequence(const DecodeParams *p, int index, int *spoils) {
    const Division *d = &p->division;
    Sequence sequence = sequence_at(p, index, spoils);
    u64 places = 0;
    NO_UNROLL for (int token = 0; token < sequence.q.length; token += d->tile_tokens) {
        places += (u32)(blocks_of(keys_of_tile(p, &sequence, token)) + d->item_cost);
    }
    return places * (u32)d->bundles;
}

/* A worker's way through its share. Places count from the share's start. */
typedef struct {
    i64 size, at;      /* `at` is where the next item starts */
    int index, member; /* the team, and the worker within it */
    int next_sequence;
    int token, bundle; /* of the next item, unless the last split's sequence has no such token */
    int block;         /* its blocks before this one have been taken */
} Share;

STATIC_ASSERT(sizeof(Share) == DECODE_WAY_BYTES, "a warp's way through its share has its room");

/* At least total / shares, and hardly more. */
INLINE u64 share_size(const Division *d, u64 total) {
    u64 last = total - 1, size = (last >> 31) * d->per_share + ((last & 0x7fffffff) * d->per_share >> 31) + 1;
    return size < (u32)d->least_blocks ? (u32)d->least_blocks : size;
}

/* Each thread leaves the places of its sequences in shared memory, and above them what their lengths spoil. */
enum { SPOILS_SHIFT = 62, LANE_SUMS = THREADS / 32 };

INLINE u64 *thread_sums(void) { return (u64 *)shared_memory() + SUMS_OFFSET / 8; }
INLINE u64 places_of_thread(int thread) { return thread_sums()[thread] & ((1ull << SPOILS_SHIFT) - 1); }

/* For a whole warp, once its CTA has begun find_share. */
INLINE int spoils_of_call(void) {
    u64 all = 0;
    UNROLL for (int i = 0; i < LANE_SUMS; i++) all |= thread_sums()[LANE_SUMS * (thread_index() % 32) + i];
    return spoils_of_warp((int)(all >> SPOILS_SHIFT));
}

/* The whole CTA calls this. */
INLINE Share find_share(const DecodeParams *p, int worker) {
    const Division *d = &p->division;
    int thread = (int)thread_index(), lane = (int)(thread_index() % 32), run = divide_up(p->call.batch, THREADS);
    int spoils = SPOILS_NOTHING;
    u64 own = 0;
    NO_UNROLL for (int b = thread * run; b < min_int((thread + 1) * run, p->call.batch); b++) {
        own += places_of_sequence(p, b, &spoils);
    }
    thread_sums()[thread] = own | (u64)spoils << SPOILS_SHIFT;
    sync_cta();

    own = 0;
    UNROLL for (int i = 0; i < LANE_SUMS; i++) own += places_of_thread(LANE_SUMS * lane + i);
    u64 end = running_sum(own, 1), total = warp_read_wide(end, 31), size = share_size(d, total);
    Share share = {(i64)size, 0, quotient(worker, d->team), rest(worker, d->team), p->call.batch, 0, 0, 0};
    u64 begin = size * (u32)share.index;
    if (begin >= total) return share;

    int passed = 32 - leading_zeros(warp_ballot(end <= begin)), next = LANE_SUMS * passed;
    share.at = (i64)(warp_read_wide(end - own, passed) - begin);
    NO_UNROLL for (; share.at + (i64)places_of_thread(next) <= 0; next++) share.at += (i64)places_of_thread(next);
    share.next_sequence = warp_uniform(next * run);
    return share;
}

/* A share's first and last split may be partial. Those that begin an item are kept apart from the others, so that the
 * rest of a row's partials lie side by side. */
INLINE void place_free_split(const Division *d, const Share *share, int is_first, int blocks_after, Split *split) {
    split->count = is_first ? 1 : 2;
    if (is_first && blocks_after > 0)
        split->count += share->size < blocks_after ? divide_up(blocks_after, (int)share->size) : 1;
    split->partial = d->first_partial + (is_first ? 0 : d->split_step - 1) +
                     (u32)(share->member * d->slot_tokens) * d->token_step + (u32)share->index;
}

/* Only an item that holds all of its sequence's tokens has several fixed splits. */
INLINE void place_fixed_split(const DecodeParams *p, int index, int count, Split *split) {
    const Division *d = &p->division;
    u32 token = d->slot_tokens ? (u32)split->sequence.index * (u32)d->slot_tokens : (u32)split->sequence.q.start;
    split->count = count;
    split->partial =
        d->first_partial + token * d->token_step + (u32)(split->item * d->tile_heads.value) * d->head_step + (u32)index;
}

INLINE void pass_items(const Division *d, Share *share, int count, int places) {
    share->at += (i64)count * places;
    share->block = 0;
    share->bundle += count;
    if (share->bundle < d->bundles) return;
    share->bundle = 0;
    share->token += d->tile_tokens;
}

/* Takes the share's next split of the next item, or passes items of which it has none and returns 0. */
INLINE int take_split(const DecodeParams *p, Share *share, Split *split) {
    const Division *d = &p->division;
    Range keys = keys_of_tile(p, &split->sequence, share->token);
    int blocks = blocks_of(keys), places = blocks + d->item_cost, left = d->bundles - share->bundle;
    if (share->at + places <= 0) {
        pass_items(d, share, share->at + (i64)left * places <= 0 ? left : (int)((u64)-share->at / (u32)places), places);
        return 0;
    }

    int first = max_int(share->at < 0 ? (int)-share->at : 0, share->block);
    int end = share->size - share->at < blocks ? (int)(share->size - share->at) : blocks, step = end - first;
    split->token = share->token;
    split->item = share->bundle * d->team.value + share->member;
    if (d->fixed_splits) {
        step = max_int(divide_up(blocks, d->fixed_splits), d->least_blocks);
        int index = divide_up(first, step);
        first = index * step;
        place_fixed_split(p, index, divide_up(blocks, step), split);
    } else {
        place_free_split(d, share, first == 0, blocks - end, split);
    }
    split->is_first = first == 0;
    split->keys.begin = keys.begin + min_int(first, blocks) * KEYS;
    split->keys.end = max_int(min_int(keys.begin + min_int(first + step, blocks) * KEYS, keys.end), split->keys.begin);
    share->block = first + step;
    if (share->block >= end) pass_items(d, share, 1, places);
    return first < end;
}

/* A share waits in shared memory during a split, so as to leave its registers to the hot loop. */
INLINE Share *share_aside(int warp) { return (Share *)((char *)shared_memory() + WAYS_OFFSET) + warp; }

INLINE void set_share_aside(const Share *share, int warp) {
    sync_warp();
    *share_aside(warp) = *share;
}

/* `split` is the last one, or at first all zeros. This is one flat loop: in nested ones the compiler lifts all of a
 * split's addresses ahead of its first load. */
INLINE int next_split(const DecodeParams *p, Share *share, Split *split) {
    NO_UNROLL while (share->at < share->size) {
        if (share->token >= split->sequence.q.length) {
            if (share->next_sequence >= p->call.batch) return 0;
            int spoils = SPOILS_NOTHING;
            split->sequence = sequence_at(p, share->next_sequence++, &spoils);
            share->token = 0;
        }
        if (split->sequence.q.length > 0 && take_split(p, share, split)) return 1;
    }
    return 0;
}

#endif
