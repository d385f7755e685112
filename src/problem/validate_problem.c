#include <float.h>
#include <inttypes.h>

#include "function/check.h"
#include "math/band.h"
#include "problem/dtype.h"
#include "problem/engine.h"
#include "problem/error.h"
#include "problem/mask.h"
#include "problem/operand.h"
#include "problem/sized.h"
#include "problem/validate.h"

enum { KNOWN_FLAGS = 2 * REGARD_ALLOW_TF32 - 1 };

regard_status rg_check_size(const char *name, int64_t size, int least) {
    if (size >= least && size <= REGARD_MAX_SIZE) return REGARD_OK;
    return rg_fail(REGARD_INVALID, "%s is %" PRId64 "; it must be from %d to 2^29", name, size, least);
}

regard_status rg_read_device(int32_t type, int32_t *index) {
    if (type != REGARD_CPU && type != REGARD_CUDA)
        return rg_fail(REGARD_INVALID, "device_type is %d; it must be REGARD_CPU or REGARD_CUDA", type);
    if (type == REGARD_CPU) *index = 0;
    return *index < 0 ? rg_fail(REGARD_INVALID, "device_index is %d; it must not be negative", *index) : REGARD_OK;
}

static regard_status read_device(regard_problem *p) {
    RG_TRY(rg_read_device(p->device_type, &p->device_index));
    if (p->target < 0 || (p->target && p->device_type == REGARD_CPU))
        return rg_fail(REGARD_INVALID, "target is %d; it must be 0, or with REGARD_CUDA a compute capability",
                       p->target);
    RG_TRY(rg_check_size("sm_margin", p->sm_margin, 0));
    if (p->device_type == REGARD_CPU) p->sm_margin = 0;
    return REGARD_OK;
}

static regard_status read_sizes(regard_problem *p) {
    if (p->heads_kv == 0) p->heads_kv = p->heads_q;
    if (p->dim_v == 0) p->dim_v = p->dim_qk;
    RG_TRY(rg_check_size("batch", p->batch, 0));
    RG_TRY(rg_check_size("seq_q", p->seq_q, 0));
    RG_TRY(rg_check_size("seq_kv", p->seq_kv, 0));
    RG_TRY(rg_check_size("heads_q", p->heads_q, 1));
    RG_TRY(rg_check_size("heads_kv", p->heads_kv, 1));
    RG_TRY(rg_check_size("dim_qk", p->dim_qk, 1));
    RG_TRY(rg_check_size("dim_v", p->dim_v, 1));
    if ((uint32_t)p->heads_q % (uint32_t)p->heads_kv)
        return rg_fail(REGARD_INVALID, "heads_q is %" PRId64 "; it must be a multiple of heads_kv, which is %" PRId64,
                       p->heads_q, p->heads_kv);
    return REGARD_OK;
}

static regard_status read_pages(regard_problem *p) {
    if (!p->page_table) {
        /* An empty table may have no address, and then there are no keys. */
        bool empty_table = p->seq_kv == 0 && (p->batch == 0 || p->max_pages == 0);
        if (!empty_table && (p->max_pages | p->page_count | p->page_size))
            return rg_fail(REGARD_INVALID, "page_table is NULL; max_pages, page_count and page_size must then be 0");
        p->page_table_stride = p->max_pages = p->page_count = p->page_size = 0;
        return REGARD_OK;
    }
    if (p->cu_seqlens_kv)
        return rg_fail(REGARD_INVALID, "cu_seqlens_kv is given with page_table; k and v must be packed or paged");
    if (!p->seqlens_kv && p->batch)
        return rg_fail(REGARD_INVALID, "seqlens_kv is NULL; a call with page_table needs it");
    if (p->seq_kv) return rg_fail(REGARD_INVALID, "seq_kv is %" PRId64 "; with page_table it must be 0", p->seq_kv);
    RG_TRY(rg_check_size("page_size", p->page_size, 1));
    RG_TRY(rg_check_size("page_count", p->page_count, 0));
    RG_TRY(rg_check_size("max_pages", p->max_pages, 0));
    RG_TRY(rg_check_size("max_pages * page_size", p->max_pages * p->page_size, 0));
    if (p->page_table_stride < 0)
        return rg_fail(REGARD_INVALID, "page_table_stride is %" PRId64 "; it must not be negative",
                       p->page_table_stride);
    if (p->page_table_stride == 0) p->page_table_stride = p->max_pages;
    if (p->page_count == 0) p->max_pages = 0; /* a kernel has no page to clamp an id to */
    p->seq_kv = p->max_pages * p->page_size;
    return REGARD_OK;
}

