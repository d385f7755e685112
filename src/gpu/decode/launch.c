/* Lays out a run's workspace, fills the kernels' parameters, and launches. */
#include <inttypes.h>

#include "gpu/decode/decode.h"
#include "gpu/faults.h"
#include "gpu/function/tabulate.h"
#include "gpu/function/words.h"
#include "gpu/mask/guard.h"
#include "problem/built_mask.h"
#include "problem/error.h"

typedef struct {
    rg_decode_launch launches[2];
    uint64_t rows; /* of o, if a combine is needed */
    uint64_t partial_count;
    int most_partials;
    Partials partials;
} layout;

/* Returns the size of the workspace. */
static size_t lay_out(const rg_gpu_plan *plan, const rg_call *call, layout *l) {
    const regard_problem *p = &call->problem;
    rg_arena arena = rg_arena_over(call->run.workspace);
    *l = (layout){0};
    rg_take_function_memory(&plan->function, p, &arena);
    rg_decode_divide(plan, p, l->launches);
    for (int i = 0; i < RG_COUNT(l->launches); i++) {
        l->launches[i].division.first_partial = (u32)l->partial_count;
        l->partial_count += l->launches[i].partials;
        l->most_partials = max_int(l->most_partials, l->launches[i].most_partials);
    }
    if (l->partial_count || p->cu_seqlens_q || p->seqlens_q)
        l->rows = (uint64_t)((p->cu_seqlens_q ? 1 : p->batch) * p->seq_q * p->heads_q);
    l->partials.count = (u32)l->partial_count;
    l->partials.width = rg_decode_width(plan, p);
    l->partials.o = rg_arena_take(&arena, l->partial_count, (size_t)l->partials.width * sizeof(float));
    l->partials.weights = rg_arena_take(&arena, l->partial_count, sizeof(Weight));
    if (l->rows) l->partials.rows = rg_arena_take(&arena, l->rows, sizeof(RowPartials));
    if (l->rows && p->batch && (p->cu_seqlens_q || p->cu_seqlens_kv))
        l->partials.spoils = rg_arena_take(&arena, 1, sizeof(int));
    return rg_arena_bytes(arena);
}

size_t rg_decode_workspace_size(const void *plan, const rg_call *call) {
    layout l;
    return lay_out(plan, call, &l);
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

static regard_status launch(const rg_gpu_plan *plan, const rg_call *call, const layout *l) {
    const regard_problem *p = &call->problem;
    DecodeParams decode = {.pages = pages_of(p),
                           .k_descale = rg_gpu_head_values(p->k_descale),
                           .v_descale = rg_gpu_head_values(p->v_descale),
                           .partials = l->partials};
    rg_gpu_call(call, &decode.call);
    if (p->mask.kind) decode.mask = rg_built_mask(&p->mask);
    if (p->batch) count_sectors(&decode, p);
    decode.answers_for_lengths = rg_has_lengths(p);
    if (decode.answers_for_lengths) RG_TRY(rg_gpu_mailbox(p->device_index, &decode.mailbox));
    RG_TRY(rg_run_tabulate(plan, call, &decode.call));
    bool pdl = false;
    for (int i = 0; i < RG_COUNT(l->launches); i++) {
        if (!l->launches[i].ctas) continue;
        decode.division = l->launches[i].division;
        RG_TRY(rg_launch_for_call(plan, call, l->launches[i].stage, l->launches[i].ctas, pdl, &decode));
        pdl = true;
        decode.answers_for_lengths = false;
    }
    if (!l->rows) return REGARD_OK;

    CombineParams combine = {
        .call = decode.call, .partials = l->partials, .rows = (u32)l->rows, .most_partials = l->most_partials};
    rg_decode_shape_combine(plan, p->flags & REGARD_BATCH_INVARIANT, &combine);
    int ctas = divide_up((int)(combine.row_step * combine.row_warps), COMBINE_THREADS / 32);
    return rg_launch_stage(plan, rg_stage_of(plan, &rg_combine_family), (uint32_t)ctas, pdl, call->run.stream,
                           &combine);
}

regard_status rg_decode_run(const void *plan, const rg_call *call) {
    layout l;
    lay_out(plan, call, &l);
    if (l.rows >= RG_DECODE_MOST_ROWS || l.partial_count >= RG_DECODE_MOST_ROWS)
        return rg_fail(REGARD_UNSUPPORTED,
                       "o has %" PRIu64 " rows, with %" PRIu64
                       " partial results; a GPU call must have fewer than 2^30 of each",
                       l.rows, l.partial_count);
    RG_TRY(launch(plan, call, &l));
    return rg_guard_mask(plan, call);
}
