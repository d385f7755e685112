#include "cpu/append.h"

#include "cpu/pool.h"
#include "problem/dtype.h"
#include "problem/integers.h"

enum { LEAST_TASK_ROWS = 256 };

typedef struct {
    const AppendParams *params;
    int64_t task_rows;
} job;

static void turn_columns(const AppendParams *p, const AppendRow *row) {
    const AppendPart *part = row->part;
    for (int column = 0; column < 2 * row->pairs; column++) {
        Turn turn = turn_of(p, row->pairs, column);
        double own = rg_load(row->from + column * part->from.dim, part->dtype, 0);
        double other = rg_load(row->from + turn.other * part->from.dim, part->dtype, 0);
        double cosine = rg_load(angle_at(&p->cos, row->position, turn.pair), p->cos.dtype, 0);
        double sine = rg_load(angle_at(&p->sin, row->position, turn.pair), p->sin.dtype, 0);
        rg_store(row->to + column * part->to.dim, part->dtype, 0, own * cosine + turn.sign * other * sine);
    }
}

static void copy_other_columns(const AppendRow *row) {
    const AppendPart *part = row->part;
    bool is_dense = part->from.dim == part->element_bytes && part->to.dim == part->element_bytes;
    int step = is_dense ? part->dim - 2 * row->pairs : 1;
    for (int column = 2 * row->pairs; column < part->dim; column += step)
        memcpy(row->to + column * part->to.dim, row->from + column * part->from.dim,
               (size_t)step * (size_t)part->element_bytes);
}

static void append_rows(void *context, int64_t begin, int64_t end) {
    const job *j = context;
    for (int64_t index = begin * j->task_rows; index < rg_min(end * j->task_rows, j->params->rows); index++) {
        AppendRow row = begin_row(j->params, (u32)index);
        if (!row.to) continue;
        turn_columns(j->params, &row);
        copy_other_columns(&row);
    }
}

regard_status rg_cpu_append(const regard_resources *run, const AppendParams *params) {
    int threads = run->threads ? run->threads : rg_available_cores();
    int64_t tasks = rg_max(rg_min(params->rows / LEAST_TASK_ROWS, threads), 1);
    job j = {params, rg_divide_up(params->rows, tasks)};
    rg_run_tasks(run, tasks, append_rows, &j);
    return REGARD_OK;
}
