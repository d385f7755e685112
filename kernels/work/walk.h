/* Which key blocks a query tile visits, which query tiles a key block visits, and which of those steps need a mask.
 *
 * Here the band alone decides, and in mask_walk.h a built mask too. Apart from the element mask, only this file and
 * math/band.h read its edges. */
#ifndef WORK_WALK_H
#define WORK_WALK_H

#include "math/band.h"

#define WALK_NEVER (1 << 30) /* beyond every query and key */

INLINE int in_range(Range range, int x) { return x >= range.begin && x < range.end; }

/* ---- Over keys ---- */

/* Where the walk of the rows from `row` on begins. `row` may be negative, and `alignment` is a power of two. */
INLINE int first_key_of_walk(Band band, int row, int alignment) {
    return max_int(max_int(row, 0) + band.first, 0) & -alignment;
}

/* The blocks of `keys` keys that the rows [row, row + last] see whole are those that start in this range. Rows past the
 * end count as seeing all: a mask could hide every key from them, and slow the softmax. */
INLINE Range unmasked_keys(Band band, int row, int last, int keys) {
    Range all = {0, WALK_NEVER};
    Range some = {row + last + band.first, min_int(row + band.end, band.keys) - keys + 1};
    return row >= band.rows ? all : some;
}

/* ---- Over queries ---- */

/* The tiles of `rows` queries that see any of the keys [key, key + keys); none is {0, 0}. */
INLINE Range tiles_seeing(Band band, int key, int keys, int rows) {
    Range seeing = band_rows(band, key, key + keys), none = {0, 0};
    Range tiles = {seeing.begin / rows, divide_up(max_int(seeing.end, 0), rows)};
    return key < band.keys && seeing.begin < seeing.end ? tiles : none;
}

/* The tiles of `rows` queries that see all of the keys [key, end) start between these two, if those keys exist. */
INLINE int first_unmasked_row(Band band, int end) { return end - band.end; }
INLINE int end_of_unmasked_rows(Band band, int key, int rows) { return key - band.first - rows + 2; }

/* ---- The order of dQ ----
 *
 * The key blocks that a query tile sees take turns at its sum of dQ, in ascending order. All that follows holds because
 * a band gives a tile adjacent blocks. A walk with holes must count its turns, as mask_walk.h does. */

/* How many blocks of `keys` keys come before block number `block`, at the tile that starts at `row`. */
INLINE u32 dq_turn(u32 block, u32 keys, Band band, int row) { return block - (u32)max_int(row + band.first, 0) / keys; }

/* The block at `key` has the first turn at the tiles from this row up. */
INLINE int dq_first_from(Band band, int key) { return key == 0 ? 0 : key - band.first; }

/* It has the last turn at the tiles below this row. `later` are the tiles of `rows` queries that see the next block. */
INLINE int dq_last_below(Band band, Range later, int rows) { return later.end > 0 ? later.begin * rows : band.rows; }

/* If so, no block writes the tile's dQ. */
INLINE int dq_has_no_turn(Band band, int row, int rows) {
    Range keys = band_keys(band, row, row + rows);
    return keys.end <= keys.begin;
}

#endif
