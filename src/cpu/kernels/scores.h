/* What happens to scores between the products. Each function walks down one vector of queries at a time. It takes a
 * copy of the scores' description, since for all the compiler knows a vector store could change the original. */
#ifndef RG_CPU_KERNELS_SCORES_H
#define RG_CPU_KERNELS_SCORES_H

#include <math.h>

#include "cpu/kernels/softmax.h"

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
            vec x = vec_load(score_at(s, key, lane)), added = vec_load(bias + side_index(key, lane));
            vec_store(score_at(s, key, lane), is_mask ? vec_select(added != 0.0f, x, vec_splat(-INFINITY)) : x + added);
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

static void keep_shown(const rg_scores *scores, const rg_shown *shown) {
    const rg_scores s = *scores;
    for (int lane = 0; lane < s.queries; lane += LANES)
        for (int key = 0, place = s.first_key % RG_KEY_TILE; key < s.keys; key++, place++) {
            ints bit = ints_load(shown->halves[place / 32] + lane) & (int32_t)(1u << place % 32);
            vec x = vec_load(score_at(s, key, lane));
            vec_store(score_at(s, key, lane), vec_select(bit != 0, x, vec_splat(-INFINITY)));
        }
}

static void hide_slopes(const rg_scores *scores, float *slopes) {
    const rg_scores s = *scores;
    for (int lane = 0; lane < s.queries; lane += LANES)
        for (int key = 0; key < s.keys; key++) {
            float *at = slopes + side_index(key, lane);
            vec_store(at, vec_select(vec_load(score_at(s, key, lane)) == -INFINITY, (vec){0}, vec_load(at)));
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

static void softmax(const rg_scores *scores, const float *dropout, float *max, float *sum, float *keep) {
    const rg_scores s = *scores;
    for (int lane = 0; lane < s.queries; lane += LANES) {
        vec peak = column_max(s, lane, vec_load(max + lane)), total = {0};
        for (int key = 0; key < s.keys; key++)
            vec_store(score_at(s, key, lane), take_weight(s, key, lane, peak, dropout, &total));
        update_sums(peak, total, max + lane, sum + lane, keep + lane);
    }
}

static void differentiate(const rg_scores *scores, const rg_score_gradients *gradients) {
    const rg_scores s = *scores;
    const rg_score_gradients g = *gradients;
    for (int lane = 0; lane < s.queries; lane += LANES) {
        statistics row = statistics_at(g, lane);
        for (int key = 0; key < s.keys; key++) {
            derivative at = derivative_at(s, g, row, key, lane);
            vec_store(score_at(s, key, lane), at.weight);
            vec_store(g.d_scores + key * s.pitch + lane, at.d_score);
        }
    }
}

#endif
