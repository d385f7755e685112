/* Which kernels a plan holds, and how a run orders its work. None of this changes a result beyond its rounding. */
#include <math.h>

#include "gpu/fp8.h"
#include "gpu/hopper/hopper.h"
#include "gpu/scores.h"
#include "problem/integers.h"

/* ---- Plans ---- */

static rg_variant variant_of(const rg_family *family, const rg_facts *facts) {
    static const int widths[] = {64, 80, 96, 128, 192, 256};
    const int *width = widths;
    while (*width < max_int(facts->dim_qk, facts->dim_v)) width++;
    return (rg_variant){
        family, {facts->q_dtype, *width, *width == 192 && facts->dim_v <= 128 ? 128 : *width, rg_choose_scores(facts)}};
}

static rg_variant forward_shaped(rg_variant variant, int block_n, int consumers, int skew) {
    variant.values[RG_H_BLOCK_N] = block_n;
    variant.values[RG_H_CONSUMERS] = consumers;
    variant.values[RG_H_SKEW] = skew;
    return variant;
}

static void choose_forward(const rg_facts *facts, rg_gpu_choice *choice) {
    rg_variant base = variant_of(&rg_hopper_forward_family, facts), *variants = choice->variants;
    int width = base.values[RG_H_DIM_QK], width_v = base.values[RG_H_DIM_V], scores = base.values[RG_H_SCORES];

    /* Below width 128 softmax takes as long as the products, and a third consumer hides it. Blocks have as many keys as
     * the registers, and from width 192 on the shared memory, allow. A bias or dropout needs many registers of its own.
     */
    if (scores == SCORE_BIAS) {
        variants[0] = forward_shaped(base, 80, 2, 0);
    } else if (width >= 128 || scores == SCORE_DROPOUT) {
        variants[0] = forward_shaped(base, width_v == 256 ? 80 : width_v == 192 ? 96 : width == 192 ? 112 : 128, 2, 0);
        if (width == 128 && !scores && facts->size_class != RG_LONG) variants[1] = forward_shaped(base, 80, 2, 0);
    } else if (width > 64) {
        variants[0] = forward_shaped(base, width == 80 ? 96 : 80, 3, 0);
    } else if (facts->band_class == RG_NARROW && !scores) {
        /* Skew spares each consumer the keys that only the others see, for shared memory that only this width has. */
        variants[0] = forward_shaped(base, 96, 3, 1);
        variants[1] = forward_shaped(base, 80, 3, 1);
    } else {
        variants[0] = forward_shaped(base, 128, 3, 0);
        if (!scores) variants[1] = forward_shaped(base, 80, 3, 0);
    }

    /* Heads that share K and V share a tile, which then spans fewer tokens and follows a mask more closely. The score
     * features that depend on a row's place take one head at a time. */
    int shift = scores & ~SCORE_SOFTCAP
                    ? 0
                    : __builtin_ctz((unsigned)(facts->heads_q / facts->heads_kv) | 1u << MOST_GQA_SHIFT);
    choice->tiling = (rg_tiling){.query_rows = 64 * variants[0].values[RG_H_CONSUMERS] >> shift, .gqa_shift = shift};
}

static void choose_backward(const rg_facts *facts, rg_gpu_choice *choice) {
    rg_variant *variants = choice->variants;
    variants[0] = variant_of(&rg_hopper_backward_family, facts);
    int width = variants[0].values[RG_H_DIM_QK], width_v = variants[0].values[RG_H_DIM_V];
    choice->tiling = (rg_tiling){.query_rows = BACKWARD_STATS_ROWS(width), .key_rows = BACKWARD_KEYS(width)};
    if (!BACKWARD_IS_WIDE(width)) return;
    variants[0].family = &rg_hopper_key_gradients_family;
    variants[1] = variant_of(&rg_hopper_query_gradients_family, facts);
    variants[1].values[RG_H_BLOCK_N] = width_v == 256 ? 64 : width_v == 192 ? 80 : 96;
}

rg_gpu_choice rg_hopper_choose(const rg_facts *facts) {
    if (rg_is_fp8_forward(facts)) return rg_hopper_choose_fp8(facts);
    rg_gpu_choice choice = {.variants[RG_HOPPER_SUM_PARTS] = {&rg_hopper_sum_parts_family, {facts->q_dtype}}};
    (facts->pass == RG_FORWARD ? choose_forward : choose_backward)(facts, &choice);
    return choice;
}

/* ---- Runs ---- */

/* A sequence's tokens, as far as the host can tell. */
static int64_t usual_length(const regard_problem *p, bool of_keys) {
    int64_t tokens = of_keys ? p->seq_kv : p->seq_q;
    return (of_keys ? p->cu_seqlens_kv : p->cu_seqlens_q) && p->batch > 0 ? tokens / p->batch : tokens;
}

static int longest_length(const regard_problem *p, bool of_keys) {
    int64_t tokens = of_keys ? p->seq_kv : p->seq_q, hint = of_keys ? p->max_seqlen_kv : p->max_seqlen_q;
    return (int)((of_keys ? p->cu_seqlens_kv : p->cu_seqlens_q) && hint ? rg_min(hint, tokens) : tokens);
}

