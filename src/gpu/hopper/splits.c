/* Split-K: into how many splits to cut each item, so that a grid of few waves ends soonest. Times are in steps of the
 * main loop, and the costs are fitted to sweeps on an H100. */
#include <math.h>

#include "gpu/hopper/hopper.h"
#include "gpu/hopper/lengths.h"

enum { SAMPLES = 8 };

typedef struct {
    int64_t longest;
    double total, long_items; /* those that are nearly the longest, and so come in waves */
} load;

/* Adds so many heads of a sequence, by a sample of its items. Key blocks that no query sees take no time. */
static void add_heads(load *work, Band band, double heads, const WorkList *list, rg_hopper_steps steps) {
    int size = list->tile_size, first = steps.of_keys ? max_int(band.first, 0) / size : 0;
    int tiles = divide_up(steps.of_keys ? band.keys : band.rows, size) - first;
    int64_t sampled[SAMPLES];
    if (tiles <= 0 || heads <= 0) return;
    for (int i = 0; i < SAMPLES; i++) {
        int begin = (first + (tiles - 1) * i / (SAMPLES - 1)) * size;
        Range seen = steps.of_keys ? band_rows(band, begin, begin + size) : band_keys(band, begin, begin + size);
        sampled[i] = steps.heads * divide_up(max_int(seen.end - seen.begin, 0), steps.tokens);
        work->longest = rg_max(work->longest, sampled[i]);
    }
    for (int i = 0; i < SAMPLES; i++) {
        work->total += heads * tiles / SAMPLES * (double)sampled[i];
        if (9 * sampled[i] >= 7 * work->longest) work->long_items += heads * tiles / SAMPLES;
    }
}

/* Of the packed sequences beside the longest, on average. */
static int other_length(const regard_problem *p, bool of_keys) {
    int64_t tokens = of_keys ? p->seq_kv : p->seq_q, longest = longest_length(p, of_keys);
    return (int)rg_min((tokens - longest) / rg_max(p->batch - 1, 1), longest);
}

/* A packed side with no hint is taken for sequences of one length. */
static load load_of(const regard_problem *p, const WorkList *list, rg_hopper_steps steps) {
    int longest[2], others[2];
    for (int of_keys = 0; of_keys < 2; of_keys++) {
        bool is_hinted = of_keys ? p->cu_seqlens_kv && p->max_seqlen_kv : p->cu_seqlens_q && p->max_seqlen_q;
        longest[of_keys] = is_hinted ? longest_length(p, of_keys) : (int)usual_length(p, of_keys);
        others[of_keys] = is_hinted ? other_length(p, of_keys) : longest[of_keys];
    }
    load work = {0};
    add_heads(&work, band_of_lengths(p, longest[0], longest[1]), list->heads, list, steps);
    add_heads(&work, band_of_lengths(p, others[0], others[1]), (double)list->heads * (double)(p->batch - 1), list,
              steps);
    return work;
}

typedef struct {
    double record, sum; /* of leaving a split's records, and of adding up a wave of them */
    double slowdown;    /* where steps no longer run on from one item to the next */
    int most_waves;     /* which bounds the room that the records take */
} costs;

/* A packed list has spare entries. Under a mask the host cannot tell the work, and order_items cuts a large grid. */
static costs costs_of(const regard_problem *p, bool of_keys) {
    return of_keys ? (costs){3, 2, 1, p->mask.kind ? 4 : 12} : (costs){1.5, 3, 1.04, p->cu_seqlens_q ? 8 : 4};
}

u32 rg_hopper_count_splits(const rg_run *run, const WorkList *list, rg_hopper_steps steps) {
    const regard_problem *p = &run->call->problem;
    const double item_cost = 2.5, launch_cost = 1;
    costs cost = costs_of(p, steps.of_keys);
    double ctas = run->plan->device.multiprocessors, items = (double)rg_count_items(list), least = INFINITY;
    if (items == 0 || 2 * items > cost.most_waves * ctas) return 1;

    /* Long key blocks that start a lag apart miss each other's data in L2. Splits shorten it: see key_order.h. */
    load work = load_of(p, list, steps);
    bool lags = !hides_no_key(p) && work.longest >= 256 && steps.beside == 0;
    u32 best = 1;
    for (u32 splits = 1; items * splits <= cost.most_waves * ctas && 2 * (int64_t)splits <= work.longest;
         splits += 1 + splits / 16) {
        double extra = item_cost + (splits > 1 ? cost.record : 0), waves = items * splits / ctas;
        double longest = ceil((double)work.longest / splits), tail = waves > 1 ? longest / 10 : 0;
        double shared_out = work.total * (1 + steps.beside) / ctas + waves * extra + tail;
        double time = fmax(shared_out, ceil(work.long_items * splits / ctas) * (longest + extra));
        if (lags && waves > 1) time *= 1 + fmax((double)steps.heads / splits - 2, 0) / 40;
        if (splits > 1) time = cost.slowdown * time + launch_cost + waves * cost.sum;
        if (time >= least) continue;
        least = time;
        best = splits;
    }
    return best;
}
