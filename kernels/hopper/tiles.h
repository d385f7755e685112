/* The producers of a kernel that walks the keys for a tile of queries: one thread draws tiles, longest first, and
 * others feed Q, K and V through rings in shared memory.
 *
 * A tile has 64 rows for each consumer warpgroup, and a block is BLOCK_N keys. With a gqa_shift, each token fills
 * 2^gqa_shift adjacent rows, one for each of as many query heads. With SKEW, each warpgroup starts at the first key
 * that it sees, and so follows a narrow window.
 *
 * The kernel defines CONSUMERS, BLOCK_N, SKEW and TileExtras before it includes this, and describe_extras after. */
#ifndef HOPPER_TILES_H
#define HOPPER_TILES_H

#include "hopper/matrix.h"
#include "io/ring.h"
#include "score/hook.h"

#ifndef CONSUMERS
#define CONSUMERS 2
#endif
#ifndef SKEW
#define SKEW 0
#endif

/* ALiBi's logits fall away from the diagonal. Blocks that do the same keep softmax on its fast path. */
#define WALKS_DOWN (SCORES == SCORE_ALIBI)

enum {
    BLOCK_M = 64 * CONSUMERS,
    TILES = 8,
    DRAW_AHEAD = 2 /* blocks of K that are left to load when the next tile is drawn: late, for balance */
};

typedef struct ALIGNED(16) {
    Band band;
    int row;               /* the first token; may be negative, by whole warpgroups */
    int key;               /* of the first warpgroup's first block */
    int blocks;            /* 0 when no work is left */
    int skews[3];          /* by warpgroup: how far its keys lie after those */
    int seen[3];           /* by warpgroup: the blocks after so many are hidden from it */
    int low_key, high_key; /* with WALKS_DOWN, the walk goes round from the one to the other */
    int sequence, start;   /* the second is that of its queries on their token axis */
    u32 ticket;
    Origin q, k, v;
    TileExtras extras;
} Tile;

typedef struct {
    Tile tiles[TILES];
    Slot slots[TILES]; /* each consumer warp and three producers release a tile, after their last use */
    Slot asked;        /* full when the next tile should be drawn */
} TileQueue;

INLINE void describe_extras(Tile *tile, const TileWork *w, const Work *work);

INLINE void queue_init(TileQueue *queue) {
    slots_init(queue->slots, TILES, 1, 4 * CONSUMERS + 3);
    slots_init(&queue->asked, 1, 1, 1);
}

/* A block's n-th tile. */
INLINE const Tile *await_tile(const TileQueue *queue, u32 n) {
    await(full_of(&queue->slots[n % TILES]), n / TILES);
    return &queue->tiles[n % TILES];
}

INLINE u32 tile_release_barrier(const TileQueue *queue, u32 n) { return empty_of(&queue->slots[n % TILES]); }

INLINE int next_key(const Tile *tile, int key) {
    return !WALKS_DOWN ? key + BLOCK_N : key == tile->low_key ? tile->high_key : key - BLOCK_N;
}

/* ---- Drawing ---- */

