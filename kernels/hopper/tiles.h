/* The query tiles of a kernel that walks the keys: what one is, and the queue that takes it from the scheduler, one
 * thread that draws tickets, to the other producers and the consumers.
 *
 * A tile has 64 rows for each of the CONSUMERS warpgroups, and a block is BLOCK_N keys. With pack GQA, each token fills
 * 2^gqa_shift adjacent rows, one for each of as many query heads. With SKEW, each warpgroup starts at the first key
 * that it sees, and so follows a narrow window.
 *
 * What else a kernel wants to know of a tile is in tile_extras.h. */
#ifndef HOPPER_TILES_H
#define HOPPER_TILES_H

#include "hopper/tile_extras.h"
#include "io/ring.h"
#include "work/counter.h"
#include "work/walk.h"
#if MASKED
#include "hopper/tile_cells.h"
#else
typedef int BlockKey; /* a block's first key */
#endif
#if PAGED
#include "io/paged_rows.h"
typedef PagedKeys KvOrigin;
#else
typedef Origin KvOrigin;
#endif

/* Where logits fall away from the diagonal, blocks that do the same keep softmax on its fast path. */
#define WALKS_DOWN (!MASKED && (SCORES & SCORE_FAVOURS_DIAGONAL))

/* Such a walk begins with the blocks that only the later warpgroups see. In the other kernels all warpgroups take them.
 */
#if WALKS_DOWN && !IN_IS_FP8 && !MAKES_DQ
#define HIDDEN_COME_FIRST 1
#else
#define HIDDEN_COME_FIRST 0
#endif

enum {
    BLOCK_M = 64 * CONSUMERS,
    TILES = MASKED ? 4 : 8, /* the notes need the room */
    /* Blocks of K that are left to load when the next ticket is drawn: late, for balance. A walk under a mask takes
     * longer to begin, which the four stages of width 64 make up for. */
    DRAW_AHEAD = MASKED && DIM_V > 64 ? 4 : 2
};

typedef struct ALIGNED(16) {
    Band band;
    int row;               /* the first token; may be negative, by whole warpgroups */
    BlockKey key;          /* of the first warpgroup's first block */
    int blocks;            /* 0 when no work is left */
    int skews[3];          /* by warpgroup: how far its blocks lie after the first warpgroup's */
    int seen[3];           /* by warpgroup: how many of the blocks it takes. The rest are hidden from it. */
    int low_key, high_key; /* with WALKS_DOWN, the walk wraps from the lowest block to the highest */
    int sequence, start;   /* `start` is where the sequence's queries begin on their token axis */
    u32 ticket;
    Origin q;
    KvOrigin k, v;
    TileExtras extras;
    WITH_MASK(Lines lines; i64 plane;)
} Tile;

/* The block that the walk takes after the one at `key`. */
#if MASKED
INLINE BlockKey next_key(const Tile *tile, BlockKey key) { return block_after(key.rest, &tile->lines); }
#else
INLINE int next_key(const Tile *tile, int key) {
    return !WALKS_DOWN ? key + BLOCK_N : key == tile->low_key ? tile->high_key : key - BLOCK_N;
}
#endif

/* The token of a warp's or a warpgroup's first row, which is the tile's row `row`. */
INLINE int token_at(const Tile *tile, int row, int gqa_shift) { return tile->row + (row >> gqa_shift); }

INLINE ScoreHead head_of_tile(const Tile *tile, int lane) {
    ScoreHead head = {
        tile->sequence, tile->q.head, tile->band.rows, tile->band.keys, tile->extras.head_values[lane / 4], 1};
#if IN_IS_FP8
    head.descale = tile->extras.scales.factor;
#elif WIDENS_CACHE
    head.descale = tile->extras.k_descale;
#endif
    return head;
}

/* What a 16-bit o is multiplied by, beside softmax's own factor. */
INLINE float output_scale(const Call *call, const Tile *tile) {
    (void)call, (void)tile;
#if WIDENS_CACHE
    return tile->extras.v_descale;
#else
    return keep_scale(call);
#endif
}

