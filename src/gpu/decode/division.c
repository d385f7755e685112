/* How a run cuts its work.
 *
 * In a batch-invariant call, all that changes a sequence's bits follows from the plan's dtypes, heads and dims, and
 * from that sequence's own lengths: which kernel takes it, its items, its splits, and the order of their blending.
 * The `invariant` variant has no second one, so its items are never cut. */
#include <limits.h>

#include "gpu/decode/decode.h"
#include "problem/integers.h"

enum {
    MOST_TEAM = 8,
    UNCUT_KEYS = 96, /* a combine takes longer than this many */
    FIXED_SPLITS = 32,
    LEAST_FIXED_KEYS = 256,
    SPREAD_WARPS_EACH_SM = 12,
    COMBINE_WARPS_EACH_SM = 32
};

/* Four lone warps with 64 KB on their way keep an SM's share of memory busy, and leave registers for the combine to
 * start beside them. The widest rows need two CTAs for that, and the narrowest have more arithmetic to hide. */
static int resident_ctas(const rg_device *device, const rg_stage *stage, int row_bytes) {
    const int reserved = 1024; /* bytes of shared memory, for each CTA */
    int dim = stage->variant.dim_qk, fitting = (device->shared_bytes + reserved) / (stage->cta.shared_bytes + reserved);
    int wanted = stage->variant.worker_warps > 1 ? DECODE_CTAS(dim) : (dim == 64 || row_bytes > 256 ? 2 : 1);
    return device->multiprocessors * clamp_int(fitting, 1, wanted);
}

static int largest_divisor(int number, int most) {
    while (number % most) most--;
    return most;
}

static void shape_items(Division *d, const regard_problem *p, int rows, int most_team) {
    int group = (int)(p->heads_q / p->heads_kv), head_tiles = divide_up(group, rows),
        items = (int)p->heads_kv * head_tiles;
    d->head_tiles = divisor_of(head_tiles);
    d->tile_heads = divisor_of(divide_up(group, head_tiles));
    d->tile_tokens = head_tiles > 1 ? 1 : rows / group;
    d->team = divisor_of(largest_divisor(items, most_team));
    d->bundles = items / d->team.value;
}

/* Sets the steps between partials, and returns their count, which saturates far above what a run accepts. */
static uint64_t number_partials(Division *d, const regard_problem *p) {
    int64_t heads = d->tile_heads.value * (d->fixed_splits ? (int64_t)d->team.value * d->bundles : 1);
    d->head_step = (u32)(d->fixed_splits ? d->fixed_splits : d->shares);
    d->token_step = (u32)heads * d->head_step;
    if (d->fixed_splits == 0) {
        u32 half = (u32)(d->team.value * d->slot_tokens) * d->token_step;
        d->split_step = half + 1;
        return 2ull * half;
    }
    d->split_step = 1;
    int64_t tokens = rg_min(d->slot_tokens ? p->batch * d->slot_tokens : p->seq_q, INT32_MAX);
    return d->fixed_splits == 1 ? 0 : (uint64_t)(rg_min(tokens * heads, INT32_MAX) * d->fixed_splits);
}

/* Keys that only one item reads should leave L2 first: then partials, o and the table stay there, and no write to
 * memory breaks into the stream of reads. But what earlier kernels left dirty would then trickle out all through a long
 * run, which costs more than one burst. So such a run first reads as much as L2 holds in the usual way. */
static void choose_policy(Division *d, const rg_gpu_plan *plan, bool is_read_once, int key_block_bytes) {
    int filling = divide_up(plan->device.l2_bytes / key_block_bytes, d->shares * d->team.value);
    d->kept_blocks = is_read_once ? filling : INT_MAX;
    d->long_share = is_read_once ? 2 * filling : 0;
}