/* Tiles are laid from the sequence's end, so that under a causal mask the partial one is the shortest. */
INLINE void describe_tile(Tile *tile, const TileWork *w, u32 ticket) {
    const Call *call = &w->call;
    Work work = work_of_ticket(call, &w->list, w->splits > 1 ? ticket / w->splits : ticket);
    work.head <<= w->gqa_shift;
    Band band = band_make(call->window, work.q.length, work.kv.length);
    int tokens = 64 >> w->gqa_shift, from_end = w->first_rows_first ? work.tiles - work.rank : work.rank + 1;
    int row = ((band.rows + tokens - 1) & -tokens) - from_end * CONSUMERS * tokens;
    int key = max_int(max_int(row, 0) + band.first, 0) & (SCORES & SCORE_DROPOUT ? -16 : -1), seen[CONSUMERS],
        blocks = 1;
    UNROLL for (int i = 0; i < CONSUMERS; i++) {
        Range keys = band_keys(band, row + i * tokens, row + (i + 1) * tokens);
        int skew = SKEW ? max_int(keys.begin - key, 0) & -8 : 0;
        if (SKEW) tile->skews[i] = skew;
        seen[i] = row + i * tokens < 0 ? 0 : divide_up(max_int(keys.end - skew - key, 1), BLOCK_N);
        blocks = max_int(blocks, seen[i]);
    }

    /* A part with no block of its own gets one that is wholly masked. */
    int before = 0;
    if (w->splits > 1) {
        int each = divide_up(blocks, (int)w->splits);
        before = (int)(ticket % w->splits) * each;
        key = before < blocks ? key + before * BLOCK_N : divide_up(band.keys, 16) * 16;
        blocks = clamp_int(blocks - before, 1, each);
    }
    UNROLL for (int i = 0; i < CONSUMERS; i++) {
        tile->seen[i] = seen[i] == 0 ? 0 : WALKS_DOWN ? blocks : clamp_int(seen[i] - before, 1, blocks);
    }
    tile->band = band;
    tile->row = row;
    tile->key = key;
    tile->blocks = blocks;
    tile->sequence = work.sequence;
    tile->start = work.q.start;
    tile->ticket = ticket;
    if (WALKS_DOWN) {
        int diagonal = row + BLOCK_M - 1 + window_diagonal(call->window, band.rows, band.keys);
        tile->low_key = tile->key;
        tile->high_key = tile->key + (tile->blocks - 1) * BLOCK_N;
        tile->key += clamp_int(diagonal - tile->key, 0, tile->high_key - tile->key) / BLOCK_N * BLOCK_N;
    }

    int kv_head = call->group > 1 ? (int)((u32)work.head / (u32)call->group) : work.head;
    tile->q = origin_of(&call->q, work.sequence, work.q, work.head);
    tile->k = origin_of(&call->k, work.sequence, work.kv, kv_head);
    tile->v = origin_of(&call->v, work.sequence, work.kv, kv_head);
    describe_extras(tile, w, &work);
}

/* A workspace may hold anything, and a kernel that only zeroed the counter would cost microseconds. So the first block
 * zeroes it and then sets a 64-bit mark, for which the others wait. The last draw takes the mark away again. */
#define OPEN_LOW 0xffc5ff93u
#define OPEN_HIGH 0x7fe97fb1u

INLINE void set_mark(volatile TicketCounter *counter, u32 low, u32 high) {
    counter->mark[0] = low;
    counter->mark[1] = high;
}

INLINE void open_counter(TicketCounter *counter) {
    if (cta_index() == 0) {
        counter->draws = 0;
        fence_gpu();
        set_mark(counter, OPEN_LOW, OPEN_HIGH);
        return;
    }
    while (load_acquire(&counter->mark[0]) != OPEN_LOW || load_acquire(&counter->mark[1]) != OPEN_HIGH) {
    }
}

INLINE u32 next_ticket(TicketCounter *counter, u32 ticket, u32 tickets) {
    if (!counter) return static_ticket_after(ticket, cta_count());
    u32 draws = atomic_add(&counter->draws, 1);
    if (draws == tickets - 1) set_mark(counter, 0, 0);
    return cta_count() + draws;
}

INLINE void draw_tiles(const TileWork *w, TileQueue *queue) {
    u32 ticket = cta_index(), tickets = work_tickets(&w->list) * w->splits;
    for (u32 n = 0;; n++) {
        Tile *tile = &queue->tiles[n % TILES];
        await(tile_release_barrier(queue, n), n / TILES - 1);
        if (ticket < tickets)
            describe_tile(tile, w, ticket);
        else
            tile->blocks = tile->seen[0] = tile->seen[1] = tile->seen[2] = 0;
        mbarrier_arrive(full_of(&queue->slots[n % TILES]));
        if (ticket >= tickets) return;
        if (n == 0 && w->counter) open_counter(w->counter);
        await(full_of(&queue->asked), n);
        ticket = next_ticket(w->counter, ticket, tickets);
    }
}

/* ---- Feeding ---- */

