/* How backward.cu sums dQ over the key blocks.
 *
 * The first key block that a query tile sees stores its part in fp32, the middle ones add theirs, and the last loads
 * the sum, adds its own and writes dQ. So nothing is zeroed and no pass converts. One counter for each tile keeps the
 * order, strictly so when deterministic. A CTA waits only for tickets drawn before its own.
 *
 * Under a mask the turns go by arrival: in the order of keys, a block that every query sees would open every tile, and
 * stall all others. A CTA claims its turns one at a time, in the order of its steps, so it only ever waits for claims
 * that were made earlier. It claims a turn only when the one before has come. Two CTAs that claimed further ahead could
 * go on overtaking each other, and then each would wait for the other at every second step.
 *
 * A step's dQ travels one panel at a time, through boxes in shared memory. Two writers, one thread each, take
 * alternate steps, since making a sum visible to other CTAs takes longer than a step. */
#ifndef HOPPER_DQ_CHAIN_H
#define HOPPER_DQ_CHAIN_H

#include "hopper/items.h"

enum { DQ_PANELS = PANELS(DIM_QK), BOX_SETS = BACKWARD_BOX_SETS(DIM_QK), BOX_BYTES = 32 * BACKWARD_PAIR_BYTES(64) };

typedef char Boxes[BOX_SETS][DQ_PANELS * BOX_BYTES];

/* Where a panel of a sum came from. */
typedef struct ALIGNED(16) {
    char *data;
    u32 bytes;
} Source;

/* A key block's, at a tile's sum. */
typedef struct {
    u32 number;
    int is_last;
} Turn;

/* By writer and panel. */
typedef struct {
    WITH_MASK(u64 turn_came[2]; Turn turns[2];) /* a barrier, and the writer's latest */
    Slot slots[2][DQ_PANELS];
    u64 sum_arrived[2][DQ_PANELS];
    Source sources[2][DQ_PANELS];
} ChainControl;

INLINE void chain_init(ChainControl *chain) {
    UNROLL for (int i = 0; i < 2; i++) {
        slots_init(chain->slots[i], DQ_PANELS, 4, 1);
        WITH_MASK(mbarrier_init(shared_address(&chain->turn_came[i]), 1);)
        UNROLL for (int j = 0; j < DQ_PANELS; j++) mbarrier_init(shared_address(&chain->sum_arrived[i][j]), 1);
    }
}

INLINE int panel_width(int panel) { return min_int(DIM_QK - 64 * panel, 64); }

/* `n` counts a CTA's steps over all of its items. */
INLINE u32 box_of(const Boxes boxes, u32 n, int panel) {
    return shared_address(boxes[n % BOX_SETS]) + panel * BOX_BYTES;
}

INLINE void await_box(const ChainControl *chain, u32 n, int panel) {
    await(empty_of(&chain->slots[(n - BOX_SETS) % 2][panel]), (n - BOX_SETS) / 2);
}

/* ---- The warpgroup that computes dQ ---- */

/* Beside a score feature, and at width 48, there are no registers to keep its addresses in. */
INLINE u32 own_thread(void) { return (SCORES || DIM_QK == 48 ? thread_index_anew() : thread_index()) % 128; }

/* A quad holds a pair of rows, and a thread its piece i of 8 columns. Odd pairs swap pieces, to use the other banks. */
INLINE u32 first_piece(u32 box, int panel) {
    u32 thread = own_thread();
    return box + thread / 4 * BACKWARD_PAIR_BYTES(panel_width(panel)) + thread % 8 * 16;
}

INLINE u32 piece_address(u32 first, int i) { return (first ^ (i % 2 * 64)) + i / 2 * 128; }

INLINE void add_sum(float *dq, u32 box, const Source *source, int panel) {
    u32 first = first_piece(box, panel);
    UNROLL for (int i = 0; i < panel_width(panel) / 8; i++) {
        float piece[4];
        shared_load_floats(piece, piece_address(first, i));
        UNROLL for (int j = 0; j < 4; j++) dq[4 * i + j] += piece[j];
    }

    /* The sum is spent: spare it the trip to DRAM. */
    discard_line(source->data + min_int((int)(thread_index_anew() % 128 * 128), (int)source->bytes - 128));
    barrier_sync(1, 128); /* dQ is about to overwrite what other warps read */
}

/* Where the warpgroup is. What it needs of an item is kept here, since shared loads are slow beside the products. */
typedef struct {
    u32 items, steps; /* so far */
    u32 sums_got;     /* for each writer a bit: the parity of the sums that it has brought */
    Step step, stride;
    int first_from, last_below;
    WITH_MASK(Turn turn;)
} Chain;

