/* The order of a backward's key blocks, and of their steps. The host includes this too, and its order.c has its rules.
 *
 * A key block walks down the query tiles that see it, and the next block follows it through the same Q, dO and sums of
 * dQ. Those come from L2 only while the two stay a few steps apart.
 *
 * A block *slides* if a window, and not the sequence's end, is what bounds its rows. It starts two tiles above the one
 * before, and so lags it by two tiles. If it took every query head at each tile, that lag and the data in flight would
 * grow with the group. So it goes *by head*: down the tiles once for each head.
 *
 * The other blocks are a causal problem. They start at the same tile, and differ in length. Going by head, each pass
 * ends with a wait for the longer block before, so they lose some time unless they take every head at each tile. But
 * then they need all passes of the sliding blocks at once, and must come well after them. */
#ifndef WORK_KEY_ORDER_H
#define WORK_KEY_ORDER_H

#include "work/tickets.h"

typedef struct {
    /* Unless 0, the sliding blocks come first, in sections of so many heads, and only they go by head. */
    u32 sliding_heads;
    u32 least_sliding; /* otherwise, all blocks of a sequence go by head if so many of them slide */
} KeyOrder;

/* What a CTA has drawn: split number `record % splits` of the list's ticket `whole`. No work is left if splits is 0. */
typedef struct ALIGNED(16) {
    u32 whole, record, splits;
} Draw;

typedef struct {
    Work work; /* its rank is the number of the key block */
    int by_head;
} KeyWork;

INLINE u32 sliding_blocks(Band band, int block_keys) {
    int blocks = max_int(band.rows + band.first, 0) / block_keys;
    return (u32)min_int(blocks, divide_up(band.keys, block_keys));
}

/* What does not come first goes by the list's sections. */
INLINE KeyWork key_work_of_ticket(const Call *call, const WorkList *list, KeyOrder order, int block_keys, u32 ticket) {
    Queue queue = queue_of_ticket(call, list, ticket);
    u32 sliding = sliding_blocks(band_make(call->window, queue.work.q.length, queue.work.kv.length), block_keys);
    u32 early = order.sliding_heads ? sliding : 0;
    int is_early = queue.place < early * queue.heads;
    u32 skipped = is_early ? 0 : early, tiles = is_early ? early : (u32)queue.work.tiles - early;
    u64 section = is_early ? order.sliding_heads : section_of(list, queue.work.kv.length - (int)early * block_keys);
    queue.place -= skipped * queue.heads;
    KeyWork found = {work_in_queue(list, queue, tiles, section),
                     order.sliding_heads ? is_early : sliding >= order.least_sliding};
    found.work.rank += (int)skipped;
    return found;
}

#endif