/* Where a ring's blocks go. A block fills the first `rows` of a matrix of `height` rows. */
typedef struct {
    Ring ring;
    u32 buffers;
    int height, rows, dim;
    const TensorMap *map;
} Feed;

INLINE void feed_next(Feed *feed, Origin origin, int key) {
    ring_wait_empty(&feed->ring);
    mbarrier_arrive_expect(ring_full(&feed->ring), MATRIX_BYTES(feed->rows, feed->dim));
    matrix_load(feed->buffers + feed->ring.stage * MATRIX_BYTES(feed->height, feed->dim), feed->height, feed->dim,
                feed->map, origin, key, ring_full(&feed->ring), evict_normal());
    ring_advance(&feed->ring);
}

INLINE void feed_blocks(TileQueue *queue, Feed feed, int of_keys) {
    for (u32 n = 0;; n++) {
        const Tile *tile = await_tile(queue, n);
        int blocks = tile->blocks, asks_at = min_int(blocks, DRAW_AHEAD);
        if (blocks == 0) return;
        Origin origin = of_keys ? tile->k : tile->v;
        NO_UNROLL for (int key = tile->key; blocks > 0; blocks--, key = next_key(tile, key)) {
            if (of_keys && blocks == asks_at) mbarrier_arrive(full_of(&queue->asked));
            feed_next(&feed, origin, key);
        }
        mbarrier_arrive(tile_release_barrier(queue, n));
    }
}

/* Loads one warpgroup's rows, which start at token `row`, into its stage. The kernel defines it. */
INLINE void load_queries(const void *params, const Tile *tile, int row, int group, u32 stage, u32 barrier);

/* Each warpgroup has `stages` slots of its own, and takes one for each tile of which it sees a block. `loads` counts
 * those for each warpgroup. */
INLINE void feed_tile_queries(const Tile *tile, const Slot *slots, u32 stages, u32 *loads, const void *params,
                              int gqa_shift) {
    UNROLL for (int i = 0; i < CONSUMERS; i++) {
        if (tile->seen[i] == 0) continue;
        const Slot *slot = &slots[i * stages + loads[i] % stages];
        await(empty_of(slot), loads[i] / stages - 1);
        load_queries(params, tile, tile->row + (64 * i >> gqa_shift), i, loads[i]++ % stages, full_of(slot));
    }
}

INLINE void feed_queries(TileQueue *queue, const Slot *slots, const void *params) {
    u32 loads[CONSUMERS] = {0};
    for (u32 n = 0;; n++) {
        const Tile *tile = await_tile(queue, n);
        if (tile->blocks == 0) return;
        feed_tile_queries(tile, slots, 1, loads, params, 0);
        mbarrier_arrive(tile_release_barrier(queue, n));
    }
}

/* ---- For the consumers ---- */

/* The warpgroups start their products in turn, so that one's arithmetic meets another's products. */
INLINE void ping_pong_wait(int group) { barrier_sync(1 + group, 256); }
INLINE void ping_pong_pass(int group) { barrier_arrive(group == CONSUMERS - 1 ? 1 : 2 + group, 256); }

/* The blocks that a warp sees whole are those that start in this range. Its 16 rows start at token `row`. Rows past the
 * end count as seeing all: a mask could hide every key from them, and slow the softmax. */
INLINE Range unmasked_keys(Band band, int row, int gqa_shift) {
    Range all = {0, RAGGED_SIZE};
    Range some = {row + (15 >> gqa_shift) + band.first, min_int(row + band.end, band.keys) - BLOCK_N + 1};
    return row >= band.rows ? all : some;
}

/* The thread's row r in a tensor that has the tile's token 0 at `first`; NULL if either lies outside. The warp's rows
 * start at token `row`. */
INLINE char *tile_row(const Tile *tile, const View *view, char *first, int row, int gqa_shift, int r) {
    int own = (int)thread_index() % 32 / 4 + 8 * r, token = row + (own >> gqa_shift),
        head = own & ((1 << gqa_shift) - 1);
    u64 address = (u64)first + (u64)(token * view->token + head * view->head);
    return (first != 0) & ((u32)token < (u32)tile->band.rows) ? (char *)address : 0;
}

#endif