#if MASKED
INLINE void await_writer(const ChainControl *chain, u32 n) { await(shared_address(&chain->turn_came[n % 2]), n / 2); }
INLINE int has_first_turn(const Chain *c) { return c->turn.number == 0; }
INLINE int has_last_turn(const Chain *c) { return c->turn.is_last; }
#else
INLINE int has_first_turn(const Chain *c) { return c->step.row >= c->first_from; }
INLINE int has_last_turn(const Chain *c) { return c->step.row < c->last_below; }
#endif

/* Only a step's row matters here, so all passes are alike. */
INLINE void chain_begin_pass(Chain *c, const Item *item) {
    c->step = uniform_step(item->first);
    c->stride = uniform_step(item->stride);
    c->first_from = warp_uniform(item->first_from);
    c->last_below = warp_uniform(item->last_below);
}

INLINE void chain_advance(Chain *c, const BackwardParams *p) {
    if (has_last_turn(c) && !has_first_turn(c)) c->sums_got ^= 1 << c->steps % 2;
    c->steps++;
    c->step = next_step(p, c->step, c->stride);
}

INLINE void send_panel(const BackwardParams *p, Boxes boxes, ChainControl *chain, Chain *c, int panel, float *dq) {
    u32 box = box_of(boxes, c->steps, panel), writer = c->steps % 2;
#if MASKED
    if (panel == 0) {
        await_writer(chain, c->steps);
        c->turn = chain->turns[writer];
    }
#endif
    await_box(chain, c->steps, panel);
    if (!has_last_turn(c)) {
        u32 first = first_piece(box, panel);
        UNROLL for (int i = 0; i < panel_width(panel) / 8; i++) {
            shared_store_floats(piece_address(first, i), &dq[4 * i]);
        }
    } else {
        if (!has_first_turn(c)) {
            await(shared_address(&chain->sum_arrived[writer][panel]), c->sums_got >> writer);
            add_sum(dq, box, &chain->sources[writer][panel], panel);
        }
        accumulator_store(box, (int)own_thread() / 32, dq, panel_width(panel), p->call.scale, p->call.scale);
    }
    hand_over(full_of(&chain->slots[writer][panel]));
}

/* ---- The writers ---- */

#define NO_TILE (~0u)

/* A tile's sum, one panel after the other. The last tile of a sequence has only the pairs of rows that it needs. */
typedef struct {
    char *data;
    u32 pairs;
} Sum;

INLINE Sum sum_of(const BackwardParams *p, const Item *item, Step step) {
    u32 pairs = sum_pairs(min_int(item->band.rows - step.row, 64));
    u64 before = (u64)((u32)step.row / 2) * (u32)p->call.heads_q + (u64)(u32)(item->q.head + step.head) * pairs;
    Sum sum = {item->sums + before * BACKWARD_PAIR_BYTES(DIM_QK), pairs};
    return sum;
}

INLINE char *panel_of(Sum sum, int panel) { return sum.data + (u64)(sum.pairs * BACKWARD_PAIR_BYTES(64 * panel)); }
INLINE u32 panel_bytes(Sum sum, int panel) { return sum.pairs * BACKWARD_PAIR_BYTES(panel_width(panel)); }

INLINE void fetch_sum(Boxes boxes, ChainControl *chain, Sum sum, u32 n) {
    UNROLL for (int panel = 0; panel < DQ_PANELS; panel++) {
        u32 arrived = shared_address(&chain->sum_arrived[n % 2][panel]), bytes = panel_bytes(sum, panel);
        await_box(chain, n, panel);
        Source source = {panel_of(sum, panel), bytes};
        chain->sources[n % 2][panel] = source;
        mbarrier_arrive_expect(arrived, bytes);
        bulk_load(box_of(boxes, n, panel), source.data, bytes, arrived, evict_first());
    }
}

/* Middle blocks need only the first one's store, unless the order is strict. `counted` is a value that the tile's
 * counter is known to have reached. */
INLINE void await_turn(const BackwardParams *p, u32 tile, Turn turn, u32 counted) {
    for (u32 needed = turn.is_last || p->deterministic || turn.number == 0 ? turn.number : 1; counted < needed;)
        counted = load_acquire(&p->turns[tile]);
}

/* `sum` is worked out before the wait for the turn, since other CTAs wait for this one in turn. */
INLINE void deliver(const BackwardParams *p, Boxes boxes, ChainControl *chain, const Item *item, Step step, Sum sum,
                    Turn turn, u32 n) {
    fence_async_global();
    if (turn.is_last && turn.number > 0) fetch_sum(boxes, chain, sum, n);

    /* The last block writes dQ, the first stores its part, and the others add theirs. */
    UNROLL for (int panel = 0; panel < DQ_PANELS; panel++) {
        u32 box = box_of(boxes, n, panel), bytes = panel_bytes(sum, panel);
        await(full_of(&chain->slots[n % 2][panel]), n / 2);
        fence_async_shared();
        if (turn.is_last)
            panel_store(box, panel, &p->dq, origin_at(item->dq, step), step.row, evict_first());
        else if (turn.number > 0)
            bulk_add_floats(panel_of(sum, panel), box, bytes);
        else
            bulk_store(panel_of(sum, panel), box, bytes);
        bulk_commit();
        bulk_wait_read();
        mbarrier_arrive(empty_of(&chain->slots[n % 2][panel]));
    }
}

