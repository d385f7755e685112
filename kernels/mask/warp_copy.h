/* How a GPU's warps take in the caller's arrays. */
#ifndef MASK_WARP_COPY_H
#define MASK_WARP_COPY_H

#include "mask/bools.h"
#include "mask/warp.h"

/* ---- Copying: a lane takes a run ---- */

INLINE Bounds bounds_of_lane(Bounds x, int lane) {
    x.low.integer = (i64)warp_read_wide((u64)x.low.integer, lane);
    x.high.integer = (i64)warp_read_wide((u64)x.high.integer, lane);
    x.hashes = warp_read_wide(x.hashes, lane);
    return x;
}

INLINE void copy_runs(const BuildParams *p, i64 item) {
    MaskSource *source = &p->mask.head->source;
    const Array *array = &p->array;
    i64 first = (32 * item + own_lane()) * RUN;
    Bounds bounds = no_bounds(array->type);
    if (first < array->count) {
        int indices[ARRAY_RANK];
        indices_of(array, first, indices);
        bounds = copy_run((char *)source, array, &p->given, first, indices);
    }
    /* A group's first lane gathers the bounds of its runs. */
    NO_UNROLL for (int distance = 1; distance < GROUP / RUN; distance *= 2) {
        Bounds next = bounds_of_lane(bounds, own_lane() ^ distance);
        if (first + (i64)distance * RUN < array->count) bounds = join_bounds(bounds, next, array->type);
    }
    if (first % GROUP == 0 && first < array->count) *group_bounds(source, array, first / GROUP) = bounds;
}

/* ---- Packing: a lane takes the keys of one query and cell ---- */

INLINE void fetch_word(const BuildParams *p, i64 word, CellBools *bools) {
    int indices[ARRAY_RANK];
    indices_of(&p->array, word, indices);
    int cell = indices[3];
    indices[3] = 0;
    BoolRow row = {(const u8 *)p->given.data + given_element(&p->given, indices), p->given.strides[3],
                   p->mask.shape.seq_kv};
    fetch_bools(bools, row, cell);
}

INLINE void pack_words(const BuildParams *p, i64 item) {
    u64 *words = (u64 *)((char *)&p->mask.head->source + p->array.data);
    i64 own[PACKED_AT_ONCE];
    CellBools bools[PACKED_AT_ONCE];
    UNROLL for (int i = 0; i < PACKED_AT_ONCE; i++) {
        own[i] = (item * PACKED_AT_ONCE + i) * 32 + own_lane();
        fetch_word(p, min_i64(own[i], p->array.count - 1), &bools[i]);
    }
    UNROLL for (int i = 0; i < PACKED_AT_ONCE; i++) {
        if (own[i] < p->array.count) words[own[i]] = pack_bools(&bools[i]);
    }
}

/* ---- Sorting: a bitonic network in which every exchange puts the lesser first, so that any length will do ---- */

INLINE void sort_together(int *blocks, int lists, int length) {
    int digits = sorted_digits(length), exchanges = lists << (digits - 1);
    NO_UNROLL for (int merged = 1; merged <= digits; merged++) {
        NO_UNROLL for (int digit = merged - 1; digit >= 0; digit--) {
            sync_warp();
            NO_UNROLL for (int exchange = own_lane(); exchange < exchanges; exchange += 32) {
                int both = exchange + (exchange & -(1 << digit)), start = (both >> digits) * length;
                int low = both & ((1 << digits) - 1),
                    high = low ^ (digit == merged - 1 ? (2 << digit) - 1 : 1 << digit);
                if (high >= length) continue;
                int a = blocks[start + low], b = blocks[start + high];
                blocks[start + low] = min_int(a, b);
                blocks[start + high] = max_int(a, b);
            }
        }
    }
    sync_warp();
}

INLINE void sort_lists(const BuildParams *p, i64 item) {
    int length = distinct_size(&p->array, 3), *staged = (int *)shared_memory();
    i64 first = item * lists_at_once(length);
    int lists = (int)min_i64(lists_at_once(length), distinct_rows(&p->array) - first);
    int *blocks = blocks_of(&p->mask.head->source, first);
    if (length > SORTED_IN_SHARED) {
        sort_together(blocks, lists, length);
        return;
    }
    for (int i = own_lane(); i < lists * length; i += 32) staged[i] = blocks[i];
    sort_together(staged, lists, length);
    for (int i = own_lane(); i < lists * length; i += 32) blocks[i] = staged[i];
}

#endif
