/* Deals out the forward. An item is a block of one sequence's queries for one KV head, or, if it has few,
 * for several, whose keys are then read in the order of memory.
 *
 * A sequence with few queries has its keys cut into segments, which are attended to separately and merged in order.
 * The cuts depend on that sequence alone. Whether one worker does all the segments or they are spread over many changes
 * no bit, so that choice is free to follow the batch and the thread count. */
#include "cpu/attend.h"
#include "cpu/padding.h"
#include "cpu/passes.h"
#include "cpu/touch.h"

enum {
    SMALL_BLOCK = 64, /* a sequence with no more rows has its keys cut */
    MIN_SEGMENT = 512,
    MAX_SEGMENTS = 64,
    ITEMS_FOR_A_WORKER = 8, /* with more, spreading segments gains nothing */
    WIDE_ITEMS_FOR_A_WORKER = 2,
    ROWS_FOR_A_LOAD = 8 /* loading a key takes about as long as its scores with this many rows, in fp32 */
};

typedef struct {
    rg_attend_scratch attend;
    float *result, *segment; /* partials */
    float amax;
} worker_scratch;

typedef struct {
    const rg_job *job;
    worker_scratch *workers;
    int64_t *first_item;
    int block_rows, block_heads; /* the most */
    int block_capacity, segment_capacity;

    /* For segments that are spread over the workers. */
    bool spread;
    float *partials;
    int64_t *first_partial, partial_rows; /* both count rows */
} forward;

typedef struct {
    Range keys;
    int origin, length, count;
} segments;

static int64_t query_rows(const rg_job *job, const rg_sequence *sequence) {
    return (int64_t)sequence->q.length * job->group;
}

static segments cut_keys(const rg_job *job, const rg_sequence *sequence) {
    segments cut = {band_keys(sequence->band, 0, sequence->q.length), 0, 0, 1};
    int64_t rows = query_rows(job, sequence);
    if (rows == 0 || rows > SMALL_BLOCK || cut.keys.end <= cut.keys.begin) return cut;
    cut.origin = cut.keys.begin / RG_KEY_TILE * RG_KEY_TILE;
    int span = cut.keys.end - cut.origin;
    cut.length = (int)rg_round_up(divide_up(span, clamp_int(span / MIN_SEGMENT, 1, MAX_SEGMENTS)), RG_KEY_TILE);
    cut.count = divide_up(span, cut.length);
    return cut;
}

static Range segment_keys(segments cut, int index) {
    int begin = cut.origin + index * cut.length;
    return rg_overlap(cut.keys, (Range){begin, begin + cut.length});
}

static forward lay_out(const rg_job *job, rg_cpu_arena *arena) {
    forward pass = {.job = job,
                    .block_capacity = rg_forward_capacity(job, RG_MAX_BLOCK),
                    .segment_capacity = rg_forward_capacity(job, SMALL_BLOCK)};
    int64_t most_segments = rg_min(job->keys.tokens / MIN_SEGMENT, MAX_SEGMENTS);
    if (most_segments > 1) {
        int64_t units = rg_min((int64_t)job->batch * job->heads_kv, (int64_t)job->slots * ITEMS_FOR_A_WORKER);
        pass.partial_rows = units * most_segments * rg_block_capacity(job, SMALL_BLOCK);
    }
    pass.workers = rg_cpu_take(arena, job->slots, sizeof *pass.workers);
    pass.first_item = rg_cpu_take(arena, job->batch + 1, sizeof(int64_t));
    pass.first_partial = rg_cpu_take(arena, job->batch + 1, sizeof(int64_t));
    for (int slot = 0; slot < job->workers; slot++) {
        worker_scratch scratch = {.amax = 0};
        rg_take_attend_scratch(job, arena, &scratch.attend);
        scratch.result = rg_cpu_take_rows(arena, 1, rg_partial_floats(job, pass.block_capacity));
        scratch.segment = rg_cpu_take_rows(arena, most_segments > 1, rg_partial_floats(job, pass.segment_capacity));
        if (pass.workers) pass.workers[slot] = scratch;
    }
    pass.partials = rg_cpu_take_rows(arena, pass.partial_rows, rg_partial_floats(job, 1));
    return pass;
}

/* How a sequence is shared out. It has `shares` of the heads, each with `parts`: blocks, or else spread segments. */
typedef struct {
    rg_sequence sequence;
    segments cut;
    bool spread;
    int heads, shares;
    int64_t parts, partial_rows;
} division;

