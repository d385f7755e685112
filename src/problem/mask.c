#include "problem/mask.h"

#include <inttypes.h>
#include <string.h>

#include "mask/fault.h"
#include "problem/error.h"
#include "problem/integers.h"
#include "problem/validate.h"

#define SAME(a, b) ((int)(a) == (int)(b))
_Static_assert(SAME(MASK_FUNCTION, REGARD_MASK_FUNCTION) && SAME(MASK_DENSE, REGARD_MASK_DENSE) &&
                   SAME(MASK_INTERVALS, REGARD_MASK_INTERVALS) && SAME(MASK_BLOCKS, REGARD_MASK_BLOCKS) &&
                   SAME(MASK_BY_BATCH, REGARD_MASK_BY_BATCH) && SAME(MASK_BY_HEAD, REGARD_MASK_BY_HEAD),
               "the kernels number kinds and flags as the interface does");

enum {
    KNOWN_FLAGS = REGARD_MASK_BY_BATCH | REGARD_MASK_BY_HEAD,
    USUAL_BITMAPS = 1 << 16, /* 64 MiB on both sides together */
    BITMAPS_FOR_A_LINE = 8,  /* documents need about 3 */
    MOST_BITMAPS = 1 << 30
};

static const int64_t MOST_CELLS = (int64_t)1 << 48;

/* A dense source is as large as the worst case already. python/regard/_mask/size.py has the same rule. */
static int64_t default_bitmaps(const regard_mask *mask, int64_t lines, int64_t cells) {
    return mask->kind == REGARD_MASK_DENSE ? cells : rg_max(USUAL_BITMAPS, BITMAPS_FOR_A_LINE * lines);
}

regard_status rg_read_mask_shape(regard_mask *mask) {
    if (mask->kind < REGARD_MASK_FUNCTION || mask->kind > REGARD_MASK_BLOCKS)
        return rg_fail(REGARD_INVALID, "mask.kind is %d; it must be a regard_mask_kind from %d to %d", mask->kind,
                       REGARD_MASK_FUNCTION, REGARD_MASK_BLOCKS);
    if (mask->flags & ~(uint32_t)KNOWN_FLAGS)
        return rg_fail(REGARD_INVALID, "mask.flags is %#x; it must have no bit outside %#x", mask->flags, KNOWN_FLAGS);
    RG_TRY(rg_check_size("mask.batch", mask->batch, 0));
    RG_TRY(rg_check_size("mask.heads", mask->heads, 1));
    RG_TRY(rg_check_size("mask.seq_q", mask->seq_q, 0));
    RG_TRY(rg_check_size("mask.seq_kv", mask->seq_kv, 0));
    if (mask->bitmaps < 0)
        return rg_fail(REGARD_INVALID, "mask.bitmaps is %" PRId64 "; it must not be negative", mask->bitmaps);

    MaskShape shape = rg_mask_shape(mask);
    int64_t planes = plane_count(&shape), rows = divide_up(shape.seq_q, CELL), columns = divide_up(shape.seq_kv, CELL);
    if (planes > MOST_CELLS / (rg_max(rows, 1) * rg_max(columns, 1)))
        return rg_fail(REGARD_INVALID,
                       "the mask has %" PRId64 " patterns of %" PRId64 " by %" PRId64
                       " cells; it must have at most 2^48 cells in all",
                       planes, rows, columns);
    int64_t cells = planes * rows * columns;
    int64_t wanted = mask->bitmaps ? mask->bitmaps : default_bitmaps(mask, planes * rg_max(rows, columns), cells);
    mask->bitmaps = rg_min(rg_min(wanted, cells), MOST_BITMAPS);
    return REGARD_OK;
}

