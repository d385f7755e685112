/* The producers of a kernel that walks the queries for a block of keys: a loader and a K/V mover, one thread each.
 *
 * An item is ITEM_KEYS keys of one KV head. Persistent CTAs draw items by ticket, key blocks ascending. An item's
 * steps walk down the tiles of 64 queries that see it, for all query heads of the group, so dK and dV are complete when
 * they leave the registers. It makes either a pass down the tiles for each head, or one pass that takes each tile
 * through the heads: see key_order.h. With splits, a ticket takes every splits-th step of a pass.
 *
 * Under a mask it takes the tiles that are not hidden, in either order, and that counts as a single pass. */
#ifndef HOPPER_ITEMS_H
#define HOPPER_ITEMS_H

#include "hopper/matrix.h"
#include "hopper/splits.h"
#include "io/ring.h"
#include "work/walk.h"
#if MASKED
#include "hopper/step_notes.h"
#endif

STATIC_ASSERT(DIM_QK % 16 == 0 && DIM_QK <= 256 && DIM_V % 16 == 0 && DIM_V <= DIM_QK, "unsupported head dim");
STATIC_ASSERT(BACKWARD_IS_WIDE(DIM_QK) || DIM_V == DIM_QK, "narrow head dims share one width");
STATIC_ASSERT(BACKWARD_SHARED(DIM_QK, DIM_V) <= HOPPER_SHARED_LIMIT, "too much shared memory");

#define WIDE BACKWARD_IS_WIDE(DIM_QK)

enum {
    ITEMS = MASKED ? 3 : 4, /* the notes need the room */
    ITEM_KEYS = BACKWARD_KEYS(DIM_QK),
    STATS_ROWS = BACKWARD_STATS_ROWS(DIM_QK),
    STAGES = BACKWARD_STAGES(DIM_QK),
    HELD = ITEM_KEYS / 32, /* matrices of 64 keys: K and V come in them, and dK and dV leave through them */
    HELD_SETS = BACKWARD_HELD_SETS(DIM_QK),
    Q_BYTES = MATRIX_BYTES(64, DIM_QK),
    DO_BYTES = MATRIX_BYTES(64, DIM_V)
};

#if !MASKED
typedef struct {
    int row, head; /* `head` counts within the group */
} Step;
#endif

typedef struct ALIGNED(16) {
    Band band;
    int key;   /* the first */
    int steps; /* of each pass; negative when no work is left */
    int passes;
    WITH_MASK(int by_head; u32 splits;)
    Step first, stride; /* the first pass's first step, and what each step takes off the one before */
    Range active[2];    /* the steps of a pass that see the first 64 keys, and the others */
    int first_from;     /* this item is the first to add to the dQ of the tiles from this row up, */
    int last_below;     /* and the last to add to those below this row */
    u32 tile;           /* index of the stats of row 0 of the group's first head */
    u32 ticket;
    int sequence, key_start;
    char *sums;        /* of dQ: where the sequence's begin */
    Origin q, d_o, dq; /* of the group's first head */
    Origin k, v, dk, dv;
} Item;

typedef struct {
    char held[HELD_SETS][HELD][Q_BYTES];
    char q[STAGES][Q_BYTES];
    char d_o[STAGES][DO_BYTES];
} ItemMatrices;

typedef struct {
    char stats[STAGES][STATS_BYTES(64)]; /* they come with Q */
    Item items[ITEMS];
    Step last_step; /* the loader's, while it needs its registers for the next item */
    Slot item_slots[ITEMS], q_slots[STAGES];
    Slot d_o_slots[STAGES];           /* if WIDE; otherwise dO comes with Q */
    Slot held_slots[HELD_SETS][HELD]; /* "empty" means that a gradient is in it */
    WITH_MASK(StepNotes notes;)
} ItemControl;

/* Besides the loader and the K/V mover, `readers` warps release an item. Eight release a stage. */
INLINE void items_init(ItemControl *control, u32 readers) {
    slots_init(control->item_slots, ITEMS, 1, readers + 2);
    slots_init(control->q_slots, STAGES, 1, 8);
    if (WIDE) slots_init(control->d_o_slots, STAGES, 1, 8);
    UNROLL for (int i = 0; i < HELD_SETS; i++) slots_init(control->held_slots[i], HELD, 1, 4);
    WITH_MASK(slots_init(control->notes.slots, NOTES, 1,
                         WIDE ? 4 : 4 + 1);) /* the warps that make P, or else dQ, and a dQ writer */
}

