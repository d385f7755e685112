/* What happens to scores between the products. Each function walks down one vector of queries at a time. It takes a
 * copy of the scores' description, since for all the compiler knows a vector store could change the original. */
#ifndef RG_CPU_KERNELS_SCORES_H
#define RG_CPU_KERNELS_SCORES_H

#include <math.h>

#include "cpu/kernels/math.h"

VECTOR_INLINE float *score_at(rg_scores s, int key, int lane) { return s.values + key * s.pitch + lane; }
VECTOR_INLINE ptrdiff_t side_index(int key, int lane) { return (ptrdiff_t)key * PANEL + lane; }

static void softcap(const rg_scores *scores, float cap, float *slopes) {
    const rg_scores s = *scores;
    const float inverse = 1 / cap;
    for (int lane = 0; lane < s.queries; lane += LANES)
        for (int key = 0; key < s.keys; key++) {
            vec t = vec_tanh(vec_load(score_at(s, key, lane)) * inverse);
            vec_store(score_at(s, key, lane), t * cap);
            vec_store(slopes + side_index(key, lane), vec_fma(-t, t, vec_splat(1)));
        }
}

static void add_bias(const rg_scores *scores, const float *bias, bool is_mask) {
    const rg_scores s = *scores;
    for (int lane = 0; lane < s.queries; lane += LANES)
        for (int key = 0; key < s.keys; key++) {
            vec x = vec_load(score_at(s, key, lane)), term = vec_load(bias + side_index(key, lane));
            vec_store(score_at(s, key, lane), is_mask ? vec_select(term != 0.0f, x, vec_splat(-INFINITY)) : x + term);
        }
}

static void add_alibi(const rg_scores *scores, const float *slopes, int diagonal) {
    const rg_scores s = *scores;
    for (int lane = 0; lane < s.queries; lane += LANES) {
        vec slope = -vec_load(slopes + lane);
        ints offset = ints_load(s.token + lane) + (diagonal - s.first_key);
        for (int key = 0; key < s.keys; key++) {
            vec distance = vec_abs(__builtin_convertvector(offset - key, vec));
            vec_store(score_at(s, key, lane), vec_fma(slope, distance, vec_load(score_at(s, key, lane))));
        }
    }
}

static void mask(const rg_scores *scores, Band band) {
    const rg_scores s = *scores;
    for (int lane = 0; lane < s.queries; lane += LANES) {
        ints token = ints_load(s.token + lane) - s.first_key, first = token + band.first, end = token + band.end;
        for (int key = 0; key < s.keys; key++) {
            vec x = vec_load(score_at(s, key, lane));
            vec_store(score_at(s, key, lane), vec_select((first <= key) & (end > key), x, vec_splat(-INFINITY)));
        }
    }
}

/* Four keys of one patch, for every lane. It is written so that the compiler can make the lanes a vector. */
static __attribute__((noinline)) void draw_patches(const int *restrict token, const int *restrict head, Dropout dropout,
                                                   int sequence, int key, float kept, float *restrict factors) {
    for (int lane = 0; lane < PANEL; lane++) {
        DropoutPatch patch = dropout_patch(dropout, sequence, head[lane], token[lane], key);
        factors[side_index(0, lane)] = (float)dropout_patch_keeps(patch, token[lane], 0) * kept;
        factors[side_index(1, lane)] = (float)dropout_patch_keeps(patch, token[lane], 1) * kept;
        factors[side_index(8, lane)] = (float)dropout_patch_keeps(patch, token[lane], 8) * kept;
        factors[side_index(9, lane)] = (float)dropout_patch_keeps(patch, token[lane], 9) * kept;
    }
}

static void draw_dropout(const rg_scores *s, Dropout dropout, int sequence, float kept, float *factors) {
    int origin = s->first_key / 16 * 16;
    for (int block = origin; block < s->first_key + s->keys; block += 16)
        for (int key = block; key < block + 8; key += 2)
            draw_patches(s->token, s->head, dropout, sequence, key, kept, factors + side_index(key - origin, 0));
}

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
static void softmax(const rg_scores *scores, const float *dropout, float *max, float *sum, float *keep) {
    const rg_scores s = *scores;
    for (int lane = 0; lane < s.queries; lane += LANES) {
        vec before = vec_load(max + lane), peak = column_max(s, lane, before), total = {0};
        for (int key = 0; key < s.keys; key++) {
            vec weight = vec_exp(vec_load(score_at(s, key, lane)) - peak);
            total += weight;
            vec_store(score_at(s, key, lane), dropout ? weight * vec_load(dropout + side_index(key, lane)) : weight);
        }
        vec kept = vec_exp(before - peak);
        vec_store(max + lane, peak);
        vec_store(sum + lane, vec_fma(vec_load(sum + lane), kept, total));
        vec_store(keep + lane, kept);
    }
}

/* A score may lie above an lse that was rounded or merged, hence the limit of 1 on a probability. */
static void differentiate(const rg_scores *scores, const rg_score_gradients *gradients) {
    const rg_scores s = *scores;
    const rg_score_gradients g = *gradients;
    for (int lane = 0; lane < s.queries; lane += LANES) {
        vec top = vec_load(g.top + lane), share = vec_load(g.share + lane), delta = vec_load(g.delta + lane);
        for (int key = 0; key < s.keys; key++) {
            float *d_score = g.d_scores + key * s.pitch + lane;
            vec p = vec_exp(vec_min((vec){0}, vec_load(score_at(s, key, lane)) - top)) * share;
            vec weight = p, d_p = vec_load(d_score);
            if (g.dropout) {
                vec factor = vec_load(g.dropout + side_index(key, lane));
                weight *= factor;
                d_p *= factor;
            }
            vec d_s = p * (d_p - delta);
            vec_store(score_at(s, key, lane), weight);
            vec_store(d_score, g.cap_slopes ? d_s * vec_load(g.cap_slopes + side_index(key, lane)) : d_s);
        }
    }
}

#endif
