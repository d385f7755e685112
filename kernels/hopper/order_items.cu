/* Under a mask, a key block may take any number of steps. This cuts those that are too long for one CTA, and moves
 * those to the front of the backward's order that would end long after all others. The rest stay beside their
 * neighbours, with which they share Q, dO and the sums of dQ in L2.
 *
 * It runs beside ograd_dot_o. Each thread takes some adjacent tickets. */
#include "hopper/order_spec.h"
#include "work/walk.h"
#include "work/warp_sums.h"

enum {
    PARTS =
        16, /* of a CTA's share of all steps. A block's urgency is how many it takes; one that takes none has none. */
    MOST_URGENCY = 7,
    TO_CUT = MOST_URGENCY + 1, /* the urgency of a block that takes three quarters of them, */
    LEAST_CUT_STEPS = 16,      /* and enough steps to pay for its records */
    ROUNDS = 3
};

typedef struct {
    u32 before, total;
} Sums;

INLINE Sums sum_over_threads(u32 own) {
    u32 *warps = (u32 *)shared_memory(), warp = thread_index() / 32, lane = thread_index() % 32;
    u32 within = warp_running_sum(own);
    if (lane == 31) warps[warp] = within;
    sync_cta();
    u32 across = warp_running_sum(warps[lane]);
    Sums sums = {warp_read(across, (int)warp) - warp_read(within, 31) + within - own, warp_read(across, 31)};
    sync_cta();
    return sums;
}

/* For each head of the group. It is a guess: the fuller of the block's lines, in the first head's plane. */
INLINE u32 steps_of(const OrderParams *p, u32 ticket) {
    const MaskSide *side = &p->mask.by_key;
    Work work = work_of_ticket(&p->call, &p->list, ticket);
    int key = work.rank * p->list.tile_size, last = min_int((key + p->list.tile_size) / CELL, side->line_count) - 1;
    if (key / CELL > last) return 1;
    i64 plane = plane_of(&p->mask.shape, work.sequence, work.head * p->call.group);
    int seen = max_int((int)line_of(side, plane, key / CELL)->seen, (int)line_of(side, plane, last)->seen);
    Range tiles = tiles_seeing(band_of_work(&p->call, &work), key, p->list.tile_size, CELL);
    return (u32)min_int(seen, tiles.end - tiles.begin) + 1;
}

/* A block is urgent if it takes longer than a CTA's share of what follows it. Moving it leaves less for those before.
 * Where that leaves little, a long block must not stay behind the shorter urgent ones, so a last round takes all. */
INLINE void find_urgent(const OrderParams *p, Range tickets, u32 steps) {
    Sums all = sum_over_threads(steps), staying = all;
    NO_UNROLL for (int round = 0; round <= ROUNDS; round++) {
        if (round > 0) staying = sum_over_threads(steps);
        if (round == ROUNDS && staying.total > all.total / 4) return;
        NO_UNROLL for (int i = tickets.begin; i < tickets.end; i++) {
            ItemLoad load = p->loads[i];
            if (load.urgency) continue;
            float time = (float)load.steps * (float)p->ctas, parts = time * PARTS / (float)all.total;
            int is_cut = 4 * parts > 3 * PARTS && (u64)load.steps * (u32)p->call.group >= LEAST_CUT_STEPS;
            int is_late = round == ROUNDS || time > (float)(staying.total - staying.before);
            if (is_cut || (is_late && parts >= 1)) {
                p->loads[i].urgency = is_cut ? TO_CUT : parts < MOST_URGENCY ? (int)parts : MOST_URGENCY;
                steps -= load.steps;
            }
            staying.before += load.steps;
        }
    }
}

/* Writes the draws of one urgency from `first` on, in the order of their tickets, and returns their end. */
INLINE u32 place_draws(const OrderParams *p, Range tickets, int urgency, u32 first) {
    u32 count = 0;
    NO_UNROLL for (int i = tickets.begin; i < tickets.end; i++) count += p->loads[i].urgency == urgency;
    Sums equals = sum_over_threads(count);
    u32 cut = urgency == TO_CUT ? (u32)min_int((int)equals.total, MOST_CUT) : 0;
    if (urgency == TO_CUT && thread_index() == 0) *p->cut = cut;
    NO_UNROLL for (int i = tickets.begin; i < tickets.end; i++) {
        if (p->loads[i].urgency != urgency) continue;
        u32 rank = equals.before++, splits = rank < cut ? CUT_SPLITS : 1;
        u32 at = first + rank + (rank < cut ? rank : cut) * (CUT_SPLITS - 1);
        NO_UNROLL for (u32 split = 0; split < splits; split++) {
            Draw draw = {(u32)i, at + split, splits};
            p->draws[at + split] = draw;
        }
    }
    return first + equals.total + cut * (CUT_SPLITS - 1);
}

KERNEL(regard_hopper_order_items, ORDER_THREADS, 1, OrderParams) {
    const OrderParams *p = &params;
    let_next_kernel_start();
    wait_for_previous_kernel();
    int count = (int)work_tickets(&p->list), each = divide_up(count, ORDER_THREADS);
    Range tickets = {(int)thread_index() * each, min_int((int)(thread_index() + 1) * each, count)};
    u32 steps = 0, placed = 0;
    NO_UNROLL for (int i = tickets.begin; i < tickets.end; i++) {
        ItemLoad load = {steps_of(p, (u32)i), 0};
        p->loads[i] = load;
        steps += load.steps;
    }
    find_urgent(p, tickets, steps);

    /* The cut blocks come first, so a draw's place is also the number of its record. */
    NO_UNROLL for (int urgency = TO_CUT; urgency >= 0; urgency--) placed = place_draws(p, tickets, urgency, placed);
    Draw none = {0, 0, 0};
    if (placed + thread_index() < (u32)count + EXTRA_DRAWS) p->draws[placed + thread_index()] = none;
}
