#include "problem/append.h"

#include <inttypes.h>

#include "problem/byte_view.h"
#include "problem/dtype.h"
#include "problem/engine.h"
#include "problem/error.h"
#include "problem/integers.h"
#include "problem/sized.h"
#include "problem/validate.h"

enum { KNOWN_FLAGS = 2 * REGARD_ROTARY_Q_AT_START - 1, MOST_ROWS = 1 << 30 };

static regard_status read_sizes(const regard_append_args *a) {
    RG_TRY(rg_check_size("batch", a->batch, 0));
    RG_TRY(rg_check_size("tokens", a->tokens, 0));
    RG_TRY(rg_check_size("heads_kv", a->heads_kv, 1));
    RG_TRY(rg_check_size("dim_qk", a->dim_qk, 1));
    RG_TRY(rg_check_size("dim_v", a->dim_v, 1));
    RG_TRY(rg_check_size("pairs", a->pairs, 0));
    RG_TRY(rg_check_size("positions", a->positions, 0));
    RG_TRY(rg_check_size("seq_q", a->seq_q, 0));
    RG_TRY(rg_check_size("heads_q", a->heads_q, a->seq_q > 0));
    if (2 * a->pairs > a->dim_qk)
        return rg_fail(REGARD_INVALID, "pairs is %" PRId64 "; it must be at most half of dim_qk, which is %" PRId64,
                       a->pairs, a->dim_qk);
    if (a->heads_q && !a->pairs) return rg_fail(REGARD_INVALID, "pairs is 0; heads_q and seq_q must then be 0 too");
    if (a->flags & ~(uint32_t)KNOWN_FLAGS)
        return rg_fail(REGARD_INVALID, "flags is %#x; it must hold only regard_append_flags", a->flags);
    return a->reserved ? rg_fail(REGARD_INVALID, "reserved is %d; it must be 0", a->reserved) : REGARD_OK;
}

static regard_status read_pages(regard_append_args *a) {
    RG_TRY(rg_check_size("page_count", a->page_count, 0));
    RG_TRY(rg_check_size("page_size", a->page_size, a->page_table != NULL));
    RG_TRY(rg_check_size("max_pages", a->max_pages, 0));
    RG_TRY(rg_check_size("max_pages * page_size", a->max_pages * a->page_size, 0));
    if (a->page_table_stride < 0)
        return rg_fail(REGARD_INVALID, "page_table_stride is %" PRId64 "; it must not be negative",
                       a->page_table_stride);
    if (a->page_table_stride == 0) a->page_table_stride = a->max_pages;
    if (a->page_table) return REGARD_OK;
    if (a->max_pages) return rg_fail(REGARD_INVALID, "page_table is NULL; max_pages must then be 0");
    if (a->page_count >= a->batch) return REGARD_OK;
    return rg_fail(REGARD_INVALID, "page_count is %" PRId64 "; without page_table it must be at least batch, %" PRId64,
                   a->page_count, a->batch);
}

static regard_status add_inputs(rg_views *views, regard_append_args *a) {
    uint32_t reals = RG_HALF_DTYPES | RG_DTYPE_BIT(REGARD_F32);
    if (a->device_type == REGARD_CPU) reals |= RG_DTYPE_BIT(REGARD_F64);
    RG_TRY(rg_add_tensor(views, "k", &a->k, (rg_shape){{a->batch, a->tokens, a->heads_kv, a->dim_qk}},
                         a->pairs ? reals : reals | RG_FP8_DTYPES, RG_HAS_HEAD_DIM));
    RG_TRY(rg_add_tensor(views, "v", &a->v, (rg_shape){{a->batch, a->tokens, a->heads_kv, a->dim_v}},
                         reals | RG_FP8_DTYPES, RG_HAS_HEAD_DIM));
    RG_TRY(rg_add_tensor(views, "q", &a->q, (rg_shape){{a->batch, a->seq_q, a->heads_q, a->dim_qk}}, reals,
                         a->heads_q ? RG_REQUIRED : RG_OPTIONAL));
    rg_shape angles = {{1, a->positions, 1, a->pairs}};
    RG_TRY(rg_add_tensor(views, "cos", &a->cos, angles, reals, a->pairs ? RG_REQUIRED : RG_OPTIONAL));
    RG_TRY(rg_add_tensor(views, "sin", &a->sin, angles, reals, a->pairs ? RG_REQUIRED : RG_OPTIONAL));
    rg_array table = {a->page_table, sizeof(int32_t), a->max_pages, a->batch, a->page_table_stride};
    RG_TRY(rg_add_present_array(views, "page_table", table, 0));
    RG_TRY(rg_add_array(views, "first_positions", a->first_positions, sizeof(int32_t), a->batch, 0));
    return rg_add_present_array(views, "seqlens_kv", (rg_array){a->seqlens_kv, sizeof(int32_t), a->batch, 1, 0}, 0);
}

