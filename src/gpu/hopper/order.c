/* How a run orders its work. None of this changes a result beyond its rounding. */
#include "gpu/hopper/hopper.h"
#include "gpu/hopper/lengths.h"
#include "gpu/scores.h"
#include "gpu/staged_bias.h"
#include "problem/integers.h"

/* Pack GQA: heads that share K and V share a query tile, which then spans fewer tokens and follows a mask more closely.
 * Over a paged cache, the decode kernels balance better, and keep up with memory while a KV head has 64 rows. */
rg_tiling rg_hopper_forward_tiling(const rg_variant *forward, const rg_facts *facts) {
    unsigned group = (unsigned)(facts->heads_q / facts->heads_kv);
    int shift = rg_all_scores(forward) & SCORE_NEEDS_ONE_HEAD ? 0 : __builtin_ctz(group | 1U << MOST_GQA_SHIFT);
    int decoded = forward->paged ? max_int(64 / (int)group, RG_MOST_DECODE_QUERIES) : 0;
    return (rg_tiling){.query_rows = 64 * forward->consumers >> shift, .gqa_shift = shift, .decoded = decoded};
}

/* The keys of a sequence in which much of the work lies. Unused offsets bring the mean down to nothing. */
static int64_t weighty_keys(const regard_problem *p) {
    int64_t mean = usual_length(p, true);
    if (p->cu_seqlens_kv && p->max_seqlen_kv) return rg_max(mean, p->max_seqlen_kv / 2);
    return mean > 16 ? mean : p->seq_kv;
}

/* The keys that a query tile of `rows` sees, or the queries that see such a key block, away from the ends. */
static int band_width(const regard_problem *p, int rows, int64_t tokens) {
    return (int)rg_min(p->window_left + p->window_right + rows, tokens);
}

/* A key block costs about as much again as 16 of its keys. */
static int cost_of_key_blocks(const rg_stage *stage, int keys) {
    return divide_up(keys, stage->variant.block_n) * (stage->variant.block_n + 16);
}

/* Each half of L2 keeps a copy of a section's K and V, so they get a sixth of it. Unequal query tiles balance better in
 * larger sections, which is worth a third. Equal ones gain nothing from a section's size. */
static WorkList query_sections(const rg_run *run) {
    const regard_problem *p = &run->call->problem;
    bool equal = hides_no_key(p) && !p->mask.kind && !rg_has_lengths(p);
    WorkList list = rg_query_sections(run, is_triangular(p) ? 3 : equal ? 24 : 6, 2);

    /* A mask's tiles are unequal too, and its first rows mostly see least. With pack GQA, many tiles share a head's K
     * and V as they stream by, so up to eight heads end together. */
    if (p->mask.kind && run->tiling.gqa_shift) {
        int64_t eight_heads = 8 * weighty_keys(p) / list.section_heads;
        list.section_keys = (u32)rg_max(list.section_keys, rg_min(8 * (int64_t)list.section_keys, eight_heads));
    }
    return list;
}

TileWork rg_hopper_tile_work(const rg_run *run) {
    const regard_problem *p = &run->call->problem;
    return (TileWork){.list = query_sections(run),
                      .first_rows_first = rg_first_rows_first(p, no_bound(p)),
                      .gqa_shift = run->tiling.gqa_shift};
}

/* A forward's tile must have one head, and its walk start at key 0. A window reads too little of a bias to copy it. */
bool rg_hopper_would_stage(const rg_run *run) {
    const regard_problem *p = &run->call->problem;
    return rg_stage_of(run->plan, &rg_align_bias_family) && !run->tiling.gqa_shift &&
           p->window_left >= p->seq_q + p->seq_kv;
}

rg_hopper_order rg_hopper_order_tiles(const rg_run *run, const rg_family *family) {
    const rg_gpu_plan *plan = run->plan;
    const regard_problem *p = &run->call->problem;
    int rows = 64 >> run->tiling.gqa_shift, keys = band_width(p, rows, weighty_keys(p));
    rg_hopper_order order = {.stage = rg_stage_of(plan, family), .list = query_sections(run)};

    /* Where a row sees few keys, the run takes the size of key block that fits them better. */
    const rg_stage *second = rg_find_stage(plan, family, true);
    bool stages = rg_hopper_would_stage(run) && rg_can_stage_bias(run);
    if (second &&
        (second->variant.staged_bias ? stages
                                     : cost_of_key_blocks(second, keys) <= cost_of_key_blocks(order.stage, keys)))
        order.stage = second;
    int block_n = order.stage->variant.block_n;
    order.splits = rg_hopper_count_splits(run, &order.list, (rg_hopper_steps){.tokens = block_n, .heads = 1});

    /* Drawn tickets balance better than a static schedule once a CTA takes more than two, unless a query tile takes no
     * longer than a draw. With a few short ones, it pays to know the next at once. */
    uint64_t tickets = rg_count_items(&order.list) * order.splits, most_static = p->seq_kv <= 2 * block_n ? 4 : 2;
    order.tickets = tickets > most_static * (uint64_t)plan->device.multiprocessors && p->seq_kv > block_n;
    return order;
}

/* Key blocks of one head wait for each other's sums of dQ, so tickets go round several heads, and many in strict order.
 * But each finds in L2 only what the one before it has just used, so long heads must be few. */
