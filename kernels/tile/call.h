/* A call as every GPU kernel sees it. The host includes this too. */
#ifndef TILE_CALL_H
#define TILE_CALL_H

#include "math/band.h"
#include "math/sequence.h"

/* Strides count bytes. `data` is NULL if the tensor is absent or empty. */
typedef struct {
    char *data;
    i64 batch, token, head, dim;
} View;

/* Strides count floats. */
typedef struct {
    const float *data;
    i64 batch, head;
} HeadValues;

/* The features of tile/scores.h. */
#define SCORE_SOFTCAP 1
#define SCORE_BIAS 2
#define SCORE_ALIBI 4
#define SCORE_DROPOUT 8
#define SCORE_ANY 15

typedef struct {
    u64 seed, offset;
    const u64 *more_seed, *more_offset; /* added to them; may be NULL */
    u32 threshold;
    float keep_scale; /* 1 / (1 - p) */
} DropoutSource;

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
} Call;

/* `token` counts from the start of the token axis: add a packed sequence's start to it. */
INLINE char *view_row(const View *view, int sequence, int token, int head) {
    return view->data + sequence * view->batch + token * view->token + head * view->head;
}

INLINE float head_value(const HeadValues *values, int sequence, int head, float absent) {
    return values->data ? values->data[sequence * values->batch + head * values->head] : absent;
}

#endif