/* Counts this key block's part of a tile. */
INLINE void count_turn(const BackwardParams *p, u32 tile) {
    bulk_wait_written();
    fence_async_global();
    fence_gpu();
    atomic_add(&p->turns[tile], 1);
}

/* `before` counts the CTA's steps before this pass. */
#if MASKED
/* Claims the turn of the CTA's n-th step, and waits for it. First it counts the writer's last turn, at the tile `owed`:
 * that sum has travelled while the step was looked up. */
INLINE Turn take_turn(const BackwardParams *p, ChainControl *chain, const Item *item, Step step, u32 n, u32 owed) {
    u32 tile = step_tile(p, item, step), turns = p->claims[tile].turns;
    if (owed != NO_TILE) count_turn(p, owed);
    if (n > 0) await_writer(chain, n - 1);
    Turn turn = {p->deterministic ? blocks_before_key(&p->mask, plane_of_step(p, item, step.head), item->band, step.row,
                                                      64, ITEM_KEYS, item->key)
                                  : atomic_add(&p->claims[tile].made, 1),
                 0};
    u32 counted = load_acquire(&p->turns[tile]); /* while the claim is on its way */
    turn.is_last = turn.number + 1 == turns;
    await_turn(p, tile, turn, counted);
    chain->turns[n % 2] = turn;
    mbarrier_arrive(shared_address(&chain->turn_came[n % 2]));
    return turn;
}

INLINE void deliver_pass(const BackwardParams *p, Boxes boxes, ChainControl *chain, const Item *item,
                         const StepNotes *notes, u32 before, u32 writer) {
    u32 owed = NO_TILE;
    NO_UNROLL for (u32 own = before + (before + writer) % 2; (int)(before + (u32)item->steps - own) > 0; own += 2) {
        Step step = await_step(notes, own);
        mbarrier_arrive(note_release_barrier(notes, own));
        Sum sum = sum_of(p, item, step);
        Turn turn = take_turn(p, chain, item, step, own, owed);
        deliver(p, boxes, chain, item, step, sum, turn, own);
        owed = turn.is_last ? NO_TILE : step_tile(p, item, step);
    }
    if (owed != NO_TILE) count_turn(p, owed);
}
#else
INLINE void deliver_pass(const BackwardParams *p, Boxes boxes, ChainControl *chain, const Item *item, int pass,
                         u32 before, u32 writer) {
    u32 own = before + (before + writer) % 2, end = before + (u32)item->steps, counted = 0, owed = NO_TILE;
    Step step = pass_start(item->first, pass);
    if (own != before) step = next_step(p, step, item->stride);
    NO_UNROLL for (; (int)(end - own) > 0; own += 2) {
        Turn turn = {dq_turn((u32)item->key / ITEM_KEYS, ITEM_KEYS, item->band, step.row), step.row < item->last_below};
        u32 tile = step_tile(p, item, step);
        Sum sum = sum_of(p, item, step);
        await_turn(p, tile, turn, counted);
        deliver(p, boxes, chain, item, step, sum, turn, own);
        step = next_step(p, next_step(p, step, item->stride), item->stride);
        counted = 0;
        if (turn.is_last) continue;

        /* Two turns may share a fence, if the writer's next one is counted too. */
        if (p->pairs_turns && owed == NO_TILE && end - own > 2 && step.row >= item->last_below) {
            owed = tile;
            continue;
        }

        /* The count's fence also acquires a look at the next tile's counter. */
        counted = *(const volatile u32 *)&p->turns[end - own > 2 ? step_tile(p, item, step) : tile];
        count_turn(p, tile);
        if (owed != NO_TILE) atomic_add(&p->turns[owed], 1);
        owed = NO_TILE;
    }
}
#endif

INLINE void run_dq_writer(const BackwardParams *p, Boxes boxes, ChainControl *chain, const ItemControl *control,
                          u32 writer) {
    u32 steps = 0;
    wait_for_previous_kernel(); /* for the counters */
    for (u32 n = 0;; n++) {
        const Item *item = await_item(control, n);
        if (item->steps < 0) return;
        NO_UNROLL for (int pass = 0; pass < item->passes; pass++, steps += (u32)item->steps) {
#if MASKED
            deliver_pass(p, boxes, chain, item, &control->notes, steps, writer);
#else
            deliver_pass(p, boxes, chain, item, pass, steps, writer);
#endif
        }
        mbarrier_arrive(item_release_barrier(control, n));
    }
}

#endif