/* Strides of 0 let a huge tensor lie in little memory, but its result or its gradient would not. */
regard_status rg_check_elements(const char *name, rg_shape shape) {
    int64_t elements;
    if (!__builtin_mul_overflow(shape.sizes[0] * shape.sizes[1], shape.sizes[2] * shape.sizes[3], &elements) &&
        elements <= RG_MAX_SPAN / 16)
        return REGARD_OK;
    return rg_fail(REGARD_INVALID,
                   "%s has sizes [%" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64
                   "], whose product overflows; a tensor must have at most 2^56 elements",
                   name, shape.sizes[0], shape.sizes[1], shape.sizes[2], shape.sizes[3]);
}

static regard_status read_hint(const char *name, int64_t *hint, int64_t tokens) {
    if (*hint < 0) return rg_fail(REGARD_INVALID, "%s is %" PRId64 "; it must not be negative", name, *hint);
    if (*hint > tokens) *hint = tokens;
    return REGARD_OK;
}

static regard_status read_bound(const char *name, int64_t *bound, const char *flag, bool is_set) {
    if (!is_set && *bound)
        return rg_fail(REGARD_INVALID, "%s is %" PRId64 "; it must be 0 unless flags has %s", name, *bound, flag);
    if (*bound < 0) return rg_fail(REGARD_INVALID, "%s is %" PRId64 "; it must not be negative", name, *bound);
    if (!is_set || *bound > BAND_UNBOUNDED) *bound = BAND_UNBOUNDED;
    return REGARD_OK;
}

regard_status rg_read_window(regard_problem *p) {
    RG_TRY(read_bound("window_left", &p->window_left, "REGARD_HAS_WINDOW_LEFT", p->flags & REGARD_HAS_WINDOW_LEFT));
    RG_TRY(read_bound("window_right", &p->window_right, "REGARD_HAS_WINDOW_RIGHT",
                      p->flags & (REGARD_HAS_WINDOW_RIGHT | REGARD_CAUSAL)));
    if (p->flags & REGARD_CAUSAL) p->window_right = 0;
    return REGARD_OK;
}

/* Each test is written so that a NaN fails it. Engines hold these numbers in fp32. */
static regard_status read_numbers(regard_problem *p) {
    if (!(p->flags & REGARD_HAS_SCALE)) {
        if (p->scale != 0)
            return rg_fail(REGARD_INVALID, "scale is %g; it must be 0 unless flags has REGARD_HAS_SCALE", p->scale);
        p->scale = 1 / sqrt((double)p->dim_qk);
    }
    if (!(fabs(p->scale) <= 0x1p127)) /* it is multiplied by log2(e) */
        return rg_fail(REGARD_INVALID, "scale is %g; it must be finite, and at most 2^127 in size", p->scale);
    if (p->softcap != 0 && !(p->softcap >= FLT_MIN && p->softcap <= FLT_MAX))
        return rg_fail(REGARD_INVALID, "softcap is %g; it must be 0, or positive and finite in fp32", p->softcap);
    if (!(p->dropout_p >= 0 && p->dropout_p < 1))
        return rg_fail(REGARD_INVALID, "dropout_p is %g; it must be at least 0 and less than 1", p->dropout_p);
    return REGARD_OK;
}

static regard_status read_inputs(regard_problem *p, rg_views *views) {
    const uint32_t wide = RG_DTYPE_BIT(REGARD_F32) | RG_DTYPE_BIT(REGARD_F64);
    int64_t dim = p->dim_qk > p->dim_v ? p->dim_qk : p->dim_v;
    RG_TRY(rg_check_elements(dim == p->dim_qk ? "q" : "o", rg_query_shape(p, dim)));
    RG_TRY(rg_check_elements(dim == p->dim_qk ? "k" : "v", rg_key_shape(p, dim)));

    RG_TRY(rg_add_tensor(views, "q", &p->q, rg_query_shape(p, p->dim_qk), wide | RG_HALF_DTYPES | RG_FP8_DTYPES,
                         RG_HAS_HEAD_DIM));
    uint32_t like_q = RG_DTYPE_BIT(p->q.dtype);
    RG_TRY(rg_add_tensor(views, "k", &p->k, rg_key_shape(p, p->dim_qk), like_q & wide ? like_q : like_q | RG_FP8_DTYPES,
                         RG_HAS_HEAD_DIM));
    RG_TRY(rg_add_tensor(views, "v", &p->v, rg_key_shape(p, p->dim_v), RG_DTYPE_BIT(p->k.dtype), RG_HAS_HEAD_DIM));

    if (p->bias.dtype && (p->cu_seqlens_q || p->cu_seqlens_kv))
        return rg_fail(REGARD_UNSUPPORTED, "bias is given with %s; no engine takes a bias with packed inputs",
                       p->cu_seqlens_q ? "cu_seqlens_q" : "cu_seqlens_kv");
    if (rg_is_fp8(p->bias.dtype) && p->bias.dtype == p->q.dtype)
        return rg_fail(REGARD_UNSUPPORTED, "bias.dtype is %s; no engine takes an FP8 bias, so give it as f32",
                       rg_dtype_name(p->bias.dtype));
    return rg_add_tensor(views, "bias", &p->bias, rg_bias_shape(p),
                         (like_q & ~(uint32_t)RG_FP8_DTYPES) | RG_DTYPE_BIT(REGARD_F32) | RG_DTYPE_BIT(REGARD_BOOL),
                         RG_OPTIONAL);
}

