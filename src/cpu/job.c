#include "cpu/job.h"

#include <fenv.h>
#include <stdatomic.h>

#include "cpu/pool.h"
#include "problem/built_mask.h"

#ifdef __SSE__
#include <xmmintrin.h>
#endif

/* A worker must have about this many multiply-adds to be worth waking. */
static const double WORK_FOR_A_WORKER = 400e3;

ptrdiff_t rg_pitch(int64_t width) {
    const int64_t line = RG_CACHE_LINE / sizeof(float);
    return (rg_divide_up(width, line) | 1) * line;
}

static rg_row_shape row_shape(int64_t dim, int panel) {
    int64_t width = rg_round_up(dim, panel);
    return (rg_row_shape){(int)dim, (int)width, rg_pitch(width)};
}

rg_job rg_job_make(const rg_cpu_plan *plan, const rg_call *call) {
    const regard_problem *problem = &call->problem;
    const rg_cpu_path *path = plan->paths.floats;
    const rg_bf16_path *bf16 = plan->paths.bf16;
    int few_rows = bf16 ? bf16->few_rows : RG_FEW_QUERIES, group = (int)(problem->heads_q / problem->heads_kv);
    return (rg_job){
        .call = call,
        .problem = problem,
        .path = path,
        .bf16 = call->pass == RG_BACKWARD || problem->seq_q * group > few_rows ? bf16 : NULL,
        .few_rows = few_rows,
        .panel = path->panel,
        .slots = plan->slots,
        .workers = plan->slots,
        .batch = (int)problem->batch,
        .heads_kv = (int)problem->heads_kv,
        .group = group,
        .qk = row_shape(problem->dim_qk, path->panel),
        .v = row_shape(problem->dim_v, path->panel),
        .queries = {problem->cu_seqlens_q, problem->seqlens_q, (int)problem->seq_q},
        .keys = {problem->cu_seqlens_kv, problem->seqlens_kv, (int)problem->seq_kv},
        .window = {(int)problem->window_left, (int)problem->window_right, (problem->flags & REGARD_TOP_LEFT) != 0},
    };
}

rg_sequence rg_sequence_at(const rg_job *job, int index) {
    Span q = sequence_span(&job->queries, index), kv = sequence_span(&job->keys, index);
    return (rg_sequence){index, q, kv, band_make(job->window, q.length, kv.length)};
}

double rg_typical_keys(const rg_sequence *sequence) {
    enum { SAMPLES = 4 };
    double sum = 0;
    for (int64_t i = 0; sequence->band.rows && i < SAMPLES; i++) {
        int row = (int)((2 * i + 1) * sequence->band.rows / (2 * SAMPLES));
        Range keys = band_keys(sequence->band, row, row + 1);
        sum += max_int(keys.end - keys.begin, 0);
    }
    return sum / SAMPLES;
}

double rg_sequence_scores(const rg_sequence *sequence) {
    return (double)sequence->band.rows * rg_keys_of_a_query(sequence);
}

/* Reading a key or writing a row costs about as much as this many scores. */
enum { SCORES_FOR_A_ROW = 8 };

static int count_workers(const rg_job *job, const rg_cpu_plan *plan) {
    const regard_problem *problem = job->problem;
    int most = min_int(job->call->run.threads > 0 ? job->call->run.threads : plan->cores, plan->slots);
    double each = (double)(problem->dim_qk + problem->dim_v) * (job->call->pass == RG_BACKWARD ? 2.5 : 1), work = 0;
    for (int b = 0; b < job->batch && work < most * WORK_FOR_A_WORKER; b++) {
        rg_sequence sequence = rg_sequence_at(job, b);
        double rows = (double)sequence.q.length * job->group + sequence.kv.length;
        double scores = rg_sequence_scores(&sequence) * job->group / rg_speed(job);
        work += (scores + rows * SCORES_FOR_A_ROW) * job->heads_kv * each;
    }
    return work >= most * WORK_FOR_A_WORKER ? most : max_int((int)(work / WORK_FOR_A_WORKER), 1);
}

