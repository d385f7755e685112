/* How a run cuts its work.
 *
 * In a batch-invariant call, all that changes a sequence's bits follows from the plan's dtypes, heads and dims, and
 * from that sequence's own lengths: which kernel takes it, its items, its splits, and the order of their blending.
 * The `invariant` variant has no second one, so its items are never cut. */
#include <limits.h>

#include "gpu/decode/decode.h"
#include "gpu/wide/wide.h"
#include "problem/integers.h"

enum {
    MOST_TEAM = 8,
    MOST_WIDE_TEAM = 4,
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

/* What the rules need to know of a kernel's workers. */
typedef struct {
    const rg_stage *stage;
    int rows, keys, block_bytes;
    int count, in_cta;
    int item_cost;    /* as in Division */
    int block_rows;   /* so many rows' partials cost as much as a key block */
    int least_tokens; /* of an item */
} workers;

static workers narrow_workers(const rg_gpu_plan *plan, bool few) {
    const rg_stage *stage = rg_find_stage(plan, &rg_decode_family, few);
    int dim = stage->variant.dim_qk, warps = stage->variant.worker_warps;
    int row_bytes = DECODE_ROW_BYTES(dim, stage->variant.kv_dtype), keys = DECODE_KEYS(row_bytes, dim, warps);
    int in_cta = DECODE_WORKERS(row_bytes, warps);
    return (workers){.stage = stage,
                     .rows = 16 * warps,
                     .keys = keys,
                     .block_bytes = 2 * keys * row_bytes,
                     .count = resident_ctas(&plan->device, stage, row_bytes) * in_cta,
                     .in_cta = in_cta,
                     .item_cost = few ? 3 : 2,
                     .block_rows = 8 * warps,
                     .least_tokens = 1};
}

/* Those of every sequence, if the shapes say that all have the same; otherwise 0. */
static int64_t even_queries(const regard_problem *p) {
    if (!p->cu_seqlens_q) return p->seqlens_q ? 0 : p->seq_q;
    return p->seq_q == p->batch * p->max_seqlen_q ? p->max_seqlen_q : 0;
}

/* A team reads its keys together, but the items of other tokens read them again. So where a few tokens' heads make
 * several items, each takes some heads of all those tokens. */
static workers wide_workers(const rg_gpu_plan *plan, const rg_stage *stage, const regard_problem *p) {
    const rg_variant *v = &stage->variant;
    int rows = WIDE_ROWS(v->wgmma), keys = WIDE_STEP(v->wgmma), group = (int)(p->heads_q / p->heads_kv);
    int64_t queries = p->flags & REGARD_BATCH_INVARIANT ? 0 : even_queries(p);
    int tokens = queries ? (int)rg_min(queries & -queries, MOST_WIDE_TEAM) : 1;
    while (tokens > 1 && ((int64_t)group * tokens <= rows || (int64_t)group * tokens > MOST_WIDE_TEAM * rows))
        tokens /= 2;
    return (workers){.stage = stage,
                     .rows = rows,
                     .keys = keys,
                     .block_bytes = keys * DECODE_ROW_BYTES(v->dim_qk + (v->latent ? 0 : v->dim_v), v->kv_dtype),
                     .count = plan->device.multiprocessors,
                     .in_cta = 1,
                     .item_cost = v->wgmma ? 2 : 4,
                     .block_rows = keys / 2,
                     .least_tokens = tokens};
}

/* A wide key is long enough for DRAM by itself, so there a team has only items that read the same keys. */
static void shape_items(Division *d, const regard_problem *p, const workers *w, bool few) {
    int group = (int)(p->heads_q / p->heads_kv), head_tiles = divide_up(group, w->rows / w->least_tokens),
        items = (int)p->heads_kv * head_tiles;
    int team = w->stage->variant.cached ? largest_divisor(head_tiles, min_int(MOST_WIDE_TEAM, w->count))
                                        : largest_divisor(items, few ? min_int(MOST_TEAM, w->count) : 1);
    d->head_tiles = divisor_of(head_tiles);
    d->tile_heads = divisor_of(divide_up(group, head_tiles));
    d->tile_tokens = w->rows / d->tile_heads.value;
    d->team = divisor_of(team);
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
 * run, which costs more than one burst. So such a run first reads in the usual way, one and a half times as much as L2
 * holds. */
static void choose_policy(Division *d, const rg_gpu_plan *plan, bool is_read_once, int key_block_bytes) {
    int filling = divide_up(plan->device.l2_bytes / key_block_bytes, d->shares * d->team.value);
    d->kept_blocks = is_read_once ? filling + filling / 2 : INT_MAX;
    d->long_share = is_read_once ? 2 * filling : 0;
}

/* The partials of an item with many rows are large. Sequences of one length need none if each share is whole items, and
 * few if each item is whole shares. That is worth a few idle SMs. Returns 0 if there is no such number near `most`. */
static int even_shares(const Division *d, const regard_problem *p, int most, bool may_cut) {
    int64_t items = p->batch * divide_up((int)even_queries(p), d->tile_tokens) * d->bundles;
    for (int shares = most; items && 16 * shares >= 15 * most; shares--)
        if (items % shares == 0 || (may_cut && shares % items == 0)) return shares;
    return 0;
}

/* One CTA of a 16-bit cache keeps an SM's share of memory busy at width 128, if the scores are plain. */
static int count_shares(const rg_gpu_plan *plan, const Division *d, const regard_problem *p, const workers *w) {
    const rg_variant *v = &w->stage->variant;
    int most = w->count / d->team.value, even = 0;
    if (v->cached || v->worker_warps > 1) even = even_shares(d, p, most, v->cached);
    if (!even && v->worker_warps > 1 && v->dim_qk == 128 && !v->kv_dtype && !v->scores && !v->masked && !v->function)
        even = even_shares(d, p, plan->device.multiprocessors, false);
    return even ? even : most;
}

/* Takes the sequences with `fewest` to `most` queries. */
static rg_decode_launch divide(const rg_gpu_plan *plan, bool few, const regard_problem *p, int fewest, int most) {
    const rg_stage *wide = rg_wide_cache_stage(plan, p);
    workers w = wide ? wide_workers(plan, wide, p) : narrow_workers(plan, few);
    bool invariant = p->flags & REGARD_BATCH_INVARIANT;
    Division d = {.least_queries = fewest, .most_queries = most, .item_cost = w.item_cost};
    shape_items(&d, p, &w, few);

    /* The most that the declared shapes allow. */
    int queries = (int)rg_min(p->seq_q, most), tokens = min_int(queries, d.tile_tokens);
    int reach = (int)rg_min(p->window_left + p->window_right + tokens, p->seq_kv);
    int key_blocks = divide_up(max_int(reach, 1), w.keys);

    /* Writing a partial and reading it back should cost less than the keys that it stands for. */
    d.slot_tokens = tokens;
    d.least_blocks = 2 + tokens * d.tile_heads.value / w.block_rows;
    if (invariant && few) {
        d.least_blocks = LEAST_FIXED_KEYS / w.keys;
        d.fixed_splits = min_int(divide_up(key_blocks, d.least_blocks), FIXED_SPLITS);
        if (p->cu_seqlens_q && p->seq_q < p->batch * tokens) d.slot_tokens = 0;
    } else if (invariant || reach <= UNCUT_KEYS) {
        d.fixed_splits = 1;
    }

    int most_shares = count_shares(plan, &d, p, &w);
    int64_t items = rg_min(p->batch * divide_up(queries, d.tile_tokens), most_shares) * rg_min(d.bundles, most_shares);
    int item_shares = d.fixed_splits ? d.fixed_splits : divide_up(key_blocks + d.item_cost, d.least_blocks);
    d.shares = (int)rg_min(items * item_shares, most_shares);
    int most_partials = d.fixed_splits ? d.fixed_splits : min_int(d.shares, divide_up(key_blocks, d.least_blocks) + 1);
    d.per_share = (u32)((INT32_MAX + (u32)d.shares) / (u32)d.shares);
    int64_t usual_queries = p->max_seqlen_q ? rg_min(p->max_seqlen_q, queries) : queries;
    choose_policy(&d, plan, d.head_tiles.value == 1 && usual_queries <= d.tile_tokens, w.block_bytes);
    uint64_t partials = number_partials(&d, p);
    uint32_t ctas = (uint32_t)divide_up(d.shares * d.team.value, w.in_cta);
    return (rg_decode_launch){
        .stage = w.stage, .ctas = ctas, .division = d, .partials = partials, .most_partials = most_partials};
}

/* The most that the second launch takes. A wide kernel serves both, and needs that one only for its fixed splits. */
static int few_queries(const rg_gpu_plan *plan, const regard_problem *p, bool invariant) {
    const rg_stage *wide = rg_wide_cache_stage(plan, p);
    if (wide ? !invariant : !rg_find_stage(plan, &rg_decode_family, true)) return 0;
    return max_int((wide ? WIDE_ROWS(wide->variant.wgmma) : 16) / (int)(p->heads_q / p->heads_kv), invariant ? 1 : 0);
}

/* Either kernel is right for any sequence, so a hint may spare the launch of the other. */
void rg_decode_divide(const rg_gpu_plan *plan, const regard_problem *p, int most, rg_decode_launch launches[2]) {
    bool invariant = p->flags & REGARD_BATCH_INVARIANT, ragged = p->cu_seqlens_q || p->seqlens_q;
    int few = few_queries(plan, p, invariant);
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

int rg_decode_width(const rg_gpu_plan *plan, const regard_problem *p) {
    const rg_stage *wide = rg_wide_cache_stage(plan, p);
    return (wide ? wide : rg_stage_of(plan, &rg_decode_family))->variant.dim_v;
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