static regard_status read_descale(const regard_problem *p, rg_views *views, const char *name,
                                  regard_head_values *descale, int dtype) {
    if (descale->data && !rg_is_fp8(dtype))
        return rg_fail(REGARD_INVALID, "%s is given for a tensor of %s; only an FP8 tensor has a descale", name,
                       rg_dtype_name(dtype));
    return rg_add_head_values(views, name, descale, p->batch, p->heads_kv);
}

static regard_status read_arrays(regard_problem *p, rg_views *views) {
    RG_TRY(rg_add_head_values(views, "alibi_slopes", &p->alibi_slopes, p->batch, p->heads_q));
    RG_TRY(read_descale(p, views, "q_descale", &p->q_descale, p->q.dtype));
    RG_TRY(read_descale(p, views, "k_descale", &p->k_descale, p->k.dtype));
    RG_TRY(read_descale(p, views, "v_descale", &p->v_descale, p->v.dtype));
    RG_TRY(rg_add_array(views, "sinks", p->sinks, sizeof(float), p->heads_q, 0));
    RG_TRY(rg_add_array(views, "dropout_seed_device", p->dropout_seed_device, sizeof(uint64_t), 1, 0));
    RG_TRY(rg_add_array(views, "dropout_offset_device", p->dropout_offset_device, sizeof(uint64_t), 1, 0));
    RG_TRY(rg_add_array(views, "cu_seqlens_q", p->cu_seqlens_q, sizeof(int32_t), p->batch + 1, 0));
    RG_TRY(rg_add_array(views, "cu_seqlens_kv", p->cu_seqlens_kv, sizeof(int32_t), p->batch + 1, 0));
    RG_TRY(rg_add_array(views, "seqlens_q", p->seqlens_q, sizeof(int32_t), p->batch, 0));
    RG_TRY(rg_add_array(views, "seqlens_kv", p->seqlens_kv, sizeof(int32_t), p->batch, 0));
    if (!p->page_table) return REGARD_OK;
    rg_array table = {p->page_table, sizeof(int32_t), p->max_pages, p->batch, p->page_table_stride};
    return rg_add_present_array(views, "page_table", table, 0);
}

static bool has_score(const regard_function *score) {
    return score->nodes || (score->node_count | score->scalar_count | score->array_count | score->reserved);
}

regard_status rg_read_problem(const regard_problem *given, regard_problem *problem, rg_views *views) {
    RG_TRY(rg_read_sized("problem", given, RG_SIZE_THROUGH(regard_problem, v_descale), sizeof *problem, problem));
    problem->size = sizeof *problem;
    views->count = 0;
    if (problem->flags & ~(uint32_t)KNOWN_FLAGS)
        return rg_fail(REGARD_INVALID, "flags is %#x; it must have no bit outside %#x", problem->flags, KNOWN_FLAGS);
    RG_TRY(read_device(problem));
    RG_TRY(read_sizes(problem));
    RG_TRY(read_pages(problem));
    RG_TRY(read_hint("max_seqlen_q", &problem->max_seqlen_q, problem->seq_q));
    RG_TRY(read_hint("max_seqlen_kv", &problem->max_seqlen_kv, problem->seq_kv));
    RG_TRY(rg_read_window(problem));
    RG_TRY(read_numbers(problem));
    RG_TRY(read_inputs(problem, views));
    if (problem->mask.kind || problem->mask.data) RG_TRY(rg_read_problem_mask(problem, views));
    if (has_score(&problem->score)) RG_TRY(rg_check_score(problem, views));
    return read_arrays(problem, views);
}