INLINE void items_prefetch_maps(const BackwardParams *p) {
    const TensorMap *maps[] = {&p->q, &p->d_o, &p->dq, &p->k, &p->v, &p->dk, &p->dv};
    UNROLL for (int i = 0; i < 7; i++) tma_prefetch_map(maps[i]);
}

/* A CTA's n-th item. */
INLINE const Item *await_item(const ItemControl *control, u32 n) {
    await(full_of(&control->item_slots[n % ITEMS]), n / ITEMS);
    return &control->items[n % ITEMS];
}

#if MASKED
#define SPLITS_OF(p, item) ((void)(p), (item)->splits)
#else
#define SPLITS_OF(p, item) ((p)->splits)
#endif

INLINE u32 item_release_barrier(const ItemControl *control, u32 n) { return empty_of(&control->item_slots[n % ITEMS]); }

INLINE Step pass_start(Step first, int pass) {
    first.head += pass;
    return first;
}

INLINE Step next_step(const BackwardParams *p, Step step, Step stride) {
    Step next = {step.row - stride.row, step.head - stride.head};
    if (next.head < 0) {
        next.head += p->call.group;
        next.row -= 64;
    }
    return next;
}

INLINE u32 step_tile(const BackwardParams *p, const Item *item, Step step) {
    return item->tile + (u32)step.row / STATS_ROWS * (u32)p->call.heads_q + (u32)step.head;
}

INLINE Origin origin_at(Origin origin, Step step) {
    origin.head += step.head;
    return origin;
}

/* ---- The loader draws items, and streams Q, dO and their stats ---- */

#if MASKED
INLINE i64 plane_of_step(const BackwardParams *p, const Item *item, int head) {
    return plane_of(&p->mask.shape, item->sequence, item->q.head + head);
}

INLINE Lines lines_of_item(const BackwardParams *p, const Item *item, int head, int keys_on) {
    return lines_of_keys(&p->mask, plane_of_step(p, item, head), item->band, item->key + keys_on, ITEM_KEYS);
}

/* As in key_order.h: the next block starts a few tiles away from this one. */
INLINE int slides(const BackwardParams *p, const Item *item) {
    int tops[2];
    NO_UNROLL for (int i = 0; i < 2; i++) {
        Lines lines = lines_of_item(p, item, 0, i * ITEM_KEYS);
        tops[1] = tops[0];
        tops[0] = last_seen(&lines, MANY_CELLS);
    }
    return tops[0] != tops[1] && (u32)(tops[0] - tops[1] + 4) <= 8;
}

INLINE void describe_steps(Item *item, const BackwardParams *p, Draw draw) {
    int planes = p->mask.shape.flags & MASK_BY_HEAD ? p->call.group : 1;
    u32 steps = 0;
    NO_UNROLL for (int head = 0; head < planes; head++) {
        Lines lines = lines_of_item(p, item, head, 0);
        steps += (u32)count_seen(&lines, MANY_CELLS);
    }
    if (planes == 1) steps *= (u32)p->call.group;
    item->by_head = planes == p->call.group || slides(p, item);
    item->passes = 1;
    item->splits = draw.splits;
    item->steps = (int)(draw.splits > 1 ? (steps + draw.splits - 1 - draw.record % draw.splits) / draw.splits : steps);
}

/* Where the loader is in an item. It has few registers and little time: one thread takes ten clocks an instruction. */
typedef struct {
    int row, head;
    int inner_heads; /* those that take each tile in turn; 0 if the item goes by head */
    Seen rest;       /* the tiles below this one, as far as they are known */
} QueryWalk;

/* Finds more tiles, for this head or a later one, and keeps their records. */
INLINE void look_further(const BackwardParams *p, const Item *item, QueryWalk *walk, MaskRecord *records) {
    NO_UNROLL for (; walk->head < p->call.group; walk->head++, walk->rest.first = MANY_CELLS) {
        Lines lines = lines_of_item(p, item, walk->head, 0);
        walk->rest = seen_below(&lines, walk->rest.first);
        if (!walk->rest.bits) continue;
        UNROLL for (int half = 0; half < ITEM_KEYS / CELL; half++) {
            records[half] = record_or_none(&p->mask.by_key, plane_of_step(p, item, walk->head), item->key / CELL + half,
                                           walk->rest.first);
        }
        return;
    }
}

/* Moves on to the item's next step, of any split. */
INLINE void step_on(const BackwardParams *p, const Item *item, QueryWalk *walk, MaskRecord *records) {
    if (walk->inner_heads && ++walk->head < walk->inner_heads) return;
    if (walk->inner_heads) walk->head = 0;
    if (!walk->rest.bits) look_further(p, item, walk, records);
    walk->row = CELL * take_cell(&walk->rest);
}

