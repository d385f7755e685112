/* Rows that a block needs next, requested a few with each panel. On a bf16 path a tile's products are too quick to pay
 * for waiting on memory, and a request for all the rows at once would wait too. */
#ifndef RG_CPU_AHEAD_H
#define RG_CPU_AHEAD_H

#include "cpu/block.h"

typedef struct {
    rg_addresses rooms[2];
    rg_rows rows[2];
    int next, step; /* rows of each */
} rg_ahead;

/* Lists what follows the tile: the next one's keys and values, or after the forward's last, the rows of o. */
void rg_look_ahead(const rg_job *job, const rg_block *block, Range tile, rg_ahead *ahead);

/* Requests one panel's share. */
void rg_request_ahead(rg_ahead *ahead);

#endif
