/* A validated call: what an engine runs. */
#ifndef RG_CALL_H
#define RG_CALL_H

#include "regard.h"

typedef enum { RG_FORWARD = 0, RG_BACKWARD = 1 } rg_pass;

/* The caller's structs with every default resolved, so that an engine tests no flag but REGARD_TOP_LEFT:
 *
 *   - heads_kv, dim_v, scale and page_table_stride hold their real values;
 *   - window_left and window_right lie in [0, BAND_UNBOUNDED], and causal has become window_right = 0;
 *   - paged, seq_kv is max_pages * page_size;
 *   - an axis of size 1, and an axis that a tensor lacks, has stride 0, except that a head dim of 1 has stride 1;
 *   - max_seqlen_q and max_seqlen_kv are at most seq_q and seq_kv;
 *   - a tensor with no elements has a NULL `data`, and the strides of one whose sizes are all 1;
 *   - d_bias has one element along each axis of stride 0, even if the problem is empty along it, and none if its
 *     `data` is NULL;
 *   - mask.bitmaps holds its real value;
 *   - an absent tensor is all zeros. */
typedef struct {
    rg_pass pass;
    regard_problem problem;
    regard_resources run;
    regard_tensor o, lse;
    const float *out_scale; /* forward */
    float *out_amax;
    regard_tensor max_logit;
    regard_tensor d_o, d_lse, dq, dk, dv, d_bias; /* backward */
    float *d_sinks, *d_alibi_slopes;
    void *const *d_arrays;
    uint32_t wanted_arrays;    /* a bit for each of d_arrays that is not NULL */
    const uint32_t *condition; /* with RG_CONDITIONAL */
} rg_call;

/* A flag that only a GPU path sets, in a call without lengths that it hands to another. That run then lists its work as
 * if it had lengths, and does none if `condition`, on the device, holds 0. */
#define RG_CONDITIONAL (1u << 31)

/* FP8 inputs can be scaled past what any output holds. Conversion to FP8 saturates by itself, and bf16 has fp32's
 * range. */
static inline int rg_saturates_f16(const rg_call *call) {
    return call->o.dtype == REGARD_F16 && call->problem.q.dtype != REGARD_F16;
}

#endif
