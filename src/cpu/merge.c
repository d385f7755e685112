#include "cpu/merge.h"

#include "cpu/block.h"
#include "cpu/pool.h"
#include "problem/dtype.h"
#include "problem/error.h"

enum { COLUMNS = 8 * RG_MAX_PANEL, LEAST_TASK_ELEMENTS = 1 << 16 };

typedef struct {
    const regard_merge_args *args;
    const rg_cpu_path *path;
    int64_t rows, task_rows;
} job;

typedef struct {
    int64_t sequence, token, head;
} place;

static char *element_at(const regard_tensor *tensor, place at, int64_t column) {
    return rg_address(tensor, at.sequence, at.token, at.head) +
           column * tensor->dim_stride * rg_dtype_bytes(tensor->dtype);
}

/* Of one row. A part that saw no key may hold anything, and is not read. */
typedef struct {
    bool saw_keys[2];
    double shares[2], lse;
} weights;

static weights weigh(const regard_merge_args *args, place at) {
    const regard_tensor *parts[2] = {&args->lse_a, &args->lse_b};
    weights w = {.lse = -INFINITY};
    double lse[2];
    for (int i = 0; i < 2; i++) {
        double given = rg_load(element_at(parts[i], at, 0), parts[i]->dtype, 0);
        w.saw_keys[i] = !isinf(given);
        lse[i] = w.saw_keys[i] ? given : -INFINITY;
    }
    if (!w.saw_keys[0] && !w.saw_keys[1]) return w;
    int larger = lse[1] > lse[0];
    double ratio = exp(lse[!larger] - lse[larger]);
    w.shares[larger] = 1 / (1 + ratio);
    w.shares[!larger] = ratio / (1 + ratio);
    w.lse = lse[larger] + log1p(ratio);
    return w;
}

static void blend_doubles(const regard_merge_args *args, place at, const weights *w) {
    const regard_tensor *parts[2] = {&args->o_a, &args->o_b};
    for (int64_t column = 0; column < args->dim_v; column++) {
        double sum = 0;
        for (int i = 0; i < 2; i++)
            if (w->saw_keys[i]) sum += w->shares[i] * rg_load(element_at(parts[i], at, column), REGARD_F64, 0);
        rg_store(element_at(&args->o, at, column), REGARD_F64, 0, sum);
    }
}

static rg_rows one_row(const regard_tensor *tensor, place at, int64_t column, int count,
                       char *addresses[1 + RG_PREFETCH_ROWS]) {
    char *first = element_at(tensor, at, column);
    for (int i = 0; i <= RG_PREFETCH_ROWS; i++) addresses[i] = first;
    return (rg_rows){addresses, 1, count, tensor->dtype, tensor->dim_stride};
}

static void blend_floats(const job *j, place at, const weights *w) {
    const regard_tensor *parts[2] = {&j->args->o_a, &j->args->o_b};
    const float one = 1;
    char *addresses[1 + RG_PREFETCH_ROWS];
    _Alignas(RG_CACHE_LINE) float values[2][COLUMNS];
    for (int64_t column = 0; column < j->args->dim_v; column += COLUMNS) {
        int count = min_int((int)(j->args->dim_v - column), COLUMNS);
        int width = divide_up(count, j->path->panel) * j->path->panel;
        for (int i = 0; i < 2; i++) {
            rg_rows from = one_row(parts[i], at, column, count, addresses);
            if (w->saw_keys[i])
                j->path->load_rows(&from, values[i], COLUMNS);
            else
                memset(values[i], 0, sizeof values[i]);
        }
        j->path->blend(values[0], (float)w->shares[0], values[1], (float)w->shares[1], width);
        rg_rows to = one_row(&j->args->o, at, column, count, addresses);
        j->path->store_rows(&to, values[0], COLUMNS, &one);
    }
}

static void merge_rows(void *context, int64_t begin, int64_t end) {
    const job *j = context;
    const regard_merge_args *args = j->args;
    for (int64_t row = begin * j->task_rows; row < end * j->task_rows && row < j->rows; row++) {
        place at = {row / args->heads_q / args->seq_q, row / args->heads_q % args->seq_q, row % args->heads_q};
        weights w = weigh(args, at);
        if (args->o.dtype == REGARD_F64)
            blend_doubles(args, at, &w);
        else
            blend_floats(j, at, &w);
        if (args->lse.data) rg_store(element_at(&args->lse, at, 0), args->lse.dtype, 0, w.lse);
    }
}

regard_status rg_cpu_merge(const regard_merge_args *args) {
    const regard_resources *run = &args->run;
    job j = {.args = args, .rows = args->batch * args->seq_q * args->heads_q};
    rg_cpu_paths paths;
    RG_TRY(rg_choose_paths(false, &paths));
    j.path = paths.floats;
    int64_t tasks = j.rows * args->dim_v / LEAST_TASK_ELEMENTS;
    int threads = run->threads ? run->threads : rg_available_cores();
    tasks = tasks < 1 ? 1 : tasks < threads ? tasks : threads;
    j.task_rows = (j.rows + tasks - 1) / tasks;
    rg_run_tasks(run, tasks, merge_rows, &j);
    return REGARD_OK;
}
