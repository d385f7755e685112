#include <inttypes.h>

#include "function/check.h"
#include "problem/error.h"
#include "problem/mask.h"
#include "problem/operand.h"
#include "problem/validate.h"

static regard_status check_resources(const regard_resources *run, size_t needed) {
    if (run->reserved) return rg_fail(REGARD_INVALID, "run.reserved is %d; it must be 0", run->reserved);
    if (run->threads < 0) return rg_fail(REGARD_INVALID, "run.threads is %d; it must not be negative", run->threads);
    if (run->workspace_bytes < needed)
        return rg_fail(REGARD_INVALID, "run.workspace_bytes is %zu; this run needs a workspace of at least %zu",
                       run->workspace_bytes, needed);
    if (run->workspace_bytes > (size_t)RG_MAX_SPAN)
        return rg_fail(REGARD_INVALID, "run.workspace_bytes is %zu; it must be at most 2^60", run->workspace_bytes);
    if (needed && !run->workspace)
        return rg_fail(REGARD_INVALID, "run.workspace is NULL; this run needs a workspace of %zu bytes", needed);
    if ((uintptr_t)run->workspace % REGARD_WORKSPACE_ALIGNMENT)
        return rg_fail(REGARD_INVALID, "run.workspace is at %p; it must be aligned to %d bytes", run->workspace,
                       REGARD_WORKSPACE_ALIGNMENT);
    return REGARD_OK;
}

static regard_status check_address(const rg_view *view) {
    if (!view->address)
        return rg_fail(REGARD_INVALID, "%s.data is NULL; only a tensor with no elements may have no address",
                       view->name);
    if (view->address > UINTPTR_MAX - (uintptr_t)view->span)
        return rg_fail(REGARD_INVALID,
                       "%s is at %#" PRIxPTR " and spans %" PRId64 " bytes, which overflows; it must lie within memory",
                       view->name, view->address, view->span);
    return REGARD_OK;
}

/* Checks `last` against the views before it. Two inputs may overlap. */
static regard_status check_apart(const rg_view *last, const rg_view *first) {
    for (const rg_view *other = first; other < last; other++) {
        if (other->address >= last->address + (uintptr_t)last->span ||
            last->address >= other->address + (uintptr_t)other->span || !(last->written || other->written))
            continue;
        rg_overlap overlap = rg_views_overlap(last, other);
        if (overlap != RG_DISJOINT)
            return rg_fail(REGARD_INVALID,
                           "%s at %#" PRIxPTR " %s %s at %#" PRIxPTR
                           "; outputs and the workspace must share no byte with any other argument",
                           last->name, last->address, overlap == RG_OVERLAPPING ? "overlaps" : "may overlap",
                           other->name, other->address);
    }
    return REGARD_OK;
}

static regard_status check_views(const rg_views *views) {
    bool past_inputs = false;
    for (const rg_view *view = views->items; view < views->items + views->count; view++) {
        RG_TRY(check_address(view));
        past_inputs |= view->written;
        if (past_inputs) RG_TRY(check_apart(view, views->items));
    }
    return REGARD_OK;
}

const char *rg_fault_argument(int argument) {
    static const char *const names[FAULT_ARGUMENTS] = {[FAULT_CU_SEQLENS_Q] = "cu_seqlens_q",
                                                       [FAULT_SEQLENS_Q] = "seqlens_q",
                                                       [FAULT_CU_SEQLENS_KV] = "cu_seqlens_kv",
                                                       [FAULT_SEQLENS_KV] = "seqlens_kv",
                                                       [FAULT_PAGE_TABLE] = "page_table",
                                                       [FAULT_MASK_SIZE] = "mask",
                                                       [FAULT_MASK_BITMAPS] = "mask"};
    return names[argument];
}

regard_status rg_refuse_fault(Fault fault) {
    if (fault.argument == FAULT_NONE) return REGARD_OK;
    const char *name = rg_fault_argument(fault.argument);
    FaultPlace at = fault.place;
    if (fault.argument == FAULT_PAGE_TABLE)
        return rg_fail(REGARD_INVALID, "%s[%d, %d] is %d; it must be at least 0 and less than page_count, which is %d",
                       name, at.index, at.slot, fault.value, at.most + 1);
    if (fault.argument == FAULT_MASK_SIZE)
        return rg_fail(REGARD_INVALID, "mask.%s is %d; it must cover sequence %d, which has %d %s",
                       at.slot ? "seq_kv" : "seq_q", at.most, at.index, fault.value, at.slot ? "keys" : "queries");
    if (fault.argument == FAULT_MASK_BITMAPS)
        return rg_fail(
            REGARD_INVALID,
            "the mask has room for %d bitmaps; on a GPU, `bitmaps` must be at least its %d partly visible cells",
            at.most, fault.value);
    bool is_length = fault.argument == FAULT_SEQLENS_Q || fault.argument == FAULT_SEQLENS_KV;
    return rg_fail(
        REGARD_INVALID, "%s[%d] is %d; it must be from %d to %d, %s", name, at.index, fault.value, at.least, at.most,
        is_length ? "the tokens that the sequence has room for" : "since offsets never fall and lie within the tensor");
}

/* Entries past a sequence's length may hold anything. */
static regard_status check_pages(const regard_problem *p) {
    for (int64_t b = 0; b < p->batch; b++) {
        for (int64_t slot = 0; slot * p->page_size < p->seqlens_kv[b]; slot++) {
            int32_t page = p->page_table[b * p->page_table_stride + slot];
            if (page < 0 || page >= p->page_count)
                return rg_refuse_fault((Fault){FAULT_PAGE_TABLE, page, {(int)b, (int)slot, 0, (int)p->page_count - 1}});
        }
    }
    return REGARD_OK;
}

static regard_status check_score_reach(const regard_problem *p, const Lengths *queries, const Lengths *keys) {
    int sizes[INDICES] = {(int)p->batch, (int)p->heads_q, 0, 0};
    for (int b = 0; b < p->batch; b++) {
        sizes[OP_QUERY] = max_int(sizes[OP_QUERY], sequence_span(queries, b).length);
        sizes[OP_KEY] = max_int(sizes[OP_KEY], sequence_span(keys, b).length);
    }
    return rg_check_reach(&p->score, sizes);
}

regard_status rg_check_memory(const regard_resources *run, rg_views *views, size_t workspace_bytes) {
    RG_TRY(check_resources(run, workspace_bytes));
    RG_TRY(rg_add_array(views, "run.workspace", run->workspace, 1, (int64_t)run->workspace_bytes, RG_WRITTEN));
    return check_views(views);
}

regard_status rg_check_run(const rg_call *call, rg_views *views, size_t workspace_bytes) {
    const regard_problem *p = &call->problem;
    RG_TRY(rg_check_memory(&call->run, views, workspace_bytes));
    if (p->device_type != REGARD_CPU) return REGARD_OK;
    Lengths queries = {p->cu_seqlens_q, p->seqlens_q, (int)p->seq_q};
    Lengths keys = {p->cu_seqlens_kv, p->seqlens_kv, (int)p->seq_kv};
    RG_TRY(rg_refuse_fault(first_length_fault(&queries, &keys, (int)p->batch)));
    if (p->mask.kind) RG_TRY(rg_check_mask_is_built(&p->mask));
    if (p->mask.kind) RG_TRY(rg_check_mask_covers(p));
    if (p->score.node_count) RG_TRY(check_score_reach(p, &queries, &keys));
    return p->page_table ? check_pages(p) : REGARD_OK;
}