/* Takes the sequences with `fewest` to `most` queries. */
static rg_decode_launch divide(const rg_gpu_plan *plan, bool few, const regard_problem *p, int fewest, int most) {
    const rg_stage *stage = rg_find_stage(plan, &rg_decode_family, few);
    int dim = stage->variant.dim_qk, warps = stage->variant.worker_warps;
    int row_bytes = DECODE_ROW_BYTES(dim, stage->variant.kv_dtype), keys = DECODE_KEYS(row_bytes, dim, warps);
    int cta_workers = DECODE_WORKERS(row_bytes, warps);
    int workers = resident_ctas(&plan->device, stage, row_bytes) * cta_workers;
    bool invariant = p->flags & REGARD_BATCH_INVARIANT;
    Division d = {.least_queries = fewest, .most_queries = most, .item_cost = few ? 3 : 2};
    shape_items(&d, p, 16 * warps, few ? min_int(MOST_TEAM, workers) : 1);

    /* The most that the declared shapes allow. */
    int queries = (int)rg_min(p->seq_q, most), tokens = min_int(queries, d.tile_tokens);
    int reach = (int)rg_min(p->window_left + p->window_right + tokens, p->seq_kv);
    int key_blocks = divide_up(max_int(reach, 1), keys);

    /* Writing a partial and reading it back should cost less than the keys that it stands for. */
    d.slot_tokens = tokens;
    d.least_blocks = 2 + tokens * d.tile_heads.value / (8 * warps);
    if (invariant && few) {
        d.least_blocks = LEAST_FIXED_KEYS / keys;
        d.fixed_splits = min_int(divide_up(key_blocks, d.least_blocks), FIXED_SPLITS);
        if (p->cu_seqlens_q && p->seq_q < p->batch * tokens) d.slot_tokens = 0;
    } else if (invariant || reach <= UNCUT_KEYS) {
        d.fixed_splits = 1;
    }

    int most_shares = workers / d.team.value;
    int64_t items = rg_min(p->batch * divide_up(queries, d.tile_tokens), most_shares) * rg_min(d.bundles, most_shares);
    int item_shares = d.fixed_splits ? d.fixed_splits : divide_up(key_blocks + d.item_cost, d.least_blocks);
    d.shares = (int)rg_min(items * item_shares, most_shares);
    int most_partials = d.fixed_splits ? d.fixed_splits : min_int(d.shares, divide_up(key_blocks, d.least_blocks) + 1);
    d.per_share = (u32)((INT32_MAX + (u32)d.shares) / (u32)d.shares);
    int64_t usual_queries = p->max_seqlen_q ? rg_min(p->max_seqlen_q, queries) : queries;
    choose_policy(&d, plan, d.head_tiles.value == 1 && usual_queries <= d.tile_tokens, 2 * keys * row_bytes);
    uint64_t partials = number_partials(&d, p);
    uint32_t ctas = (uint32_t)divide_up(d.shares * d.team.value, cta_workers);
    return (rg_decode_launch){
        .stage = stage, .ctas = ctas, .division = d, .partials = partials, .most_partials = most_partials};
}

/* Either kernel is right for any sequence, so a hint may spare the launch of the other. */
void rg_decode_divide(const rg_gpu_plan *plan, const regard_problem *p, int most, rg_decode_launch launches[2]) {
    bool invariant = p->flags & REGARD_BATCH_INVARIANT, ragged = p->cu_seqlens_q || p->seqlens_q;
    int few = max_int(16 / (int)(p->heads_q / p->heads_kv), invariant ? 1 : 0);
    if (!rg_find_stage(plan, &rg_decode_family, true)) few = 0;
    int64_t longest = ragged && p->max_seqlen_q && !invariant ? p->max_seqlen_q : p->seq_q;
    if (p->batch == 0 || p->seq_q == 0) return;
    if (longest <= few) {
        launches[1] = divide(plan, true, p, 1, most);
    } else if (!ragged || few == 0) {
        launches[0] = divide(plan, false, p, 1, most);
    } else {
        launches[0] = divide(plan, false, p, few + 1, most);
        launches[1] = divide(plan, true, p, 1, few);
    }
}

static int row_warps_of(const CombineParams *combine, int spread) {
    return divide_up(combine->call.dim_v * spread, COMBINE_COLUMNS);
}

/* Few rows have many partials each, and leave room for many warps to load them. Many rows share one wave of warps. */
void rg_decode_shape_combine(const rg_gpu_plan *plan, bool invariant, CombineParams *combine) {
    int rows = (int)combine->rows, spread = 1, processors = plan->device.multiprocessors;
    while (!invariant && spread < 32 && 4 * spread < combine->most_partials &&
           rows <= processors * SPREAD_WARPS_EACH_SM / row_warps_of(combine, 2 * spread))
        spread *= 2;
    int row_warps = row_warps_of(combine, spread), wave = divide_up(processors * COMBINE_WARPS_EACH_SM, row_warps);
    combine->spread = spread;
    combine->row_warps = (u32)row_warps;
    combine->row_step = (u32)clamp_int(wave, divide_up(rows, 32), rows);
}
