/* With INVARIANT, a row's bits follow from its own q and keys, and not from the rows that share its item. So a token
 * gets the same in any chunk of its prompt, and when it is decoded.
 *
 * An item is never cut. Its blocks and its runs start at multiples of their size, and a row's reference is its largest
 * logit so far. Then a block that only other rows see adds zeros to this one, and multiplies it by 1. */
#ifndef DECODE_INVARIANT_H
#define DECODE_INVARIANT_H

#include "decode/rows.h"
#include "sum/rows_carry.h"

STATIC_ASSERT(WORKER_WARPS > 1 && !MASKED, "one size of block serves all sequences, and the walk goes up");

enum { ROW_CARRY = ROWS_CARRY_PIECES(DIM / 4, CARRY_IN_PLACE) };

/* Follows the run of `size` keys that holds `key`. Ending a run rounds, so each of a thread's two rows has a carry of
 * its own, and ends only the runs that it sees. `index` is the first one's, within the item. */
INLINE void end_own_runs(Carried *carry, float *o, Rows *rows, const DecodeParams *p, const Split *split, int index,
                         int key, int size) {
    UNROLL for (int r = 0; r < 2; r++) {
        int token = row_of(p, split, index + 8 * r).token, run = key & -size;
        Range keys = band_keys(split->sequence.band, token, token + 1);
        int is_first = keys.begin >= run, is_last = keys.end <= run + size;
        if (keys.end <= run || keys.begin >= run + size || (is_first && is_last)) continue;
        float own[DIM / 4];
        UNROLL for (int i = 0; i < DIM / 4; i++) own[i] = o[score_index(r, i)];
        rows_carry_add(&carry[r * ROW_CARRY], CARRY_IN_PLACE, &rows->top[r], &rows->sum[r], 1, own, DIM / 4, is_first,
                       is_last);
        UNROLL for (int i = 0; i < DIM / 4; i++) o[score_index(r, i)] = own[i];
    }
    sync_warp();
}

#endif