/* Each cache is held against all other arguments but the other cache. */
static regard_status check_memory(regard_append_args *a) {
    rg_views views;
    views.count = 0;
    RG_TRY(add_inputs(&views, a));
    rg_array lengths = {a->new_seqlens_kv, sizeof(int32_t), a->batch, 1, 0};
    RG_TRY(rg_add_present_array(&views, "new_seqlens_kv", lengths, RG_WRITTEN));
    RG_TRY(rg_add_tensor(&views, "rotated_q", &a->rotated_q, (rg_shape){{a->batch, a->seq_q, a->heads_q, a->dim_qk}},
                         RG_DTYPE_BIT(a->q.dtype), a->heads_q ? RG_WRITTEN : RG_WRITTEN | RG_OPTIONAL));
    for (int of_keys = 1, others = views.count; of_keys >= 0; of_keys--, views.count = others) {
        rg_shape shape = {{a->page_count, a->page_size, a->heads_kv, of_keys ? a->dim_qk : a->dim_v}};
        RG_TRY(rg_add_tensor(&views, of_keys ? "k_cache" : "v_cache", of_keys ? &a->k_cache : &a->v_cache, shape,
                             RG_DTYPE_BIT(of_keys ? a->k.dtype : a->v.dtype), RG_WRITTEN | RG_HAS_HEAD_DIM));
        RG_TRY(rg_check_memory(&a->run, &views, 0));
    }
    return REGARD_OK;
}

static AppendPart part_of(const regard_tensor *from, const regard_tensor *to, int64_t tokens, int64_t heads,
                          int64_t dim, int64_t pairs) {
    return (AppendPart){rg_byte_view(from), rg_byte_view(to), from->dtype, rg_dtype_bytes(from->dtype),
                        (int)tokens,        (int)heads,       (int)dim,    (int)pairs};
}

regard_status rg_read_append(const regard_append_args *given, regard_append_args *a, AppendParams *params) {
    RG_TRY(rg_read_sized("args", given, RG_SIZE_THROUGH(regard_append_args, reserved), sizeof *a, a));
    RG_TRY(rg_read_device(a->device_type, &a->device_index));
    RG_TRY(read_sizes(a));
    RG_TRY(read_pages(a));
    RG_TRY(check_memory(a));
    int64_t sequence_rows = 1 + a->seq_q * a->heads_q + 2 * a->tokens * a->heads_kv;
    if (a->batch && sequence_rows > (MOST_ROWS - 1) / a->batch)
        return rg_fail(REGARD_UNSUPPORTED,
                       "batch is %" PRId64 " with %" PRId64
                       " rows of q, k and v each; an append must have fewer than 2^30",
                       a->batch, sequence_rows - 1);

    bool q_advances = !(a->flags & REGARD_ROTARY_Q_AT_START);
    int64_t turned = rg_max(a->tokens, q_advances ? a->seq_q : a->seq_q > 0);
    *params = (AppendParams){.parts = {part_of(&a->q, &a->rotated_q, a->seq_q, a->heads_q, a->dim_qk, a->pairs),
                                       part_of(&a->k, &a->k_cache, a->tokens, a->heads_kv, a->dim_qk, a->pairs),
                                       part_of(&a->v, &a->v_cache, a->tokens, a->heads_kv, a->dim_v, 0)},
                             .pages = {a->page_table, a->page_table_stride, (int)a->page_count},
                             .capacity = (int)(a->page_table ? a->max_pages * a->page_size : a->page_size),
                             .lengths = a->seqlens_kv,
                             .first_positions = a->first_positions,
                             .new_lengths = a->new_seqlens_kv,
                             .cos = {rg_byte_view(&a->cos), a->cos.dtype},
                             .sin = {rg_byte_view(&a->sin), a->sin.dtype},
                             .last_first_position = (int)(a->positions - turned),
                             .is_interleaved = (a->flags & REGARD_ROTARY_INTERLEAVED) != 0,
                             .q_advances = q_advances,
                             .rows = (u32)(a->batch * sequence_rows),
                             .sequence_rows = (u32)sequence_rows};
    if (a->page_table) params->pages.size = divisor_of((int)a->page_size);
    return REGARD_OK;
}