INLINE Step step_of_walk(const BackwardParams *p, const QueryWalk *walk, const MaskRecord *records) {
    Step step = {walk->row, walk->head, {0, 0}};
    UNROLL for (int half = 0; half < ITEM_KEYS / CELL; half++) {
        step.cells[half] = cell_in_record(&p->mask, records[half], (int)((u32)walk->row / CELL));
    }
    return step;
}
#else
/* In a pass over so many heads, step tile * heads + head belongs to the split that is its remainder. This counts a
 * split's steps below a tile. */
INLINE int steps_below(const BackwardParams *p, int heads, int tile, u32 split) {
    u32 all = (u32)(tile * heads);
    return (int)(p->splits > 1 ? (all + p->splits - 1 - split) / p->splits : all);
}

INLINE void describe_steps(Item *item, const BackwardParams *p, Band band, int key, int heads, u32 split) {
    Range tiles = tiles_seeing(band, key, ITEM_KEYS, 64);
    int end = steps_below(p, heads, tiles.end, split), top = max_int(end - 1, 0) * (int)p->splits + (int)split;
    int top_tile = heads > 1 ? (int)((u32)top / (u32)heads) : top;
    int whole_tiles = (int)(heads > 1 ? p->splits / (u32)heads : p->splits);
    item->steps = end - steps_below(p, heads, tiles.begin, split);
    item->first.row = 64 * top_tile;
    item->first.head = top - top_tile * heads;
    item->stride.row = 64 * whole_tiles;
    item->stride.head = (int)p->splits - whole_tiles * heads;
    if (WIDE) return;
    UNROLL for (int half = 0; half < 2; half++) {
        Range own = tiles_seeing(band, key + 64 * half, 64, 64);
        item->active[half].begin = own.end ? end - steps_below(p, heads, own.end, split) : 0;
        item->active[half].end = own.end ? end - steps_below(p, heads, own.begin, split) : 0;
    }

    Range later = tiles_seeing(band, key + ITEM_KEYS, ITEM_KEYS, 64);
    item->first_from = dq_first_from(band, key);
    item->last_below = dq_last_below(band, later, 64);
}
#endif

INLINE void describe_item(Item *item, const BackwardParams *p, Draw draw) {
    const Call *call = &p->call;
    KeyWork found = key_work_of_ticket(call, &p->list, p->order, ITEM_KEYS, draw.whole);
    Work work = found.work;
    int head = work.head * call->group;
    item->key = work.rank * ITEM_KEYS;
    item->tile = work.first_query_tile * (u32)call->heads_q + (u32)head;
    item->ticket = draw.record;
    item->sequence = work.sequence;
    item->key_start = work.kv.start;
    item->passes = found.by_head ? call->group : 1;
    if (!WIDE)
        item->sums =
            p->sums + sum_pairs_before(&call->queries, &call->keys, work.sequence, work.q.start, work.kv.start) *
                          (u32)call->heads_q * BACKWARD_PAIR_BYTES(DIM_QK);
    item->q = origin_of(&call->q, work.sequence, work.q, head);
    item->d_o = origin_of(&call->d_o, work.sequence, work.q, head);
    if (!WIDE) item->dq = origin_of(&call->dq, work.sequence, work.q, head);
    item->k = origin_of(&call->k, work.sequence, work.kv, work.head);
    item->v = origin_of(&call->v, work.sequence, work.kv, work.head);
    item->dk = origin_of(&call->dk, work.sequence, work.kv, work.head);
    item->dv = origin_of(&call->dv, work.sequence, work.kv, work.head);
    Band band = band_of_work(call, &work);
    item->band = band;
#if MASKED
    describe_steps(item, p, draw);
#else
    describe_steps(item, p, band, work.rank * ITEM_KEYS, found.by_head ? 1 : call->group,
                   draw.record - draw.whole * p->splits);
#endif
}

/* Even the first item is drawn, so that an item's predecessors are always in CTAs that have started. */
INLINE void draw_item(const BackwardParams *p, ItemControl *control, u32 n) {
    Item *item = &control->items[n % ITEMS];
    await(item_release_barrier(control, n), n / ITEMS - 1);
    u32 ticket = atomic_add(p->ticket, 1), tickets = work_tickets(&p->list) * p->splits WITH_MASK(+p->extra_draws);
    item->steps = -1;
    if (ticket < tickets) {
        if (n == 0 && ticket < cta_count()) pause_clocks(ticket * p->stagger);
        Draw draw = {p->splits > 1 ? ticket / p->splits : ticket, ticket, p->splits};
        WITH_MASK(if (p->draws) draw = p->draws[ticket];)
        if (!MASKED || draw.splits) describe_item(item, p, draw);
    }
    mbarrier_arrive(full_of(&control->item_slots[n % ITEMS]));
}

