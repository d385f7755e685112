/* How a GPU's warps take in the caller's arrays. */
#ifndef MASK_WARP_COPY_H
#define MASK_WARP_COPY_H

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

/* Bools are read in aligned pieces. A cell's bools meet one more than they fill, unless they are aligned too. */
enum { PIECE = 16, CELL_PIECES = CELL / PIECE + 1 };

typedef struct ALIGNED(16) {
    u64 low, high;
} Piece;

typedef struct {
    const u8 *row;
    Range keys;
    int early; /* how far before the keys their first piece starts */
    Piece pieces[CELL_PIECES];
} CellBools;

/* Whether the piece is wanted, and lies within its row. */
INLINE int is_whole_piece(const BuildParams *p, const CellBools *bools, int i) {
    int key = bools->keys.begin - bools->early + i * PIECE;
    return p->given.strides[3] == 1 && key >= 0 && key < bools->keys.end && key + PIECE <= p->mask.shape.seq_kv;
}

INLINE void fetch_bools(const BuildParams *p, i64 word, CellBools *bools) {
    int indices[ARRAY_RANK];
    indices_of(&p->array, word, indices);
    bools->keys = cell_tokens(indices[3], 1, p->mask.shape.seq_kv);
    indices[3] = 0;
    bools->row = (const u8 *)p->given.data + given_element(&p->given, indices);
    bools->early = (int)((u64)bools->row % PIECE);
    UNROLL for (int i = 0; i < CELL_PIECES; i++) {
        int key = bools->keys.begin - bools->early + i * PIECE;
        bools->pieces[i].low = bools->pieces[i].high = 0;
        if (is_whole_piece(p, bools, i)) bools->pieces[i] = *(const Piece *)(bools->row + key);
    }
}

INLINE u64 pack_piece(Piece piece) { return pack_eight(piece.low) | pack_eight(piece.high) << 8; }

INLINE u64 pack_bools(const BuildParams *p, const CellBools *bools) {
    Range keys = bools->keys;
    if (p->given.strides[3] != 1) return pack_singly(bools->row, p->given.strides[3], keys);
    u64 word = 0;
    UNROLL for (int i = 0; i < CELL_PIECES - 1; i++) word |= pack_piece(bools->pieces[i]) << i * PIECE;
    if (bools->early) word = word >> bools->early | pack_piece(bools->pieces[CELL_PIECES - 1]) << (CELL - bools->early);

    /* What lies before the row's first whole piece, and after its last. */
    Range front = {keys.begin, min_int((PIECE - bools->early) % PIECE, keys.end)};
    Range back = {max_int(p->mask.shape.seq_kv - (p->mask.shape.seq_kv + bools->early) % PIECE, keys.begin), keys.end};
    if (front.begin < front.end) word |= pack_singly(bools->row, 1, front);
    if (back.begin < back.end) word |= pack_singly(bools->row, 1, back) << (back.begin - keys.begin);
    return word;
}

INLINE void pack_words(const BuildParams *p, i64 item) {
    u64 *words = (u64 *)((char *)&p->mask.head->source + p->array.data);
    i64 own[PACKED_AT_ONCE];
    CellBools bools[PACKED_AT_ONCE];
    UNROLL for (int i = 0; i < PACKED_AT_ONCE; i++) {
        own[i] = (item * PACKED_AT_ONCE + i) * 32 + own_lane();
        fetch_bools(p, min_i64(own[i], p->array.count - 1), &bools[i]);
    }
    UNROLL for (int i = 0; i < PACKED_AT_ONCE; i++) {
        if (own[i] < p->array.count) words[own[i]] = pack_bools(p, &bools[i]);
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
