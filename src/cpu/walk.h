/* Which keys a block and each of its panels take: those of the band, less what the mask hides. */
#ifndef RG_CPU_WALK_H
#define RG_CPU_WALK_H

#include "cpu/block.h"

_Static_assert((int)RG_KEY_TILE == CELL, "a tile is a column of a mask's cells");

/* These three are for a job with a mask. The first two serve rg_next_tile and rg_panel_keys. */
Range rg_next_shown_tile(const rg_job *job, const rg_block *block, int key, Range keys);
Range rg_shown_keys(const rg_job *job, const rg_block *block, int row, Range keys, rg_shown *shown);

/* At most how many cells of the tile's column the block's heads see, in all rows. */
int64_t rg_cells_that_see(const rg_job *job, const rg_block *block, Range tile);

/* For a job with a mask: the first of `queries` in a cell of this key's column that is not hidden, or their end. */
int rg_next_seeing_query(const rg_job *job, int sequence, int head, int key, Range queries);

/* The first tile of `keys`, from `key` on, that the mask does not hide from the block. If there is none, it begins at
 * keys.end or later. */
static inline Range rg_next_tile(const rg_job *job, const rg_block *block, int key, Range keys) {
    return rg_has_mask(job) ? rg_next_shown_tile(job, block, key, keys) : rg_tile_from(key, keys);
}

/* The part of a tile that the panel sees, which may be empty. rg_adjust_scores needs what this leaves in `scratch`. */
static inline Range rg_panel_keys(const rg_job *job, const rg_block *block, int row, Range tile,
                                  const rg_score_scratch *scratch) {
    Range keys = rg_overlap(tile, rg_visible_keys(block, row, job->panel));
    return rg_has_mask(job) && keys.begin < keys.end ? rg_shown_keys(job, block, row, keys, scratch->shown) : keys;
}

#endif