INLINE void load_stats(u32 to, const char *stats, int row, u32 barrier) {
    if (STATS_ROWS == 64) {
        bulk_load(to, stats, STATS_BYTES(64), barrier, evict_normal());
        return;
    }
    UNROLL for (u32 i = 0; i < 2; i++) {
        bulk_load(to + STATS_DELTA_AT(64) * i, stats + (u64)(4 * (STATS_ROWS * i + (u32)row % STATS_ROWS)), 4 * 64,
                  barrier, evict_normal());
    }
    bulk_load(to + STATS_LARGE_AT(64), stats + STATS_LARGE_AT((u64)STATS_ROWS), sizeof(LargeRows), barrier,
              evict_normal());
}

INLINE void load_step(const BackwardParams *p, ItemMatrices *matrices, ItemControl *control, const Item *item,
                      Step step, Ring *ring) {
    u32 stage = ring->stage, full = ring_full(ring), d_o_full = WIDE ? full_of(&control->d_o_slots[stage]) : full;
    u64 policy = !WIDE && !MASKED && step.row < item->last_below ? evict_first() : evict_normal();
    if (WIDE) {
        await(empty_of(&control->d_o_slots[stage]), ring->parity ^ 1);
        mbarrier_arrive_expect(d_o_full, DO_BYTES);
    } else {
        ring_wait_empty(ring);
        mbarrier_arrive_expect(full, DO_BYTES + Q_BYTES + STATS_BYTES(64));
    }
    matrix_load(shared_address(matrices->d_o[stage]), 64, DIM_V, &p->d_o, origin_at(item->d_o, step), step.row,
                d_o_full, policy);
    if (WIDE) {
        ring_wait_empty(ring);
        mbarrier_arrive_expect(full, Q_BYTES + STATS_BYTES(64));
    }
    matrix_load(shared_address(matrices->q[stage]), 64, DIM_QK, &p->q, origin_at(item->q, step), step.row, full,
                policy);
    load_stats(shared_address(control->stats[stage]),
               p->stats + (u64)step_tile(p, item, step) * STATS_BYTES(STATS_ROWS), step.row, full);
    ring_advance(ring);
}

#if MASKED
STATIC_ASSERT(NOTES > STAGES + 1, "a note outlasts the stage of the step before it");

/* Within an item the notes run a step ahead of the loads. So a stage's barriers stand for the next step's note too. */
INLINE void run_loader(const BackwardParams *p, ItemMatrices *matrices, ItemControl *control) {
    Ring ring = ring_make(control->q_slots, STAGES);
    for (u32 n = 0, posted = 0;; n++) {
        draw_item(p, control, n);
        const Item *item = &control->items[n % ITEMS];
        if (item->steps < 0) return;
        int inner_heads = item->by_head ? 0 : p->call.group;
        QueryWalk walk = {-1, inner_heads, inner_heads, {MANY_CELLS, 0}};
        u32 ahead = item->splits > 1 ? item->ticket % item->splits + 1 : 1;
        NO_UNROLL for (int left = item->steps; left >= 0; left--, ahead = item->splits) {
            Step before = {walk.row, walk.head, {0, 0}};
            if (left > 0) {
                NO_UNROLL for (; ahead > 0; ahead--) step_on(p, item, &walk, control->notes.records);
                post_step(&control->notes, posted++, step_of_walk(p, &walk, control->notes.records));
            }
            if (before.row >= 0) load_step(p, matrices, control, item, before, &ring);
        }
        mbarrier_arrive(item_release_barrier(control, n));
    }
}
#else
/* The next item is drawn late, for balance: just before this one's last step, while that waits for a stage. */
INLINE void run_loader(const BackwardParams *p, ItemMatrices *matrices, ItemControl *control) {
    Ring ring = ring_make(control->q_slots, STAGES);
    for (u32 n = 0;; n++) {
        draw_item(p, control, n);
        if (n == 0) wait_for_previous_kernel(); /* for the stats */
        const Item *before = &control->items[(n - 1) % ITEMS], *item = &control->items[n % ITEMS];
        if (n > 0 && before->steps > 0) load_step(p, matrices, control, before, control->last_step, &ring);
        if (n > 0) mbarrier_arrive(item_release_barrier(control, n - 1));
        if (item->steps < 0) return;
        NO_UNROLL for (int pass = 0; pass < item->passes; pass++) {
            Step step = pass_start(item->first, pass), stride = item->stride;
            NO_UNROLL for (int left = item->steps - (pass + 1 == item->passes); left > 0; left--) {
                load_step(p, matrices, control, item, step, &ring);
                step = next_step(p, step, stride);
            }
            control->last_step = step;
        }
    }
}
#endif

