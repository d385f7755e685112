/* Adds a dense bias to a warp's logits, in either layout of quads. */
#ifndef SCORE_BIAS_H
#define SCORE_BIAS_H

#include "score/head.h"

INLINE float bias_value(const char *from, int dtype) {
    if (dtype == DTYPE_F32) return *(const float *)from;
    if (dtype == DTYPE_BOOL) return *(const u8 *)from ? 0 : MINUS_INFINITY;
    return pair_low(*(const u16 *)from);
}

/* Two neighbours in one load. */
INLINE void add_bias_pair(float *two, const char *from, int dtype) {
    if (dtype == DTYPE_F32) {
        u64 pair = *(const u64 *)from;
        two[0] += float_of_bits((u32)pair);
        two[1] += float_of_bits((u32)(pair >> 32));
    } else if (dtype == DTYPE_BOOL) {
        u32 pair = *(const u16 *)from;
        two[0] = pair & 0xff ? two[0] : MINUS_INFINITY;
        two[1] = pair >> 8 ? two[1] : MINUS_INFINITY;
    } else {
        u32 pair = *(const u32 *)from;
        two[0] += pair_low(pair);
        two[1] += pair_high(pair);
    }
}

/* `dtype` is a constant. Nothing outside the sequence is read. */
INLINE void add_bias_of_dtype(float *logits, const View *bias, const ScoreHead *head, ScorePlace at, int dtype) {
    int bytes = dtype == DTYPE_F32 ? 4 : dtype == DTYPE_BOOL ? 1 : 2;
    int rows = at.layout == QUAD_ROWS ? 16 >> at.gqa_shift : at.columns,
        keys = at.layout == QUAD_ROWS ? at.columns : 16;
    const char *corner = view_row(bias, head->sequence, at.query, head->head) + at.key * bias->dim;
    const char *own[2]; /* the first score of each of the thread's rows */
    UNROLL for (int r = 0; r < 2; r++) {
        own[r] = corner + (query_of_score(at, 2 * r) - at.query) * bias->token +
                 (key_of_score(at, 2 * r) - at.key) * bias->dim + head_of_row(at.lane / 4, at.gqa_shift) * bias->head;
    }
    u64 steps = (u64)bias->token | (at.gqa_shift ? (u64)bias->head : 0);
    int dense = bias->dim == bytes && at.query >= 0 && at.query + rows <= head->rows && at.key + keys <= head->keys;

    if (dense && at.layout == QUAD_ROWS && ((u64)corner | steps) % (2 * bytes) == 0) {
        UNROLL for (int i = 0; i < at.columns / 2; i += 2) {
            add_bias_pair(&logits[i], own[i / 2 % 2] + (i64)(i / 4 * 8 * bytes), dtype);
        }
    } else if (dense && at.layout == QUAD_COLUMNS) {
        UNROLL for (int i = 0; i < at.columns / 2; i++) {
            logits[i] += bias_value(own[0] + (i / 4 * 8 + i % 2) * bias->token + (i64)((i & 2) * 4 * bytes), dtype);
        }
    } else {
        UNROLL for (int i = 0; i < at.columns / 2; i++) {
            i64 further = (i / 4 * 8 + i % 2) * (at.layout == QUAD_ROWS ? bias->dim : bias->token);
            if ((u32)query_of_score(at, i) < (u32)head->rows && key_of_score(at, i) < head->keys)
                logits[i] += bias_value(own[i / 2 % 2] + further, dtype);
        }
    }
}

INLINE void add_bias(float *logits, const Call *call, const ScoreHead *head, ScorePlace at) {
    UNROLL for (int i = 0; STAGED_BIAS && i < at.columns / 4; i++) {
        logits[2 * i] += pair_low(at.bias[i]);
        logits[2 * i + 1] += pair_high(at.bias[i]);
    }
    if (STAGED_BIAS) return;
    if (call->bias_dtype == DTYPE_F32)
        add_bias_of_dtype(logits, &call->bias, head, at, DTYPE_F32);
    else if (call->bias_dtype == DTYPE_BOOL)
        add_bias_of_dtype(logits, &call->bias, head, at, DTYPE_BOOL);
    else
        add_bias_of_dtype(logits, &call->bias, head, at, MMA_DTYPE);
}

#endif
