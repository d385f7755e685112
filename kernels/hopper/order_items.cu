/* Under a mask, a key block may take any number of steps. This moves those to the front of the backward's order that
 * would otherwise end long after all others. The rest stay beside their neighbours, with which they share Q, dO and
 * the sums of dQ in L2.
 *
 * It runs beside the last CTAs of ograd_dot_o. Each thread takes some adjacent tickets. */
#include "hopper/order_spec.h"
#include "work/walk.h"
#include "work/warp_sums.h"

enum { URGENCIES = 7 };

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

KERNEL(regard_hopper_order_items, ORDER_THREADS, 1, OrderParams) {
    const OrderParams *p = &params;
    let_next_kernel_start();
    if (p->list.entries) wait_for_previous_kernel();
    u32 tickets = work_tickets(&p->list), each = (u32)divide_up((int)tickets, ORDER_THREADS);
    u32 begin = thread_index() * each, end = (u32)min_int((int)(begin + each), (int)tickets), own = 0;
    NO_UNROLL for (u32 i = begin; i < end; i++) {
        ItemLoad load = {steps_of(p, i), 0};
        p->loads[i] = load;
        own += load.steps;
    }

    /* A block is urgent if it takes longer than a CTA's share of what follows it. Moving it leaves less for others. */
    Sums all = sum_over_threads(own), staying = all;
    NO_UNROLL for (int round = 0; round < (int)p->rounds; round++) {
        if (round > 0) staying = sum_over_threads(own);
        NO_UNROLL for (u32 i = begin; i < end; i++) {
            ItemLoad load = p->loads[i];
            if (load.urgency) continue;
            float time = (float)load.steps * (float)p->ctas, parts = time * (float)p->floor / (float)all.total;
            if (time * (float)p->margin > (float)(staying.total - staying.before) && parts >= 1) {
                p->loads[i].urgency = parts < URGENCIES ? (int)parts : URGENCIES;
                own -= load.steps;
            }
            staying.before += load.steps;
        }
    }

    /* The most urgent come first, and equals keep their order. */
    u32 placed = 0;
    NO_UNROLL for (int urgency = URGENCIES; urgency >= 0; urgency--) {
        u32 count = 0;
        NO_UNROLL for (u32 i = begin; i < end; i++) count += p->loads[i].urgency == urgency;
        Sums equals = sum_over_threads(count);
        NO_UNROLL for (u32 i = begin; i < end; i++) {
            if (p->loads[i].urgency == urgency) p->tickets[placed + equals.before++] = i;
        }
        placed += equals.total;
    }
    wait_for_previous_kernel(); /* so that this kernel's end stands for both */
}
