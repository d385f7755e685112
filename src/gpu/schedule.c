#include "gpu/schedule.h"

#include "gpu/faults.h"
#include "problem/dtype.h"
#include "problem/error.h"
#include "problem/integers.h"
#include "work/schedule.h"

enum { FEW_THREADS = 2 * SCHEDULE_BUCKETS, MOST_FILL_THREADS = 1 << 17 };

static rg_cta cta_of(const rg_variant *v) {
    return (rg_cta){SCHEDULE_THREADS, v->paged ? SCHEDULE_PAGED_SHARED : SCHEDULE_SHARED};
}

const rg_family rg_schedule_family = {RG_GPU_KERNEL("work", schedule), .axes = {&rg_paged_axis}, .cta_of = cta_of};

static void add_padding(ScheduleParams *params, const regard_tensor *tensor, View view, bool on_keys, int heads,
                        int dim, u32 value) {
    if (!view.data) return;
    int bytes = (int)rg_dtype_bytes(tensor->dtype);
    Padding padding = {view, on_keys, heads, dim, bytes, value};
    if (view.dim == bytes &&
        ((u64)(uintptr_t)view.data | (u64)(view.batch | view.token | view.head | (i64)dim * bytes)) % 16 == 0) {
        padding.pieces = dim * bytes / 16;
        padding.view.dim = padding.piece_bytes = 16;
    }
    params->padding[params->paddings++] = padding;
}

static uint64_t count_chunks(const Lengths *lengths, int batch) {
    return (uint64_t)(lengths->offsets ? 1 : batch) * (uint64_t)divide_up(lengths->tokens, SCHEDULE_CHUNK);
}

/* Every CTA reads all the lengths, so there are few. A side without lengths is filled only after a fault. */
static uint32_t count_fill_ctas(const ScheduleParams *params) {
    if (!params->query_list.entries || params->condition) return 0;
    int64_t query_chunks = params->queries.offsets || params->queries.used ? params->query_chunks : 0;
    int64_t key_chunks = params->keys.offsets || params->keys.used ? params->key_chunks : 0;
    int64_t ctas = rg_divide_up(rg_max(rg_max(query_chunks, key_chunks), 1), params->threads / 32);
    return (uint32_t)rg_min(ctas, MOST_FILL_THREADS / params->threads);
}

/* One CTA reads the lengths, and all pages of the sequences that it lists. */
static int count_threads(const regard_problem *p) {
    enum { FEW_PAGES = 8 * FEW_THREADS };
    return p->batch <= FEW_THREADS && p->batch * p->max_pages <= FEW_PAGES ? FEW_THREADS : SCHEDULE_THREADS;
}

regard_status rg_run_schedule(const rg_run *run, const Call *c) {
    const rg_call *call = run->call;
    const u32 minus_infinity = 0xff800000u;
    ScheduleParams params = {.batch = c->batch,
                             .threads = count_threads(&call->problem),
                             .queries = c->queries,
                             .keys = c->keys,
                             .query_list = run->query_list,
                             .key_list = run->key_list,
                             .first_query_tiles = run->first_query_tiles,
                             .ticket = run->ticket,
                             .out_amax = (u32 *)call->out_amax,
                             .condition = call->condition};
    if (call->problem.page_table)
        params.paged = (PagedBatch){.pages = rg_gpu_pages(&call->problem),
                                    .window = c->window,
                                    .least_queries = run->tiling.decoded + 1,
                                    .rows = run->decodes.partials.rows,
                                    .row_count = (u32)run->decodes.rows};
    uint64_t query_chunks = count_chunks(&c->queries, c->batch), key_chunks = 0;
    if (call->pass == RG_FORWARD) {
        add_padding(&params, &call->o, c->o, false, c->heads_q, c->dim_v, 0);
        add_padding(&params, &call->lse, c->lse, false, c->heads_q, 1, minus_infinity);
    } else {
        add_padding(&params, &call->dq, c->dq, false, c->heads_q, c->dim_qk, 0);
        add_padding(&params, &call->dk, c->dk, true, c->heads_kv, c->dim_qk, 0);
        add_padding(&params, &call->dv, c->dv, true, c->heads_kv, c->dim_v, 0);
        key_chunks = count_chunks(&c->keys, c->batch);
    }
    if (params.query_list.entries) {
        RG_TRY(rg_check_tile_count(query_chunks + key_chunks, c));
        RG_TRY(rg_gpu_mailbox(call->problem.device_index, &params.mailbox));
        params.query_chunks = (u32)query_chunks;
        params.key_chunks = (u32)key_chunks;
    }
    rg_stage sized = *rg_stage_of(run->plan, &rg_schedule_family);
    sized.cta.threads = params.threads;
    return rg_run_stage(run, &sized, 1 + count_fill_ctas(&params), false, &params);
}
