/* Shows how evenly a call's work would spread over more threads than this machine has.
 *
 *     balance f32|bf16 causal|full HEADS KV_HEADS DIM QUERIES:KEYS...
 *
 * The library plans for the posed threads, but its items run one after another on this one, each timed in CPU time.
 * They are then dealt out on paper, each to the thread that is free first. A line gives the pass, the threads, the
 * rounds, the items, and one thread's time over the posed threads' time. Waking threads and sharing memory cost nothing
 * here. The linker sends the library's calls of two functions to this file. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "cpu/job.h"
#include "problem/dtype.h"

enum { MOST_THREADS = 64, MOST_SEQUENCES = 256, MOST_ITEMS = 1 << 16, MOST_ROUNDS = 1024, REPEATS = 3 };

/* Of one call. An item's time is the least of its repeats. */
static struct {
    int rounds, items;
    int workers[MOST_ROUNDS], end[MOST_ROUNDS];
    double seconds[MOST_ITEMS];
} record;

static void require(bool condition, const char *complaint) {
    if (condition) return;
    (void)fprintf(stderr, "balance: %s\n", complaint);
    _Exit(1);
}

static void succeed(regard_status status) { require(status == REGARD_OK, regard_last_error()); }

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

int __wrap_rg_online_cores(void) { return MOST_THREADS; }

void __wrap_rg_for_each(const rg_job *job, int64_t items, rg_work work, void *context) {
    if (items == 0) return;
    require(record.rounds < MOST_ROUNDS && record.items + items <= MOST_ITEMS, "the problem is too large");
    if (job->bf16 && job->bf16->enter) job->bf16->enter();
    for (int64_t item = 0; item < items; item++, record.items++) {
        double start = now();
        work(context, 0, item);
        record.seconds[record.items] = fmin(record.seconds[record.items], now() - start);
    }
    if (job->bf16 && job->bf16->leave) job->bf16->leave();
    record.workers[record.rounds] = job->workers;
    record.end[record.rounds++] = record.items;
}

static double time_on_paper(void) {
    double total = 0;
    for (int round = 0, item = 0; round < record.rounds; round++) {
        double busy[MOST_THREADS] = {0}, last = 0;
        for (; item < record.end[round]; item++) {
            int first = 0;
            for (int worker = 1; worker < record.workers[round]; worker++)
                if (busy[worker] < busy[first]) first = worker;
            busy[first] += record.seconds[item];
            last = fmax(last, busy[first]);
        }
        total += last;
    }
    return total;
}

static regard_tensor make_tensor(int dtype, int64_t tokens, int64_t heads, int64_t dim) {
    int64_t count = tokens * heads * dim;
    void *data = malloc((size_t)(count + 1) * sizeof(float));
    require(data, "out of memory");
    for (int64_t i = 0; i < count; i++) rg_store(data, dtype, i, (double)(i * 7919 % 201 - 100) / 100);
    return (regard_tensor){
        .data = data, .dtype = dtype, .token_stride = heads * dim, .head_stride = dim, .dim_stride = 1};
}

/* One of the two passes is given. */
static void measure(const regard_problem *problem, regard_forward_args *forward, regard_backward_args *backward) {
    regard_resources *run = forward ? &forward->run : &backward->run;
    regard_plan *plan;
    succeed(forward ? regard_forward_plan(problem, forward, &plan) : regard_backward_plan(problem, backward, &plan));
    succeed(regard_workspace_size(plan, problem, &run->workspace_bytes));
    run->workspace = malloc(run->workspace_bytes);
    double alone = 0;
    for (run->threads = 1; run->threads <= MOST_THREADS; run->threads *= run->threads == 1 ? 16 : 4) {
        for (int item = 0; item < MOST_ITEMS; item++) record.seconds[item] = INFINITY;
        for (int repeat = 0; repeat < REPEATS; repeat++) {
            record.rounds = record.items = 0;
            succeed(forward ? regard_forward(plan, problem, forward) : regard_backward(plan, problem, backward));
        }
        if (run->threads == 1) alone = time_on_paper();
        printf("%s %d %d %d %.1f\n", forward ? "forward" : "backward", run->threads, record.rounds, record.items,
               alone / time_on_paper());
    }
    free(run->workspace);
    regard_plan_destroy(plan);
}

int main(int count, char **arguments) {
    enum { FIRST_LENGTH = 6 };
    int batch = count - FIRST_LENGTH;
    require(batch >= 1 && batch <= MOST_SEQUENCES, "give a dtype, a mask, heads, KV heads, a head dim and lengths");
    static int32_t q_offsets[MOST_SEQUENCES + 1], kv_offsets[MOST_SEQUENCES + 1];
    for (int b = 0; b < batch; b++) {
        char *rest;
        q_offsets[b + 1] = q_offsets[b] + (int32_t)strtol(arguments[FIRST_LENGTH + b], &rest, 10);
        require(*rest == ':', "a length is QUERIES:KEYS");
        kv_offsets[b + 1] = kv_offsets[b] + (int32_t)strtol(rest + 1, NULL, 10);
    }
    int dtype = strcmp(arguments[1], "bf16") == 0 ? REGARD_BF16 : REGARD_F32;
    int64_t heads = strtol(arguments[3], NULL, 10), heads_kv = strtol(arguments[4], NULL, 10);
    int64_t dim = strtol(arguments[5], NULL, 10), queries = q_offsets[batch], keys = kv_offsets[batch];
    static regard_problem problem;
    static regard_forward_args forward;
    static regard_backward_args backward;
    problem = (regard_problem){.size = sizeof problem,
                               .flags = strcmp(arguments[2], "causal") == 0 ? REGARD_CAUSAL : 0,
                               .batch = batch,
                               .seq_q = queries,
                               .seq_kv = keys,
                               .cu_seqlens_q = q_offsets,
                               .cu_seqlens_kv = kv_offsets,
                               .heads_q = heads,
                               .heads_kv = heads_kv,
                               .dim_qk = dim,
                               .q = make_tensor(dtype, queries, heads, dim),
                               .k = make_tensor(dtype, keys, heads_kv, dim),
                               .v = make_tensor(dtype, keys, heads_kv, dim)};
    forward = (regard_forward_args){.size = sizeof forward,
                                    .o = make_tensor(dtype, queries, heads, dim),
                                    .lse = make_tensor(REGARD_F32, queries, heads, 1)};
    backward = (regard_backward_args){.size = sizeof backward,
                                      .o = forward.o,
                                      .lse = forward.lse,
                                      .d_o = problem.q,
                                      .dq = make_tensor(dtype, queries, heads, dim),
                                      .dk = make_tensor(dtype, keys, heads_kv, dim),
                                      .dv = make_tensor(dtype, keys, heads_kv, dim)};
    measure(&problem, &forward, NULL);
    measure(&problem, NULL, &backward);
    return 0;
}
