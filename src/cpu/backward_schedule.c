/* Times are estimated in scores: one is what the five products and the softmax take for one query and one key. */
#include "cpu/backward_schedule.h"

enum {
    UNITS_FOR_A_WORKER = 4, /* from here on, equal units leave the workers idle for a fifth of the time at most */
    SMALLEST_PART = 32,
    SCORES_FOR_A_ROUND = 4000, /* to start the workers and wait for them, in fp32 */
    SCORES_FOR_A_ROW = 10      /* to load a query or a key, in fp32 */
};

/* Of the work of a whole unit. Both compute the scores and their gradients. */
static const double SHARE_OF_DQ = 0.65, SHARE_OF_DK_DV = 0.85;

/* Another schedule touches more memory than `whole` does, so it must promise this much. */
static const double WORTH_A_CHANGE = 0.95;

bool rg_may_use_diagonals(const rg_job *job) {
    bool ragged = job->queries.offsets || job->queries.used || job->keys.offsets || job->keys.used;
    if (min_int(job->queries.tokens, job->keys.tokens) <= rg_backward_rows(job)) return false;
    return ragged || (int64_t)job->batch * job->heads_kv < (int64_t)job->slots * UNITS_FOR_A_WORKER;
}

static double unit_time(const rg_job *job, const rg_sequence *sequence) {
    return (double)sequence->band.rows * job->group * rg_typical_keys(sequence);
}

typedef struct {
    double total, largest; /* of all the units, and of one */
    rg_sequence sequence;  /* that one's */
} workload;

static workload weigh(const rg_job *job) {
    workload load = {0};
    for (int b = 0; b < job->batch; b++) {
        rg_sequence sequence = rg_sequence_at(job, b);
        double time = unit_time(job, &sequence);
        load.total += time * job->heads_kv;
        if (time > load.largest) load = (workload){load.total, time, sequence};
    }
    return load;
}

/* The large units come first and go in waves. The small ones fill the gaps. */
static double whole_time(const rg_job *job, const workload *load) {
    double count = 0, sum = 0;
    for (int b = 0; b < job->batch; b++) {
        rg_sequence sequence = rg_sequence_at(job, b);
        double time = unit_time(job, &sequence);
        if (time <= load->largest / 2) continue;
        count++;
        sum += time;
    }
    double waves = ceil(count * job->heads_kv / job->workers);
    return fmax(fmax(load->largest, waves * sum / count), load->total / job->workers);
}

/* What work grows by if it loads its operands again for each `side` of the other kind. */
static double reloading(const rg_job *job, double side) { return 1 + SCORES_FOR_A_ROW * rg_speed(job) / side; }

/* How long a worker waits on average for the last of some items of this length. */
static double idle_time(const rg_job *job, double item) { return item * (job->workers - 1) / (2 * job->workers); }

static double diagonal_time(const rg_job *job, const workload *load, int side) {
    Band band = load->sequence.band;
    int above = min_int(divide_up(max_int(band.end - 1, 0), side), divide_up(band.keys, side) - 1);
    int below = min_int(divide_up(max_int(-band.first, 0), side), divide_up(band.rows, side) - 1);
    int rounds = below + 1 + above;
    double cell = (double)min_int(side, band.rows) * job->group * min_int(side, band.keys);
    /* A cell loads its queries, and the sums of their dQ too. */
    double busy = fmax(rounds * cell, load->total / job->workers + rounds * idle_time(job, cell));
    return busy * reloading(job, side / 1.5) + (rounds + 2.0) * SCORES_FOR_A_ROUND * rg_speed(job);
}

static double split_time(const rg_job *job, const workload *load, const rg_schedule *schedule) {
    const rg_sequence *sequence = &load->sequence;
    double rows = (double)sequence->q.length * job->group, seen = rg_keys_of_a_query(sequence);
    double of_dq = SHARE_OF_DQ * reloading(job, schedule->rows_each);
    double of_dk_dv = SHARE_OF_DK_DV * reloading(job, schedule->keys_each);
    double rows_of_a_key = fmin(rows, ((double)sequence->band.end - sequence->band.first) * job->group);
    double dq_item = of_dq * fmin(schedule->rows_each, rows) * seen;
    double dk_dv_item = of_dk_dv * min_int(schedule->keys_each, sequence->kv.length) * rows_of_a_key;
    return fmax(fmax(dq_item, dk_dv_item),
                (of_dq + of_dk_dv) * load->total / job->workers + idle_time(job, fmax(dq_item, dk_dv_item) / 2));
}

typedef struct {
    rg_schedule schedule;
    double time;
} candidate;

static void consider(candidate *best, rg_schedule schedule, double time) {
    if (time < best->time) *best = (candidate){schedule, time};
}

/* A cell holds whole tiles of keys, and whole blocks of rows. */
static void consider_diagonals(const rg_job *job, const workload *load, candidate *best) {
    rg_schedule schedule = best->schedule;
    schedule.kind = RG_DIAGONAL;
    int side = min_int(load->sequence.q.length, load->sequence.kv.length);
    for (schedule.cell = RG_KEY_TILE; schedule.cell < side; schedule.cell *= 2)
        if ((int64_t)schedule.cell * job->group % rg_backward_rows(job) == 0)
            consider(best, schedule, diagonal_time(job, load, schedule.cell));
}

/* Under a mask, which rows are summed together depends on all of a tile's keys, so the bits need whole tiles. */
static void consider_splits(const rg_job *job, const workload *load, candidate *best) {
    rg_schedule schedule = best->schedule;
    schedule.kind = RG_SPLIT;
    int fewest_keys = rg_has_mask(job) ? RG_KEY_TILE : SMALLEST_PART;
    for (schedule.rows_each = SMALLEST_PART; schedule.rows_each <= rg_backward_rows(job); schedule.rows_each *= 2)
        for (schedule.keys_each = fewest_keys; schedule.keys_each <= RG_MAX_BLOCK; schedule.keys_each *= 2)
            consider(best, schedule, split_time(job, load, &schedule));
}

rg_schedule rg_schedule_backward(const rg_job *job) {
    rg_schedule schedule = {.kind = RG_WHOLE};
    for (int b = 0; b < job->batch; b++) {
        rg_sequence sequence = rg_sequence_at(job, b);
        schedule.longest_q = max_int(schedule.longest_q, sequence.q.length);
        schedule.longest_kv = max_int(schedule.longest_kv, sequence.kv.length);
    }
    if (job->workers == 1) return schedule;
    workload load = weigh(job);
    if (load.largest == 0) return schedule;
    candidate best = {schedule, WORTH_A_CHANGE * whole_time(job, &load)};
    if (rg_may_use_diagonals(job)) consider_diagonals(job, &load, &best);
    consider_splits(job, &load, &best);
    return best.schedule;
}

/* Each class is half as costly as the one before, and the last holds all the rest. */
void rg_order_sequences(const rg_job *job, int64_t *order) {
    enum { CLASSES = 6 };
    double above = INFINITY, least = weigh(job).largest;
    for (int rank = 1, listed = 0; listed < job->batch; rank++) {
        least = rank < CLASSES ? least / 2 : 0;
        for (int b = 0; b < job->batch; b++) {
            rg_sequence sequence = rg_sequence_at(job, b);
            double time = unit_time(job, &sequence);
            if (time >= least && time < above) order[listed++] = b;
        }
        above = least;
    }
}
