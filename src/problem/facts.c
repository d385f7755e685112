#include "problem/facts.h"

#include "function/form.h"
#include "math/band.h"
#include "problem/dtype.h"
#include "problem/integers.h"

enum { MOST_SHORT_QUERIES = 512, MOST_NARROW_KEYS = 2048 };
enum { LEAST_SHORT_TOKENS = 16, MOST_SHORT_TOKENS = 64, LARGE_BATCH_HEADS = 128, LARGE_DECODE_HEADS = 1024 };

static uint32_t when(bool condition, rg_feature feature) { return condition ? (uint32_t)feature : 0; }

static uint32_t features_of(const rg_call *call) {
    const regard_problem *p = &call->problem;
    uint32_t features = when(p->softcap != 0, RG_SOFTCAP) | when(p->bias.dtype, RG_BIAS) |
                        when(p->alibi_slopes.data, RG_ALIBI) | when(p->sinks, RG_SINKS) |
                        when(p->dropout_p > 0, RG_DROPOUT) | when(p->seqlens_q || p->seqlens_kv, RG_PADDED) |
                        when(p->cu_seqlens_q || p->cu_seqlens_kv, RG_PACKED) | when(p->page_table, RG_PAGED) |
                        when(p->mask.kind, RG_MASK) | when(p->score.node_count, RG_SCORE_FUNCTION);
    if (call->pass == RG_FORWARD)
        return features | when(p->flags & REGARD_BATCH_INVARIANT, RG_BATCH_INVARIANT) |
               when(call->max_logit.dtype, RG_MAX_LOGIT);
    return features | when(p->flags & REGARD_DETERMINISTIC, RG_DETERMINISTIC) | when(call->d_lse.dtype, RG_D_LSE) |
           when(call->d_bias.dtype, RG_D_BIAS) | when(call->d_sinks, RG_D_SINKS) |
           when(call->d_alibi_slopes, RG_D_ALIBI_SLOPES);
}

static bool is_strided(const regard_tensor *tensor) {
    if (!tensor->dtype) return false;
    /* Element sizes are powers of two, so scaling the strides' union scales each of them. */
    uint64_t strides = (uint64_t)(tensor->batch_stride | tensor->token_stride | tensor->head_stride) *
                       (uint64_t)rg_dtype_bytes(tensor->dtype);
    return tensor->dim_stride != 1 || (strides | (uintptr_t)tensor->data) % 16 || strides >> 40;
}

const char *rg_strided_tensor(const rg_call *call) {
    if (is_strided(&call->problem.q)) return "q";
    if (is_strided(&call->problem.k)) return "k";
    if (is_strided(&call->problem.v)) return "v";
    if (is_strided(&call->o)) return "o";
    if (is_strided(&call->d_o)) return "d_o";
    if (is_strided(&call->dq)) return "dq";
    if (is_strided(&call->dk)) return "dk";
    return is_strided(&call->dv) ? "dv" : NULL;
}

/* Thousands of unused offsets make a batch look like one of tiny sequences. Its keys tell it from a decode. */
static bool has_few_keys(const regard_problem *p) {
    return p->cu_seqlens_kv && p->seq_kv < RG_MOST_DECODE_QUERIES * p->seq_q;
}

static rg_size_class size_class_of(const regard_problem *p) {
    int64_t longest = p->seq_q;
    if (p->cu_seqlens_q && p->max_seqlen_q) {
        longest = p->max_seqlen_q;
    } else if (p->cu_seqlens_q && p->batch > 4) {
        int64_t guess = (4 * p->seq_q + p->batch - 1) / p->batch;
        if (guess > RG_MOST_DECODE_QUERIES || !has_few_keys(p)) longest = guess;
    }
    if (longest <= RG_MOST_DECODE_QUERIES) return RG_DECODE;
    return longest <= MOST_SHORT_QUERIES ? RG_SHORT : RG_LONG;
}

static rg_band_class band_class_of(const regard_problem *p) {
    if (p->window_left == BAND_UNBOUNDED && p->window_right == BAND_UNBOUNDED) return RG_FULL;
    return p->window_left + p->window_right + 1 <= MOST_NARROW_KEYS ? RG_NARROW : RG_WIDE;
}

/* A few queries over many more keys are a decode, whose cache will grow. Only a far larger batch of those counts. */
static int32_t short_tokens_of(const regard_problem *p) {
    int64_t longest = p->seq_q > p->seq_kv ? p->seq_q : p->seq_kv;
    int64_t least_heads = 4 * p->seq_q < longest ? LARGE_DECODE_HEADS : LARGE_BATCH_HEADS;
    if (longest > MOST_SHORT_TOKENS || p->batch * p->heads_q < least_heads) return 0;
    int32_t tokens = LEAST_SHORT_TOKENS;
    while (tokens < longest) tokens *= 2;
    return tokens;
}

/* A mask is shared by the heads or by the queries, which also makes it cheap to read; a learned bias seldom is. Finding
 * out takes a few more launches, which the call must dwarf. So it needs about 100 us of an H100, where few queries cost
 * a whole tile, and fp32 several times as much as 16 bits. */
static bool may_have_mask(const regard_problem *p) {
    enum { LEAST_SHARING_HEADS = 4, TILE_ROWS = 128, F32_COST = 4 };
    const double least_products = 0x1p34;
    if (p->device_type != REGARD_CUDA || !p->bias.dtype || p->bias.dtype == REGARD_BOOL) return false;
    bool is_shared = !p->bias.head_stride && p->heads_q >= LEAST_SHARING_HEADS;
    double rows = (double)p->batch * (double)rg_max(p->heads_q * p->seq_q, p->heads_kv * TILE_ROWS);
    double products = rows * (double)p->seq_kv * (double)(p->dim_qk + p->dim_v);
    return (is_shared || !p->bias.token_stride) &&
           products * (p->q.dtype == REGARD_F32 ? F32_COST : 1) >= least_products;
}

rg_facts rg_call_facts(const rg_call *call) {
    const regard_problem *p = &call->problem;
    bool compiles = p->score.node_count && p->device_type == REGARD_CUDA;
    return (rg_facts){.pass = (int32_t)call->pass,
                      .device_type = p->device_type,
                      .device_index = p->device_index,
                      .q_dtype = p->q.dtype,
                      .kv_dtype = p->k.dtype,
                      .o_dtype = call->o.dtype,
                      .bias_dtype = p->bias.dtype,
                      .heads_q = (int32_t)p->heads_q,
                      .heads_kv = (int32_t)p->heads_kv,
                      .dim_qk = (int32_t)p->dim_qk,
                      .dim_v = (int32_t)p->dim_v,
                      .features = features_of(call),
                      .wanted_arrays = call->wanted_arrays,
                      .layout_class = rg_strided_tensor(call) ? RG_STRIDED : RG_ALIGNED,
                      .allows_tf32 =
                          p->flags & REGARD_ALLOW_TF32 && p->q.dtype == REGARD_F32 && p->device_type == REGARD_CUDA,
                      .sm_margin = (int32_t)p->sm_margin,
                      .size_class = (int32_t)size_class_of(p),
                      .band_class = (int32_t)band_class_of(p),
                      .short_tokens = short_tokens_of(p),
                      .may_have_mask = may_have_mask(p),
                      .function = compiles ? rg_digest_function(&p->score) : (rg_digest){{0}},
                      .is_extreme = compiles && !rg_is_modest(p)};
}
