/* Under a mask, a key block is any one or two cells of keys. The loader of K tells each consumer which they are, and
 * what the mask shows of them, in a note that travels with K's stage. */
#ifndef HOPPER_TILE_CELLS_H
#define HOPPER_TILE_CELLS_H

#include "score/cell_mask.h"
#include "work/mask_walk.h"

STATIC_ASSERT((BLOCK_N == CELL || BLOCK_N == 2 * CELL) && CONSUMERS == 2 && !SKEW,
              "under a mask a block is one or two cells, and a tile two rows of them at most");

enum { BLOCK_CELLS = BLOCK_N / CELL };

/* The first key of each of a block's cells, in a half of its own. One that the walk has no cell for has NO_KEY. */
typedef i64 BlockKey;

INLINE int key_of_cell(BlockKey key, int i) { return (int)(key >> 32 * i); }

INLINE BlockKey block_from(const KeyWalk *walk, int first) {
    return BLOCK_CELLS == 1 ? first : (i64)key_after(walk, first) << 32 | first;
}

typedef struct ALIGNED(16) {
    int keys[2];
    u32 cells[2];
} BlockNote;

/* For the consumer whose first query is `row`. */
INLINE BlockNote note_of_block(const BuiltMask *mask, i64 plane, int row, BlockKey key) {
    BlockNote note = {{0, 0}, {0, 0}};
    UNROLL for (int i = 0; i < BLOCK_CELLS; i++) {
        note.keys[i] = key_of_cell(key, i);
        note.cells[i] = cell_at(mask, &mask->by_query, plane, row, note.keys[i]);
    }
    return note;
}

#endif