/* The thread's row r in a tensor that has the tile's token 0 at `first`; NULL if either lies outside. The warp's rows
 * start at token `row`. */
INLINE char *tile_row(const Tile *tile, const View *view, char *first, int row, int gqa_shift, int r) {
    int own = (int)thread_index() % 32 / 4 + 8 * r;
    int token = row + (own >> gqa_shift), head = head_of_row(own, gqa_shift);
    u64 address = (u64)first + (u64)(token * view->token + head * view->head);
    return (first != 0) & ((u32)token < (u32)tile->band.rows) ? (char *)address : 0;
}

#if MASKED
/* The walk over the cells of one split of the tile's keys. */
INLINE KeyWalk begin_walk(Tile *tile, const TileWork *w, const BuiltMask *mask, const Work *work, int row, u32 ticket) {
    Band band = band_of_work(&w->call, work);
    int tokens = BLOCK_M >> w->gqa_shift, end = row + tokens + window_diagonal(w->call.window, band.rows, band.keys);
    tile->plane = plane_of(&mask->shape, work->sequence, work->head);
    Lines lines = tile->lines = lines_of_queries(mask, tile->plane, band, row, tokens);
    KeyWalk walk = {{divide_up(max_int(end, 0), CELL), 0}, count_seen(&lines, MANY_CELLS)};
    if (w->splits == 1) return walk;
    int each = divide_up(walk.left, (int)w->splits * BLOCK_CELLS) * BLOCK_CELLS;
    NO_UNROLL for (int before = (int)(ticket % w->splits) * each; before > 0; before--) walk_on(&walk, &lines);
    walk.left = min_int(walk.left, each);
    return walk;
}
#endif

/* Tiles are laid from the sequence's end, so that under a causal mask the partial one is the shortest. Under a built
 * mask they are laid from its start, as cells are, and a warpgroup with rows takes every block. */
INLINE void describe_tile(Tile *tile, const TileWork *w,
                          u32 ticket WITH_MASK(, const BuiltMask *mask) WITH_PAGES(, const PagedCache *cache)) {
    const Call *call = &w->call;
    Work work = work_of_ticket(call, &w->list, w->splits > 1 ? ticket / w->splits : ticket);
    work.head <<= w->gqa_shift;
    Band band = band_of_work(call, &work);
#if MASKED
    int tokens = 64 >> w->gqa_shift, row = tile_of_work(&work, w->first_rows_first) * CONSUMERS * tokens;
    KeyWalk walk = begin_walk(tile, w, mask, &work, row, ticket);
    int blocks = divide_up(max_int(walk.left, 1), BLOCK_CELLS);
    BlockKey key = block_after(walk, &tile->lines);
    UNROLL for (int i = 0; i < CONSUMERS; i++) tile->seen[i] = row + i * tokens < band.rows ? blocks : 0;
#else
    int tokens = 64 >> w->gqa_shift, from_end = w->first_rows_first ? work.tiles - work.rank : work.rank + 1;
    int row = ((band.rows + tokens - 1) & -tokens) - from_end * CONSUMERS * tokens;

    /* The blocks of each warpgroup. One that has rows takes at least one. */
    int key = first_key_of_walk(band, row, PAGED ? PAGED_KEYS : SCORE_ALIGNMENT), seen[CONSUMERS], blocks = 1;
    UNROLL for (int i = 0; i < CONSUMERS; i++) {
        Range keys = band_keys(band, row + i * tokens, row + (i + 1) * tokens);
        int skew = SKEW ? max_int(keys.begin - key, 0) & -8 : 0;
        if (SKEW) tile->skews[i] = skew;
        seen[i] = row + i * tokens < 0 ? 0 : divide_up(max_int(keys.end - skew - key, 1), BLOCK_N);
        blocks = max_int(blocks, seen[i]);
    }

    /* Split-K. A split with no block of its own gets one that is wholly masked. */
    int before = 0;
    if (w->splits > 1) {
        int each = divide_up(blocks, (int)w->splits);
        before = (int)(ticket % w->splits) * each;
        key = before < blocks ? key + before * BLOCK_N : divide_up(band.keys, 16) * 16;
        blocks = clamp_int(blocks - before, 1, each);
    }
    int takes_all = 0;
#if WALKS_DOWN
    int diagonal = row + CONSUMERS * tokens - 1 + window_diagonal(call->window, band.rows, band.keys);
    int low = tile->low_key = key, high = tile->high_key = key + (blocks - 1) * BLOCK_N;
    key += clamp_int(diagonal - low, 0, high - low) / BLOCK_N * BLOCK_N;
    takes_all = !HIDDEN_COME_FIRST || key < high;
#endif
    UNROLL for (int i = 0; i < CONSUMERS; i++) {
        tile->seen[i] = seen[i] == 0 ? 0 : takes_all ? blocks : clamp_int(seen[i] - before, 1, blocks);
    }
#endif
    tile->band = band;
    tile->row = row;
    tile->key = key;
    tile->blocks = blocks;
    tile->sequence = work.sequence;
    tile->start = work.q.start;
    tile->ticket = ticket;

    int kv_head = call->group > 1 ? kv_head_of(call, work.head) : work.head;
    tile->q = origin_of(&call->q, work.sequence, work.q, work.head);
#if PAGED
    PagedKeys paged = {work.sequence, kv_head, band_keys(band, 0, band.rows)};
    tile->k = tile->v = paged;
#else
    tile->k = origin_of(&call->k, work.sequence, work.kv, kv_head);
    tile->v = origin_of(&call->v, work.sequence, work.kv, kv_head);
#endif
    describe_extras(&tile->extras, w, &work, kv_head WITH_PAGES(, cache));
}