/* The keys of a sequence in which much of the work lies. Unused offsets bring the mean down to nothing. */
static int64_t weighty_keys(const regard_problem *p) {
    int64_t mean = usual_length(p, true);
    if (p->cu_seqlens_kv && p->max_seqlen_kv) return rg_max(mean, p->max_seqlen_kv / 2);
    return mean > 16 ? mean : p->seq_kv;
}

/* The keys that a tile of `rows` queries sees, or the queries that see a tile of keys, away from the ends. */
static int band_width(const regard_problem *p, int rows, int64_t tokens) {
    return (int)rg_min(p->window_left + p->window_right + rows, tokens);
}

/* Models pass their window at any length. */
static bool hides_nothing(const regard_problem *p, int64_t bound) {
    return bound + 1 >= p->seq_q && bound + 1 >= p->seq_kv;
}

/* Whether items range evenly from none of the longest one's work to all of it, as under a causal mask. */
static bool is_triangular(const regard_problem *p) {
    return hides_nothing(p, p->window_left) != hides_nothing(p, p->window_right) && 2 * p->seq_q > p->seq_kv &&
           2 * p->seq_kv > p->seq_q;
}

/* Steps of the main loop. */
typedef struct {
    double longest, total, items;
    bool alike;
} load;

/* An item spans `rows` tokens, and takes `weight` steps for each `step` tokens of the other side that it sees. A packed
 * batch is taken for one sequence as long as the hint says, among others of the mean length. */
static load load_of(const regard_problem *p, const WorkList *list, bool of_keys, int rows, int step, int64_t weight) {
    bool packed = of_keys ? p->cu_seqlens_kv : p->cu_seqlens_q;
    int64_t own_hint = of_keys ? p->max_seqlen_kv : p->max_seqlen_q,
            hint = of_keys ? p->max_seqlen_q : p->max_seqlen_kv;
    double usual = (double)weight * divide_up(band_width(p, rows, usual_length(p, !of_keys)), step);
    double longest = packed ? fmax(usual, (double)weight * divide_up(band_width(p, rows, hint), step)) : usual;
    double items = (double)list->heads * (packed ? (double)list->tiles : list->capacity);
    double long_items = packed ? (double)list->heads * divide_up((int)own_hint, list->tile_size) : 0;
    double total = (items * usual + long_items * (longest - usual)) / (is_triangular(p) ? 2 : 1);
    return (load){longest, total, items, !packed && !is_triangular(p)};
}

/* Into how many splits to cut each item, so that a small grid ends soonest. Their records bound how many there may be.
 * A packed list has spare room, and gets twice as many. */
static u32 count_splits(const rg_gpu_plan *plan, const WorkList *list, load work) {
    const double item_cost = 1.5, split_cost = 1.5, sum_cost = 4;
    double blocks = plan->device.multiprocessors, listed = (double)list->capacity * list->heads, least = INFINITY;
    double most = (listed > work.items ? 8 : 4) * blocks;
    u32 best = 1;
    for (u32 splits = 1; listed > 0 && listed * splits <= most && 2 * splits <= work.longest;
         splits += 1 + splits / 16) {
        double extra = item_cost + (splits > 1 ? split_cost : 0), longest = ceil(work.longest / splits) + extra;
        double rounds = work.items * splits / blocks;
        double time = work.alike ? ceil(rounds) * longest : fmax(longest, work.total / blocks + rounds * extra);
        if (splits > 1) time = 1.05 * time + sum_cost + rounds;
        if (time >= least) continue;
        least = time;
        best = splits;
    }
    return best;
}

/* A block costs about as much again as 16 of its keys. */
static int cost_of_blocks(const rg_variant *variant, int keys) {
    int block = variant->values[RG_H_BLOCK_N];
    return divide_up(keys, block) * (block + 16);
}

rg_hopper_order rg_hopper_order_tiles(const rg_gpu_plan *plan, const rg_call *call, const WorkList *list) {
    const regard_problem *p = &call->problem;
    const rg_variant *variants = plan->variants;
    int shift = plan->prologue.tiling.gqa_shift, keys = band_width(p, 64 >> shift, weighty_keys(p));
    rg_hopper_order order = {.kernel = RG_HOPPER_SECOND};

    /* Where a row sees few keys, the run takes the size of block that fits them better. */
    if (call->pass == RG_FORWARD &&
        !(variants[1].family && cost_of_blocks(&variants[1], keys) < cost_of_blocks(&variants[0], keys)))
        order.kernel = RG_HOPPER_MAIN;
    order.splits =
        count_splits(plan, list, load_of(p, list, false, 64 >> shift, variants[order.kernel].values[RG_H_BLOCK_N], 1));

    /* Tickets balance better than fixed turns once a block takes more than two, unless a tile takes no longer than a
     * draw. */
    int64_t tickets = (int64_t)list->capacity * list->heads * order.splits;
    order.tickets =
        tickets > 2 * (int64_t)plan->device.multiprocessors && p->seq_kv > variants[order.kernel].values[RG_H_BLOCK_N];
    order.first_rows_first = hides_nothing(p, p->window_right) && !hides_nothing(p, p->window_left);

    /* The K and V of a section of heads stay in L2 while it is worked on. Each half of L2 keeps a copy, so they get a
     * sixth of it. Unequal tiles balance better in larger sections, which is worth a third. */
    order.section_heads = (u32)(p->heads_q / p->heads_kv) >> shift;
    order.section_keys = (u32)(plan->device.l2_bytes / (is_triangular(p) ? 3 : 6) / (2 * (p->dim_qk + p->dim_v)));
    return order;
}