/* ---- The K/V mover brings K and V in, and takes dK and dV out, in the order in which they are usually done ---- */

/* A narrow kernel holds V and K of the second 64 keys, then those of the first. A wide one swaps its gradients. */
INLINE int held_index(int half, int is_keys) { return WIDE ? !is_keys : 2 * (1 - half) + is_keys; }
INLINE int held_takes_keys(int i) { return WIDE ? i == 0 : i % 2; }
INLINE int held_gives_keys(int i) { return i % 2; }
INLINE int held_first_key(const Item *item, int i) { return item->key + (WIDE ? 0 : 64 * (1 - i / 2)); }

INLINE void load_held(const BackwardParams *p, ItemMatrices *matrices, ItemControl *control, u32 n, int i) {
    const Item *item = &control->items[n % ITEMS];
    int keys = held_takes_keys(i), dim = keys ? DIM_QK : DIM_V;
    u32 full = full_of(&control->held_slots[n % HELD_SETS][i]);
    mbarrier_arrive_expect(full, MATRIX_BYTES(64, dim));
    matrix_load(shared_address(matrices->held[n % HELD_SETS][i]), 64, dim, keys ? &p->k : &p->v,
                keys ? item->k : item->v, held_first_key(item, i), full, evict_first());
}

INLINE void store_held(const BackwardParams *p, ItemMatrices *matrices, ItemControl *control, u32 n, int i) {
    const Item *item = &control->items[n % ITEMS];
    int keys = held_gives_keys(i);
    await(empty_of(&control->held_slots[n % HELD_SETS][i]), n / HELD_SETS);
    if (SPLITS_OF(p, item) > 1) return;
    fence_async_shared();
    matrix_store(shared_address(matrices->held[n % HELD_SETS][i]), keys ? DIM_QK : DIM_V, keys ? &p->dk : &p->dv,
                 keys ? item->dk : item->dv, held_first_key(item, i), evict_first());
    bulk_wait_read();
}

INLINE void run_kv_mover(const BackwardParams *p, ItemMatrices *matrices, ItemControl *control) {
    for (u32 n = 0;; n++) {
        int has_work = await_item(control, n)->steps >= 0;
        UNROLL for (int i = 0; i < HELD; i++) {
            if (HELD_SETS == 1 && n > 0) store_held(p, matrices, control, n - 1, i);
            if (has_work) load_held(p, matrices, control, n, i);
        }
        UNROLL for (int i = 0; i < HELD; i++) {
            if (HELD_SETS == 2 && n > 0) store_held(p, matrices, control, n - 1, i);
        }
        if (n > 0) mbarrier_arrive(item_release_barrier(control, n - 1));
        if (!has_work) return;
    }
}

/* ---- For the consumers ---- */

INLINE Step uniform_step(Step step) {
    Step uniform = {warp_uniform(step.row), warp_uniform(step.head)};
    return uniform;
}

INLINE Range uniform_range(Range range) {
    Range uniform = {warp_uniform(range.begin), warp_uniform(range.end)};
    return uniform;
}

/* Hands a warp's rows of dK or dV to the K/V mover, in the i-th held matrix of the n-th item, or leaves their record.
 */
INLINE void send_gradient(const BackwardParams *p, ItemMatrices *matrices, ItemControl *control, u32 n, int i,
                          int is_keys, int warp, const float *values, float factor) {
    int dim = is_keys ? DIM_QK : DIM_V;
    const Item *item = &control->items[n % ITEMS];
    if (SPLITS_OF(p, item) > 1) {
        SplitRows rows = {{0, 0}, {0, 0}, {{0}}, 0, factor, is_keys ? p->call.dim_qk : p->call.dim_v};
        UNROLL for (int r = 0; r < 2; r++) {
            int key = held_first_key(item, i) + 16 * warp + (int)thread_index() % 32 / 4 + 8 * r;
            if (key < item->band.keys)
                rows.row[r] =
                    view_row(is_keys ? &p->call.dk : &p->call.dv, item->sequence, item->key_start + key, item->k.head);
        }
        split_store(split_record(p->records, item->ticket, 4 * HELD, 4 * i + warp, DIM_QK), rows, values, dim);
    } else {
        accumulator_store(shared_address(matrices->held[n % HELD_SETS][i]), warp, values, dim, factor, factor);
    }
    hand_over(empty_of(&control->held_slots[n % HELD_SETS][i]));
}

#endif