/* ---- The queue. `n` counts a CTA's tiles. ---- */

typedef struct {
    Tile tiles[TILES];
    Slot slots[TILES]; /* each consumer warp and three producers release a tile, after their last use */
    Slot asked;        /* full when the next ticket should be drawn */
} TileQueue;

INLINE void queue_init(TileQueue *queue) {
    slots_init(queue->slots, TILES, 1, 4 * CONSUMERS + 3);
    slots_init(&queue->asked, 1, 1, 1);
}

INLINE const Tile *await_tile(const TileQueue *queue, u32 n) {
    await(full_of(&queue->slots[n % TILES]), n / TILES);
    return &queue->tiles[n % TILES];
}

INLINE u32 tile_release_barrier(const TileQueue *queue, u32 n) { return empty_of(&queue->slots[n % TILES]); }
INLINE void ask_for_tile(const TileQueue *queue) { mbarrier_arrive(full_of(&queue->asked)); }

/* ---- The scheduler ---- */

INLINE u32 next_ticket(TicketCounter *counter, u32 ticket, u32 tickets) {
    if (!counter) return static_ticket_after(ticket, cta_count());
    u32 draws = draw_from(counter, tickets);
    return cta_count() + draws;
}

INLINE void run_scheduler(const TileWork *w,
                          TileQueue *queue WITH_MASK(, const BuiltMask *mask) WITH_PAGES(, const PagedCache *cache)) {
    u32 ticket = cta_index(), tickets = work_tickets(&w->list) * w->splits;
    for (u32 n = 0;; n++) {
        Tile *tile = &queue->tiles[n % TILES];
        await(tile_release_barrier(queue, n), n / TILES - 1);
        if (ticket < tickets)
            describe_tile(tile, w, ticket WITH_MASK(, mask) WITH_PAGES(, cache));
        else
            tile->blocks = tile->seen[0] = tile->seen[1] = tile->seen[2] = 0;
        mbarrier_arrive(full_of(&queue->slots[n % TILES]));
        if (ticket >= tickets) return;
        if (n == 0 && w->counter) open_counter(w->counter);
        await(full_of(&queue->asked), n);
        ticket = next_ticket(w->counter, ticket, tickets);
    }
}

#endif
