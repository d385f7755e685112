/* A shortcut past the hook, for logits that are the scaled score plus a term that is linear on each side of a diagonal.
 *
 * Where a warp's visible scores all lie on one side, the term joins the exponent's own offset, at one operation for
 * each score. That rounds in other steps than make_logits does, so large logits must take the hook. So must a steep
 * term, whose large parts would cancel beside the diagonal. */
#ifndef SCORE_RAMP_H
#define SCORE_RAMP_H

#include "score/hook.h"
#include "work/walk.h"

#define HAS_RAMP                                                                                                       \
    (!IN_IS_FP8 && !KV_DTYPE && (SCORES == SCORE_ALIBI || SCORES == (SCORE_FUNCTION | SCORE_FUNCTION_RAMP)))
#define STEEPEST_INCLINE 8.0f

/* What holds for one head while a warp walks along its columns. A place is known by its first column, and a distance
 * is the key less the query, counted from the diagonal. */
typedef struct {
    float incline; /* of the term by the distance, left of the diagonal, times log2(e) */
    int distance;  /* of the thread's first score, in the place at column 0 */
    int reach;     /* the greatest of any visible score in that place, if the term bends at the diagonal */
    int is_gentle; /* in all lanes */
} Ramp;

/* In one place. Times log2(e), the term of a thread's score in row r is first[r] + by_column * ramp_column. */
typedef struct {
    float by_column, first[2];
} Incline;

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

/* `at` is the place at column 0, and the lanes' heads may differ. A bend does not matter where the band hides what lies
 * beyond it. */
INLINE Ramp begin_ramp(const Call *call, const ScoreHead *head, Band band, ScorePlace at) {
    int diagonal = SCORES & SCORE_FUNCTION ? 0 : window_diagonal(call->window, head->rows, head->keys);
    float left = term_beside_diagonal(call, head, 1);
    int bends = !(SCORES & SCORE_FUNCTION) || warp_any(left != 0 && term_beside_diagonal(call, head, 0) == left);
    int last_key = at.key + (at.layout == QUAD_COLUMNS ? 16 : at.columns) - 1;
    Ramp ramp = {-left * LOG2_E, key_of_score(at, 0) - query_of_score(at, 0) - diagonal,
                 warp_uniform(bends && band.end > diagonal + 1 ? last_key - at.query - diagonal : -WALK_NEVER),
                 !warp_any(abs_float(left) * LOG2_E > STEEPEST_INCLINE)};
    return ramp;
}

/* Of the place at `column`, whose shape `at` gives. Returns whether it holds there. */
INLINE int find_incline(Incline *found, const Ramp *ramp, ScorePlace at, int column) {
    int is_transposed = at.layout == QUAD_COLUMNS, further = is_transposed ? -column : column;
    int is_left = ramp->reach <= -further, is_right = ramp->reach >= at.columns + 14 - further;
    float incline = is_left ? ramp->incline : -ramp->incline;
    found->by_column = is_transposed ? -incline : incline;
    found->first[0] = incline * (float)(ramp->distance + further);
    found->first[1] = incline * (float)(ramp->distance + further + (is_transposed ? 8 : -(8 >> at.gqa_shift)));
    return (is_left | is_right) & ramp->is_gentle;
}

/* Of a thread's score i, from its first, in either layout of quads. */
INLINE float ramp_column(int i) {
    int column = i / 4 * 8 + i % 2;
    return (float)column;
}

#endif