static void order_causal(const regard_problem *p, rg_hopper_order *order) {
    bool strict = p->flags & REGARD_DETERMINISTIC;
    int64_t rows = band_width(p, 0, usual_length(p, false)) * (p->heads_q / p->heads_kv);
    order->keys.least_sliding = UINT32_MAX;
    order->list.section_heads = strict && is_triangular(p) ? 32 : strict ? 8 : rows < 1 << 17 ? 4 : 2;
    order->list.section_keys = strict && is_triangular(p) ? 0 : 8192;

    /* Where all blocks take the same steps, that is a lag of four steps for one query head as long as its keys. */
    if (!is_triangular(p) && !p->mask.kind && rows > usual_length(p, true))
        order->list.section_keys = (u32)(8192 * usual_length(p, true) / rows);
}

/* How many key blocks of a sequence must slide, beside `others` that do not, for going by head to gain more than its
 * waits cost. That depends on how far their lag would overflow L2. */
static int64_t least_sliding(const rg_gpu_plan *plan, const regard_problem *p, int64_t others, u32 splits) {
    double tile_bytes = 64 * 8 * (double)p->dim_qk, lag = 2 * (double)p->heads_q / (double)p->heads_kv / splits;
    double fill = plan->device.multiprocessors * lag * tile_bytes / plan->device.l2_bytes;
    return fill < 0.52 ? UINT32_MAX : fill < 0.7 ? 8 * others : fill < 1.4 ? others : 3 * others / 4;
}

/* See key_order.h. `rows` see a key block that slides. */
static void order_sliding(const rg_gpu_plan *plan, const regard_problem *p, int rows, rg_hopper_order *order) {
    const WorkList *list = &order->list;
    Band band = band_of_lengths(p, longest_length(p, false), longest_length(p, true));
    int64_t sliding = sliding_blocks(band, list->tile_size), others = divide_up(band.keys, list->tile_size) - sliding;
    int64_t least = least_sliding(plan, p, others, order->splits);
    bool grouped = p->heads_q > p->heads_kv, has_lengths = rg_has_lengths(p);
    order_causal(p, order);
    if (grouped && sliding < least) return;

    /* Taking the sliding key blocks first keeps them in step, and leaves the short ones to fill the last wave. In a
     * group, the others must be so many that few of them start before that wave ends. */
    if (grouped ? !has_lengths && 2 * others * list->heads * p->batch >= 3 * (int64_t)plan->device.multiprocessors
                : rows > 768) {
        order->keys.sliding_heads = 2;
        return;
    }

    /* The more heads a section has, the less its key blocks wait for each other, and the further they drift apart. */
    order->keys.least_sliding = (u32)least;
    order->list.section_heads = rows <= 512 && !grouped ? 32 : rows <= 1280 ? 16 : 8;
    order->list.section_keys = 0;
}

/* A mask may send a key block to any query tile, so a section's Q, dO and sums get half of L2. A group's are too large
 * for that, and rely on neighbours that keep in step. */
static void order_masked(const rg_gpu_plan *plan, const regard_problem *p, rg_hopper_order *order) {
    order_causal(p, order);
    if (p->flags & REGARD_DETERMINISTIC || p->heads_q > p->heads_kv) return;
    order->list.section_heads = 1;
    order->list.section_keys = (u32)(plan->device.l2_bytes / 2 / (8 * p->dim_qk));
}

rg_hopper_order rg_hopper_order_key_blocks(const rg_run *run, const rg_family *family) {
    const rg_gpu_plan *plan = run->plan;
    const regard_problem *p = &run->call->problem;
    const WorkList *list = &run->key_list;
    rg_hopper_order order = {.stage = rg_stage_of(plan, family), .list = *list};
    const rg_stage *staged = rg_find_stage(plan, family, true);
    if (staged && rg_can_stage_bias(run)) order.stage = staged;
    int ctas = plan->device.multiprocessors, rows = band_width(p, list->tile_size, usual_length(p, false));
    int width = order.stage->variant.dim_qk, band = band_width(p, list->tile_size, p->seq_q);
    int64_t group = p->heads_q / p->heads_kv;
    rg_hopper_steps steps = {
        .of_keys = true, .tokens = 64, .heads = group, .beside = BACKWARD_IS_WIDE(width) ? 0.75 : 0};
    order.splits = rg_hopper_count_splits(run, list, steps);

    if (BACKWARD_IS_WIDE(width)) { /* there are no sums of dQ to wait for */
        order.list.section_heads = hides_nothing(p, p->window_left) ? 2 : 1;
        order.keys.least_sliding = 1;
    } else if (p->mask.kind) {
        order_masked(plan, p, &order);
    } else if (hides_nothing(p, p->window_left)) {
        /* Half as many fences are worth a later count where few key blocks are the last at a tile. */
        order_causal(p, &order);
        order.pairs_turns = !(p->flags & REGARD_DETERMINISTIC) && rows >= 4096;
    } else {
        order_sliding(plan, p, band, &order);
    }

    /* In strict order a block waits for those before it. With lengths the tickets differ from run to run, and so
     * would the choice of blocks to cut, which decides the rounding of dK and dV. Where even a block that all rows see
     * is short beside the whole, the order does not matter. */
    bool is_strict = p->flags & REGARD_DETERMINISTIC && (!BACKWARD_IS_WIDE(width) || rg_has_lengths(p));
    int64_t items = (int64_t)rg_count_items(list);
    order.reorders = p->mask.kind && !is_strict && order.splits == 1 && items > ctas &&
                     items < (int64_t)16 * ctas * divide_up(longest_length(p, false), CELL);

    /* A window makes all items alike, so CTAs that start together would all load and store together. Their starts
     * are spread over 60% of an item. */
    int64_t clocks_each_row = 11 + width / 3;
    if (rows <= 2048 && band < p->seq_q && group == 1 && rg_count_items(list) > 2 * (uint64_t)ctas)
        order.stagger = (u32)(rows * clocks_each_row * 6 / 10 / ctas);
    return order;
}
