/* What routing and the choice of a variant may know about a call. Facts describe; they know no engine. */
#ifndef RG_FACTS_H
#define RG_FACTS_H

#include "cuda/sha256.h"
#include "problem/call.h"

typedef enum {
    RG_SOFTCAP = 1 << 0,
    RG_BIAS = 1 << 1,
    RG_ALIBI = 1 << 2,
    RG_SINKS = 1 << 3,
    RG_DROPOUT = 1 << 4,
    RG_PADDED = 1 << 5, /* seqlens on either side */
    RG_PACKED = 1 << 6, /* cu_seqlens on either side */
    RG_PAGED = 1 << 7,
    RG_MASK = 1 << 8,
    RG_SCORE_FUNCTION = 1 << 9,
    RG_BATCH_INVARIANT = 1 << 10, /* these two: forward only */
    RG_MAX_LOGIT = 1 << 11,
    RG_DETERMINISTIC = 1 << 12, /* this and the rest: backward only */
    RG_D_LSE = 1 << 13,
    RG_D_BIAS = 1 << 14,
    RG_D_SINKS = 1 << 15,
    RG_D_ALIBI_SLOPES = 1 << 16
} rg_feature;

/* The worst of q, k, v, o and their gradients. A plan serves its own class and those before it. */
typedef enum {
    RG_ALIGNED, /* dense head dim; the address and every other stride are multiples of 16 bytes, below 2^40 */
    RG_STRIDED  /* anything else */
} rg_layout_class;

enum { RG_MOST_DECODE_QUERIES = 16 };

/* From the longest query length: seq_q, or for a packed q the hint, or without one four times the mean. */
typedef enum {
    RG_DECODE, /* at most 16 queries */
    RG_SHORT,  /* at most 512 */
    RG_LONG
} rg_size_class;

typedef enum {
    RG_FULL,  /* no bound */
    RG_WIDE,  /* one bound, or a window of more than 2048 keys */
    RG_NARROW /* a window of at most 2048 keys */
} rg_band_class;

/* Has no padding, so that two can be compared as bytes. */
typedef struct {
    int32_t pass, device_type, device_index;
    int32_t q_dtype, kv_dtype, o_dtype, bias_dtype;
    int32_t heads_q, heads_kv, dim_qk, dim_v;
    uint32_t features;      /* rg_feature bits */
    uint32_t wanted_arrays; /* as in rg_call */
    int32_t layout_class;
    int32_t allows_tf32; /* REGARD_ALLOW_TF32 is set, and q is f32 on a GPU */
    int32_t sm_margin;   /* 0 on the CPU */

    /* These guide tuning alone: a plan must be right for every value. */
    int32_t size_class, band_class;
    int32_t short_tokens; /* in a large batch of short sequences 16, 32 or 64, whichever first holds them; else 0 */
    int32_t
        may_have_mask; /* on a GPU, its float bias is shaped like a mask, and the call is large enough to find out */

    /* Of a score function on a GPU, where it is compiled; see function/form.h. Otherwise zeros. */
    rg_digest function;
    int32_t is_extreme; /* the call is not modest; a plan for such calls serves the others too */
} rg_facts;

rg_facts rg_call_facts(const rg_call *call);

/* The name of the first tensor that keeps the call from being RG_ALIGNED, or NULL. */
const char *rg_strided_tensor(const rg_call *call);

#endif
