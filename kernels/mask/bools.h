/* How a thread reads one query's dense bools for the keys of one cell. It fetches first and packs later, so that
 * several rows can be on their way at once. */
#ifndef MASK_BOOLS_H
#define MASK_BOOLS_H

#include "mask/build.h"

/* Bools are read in aligned pieces. A cell's bools meet one more than they fill, unless they are aligned too. */
enum { PIECE = 16, CELL_PIECES = CELL / PIECE + 1 };

typedef struct ALIGNED(16) {
    u64 low, high;
} Piece;

typedef struct {
    const u8 *data;
    i64 stride;
    int length;
} BoolRow;

typedef struct {
    BoolRow row;
    Range keys;
    int early; /* how far before the keys their first piece starts */
    Piece pieces[CELL_PIECES];
} CellBools;

/* Whether the piece is wanted, and lies within its row. */
INLINE int is_whole_piece(const CellBools *bools, int i) {
    int key = bools->keys.begin - bools->early + i * PIECE;
    return bools->row.stride == 1 && key >= 0 && key < bools->keys.end && key + PIECE <= bools->row.length;
}

INLINE void fetch_bools(CellBools *bools, BoolRow row, int cell) {
    bools->row = row;
    bools->keys = cell_tokens(cell, 1, row.length);
    bools->early = (int)((u64)row.data % PIECE);
    UNROLL for (int i = 0; i < CELL_PIECES; i++) {
        int key = bools->keys.begin - bools->early + i * PIECE;
        bools->pieces[i].low = bools->pieces[i].high = 0;
        if (is_whole_piece(bools, i)) bools->pieces[i] = *(const Piece *)(row.data + key);
    }
}

INLINE u64 pack_piece(Piece piece) { return pack_eight(piece.low) | pack_eight(piece.high) << 8; }

INLINE u64 pack_bools(const CellBools *bools) {
    BoolRow row = bools->row;
    Range keys = bools->keys;
    if (row.stride != 1) return pack_singly(row.data, row.stride, keys);
    u64 word = 0;
    UNROLL for (int i = 0; i < CELL_PIECES - 1; i++) word |= pack_piece(bools->pieces[i]) << i * PIECE;
    if (bools->early) word = word >> bools->early | pack_piece(bools->pieces[CELL_PIECES - 1]) << (CELL - bools->early);

    /* What lies before the row's first whole piece, and after its last. */
    Range front = {keys.begin, min_int((PIECE - bools->early) % PIECE, keys.end)};
    Range back = {max_int(row.length - (row.length + bools->early) % PIECE, keys.begin), keys.end};
    if (front.begin < front.end) word |= pack_singly(row.data, 1, front);
    if (back.begin < back.end) word |= pack_singly(row.data, 1, back) << (back.begin - keys.begin);
    return word;
}

#endif