static division divide(const forward *pass, int index) {
    const rg_job *job = pass->job;
    division at = {.sequence = rg_sequence_at(job, index)};
    int64_t rows = query_rows(job, &at.sequence);
    at.cut = cut_keys(job, &at.sequence);
    at.spread = pass->spread && at.cut.count > 1;
    at.heads = rg_block_heads(job, &at.sequence, pass->block_heads);
    at.shares = job->heads_kv / at.heads;
    at.parts = at.spread ? at.cut.count : rg_divide_up(rows, pass->block_rows);
    at.partial_rows = at.spread ? rg_round_up(rows * at.heads, job->panel) : 0;
    return at;
}

static rg_partial spread_partial(const forward *pass, const division *at, int64_t index) {
    int64_t row = pass->first_partial[at->sequence.index] + index * at->partial_rows;
    return rg_partial_at(pass->job, pass->partials + row * rg_partial_floats(pass->job, 1), (int)at->partial_rows);
}

/* ---- Items ---- */

static void attend_block(const forward *pass, worker_scratch *scratch, const rg_block *block, segments cut) {
    const rg_job *job = pass->job;
    rg_partial result = rg_partial_at(job, scratch->result, pass->block_capacity);
    Range first = cut.count > 1 ? segment_keys(cut, 0) : rg_visible_keys(block, 0, block->rows);
    rg_attend(job, block, first, &scratch->attend, result);
    for (int index = 1; index < cut.count; index++) {
        rg_partial segment = rg_partial_at(job, scratch->segment, pass->segment_capacity);
        rg_attend(job, block, segment_keys(cut, index), &scratch->attend, segment);
        rg_merge(job, block->rows, result, segment);
    }
    scratch->amax = rg_larger(scratch->amax, rg_finish(job, block, result));
}

/* Where a part starts, if the later ones take the remainder. */
static int64_t even_cut(int64_t count, int64_t parts, int64_t part) {
    return count / parts * part + rg_max(part - (parts - count % parts), 0);
}

static void run_item(void *context, int worker, int64_t item) {
    const forward *pass = context;
    const rg_job *job = pass->job;
    division at = divide(pass, rg_find_item(job, pass->first_item, &item));
    rg_block block;
    if (at.spread) {
        rg_make_wide_block(job, &at.sequence, (int)(item % at.shares) * at.heads, at.heads, &block);
        rg_attend(job, &block, segment_keys(at.cut, (int)(item / at.shares)), &pass->workers[worker].attend,
                  spread_partial(pass, &at, item));
        return;
    }
    /* The last block comes first: under a causal mask it is the longest. Heads go one after another, which keeps their
     * keys in the cache, but for the last few. Those go side by side, so that the sequence ends with its shortest. */
    int abreast = min_int(at.shares, job->workers), before = at.shares - abreast;
    int64_t late = item - before * at.parts;
    int kv_head = (int)(late < 0 ? item / at.parts : before + late % abreast) * at.heads;
    int64_t part = at.parts - 1 - (late < 0 ? item % at.parts : late / abreast);
    if (at.heads > 1) {
        rg_make_wide_block(job, &at.sequence, kv_head, at.heads, &block);
    } else {
        int64_t panels = rg_divide_up(query_rows(job, &at.sequence), job->panel);
        int64_t first = even_cut(panels, at.parts, part), end = even_cut(panels, at.parts, part + 1);
        rg_make_block(job, &at.sequence, kv_head * job->group, job->group, first * job->panel,
                      (int)(end - first) * job->panel, &block);
    }
    attend_block(pass, &pass->workers[worker], &block, at.cut);
}

static void merge_item(void *context, int worker, int64_t item) {
    const forward *pass = context;
    const rg_job *job = pass->job;
    division at = divide(pass, (int)(item / job->heads_kv));
    int share = (int)(item % job->heads_kv);
    if (!at.spread || share >= at.shares) return;
    rg_block block;
    rg_make_wide_block(job, &at.sequence, share * at.heads, at.heads, &block);
    rg_partial result = spread_partial(pass, &at, share);
    for (int64_t index = 1; index < at.parts; index++)
        rg_merge(job, block.rows, result, spread_partial(pass, &at, index * at.shares + share));
    pass->workers[worker].amax = rg_larger(pass->workers[worker].amax, rg_finish(job, &block, result));
}

/* ---- The schedule ---- */

