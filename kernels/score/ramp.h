/* A shortcut past the hook, for logits that are the scaled score plus a term that is linear on each side of a diagonal.
 *
 * Where a warp's scores all lie on one side, the term joins the exponent's own offset, at one operation for each score.
 * That rounds in other steps than make_logits does, so large logits must take the hook. */
#ifndef SCORE_RAMP_H
#define SCORE_RAMP_H

#include "score/hook.h"

#define HAS_RAMP (!IN_IS_FP8 && !KV_DTYPE && (SCORES == SCORE_ALIBI || SCORES == (SCORE_FUNCTION | SCORE_FUNCTION_RAMP)))

/* Times log2(e), the logit of a thread's score in row r is score * scale + first[r] + incline * column. The column
 * counts from the thread's first. */
typedef struct {
    float scale, incline, first[2];
} Ramp;

/* For scores that the hook has made logits. */
INLINE Ramp flat_ramp(void) {
    Ramp flat = {LOG2_E, 0, {0, 0}};
    return flat;
}

/* The term's query is the row plus this. */
INLINE int ramp_diagonal(const Call *call, const ScoreHead *head) {
    return SCORES & SCORE_FUNCTION ? 0 : window_diagonal(call->window, head->rows, head->keys);
}

/* The term one key to the left of the diagonal, or to its right. */
INLINE float term_beside_diagonal(const Call *call, const ScoreHead *head, int is_left) {
    (void)call, (void)is_left;
#if SCORES & SCORE_FUNCTION
    float slope;
    Pair beside = {head->sequence, head->head, is_left, !is_left, 0, 0, 0};
    return function_value(call, beside, 0, &slope);
#else
    return -head->value;
#endif
}

/* Returns whether the warp's scores lie on one side of the diagonal. Only then does the ramp hold. */
INLINE int find_ramp(Ramp *ramp, const Call *call, const ScoreHead *head, ScorePlace at) {
    int is_transposed = at.layout == QUAD_COLUMNS, diagonal = ramp_diagonal(call, head);
    int queries = is_transposed ? at.columns : 16, keys = is_transposed ? 16 : at.columns;
    int is_left = at.key + keys - 1 <= at.query + diagonal, is_right = at.key >= at.query + diagonal + queries - 1;
    float term = term_beside_diagonal(call, head, is_left) * LOG2_E, by_key = is_left ? -term : term;
    ramp->scale = call->scale * LOG2_E;
    ramp->incline = is_transposed ? -by_key : by_key;
    UNROLL for (int r = 0; r < 2; r++) {
        ramp->first[r] = by_key * (float)(key_of_score(at, 2 * r) - query_of_score(at, 2 * r) - diagonal);
    }
    return is_left | is_right;
}

/* Of a thread's score i, in either layout of quads. */
INLINE float ramp_column(int i) {
    int column = i / 4 * 8 + i % 2;
    return (float)column;
}

/* 2 to the power of that logit plus an offset, which belongs to the score's row or to its column. */
INLINE float weight_by_row(const Ramp *ramp, int i, float score, float offset) {
    float term = multiply_add(ramp->incline, ramp_column(i), ramp->first[i / 2 % 2] + offset);
    return fast_exp2(multiply_add(score, ramp->scale, term));
}

INLINE float weight_by_column(const Ramp *ramp, int i, float score, float offset) {
    float term = multiply_add(ramp->incline, ramp_column(i), offset) + ramp->first[i / 2 % 2];
    return fast_exp2(multiply_add(score, ramp->scale, term));
}

#endif
