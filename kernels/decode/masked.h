/* What a built mask shows of a split. Its blocks start at any key, and each of its rows may have a plane of its own. */
#ifndef DECODE_MASKED_H
#define DECODE_MASKED_H

#include "decode/rows.h"
#include "score/cell_mask.h"
#include "work/mask_walk.h"

/* What follows from a lane's rows is worked out at each use: the hot loop has no registers to keep it in. */
INLINE int lane_anew(void) { return (int)(thread_index_anew() % 32); }

/* ---- The walk ---- */

/* The highest cell below `end` that any of the item's rows sees, or -1. Every warp of the worker finds the same. */
INLINE int item_cell_below(const DecodeParams *p, const Split *split, int end) {
    int highest = -1, lane = lane_anew();
    NO_UNROLL for (int index = lane; index < 16 * WORKER_WARPS; index += 32) {
        Row row = row_of(p, split, index);
        Range own = {row.token, row.token + row.is_real};
        i64 plane = plane_of(&p->mask.shape, split->sequence.index, row.head);
        Lines lines = lines_of(&p->mask.by_query, plane, own, split->keys);
        highest = max_int(highest, last_seen(&lines, end));
    }
    UNROLL for (int distance = 16; distance > 0; distance /= 2) {
        highest = max_int(highest, (int)warp_read((u32)highest, lane ^ distance));
    }
    return highest;
}

/* The first key of the highest block that starts below `key` and meets a seen cell, or NO_KEY. `*cell` is the cell that
 * the walk is in; at first it is above them all. */
INLINE int block_below(const DecodeParams *p, const Split *split, int key, int *cell) {
    if (key == NO_KEY || key <= split->keys.begin) return NO_KEY;
    if (divide_up(key, CELL) <= *cell) *cell = item_cell_below(p, split, divide_up(key, CELL));
    if (*cell < 0) return NO_KEY;
    int last = min_int(key, (*cell + 1) * CELL) - 1;
    return last - (int)((u32)(last - split->keys.begin) % KEYS);
}

/* ---- The element mask ---- */

/* A bit for each of the KEYS keys from `key` on. */
INLINE u64 keys_of_row(const BuiltMask *mask, i64 plane, int token, int key) {
    u64 bits = 0;
    NO_UNROLL for (int first = key & -CELL; first < key + KEYS; first += CELL) {
        u32 cell = cell_at(mask, &mask->by_query, plane, token, first);
        u64 word = cell == CELL_FULL ? ALL_BITS : 0;
        if (cell < CELL_FULL) word = from_quarters(mask->by_query.bitmaps[(u64)cell * CELL + (u32)token % CELL]);
        bits |= first <= key ? word >> (key - first) : word << (first - key);
    }
    return bits;
}

/* For each of a thread's two rows, 16 bits as keep_scores takes them. Rows and keys that the split lacks get none: what
 * the mask holds past a sequence's end must not count towards a run, or that would not be batch invariant. `first_row`
 * is the warp's, within the item. */
INLINE u32 visible_scores(const DecodeParams *p, const Split *split, int first_row, int key) {
    int lane = lane_anew();
    u32 both = 0;
    NO_UNROLL for (int r = 0; r < 2; r++) {
        Row row = row_of(p, split, first_row + lane / 4 + 8 * r);
        i64 plane = plane_of(&p->mask.shape, split->sequence.index, row.head);
        u64 own = row.is_real ? keys_of_row(&p->mask, plane, row.token, key) & bits_below(split->keys.end - key) : 0;
        own >>= 2 * (lane % 4);
        UNROLL for (int j = 0; j < KEYS / 8; j++) both |= ((u32)(own >> 8 * j) & 3) << (16 * r + 2 * j);
    }
    sync_warp();
    return both;
}

/* ---- Pages ---- */

/* A bad page spoils its split even where the mask hides it, since faults.h tells who reports it without the mask. */
INLINE void mark_bad_pages(const Pages *pages, const Split *split, int *mark, int lane) {
    if (!pages->table || split->keys.end <= split->keys.begin) return;
    const int *table = pages->table + split->sequence.index * pages->table_stride;
    int last = quotient(split->keys.end - 1, pages->size);
    NO_UNROLL for (int slot = quotient(split->keys.begin, pages->size) + lane; slot <= last; slot += 32) {
        if ((u32)table[slot] >= (u32)pages->count) *mark = split->sequence.index;
    }
}

#endif
