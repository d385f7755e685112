/* The steps of the softmax and of its derivative, on one vector of queries. They take a copy of the scores'
 * description, since for all the compiler knows a vector store could change the original. */
#ifndef RG_CPU_KERNELS_SOFTMAX_H
#define RG_CPU_KERNELS_SOFTMAX_H

#include "cpu/kernels/math.h"

VECTOR_INLINE float *score_at(rg_scores s, int key, int lane) { return s.values + key * s.pitch + lane; }
VECTOR_INLINE ptrdiff_t side_index(int key, int lane) { return (ptrdiff_t)key * PANEL + lane; }

VECTOR_INLINE vec column_max(rg_scores s, int lane, vec start) {
    vec max[4] = {start, start, start, start};
    int key = 0;
    for (; key + 4 <= s.keys; key += 4) {
        UNROLLED
        for (int i = 0; i < 4; i++) max[i] = vec_max(max[i], vec_load(score_at(s, key + i, lane)));
    }
    for (; key < s.keys; key++) max[0] = vec_max(max[0], vec_load(score_at(s, key, lane)));
    return vec_max(vec_max(max[0], max[1]), vec_max(max[2], max[3]));
}

/* The maximum starts at the lowest finite float, so -inf never meets -inf. It is subtracted on its own, before the
 * change of base, so that huge scores leave no residue. A NaN reaches the sum whether or not it becomes the maximum. */
VECTOR_INLINE vec take_weight(rg_scores s, int key, int lane, vec peak, const float *dropout, vec *total) {
    vec weight = vec_exp(vec_load(score_at(s, key, lane)) - peak);
    *total += weight;
    return dropout ? weight * vec_load(dropout + side_index(key, lane)) : weight;
}

VECTOR_INLINE void update_sums(vec peak, vec total, float *max, float *sum, float *keep) {
    vec kept = vec_exp(vec_load(max) - peak);
    vec_store(max, peak);
    vec_store(sum, vec_fma(vec_load(sum), kept, total));
    vec_store(keep, kept);
}

typedef struct {
    vec top, share, delta;
} statistics;

VECTOR_INLINE statistics statistics_at(rg_score_gradients g, int lane) {
    return (statistics){vec_load(g.top + lane), vec_load(g.share + lane), vec_load(g.delta + lane)};
}

typedef struct {
    vec weight, d_score;
} derivative;

/* A score may lie above an lse that was rounded or merged, hence the limit of 1 on a probability. */
VECTOR_INLINE derivative derivative_at(rg_scores s, rg_score_gradients g, statistics row, int key, int lane) {
    vec p = vec_exp(vec_min((vec){0}, vec_load(score_at(s, key, lane)) - row.top)) * row.share;
    vec weight = p, d_p = vec_load(g.d_scores + key * s.pitch + lane);
    if (g.dropout) {
        vec factor = vec_load(g.dropout + side_index(key, lane));
        weight *= factor;
        d_p *= factor;
    }
    vec d_s = p * (d_p - row.delta);
    return (derivative){weight, g.cap_slopes ? d_s * vec_load(g.cap_slopes + side_index(key, lane)) : d_s};
}

#endif