/* Key blocks of one head wait for each other's part of dQ, so tickets go round several heads, and many in strict order.
 * But a block finds in L2 only what the one before it has just used, so long heads must be few. */
static void order_causal_blocks(const regard_problem *p, rg_hopper_order *order) {
    bool strict = p->flags & REGARD_DETERMINISTIC;
    int64_t rows = band_width(p, 0, usual_length(p, false)) * (p->heads_q / p->heads_kv);
    order->keys.least_sliding = UINT32_MAX;
    order->section_heads = strict && is_triangular(p) ? 32 : strict ? 8 : rows < 1 << 17 ? 4 : 2;
    order->section_keys = strict && is_triangular(p) ? 0 : 8192;
}

/* How many blocks of a sequence must slide, beside `others` that do not, for going by head to gain more than its waits
 * cost. That depends on how far the blocks' lag would overflow L2. */
static int64_t least_sliding(const rg_gpu_plan *plan, const regard_problem *p, int64_t others) {
    double tile_bytes = 64 * 8 * (double)p->dim_qk, lag = 2 * (double)p->heads_q / (double)p->heads_kv;
    double fill = plan->device.multiprocessors * lag * tile_bytes / plan->device.l2_bytes;
    return fill < 0.52 ? UINT32_MAX : fill < 0.7 ? 8 * others : fill < 1.4 ? others : 3 * others / 4;
}

/* See key_order.h. `rows` see a block that slides. */
static void order_sliding_blocks(const rg_gpu_plan *plan, const regard_problem *p, const WorkList *list, int rows,
                                 rg_hopper_order *order) {
    Window window = {(int)p->window_left, (int)p->window_right, (p->flags & REGARD_TOP_LEFT) != 0};
    Band band = band_make(window, longest_length(p, false), longest_length(p, true));
    int64_t sliding = sliding_blocks(band, list->tile_size), others = divide_up(band.keys, list->tile_size) - sliding;
    int64_t least = least_sliding(plan, p, others);
    bool grouped = p->heads_q > p->heads_kv, has_lengths = rg_has_lengths(p);
    order_causal_blocks(p, order);
    if (grouped && sliding < least) return;

    /* Taking the sliding blocks first keeps them in step, and leaves the short ones to fill the last wave. In a group,
     * the others must be so many that few of them start before that wave ends. */
    if (grouped ? !has_lengths && 2 * others * list->heads * p->batch >= 3 * (int64_t)plan->device.multiprocessors
                : rows > 768) {
        order->keys.sliding_heads = 2;
        return;
    }

    /* The more heads a section has, the less its blocks wait for each other, and the further they drift apart. */
    order->keys.least_sliding = (u32)least;
    order->section_heads = rows <= 512 && !grouped ? 32 : rows <= 1280 ? 16 : 8;
    order->section_keys = 0;
}

rg_hopper_order rg_hopper_order_items(const rg_gpu_plan *plan, const rg_call *call, const WorkList *list) {
    const regard_problem *p = &call->problem;
    int blocks = plan->device.multiprocessors, rows = band_width(p, list->tile_size, usual_length(p, false));
    int width = plan->variants[0].values[RG_H_DIM_QK], band = band_width(p, list->tile_size, p->seq_q);
    int64_t group = p->heads_q / p->heads_kv, items = (int64_t)list->capacity * list->heads;
    rg_hopper_order order = {.splits = count_splits(plan, list, load_of(p, list, true, list->tile_size, 64, group))};

    if (BACKWARD_IS_WIDE(width)) { /* there are no sums of dQ to wait for */
        order.section_heads = hides_nothing(p, p->window_left) ? 2 : 1;
        order.keys.least_sliding = 1;
    } else if (hides_nothing(p, p->window_left)) {
        order_causal_blocks(p, &order);
    } else {
        order_sliding_blocks(plan, p, list, band, &order);
    }

    /* A window makes all items alike, so blocks that start together would all load and store together. Their starts
     * are spread over 60% of an item. */
    int64_t clocks_each_row = 11 + width / 3;
    if (rows <= 2048 && band < p->seq_q && group == 1 && items > 2 * (int64_t)blocks)
        order.stagger = (u32)(rows * clocks_each_row * 6 / 10 / blocks);
    return order;
}
