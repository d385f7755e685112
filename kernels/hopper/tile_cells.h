/* Under a mask, a key block is any one or two cells of keys. The loader of K tells each consumer which they are, and
 * what the mask shows of them, in a note that travels with K's stage. */
#ifndef HOPPER_TILE_CELLS_H
#define HOPPER_TILE_CELLS_H

#include "score/cell_mask.h"
#include "work/mask_walk.h"

STATIC_ASSERT((BLOCK_N == CELL || BLOCK_N == 2 * CELL) && !SKEW, "under a mask a block is one or two cells");

enum { BLOCK_CELLS = BLOCK_N / CELL };

typedef struct {
    int keys[BLOCK_CELLS]; /* the first of each cell; NO_KEY if the walk had none left */
    KeyWalk rest;
} BlockKey;

INLINE BlockKey block_after(KeyWalk walk, const Lines *lines) {
    BlockKey block;
    UNROLL for (int i = 0; i < BLOCK_CELLS; i++) block.keys[i] = walk_on(&walk, lines);
    block.rest = walk;
    return block;
}

typedef struct ALIGNED(16) {
    int keys[2];
    u32 cells[2];
} BlockNote;

#endif