/* Returns how many there are. Segments are spread if there are workers for them and their partials fit. */
static int64_t list_items(forward *pass) {
    const rg_job *job = pass->job;
    pass->first_item[0] = pass->first_partial[0] = 0;
    for (pass->spread = job->workers > 1;; pass->spread = false) {
        for (int b = 0; b < job->batch; b++) {
            division at = divide(pass, b);
            pass->first_item[b + 1] = pass->first_item[b] + at.shares * at.parts;
            pass->first_partial[b + 1] = pass->first_partial[b] + at.shares * at.parts * at.partial_rows;
        }
        if (pass->first_partial[job->batch] <= pass->partial_rows) return pass->first_item[job->batch];
    }
}

typedef struct {
    double even, actual; /* if all workers ended together, and as they do */
} estimate;

/* In scores. When the items outnumber the workers, the last is on average half done once there are no more. */
static estimate estimate_time(const rg_job *job, int block_rows) {
    double items = 0, total = 0, longest = 0, last = 0;
    for (int b = 0; b < job->batch; b++) {
        rg_sequence sequence = rg_sequence_at(job, b);
        int64_t rows = query_rows(job, &sequence), parts = rg_divide_up(rows, block_rows);
        if (rows == 0) continue;
        int64_t panels = rg_divide_up(rows, job->panel), load = ROWS_FOR_A_LOAD * rg_speed(job);
        double keys = rg_typical_keys(&sequence), most_keys = rg_keys_of_a_query(&sequence);
        double each = (double)(rg_divide_up(panels, parts) * job->panel + load);
        items += (double)parts * job->heads_kv;
        total += (double)(panels * job->panel + parts * load) * keys * job->heads_kv;
        if (rows <= SMALL_BLOCK) continue; /* its keys are cut instead */
        longest = fmax(longest, each * (keys + (most_keys - keys) * (1 - 1 / (double)parts)));
        last = fmax(last, each * keys);
    }
    double even = total / job->workers;
    return (estimate){even, fmax(longest, even + (items > job->workers ? last / 2 : 0))};
}

/* Large blocks read K and V least often, and small ones keep the workers even. */
static int best_block_rows(const rg_job *job) {
    int best = RG_MAX_BLOCK;
    if (job->workers == 1 || rg_block_capacity(job, RG_MAX_BLOCK) <= SMALL_BLOCK) return best;
    double least = INFINITY;
    for (int rows = RG_MAX_BLOCK; rows > 0; rows = rows * 3 / 4 / RG_MAX_PANEL * RG_MAX_PANEL) {
        estimate time = estimate_time(job, rows);
        if (time.actual < least) best = rows;
        least = fmin(least, time.actual);
        if (least <= 1.01 * time.even) break; /* smaller blocks only add work */
    }
    return best;
}

/* Wide blocks read K and V fastest, so they shrink only while the workers lack items. */
static int64_t schedule(forward *pass) {
    int64_t workers = pass->job->workers;
    pass->block_rows = best_block_rows(pass->job);
    pass->block_heads = min_int(pass->job->heads_kv, RG_FEW_ROWS);
    int64_t items = list_items(pass);
    while (workers > 1 && items < workers * WIDE_ITEMS_FOR_A_WORKER && pass->block_heads > 1) {
        pass->block_heads /= 2;
        items = list_items(pass);
    }
    return items;
}

size_t rg_cpu_forward_bytes(const rg_job *job) {
    rg_cpu_arena arena = rg_cpu_arena_at(job, NULL);
    lay_out(job, &arena);
    return rg_cpu_arena_bytes(&arena);
}

void rg_cpu_forward(const rg_job *job) {
    const rg_call *call = job->call;
    rg_cpu_arena arena = rg_cpu_arena_at(job, call->run.workspace);
    forward pass = lay_out(job, &arena);
    rg_touch_outputs(job);
    rg_for_each(job, schedule(&pass), run_item, &pass);
    if (pass.first_partial[job->batch]) rg_for_each(job, (int64_t)job->batch * job->heads_kv, merge_item, &pass);
    rg_fill_padding(job, &call->o, &job->queries, job->problem->heads_q, job->v.dim, 0);
    rg_fill_padding(job, &call->lse, &job->queries, job->problem->heads_q, 1, -INFINITY);
    rg_fill_padding(job, &call->max_logit, &job->queries, job->problem->heads_q, 1, -INFINITY);
    if (call->out_amax) {
        float amax = 0;
        for (int worker = 0; worker < job->workers; worker++) amax = rg_larger(amax, pass.workers[worker].amax);
        *call->out_amax = amax;
    }
}
