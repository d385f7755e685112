/* Which token and head each row of an item is. */
#ifndef DECODE_ROWS_H
#define DECODE_ROWS_H

#include "decode/shares.h"

/* One of a thread's two rows. */
typedef struct {
    int is_real; /* the item has this row; the others hold zeros and are not stored */
    int token, head;
    u32 partial;
} Row;

INLINE Row row_of(const DecodeParams *p, const Split *split, int index) {
    const Division *d = &p->division;
    int token = quotient(index, d->tile_heads), head = rest(index, d->tile_heads);
    int in_group = rest(split->item, d->head_tiles) * d->tile_heads.value + head;
    Row row = {0, split->token + token, quotient(split->item, d->head_tiles) * p->call.group + in_group,
               split->partial + (u32)token * d->token_step + (u32)head * d->head_step};
    row.is_real = token < d->tile_tokens && row.token < split->sequence.q.length && in_group < p->call.group;
    return row;
}

#endif