void rg_job_start(rg_job *job, const rg_cpu_plan *plan) {
    const regard_problem *problem = job->problem;
    job->workers = count_workers(job, plan);
    if (rg_has_mask(job)) job->mask = rg_built_mask(&problem->mask);
    if (problem->score.node_count) {
        rg_graph *graph = job->call->run.workspace;
        graph->nodes = (rg_node *)(graph + 1);
        rg_make_graph(job->call, RG_NARROW_INTEGERS, graph);
        job->score = graph;
    }
    if (problem->dropout_p > 0) {
        uint64_t seed = problem->dropout_seed + (problem->dropout_seed_device ? *problem->dropout_seed_device : 0);
        uint64_t offset =
            problem->dropout_offset + (problem->dropout_offset_device ? *problem->dropout_offset_device : 0);
        job->dropout = dropout_make(seed, offset, dropout_threshold(problem->dropout_p));
    }
}

/* ---- Workspace ---- */

rg_cpu_arena rg_cpu_arena_at(const rg_job *job, void *workspace) {
    size_t nodes = (size_t)rg_most_nodes(job->call), graph = nodes ? sizeof(rg_graph) + nodes * sizeof(rg_node) : 0;
    return (rg_cpu_arena){workspace,
                          (size_t)rg_round_up((int64_t)graph, RG_CACHE_LINE) + -(uintptr_t)workspace % RG_CACHE_LINE};
}

void *rg_cpu_take(rg_cpu_arena *arena, int64_t count, size_t bytes_each) {
    size_t start = arena->used, bytes;
    if (__builtin_mul_overflow(count, bytes_each, &bytes) || bytes > SIZE_MAX / 4 || start > SIZE_MAX / 4) {
        arena->used = SIZE_MAX;
        return NULL;
    }
    arena->used += (bytes + RG_CACHE_LINE - 1) / RG_CACHE_LINE * RG_CACHE_LINE;
    return arena->base ? arena->base + start : NULL;
}

float *rg_cpu_take_rows(rg_cpu_arena *arena, int64_t rows, ptrdiff_t pitch) {
    return rg_cpu_take(arena, rows, (size_t)pitch * sizeof(float));
}

size_t rg_cpu_arena_bytes(const rg_cpu_arena *arena) {
    return arena->used == SIZE_MAX ? SIZE_MAX : arena->used + RG_CACHE_LINE;
}

/* ---- Dealing out work ---- */

typedef struct {
    const rg_bf16_path *bf16;
    rg_work work;
    void *context;
    int64_t items;
    _Atomic int64_t next;
} queue;

/* Every thread computes in the same floating-point mode, whatever the host left there, or the bits would depend on who
 * took an item. Tiny results become 0 on x86, where subnormal weights would slow the products a hundredfold. */
static void drain(void *context, int64_t begin, int64_t end) {
    queue *shared = context;
    if (begin >= end) return;
    fenv_t host;
    fegetenv(&host);
    fesetenv(FE_DFL_ENV);
#ifdef __SSE__
    _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
#endif
    if (shared->bf16 && shared->bf16->enter) shared->bf16->enter();
    for (int64_t item; (item = atomic_fetch_add_explicit(&shared->next, 1, memory_order_relaxed)) < shared->items;)
        shared->work(shared->context, (int)begin, item);
    if (shared->bf16 && shared->bf16->leave) shared->bf16->leave();
    fesetenv(&host);
}

void rg_for_each(const rg_job *job, int64_t items, rg_work work, void *context) {
    queue shared = {job->bf16, work, context, items, 0};
    rg_run_tasks(&job->call->run, rg_min(job->workers, items), drain, &shared);
}

int rg_find_item(const rg_job *job, const int64_t *first, int64_t *item) {
    int low = 0, high = job->batch;
    while (high - low > 1) {
        int middle = low + (high - low) / 2;
        if (first[middle] <= *item) {
            low = middle;
        } else {
            high = middle;
        }
    }
    *item -= first[low];
    return low;
}