regard_status rg_add_mask_memory(rg_views *views, const regard_mask *mask, int64_t needed, unsigned role) {
    if (mask->bytes < (size_t)needed || mask->bytes > (size_t)RG_MAX_SPAN)
        return rg_fail(REGARD_INVALID, "mask.bytes is %zu; for this mask it must be from %" PRId64 " to 2^60",
                       mask->bytes, needed);
    if ((uintptr_t)mask->data % REGARD_WORKSPACE_ALIGNMENT)
        return rg_fail(REGARD_INVALID, "mask.data is at %p; it must be aligned to %d bytes", mask->data,
                       REGARD_WORKSPACE_ALIGNMENT);
    return rg_add_present_array(views, "mask", (rg_array){mask->data, 1, (int64_t)mask->bytes, 1, 0}, role);
}

/* ---- Against a problem ---- */

static regard_status match_planes(const char *name, const char *index, int64_t own, bool differ, int64_t of_call) {
    if (own == of_call || (own == 1 && !differ)) return REGARD_OK;
    if (own == 1)
        return rg_fail(REGARD_INVALID,
                       "mask.%s is 1 and the mask depends on the %s index; it must be built for the call's, which is "
                       "%" PRId64,
                       name, index, of_call);
    return rg_fail(REGARD_INVALID, "mask.%s is %" PRId64 "; it must be 1 or the call's, which is %" PRId64, name, own,
                   of_call);
}

static regard_status match_tokens(const char *name, int64_t own, int64_t of_call) {
    if (own == of_call) return REGARD_OK;
    return rg_fail(REGARD_INVALID, "mask.%s is %" PRId64 "; it must be the call's, which is %" PRId64, name, own,
                   of_call);
}

regard_status rg_read_problem_mask(regard_problem *problem, rg_views *views) {
    regard_mask *mask = &problem->mask;
    RG_TRY(rg_read_mask_shape(mask));
    RG_TRY(match_planes("batch", "batch", mask->batch, mask->flags & REGARD_MASK_BY_BATCH, problem->batch));
    RG_TRY(match_planes("heads", "head", mask->heads, mask->flags & REGARD_MASK_BY_HEAD, problem->heads_q));
    if (!problem->cu_seqlens_q) RG_TRY(match_tokens("seq_q", mask->seq_q, problem->seq_q));
    if (!problem->cu_seqlens_kv && !problem->page_table) RG_TRY(match_tokens("seq_kv", mask->seq_kv, problem->seq_kv));
    MaskShape shape = rg_mask_shape(mask);
    return rg_add_mask_memory(views, mask, cells_bytes(&shape), RG_REQUIRED);
}

regard_status rg_check_mask_is_built(const regard_mask *mask) {
    const MaskHead *head = mask->data;
    MaskShape shape = rg_mask_shape(mask);
    if (head->seal != MASK_SEAL)
        return rg_fail(REGARD_INVALID, "mask.data holds no mask; it must have been built, by this version of Regard");
    if (memcmp(&head->shape, &shape, sizeof shape) != 0)
        return rg_fail(REGARD_INVALID,
                       "mask.data holds a mask of kind %d, flags %d, sizes [%d, %d, %d, %d] and %d bitmaps; the other "
                       "fields must be those of its build",
                       head->shape.kind, head->shape.flags, head->shape.batch, head->shape.heads, head->shape.seq_q,
                       head->shape.seq_kv, head->shape.slots);
    if ((size_t)head->bytes > mask->bytes)
        return rg_fail(REGARD_INVALID, "mask.bytes is %zu; this mask was built in %lld", mask->bytes, head->bytes);
    return REGARD_OK;
}

regard_status rg_check_mask_covers(const regard_problem *problem) {
    Lengths queries = {problem->cu_seqlens_q, problem->seqlens_q, (int)problem->seq_q};
    Lengths keys = {problem->cu_seqlens_kv, problem->seqlens_kv, (int)problem->seq_kv};
    MaskShape shape = rg_mask_shape(&problem->mask);
    for (int b = 0; !rg_mask_covers_any_lengths(problem) && b < problem->batch; b++)
        RG_TRY(rg_refuse_fault(mask_size_fault(&shape, &queries, &keys, b)));
    return REGARD_OK;
}
