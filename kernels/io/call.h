/* A call as every GPU kernel sees it. The host includes this too. */
#ifndef IO_CALL_H
#define IO_CALL_H

#include "math/band.h"
#include "math/dtypes.h"
#include "math/sequence.h"
#include "score/features.h"

/* Strides count bytes. `data` is NULL if the tensor is absent or empty. */
typedef struct {
    char *data;
    i64 batch, token, head, dim;
} View;

/* One value for each sequence and head. Strides count floats. */
typedef struct {
    const float *data;
    i64 batch, head;
} HeadValues;

typedef struct {
    u64 seed, offset;
    const u64 *more_seed, *more_offset; /* added to them; may be NULL */
    u32 threshold;
    float keep_scale; /* 1 / (1 - p) */
} DropoutSource;

/* A number or an address that a printed score function takes from its run. */
typedef union {
    i64 integer;
    float real;
    char *address;
} FunctionWord;

/* So many of its tables may have their entries loaded ahead of the scores. */
#define ASKED_TABLES 2

typedef struct {
    int batch, heads_q, heads_kv;
    int group; /* query heads for each KV head */
    int dim_qk, dim_v;
    Lengths queries, keys;
    Window window;
    float scale;
    int scores;               /* SCORE_ bits */
    float softcap, cap_scale; /* positive; scale / softcap */
    int bias_dtype;
    DropoutSource dropout;
    HeadValues alibi_slopes;
    const float *sinks;
    View q, k, v, o, lse, bias;
    View d_o, d_lse, dq, dk, dv, d_bias;
    float *d_sinks;
#ifdef FUNCTION_WORDS
    FunctionWord function[FUNCTION_WORDS]; /* the launch puts these in: see src/gpu/function/words.c */
#endif
} Call;

/* The FP8 part of a call. Any pointer may be NULL. */
typedef struct {
    HeadValues q_descale, k_descale, v_descale; /* by KV head */
    const float *out_scale;
    u32 *out_amax; /* a float's bits; 0 when the kernel starts */
    int out_dtype;
} Fp8Call;

/* `token` counts from the start of the token axis: add a packed sequence's start to it. */
INLINE char *view_row(const View *view, int sequence, int token, int head) {
    return view->data + sequence * view->batch + token * view->token + head * view->head;
}

INLINE int kv_head_of(const Call *call, int head) { return (int)((u32)head / (u32)call->group); }

INLINE float head_value(const HeadValues *values, int sequence, int head, float absent) {
    return values->data ? values->data[sequence * values->batch + head * values->head] : absent;
}

#endif
