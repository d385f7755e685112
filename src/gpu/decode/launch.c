/* Lays out a run's workspace, fills the kernels' parameters, and launches. */
#include <inttypes.h>

#include "gpu/decode/decode.h"
#include "gpu/faults.h"
#include "problem/error.h"

typedef struct {
    rg_decode_launch launches[2];
    uint64_t rows; /* of o, if a combine is needed */
    uint64_t part_count;
    int most_parts;
    Partials partials;
    size_t workspace_bytes;
} run;

static void lay_out(const rg_gpu_plan *plan, const rg_call *call, run *r) {
    const regard_problem *p = &call->problem;
    rg_arena arena = rg_arena_over(call->run.workspace);
    *r = (run){0};
    rg_decode_divide(plan, p, r->launches);
    for (int i = 0; i < RG_COUNT(r->launches); i++) {
        r->launches[i].division.first_partial = (u32)r->part_count;
        r->part_count += r->launches[i].parts;
        r->most_parts = max_int(r->most_parts, r->launches[i].most_parts);
    }
    if (r->part_count || p->cu_seqlens_q || p->seqlens_q)
        r->rows = (uint64_t)((p->cu_seqlens_q ? 1 : p->batch) * p->seq_q * p->heads_q);
    r->partials.count = (u32)r->part_count;
    r->partials.width = rg_stage_of(plan, &rg_decode_family)->variant.dim_qk;
    r->partials.o = rg_arena_take(&arena, r->part_count, (size_t)r->partials.width * sizeof(float));
    r->partials.weights = rg_arena_take(&arena, r->part_count, sizeof(Weight));
    if (r->rows) r->partials.rows = rg_arena_take(&arena, r->rows, sizeof(RowPartials));
    if (r->rows && p->batch && (p->cu_seqlens_q || p->cu_seqlens_kv))
        r->partials.spoils = rg_arena_take(&arena, 1, sizeof(int));
    r->workspace_bytes = rg_arena_bytes(arena);
}

size_t rg_decode_workspace_size(const void *plan, const rg_call *call) {
    run r;
    lay_out(plan, call, &r);
    return r.workspace_bytes;
}

static Pages pages_of(const regard_problem *p) {
    if (!p->page_table) return (Pages){.count = (int)p->batch};
    return (Pages){p->page_table, p->page_table_stride, (int)p->page_count, divisor_of((int)p->page_size)};
}

static u32 sectors_of(int64_t bytes) { return bytes / 32 < UINT32_MAX ? (u32)(bytes / 32) : UINT32_MAX; }

static void count_sectors(DecodeParams *decode, const regard_problem *p) {
    const View *q = &decode->call.q;
    int64_t entries = p->max_pages ? (p->batch - 1) * p->page_table_stride + p->max_pages : 0;
    decode->table_sectors = sectors_of(entries * (int64_t)sizeof(int32_t));
    decode->q_sectors =
        sectors_of((p->batch - 1) * q->batch + (p->seq_q - 1) * q->token + (p->heads_q - 1) * q->head + 2 * p->dim_qk);
}

static regard_status launch(const rg_gpu_plan *plan, const rg_call *call, const run *r) {
    const regard_problem *p = &call->problem;
    DecodeParams decode = {.pages = pages_of(p),
                           .k_descale = rg_gpu_head_values(p->k_descale),
                           .v_descale = rg_gpu_head_values(p->v_descale),
                           .partials = r->partials};
    rg_gpu_call(call, &decode.call);
    if (p->batch) count_sectors(&decode, p);
    decode.answers_for_lengths = rg_has_lengths(p);
    if (decode.answers_for_lengths) RG_TRY(rg_gpu_mailbox(p->device_index, &decode.mailbox));
    bool pdl = false;
    for (int i = 0; i < RG_COUNT(r->launches); i++) {
        if (!r->launches[i].ctas) continue;
        decode.division = r->launches[i].division;
        RG_TRY(rg_launch_stage(plan, r->launches[i].stage, r->launches[i].ctas, pdl, call->run.stream, &decode));
        pdl = true;
        decode.answers_for_lengths = false;
    }
    if (!r->rows) return REGARD_OK;

    CombineParams combine = {
        .call = decode.call, .partials = r->partials, .rows = (u32)r->rows, .most_partials = r->most_parts};
    rg_decode_shape_combine(plan, p->flags & REGARD_BATCH_INVARIANT, &combine);
    int ctas = divide_up((int)(combine.row_step * combine.row_warps), COMBINE_THREADS / 32);
    return rg_launch_stage(plan, rg_stage_of(plan, &rg_combine_family), (uint32_t)ctas, pdl, call->run.stream,
                           &combine);
}

regard_status rg_decode_run(const void *plan, const rg_call *call) {
    run r;
    lay_out(plan, call, &r);
    if (r.rows >= RG_DECODE_MOST_ROWS || r.part_count >= RG_DECODE_MOST_ROWS)
        return rg_fail(REGARD_UNSUPPORTED,
                       "o has %" PRIu64 " rows, with %" PRIu64
                       " partial results; a GPU call must have fewer than 2^30 of each",
                       r.rows, r.part_count);
    return launch(plan, call, &r);
}
