#include "cpu/ahead.h"

#include "cpu/walk.h"

void rg_look_ahead(const rg_job *job, const rg_block *block, Range tile, rg_ahead *ahead) {
    const regard_problem *problem = job->problem;
    const rg_sequence *sequence = &block->sequence;
    Range next = rg_next_tile(job, block, tile.end, rg_visible_keys(block, 0, block->rows));
    ahead->rows[0].count = ahead->rows[1].count = ahead->next = 0;
    if (next.begin < next.end) {
        ahead->rows[0] =
            rg_key_rows(job, sequence, block->kv_head, &problem->k, job->qk.dim, next, next.end, &ahead->rooms[0]);
        ahead->rows[1] =
            rg_key_rows(job, sequence, block->kv_head, &problem->v, job->v.dim, next, next.end, &ahead->rooms[1]);
    } else if (job->call->pass == RG_FORWARD) {
        ahead->rows[0] = rg_query_rows(block, &job->call->o, job->v.dim, 0, block->rows, &ahead->rooms[0]);
    }
    ahead->step = min_int(divide_up(ahead->rows[0].count, divide_up(block->rows, job->panel)), job->panel);
}

/* Into the second-level cache. */
void rg_request_ahead(rg_ahead *ahead) {
    for (const rg_rows *rows = ahead->rows; rows < ahead->rows + 2; rows++)
        for (int row = ahead->next; row < min_int(ahead->next + ahead->step, rows->count) && rows->stride == 1; row++)
            for (size_t byte = 0; byte < rows->dim * sizeof(uint16_t); byte += RG_CACHE_LINE)
                __builtin_prefetch(rows->address[row] + byte, 0, 2);
    ahead->next += ahead->step;
}
