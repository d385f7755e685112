/* Lays out a run's workspace, fills the kernels' parameters, and launches. */
#include <inttypes.h>
#include <limits.h>

#include "gpu/decode/decode.h"
#include "gpu/faults.h"
#include "gpu/function/tabulate.h"
#include "gpu/function/words.h"
#include "gpu/mask/guard.h"
#include "gpu/wide/wide.h"
#include "problem/built_mask.h"
#include "problem/error.h"

static rg_decode_layout lay_out(const rg_gpu_plan *plan, const regard_problem *p, bool follows_prefill,
                                rg_arena *arena) {
    rg_decode_layout l = {.follows_prefill = follows_prefill};
    rg_decode_divide(plan, p, follows_prefill ? plan->tiling.decoded : INT_MAX, l.launches);
    for (int i = 0; i < RG_COUNT(l.launches); i++) {
        l.launches[i].division.first_partial = (u32)l.partial_count;
        l.partial_count += l.launches[i].partials;
        l.most_partials = max_int(l.most_partials, l.launches[i].most_partials);
    }
    if (l.partial_count || (!follows_prefill && rg_has_query_lengths(p)))
        l.rows = (uint64_t)((p->cu_seqlens_q ? 1 : p->batch) * p->seq_q * p->heads_q);
    l.partials.count = (u32)l.partial_count;
    l.partials.width = rg_decode_width(plan, p);
    l.partials.o = rg_arena_take(arena, l.partial_count, (size_t)l.partials.width * sizeof(float));
    l.partials.weights = rg_arena_take(arena, l.partial_count, sizeof(Weight));
    if (l.rows) l.partials.rows = rg_arena_take(arena, l.rows, sizeof(RowPartials));
    if (l.rows && p->batch && (p->cu_seqlens_q || p->cu_seqlens_kv))
        l.partials.spoils = rg_arena_take(arena, 1, sizeof(int));
    return l;
}

rg_decode_layout rg_lay_out_decodes(const rg_gpu_plan *plan, const regard_problem *p, rg_arena *arena) {
    return lay_out(plan, p, true, arena);
}

static rg_decode_layout lay_out_call(const rg_gpu_plan *plan, const rg_call *call, rg_arena *arena) {
    *arena = rg_arena_over(call->run.workspace);
    rg_take_function_memory(&plan->function, &call->problem, arena);
    return lay_out(plan, &call->problem, false, arena);
}

size_t rg_decode_workspace_size(const void *plan, const rg_call *call) {
    rg_arena arena;
    lay_out_call(plan, call, &arena);
    return rg_arena_bytes(arena);
}

regard_status rg_check_decodes(const rg_decode_layout *l) {
    if (l->rows < RG_DECODE_MOST_ROWS && l->partial_count < RG_DECODE_MOST_ROWS) return REGARD_OK;
    return rg_fail(REGARD_UNSUPPORTED,
                   "o has %" PRIu64 " rows, with %" PRIu64
                   " partial results; a GPU call must have fewer than 2^30 of each",
                   l->rows, l->partial_count);
}

static u32 sectors_of(int64_t bytes) { return bytes / 32 < UINT32_MAX ? (u32)(bytes / 32) : UINT32_MAX; }

static void count_sectors(DecodeParams *decode, const regard_problem *p) {
    const View *q = &decode->call.q;
    int64_t entries = p->max_pages ? (p->batch - 1) * p->page_table_stride + p->max_pages : 0;
    decode->table_sectors = sectors_of(entries * (int64_t)sizeof(int32_t));
    decode->q_sectors =
        sectors_of((p->batch - 1) * q->batch + (p->seq_q - 1) * q->token + (p->heads_q - 1) * q->head + 2 * p->dim_qk);
}

/* A warp loads half of a step's keys. */
static regard_status describe_boxes(DecodeParams *decode, const regard_problem *p) {
    const Call *c = &decode->call;
    if (!p->page_table || p->page_count == 0 || p->page_size % PAGED_KEYS) return REGARD_OK;
    decode->box_rows = p->page_size % (WIDE_STEP(1) / 2) ? PAGED_KEYS : WIDE_STEP(1) / 2;
    RG_TRY(rg_paged_map(&c->k, decode->pages, c->heads_kv, 2 * c->dim_qk, decode->box_rows, &decode->boxes[0]));
    return rg_paged_map(&c->v, decode->pages, c->heads_kv, 2 * c->dim_v, decode->box_rows, &decode->boxes[1]);
}

regard_status rg_launch_decodes(const rg_gpu_plan *plan, const rg_call *call, const rg_decode_layout *l) {
    const regard_problem *p = &call->problem;
    DecodeParams decode = {.pages = rg_gpu_pages(p),
                           .k_descale = rg_gpu_head_values(p->k_descale),
                           .v_descale = rg_gpu_head_values(p->v_descale),
                           .partials = l->partials};
    rg_gpu_call(call, &decode.call);
    if (p->mask.kind) decode.mask = rg_built_mask(&p->mask);
    if (plan->stages[0].variant.wgmma) RG_TRY(describe_boxes(&decode, p));
    if (p->batch) count_sectors(&decode, p);
    decode.answers_for_lengths = rg_has_lengths(p) && !l->follows_prefill;
    if (rg_has_lengths(p)) RG_TRY(rg_gpu_mailbox(p->device_index, &decode.mailbox));
    if (!l->follows_prefill) RG_TRY(rg_run_tabulate(plan, call, &decode.call));
    bool pdl = l->follows_prefill;
    for (int i = 0; i < RG_COUNT(l->launches); i++) {
        /* Beside a prefill few SMs are free, and most decodes are the second launch's. */
        const rg_decode_launch *launch = &l->launches[l->follows_prefill ? 1 - i : i];
        if (!launch->ctas) continue;
        decode.division = launch->division;
        decode.runs_beside = pdl;
        RG_TRY(rg_launch_for_call(plan, call, launch->stage, launch->ctas, pdl, &decode));
        pdl = true;
        decode.answers_for_lengths = false;
        decode.partials.spoils = NULL;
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
    rg_arena arena;
    rg_decode_layout l = lay_out_call(plan, call, &arena);
    RG_TRY(rg_check_decodes(&l));
    RG_TRY(rg_launch_decodes(plan, call, &l));
    return rg_guard_mask(plan, call);
}
