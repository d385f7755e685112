/* The kernels of a bf16 path that make pairs. The vector header must define vec_pair, and dots.h or tiles.h must have
 * been included for the products. */
#ifndef RG_CPU_KERNELS_PAIRS_H
#define RG_CPU_KERNELS_PAIRS_H

#include "cpu/bf16_path.h"
#include "cpu/kernels/softmax.h"

_Static_assert(PANEL_VECTORS % 2 == 0, "a vector of pairs holds two vectors' worth");

/* ---- Operands ---- */

/* One less than the magnitude is below 0x7F for subnormals alone. Taking 0x7F from that sets its sign bit, which for 0
 * was set before. */
VECTOR_INLINE terms sign_of_subnormals(terms x) {
    terms below = (x & 0x7FFF) - 1;
    return (below - 0x7F) & ~below;
}

/* Up to `count` values, and then zeros. */
VECTOR_INLINE terms terms_gather(const term *from, int64_t stride, int count) {
    count = clamp_int(count, 0, 2 * LANES);
#ifdef HAS_MASKED_LOAD
    if (stride == 1) return terms_load_first(from, count);
#endif
    term dense[2 * LANES] = {0};
    for (int i = 0; i < count; i++) dense[i] = from[i * stride];
    return *(const terms *)dense;
}

static bool copy_rows(const rg_rows *given, float *to, ptrdiff_t pitch) {
    const rg_rows rows = *given;
    const int whole = rows.stride == 1 ? rows.dim / PANEL * PANEL : 0, width = divide_up(rows.dim, PANEL) * PANEL;
    terms found = {0};
    for (int row = 0; row < rows.count; row++, to += pitch) {
        const term *from = (const term *)rows.address[row], *ahead = (const term *)rows.address[row + RG_PREFETCH_ROWS];
        term *copy = (term *)to;
        int i = 0;
        for (; i < whole; i += 2 * LANES) {
            __builtin_prefetch(ahead + i);
            terms x = *(const terms *)(from + i);
            found |= sign_of_subnormals(x);
            *(terms *)(copy + i) = x;
        }
        for (; i < width; i += 2 * LANES) {
            terms x = terms_gather(from + (i < rows.dim ? i * rows.stride : 0), rows.stride, rows.dim - i);
            found |= sign_of_subnormals(x);
            *(terms *)(copy + i) = x;
        }
    }
    uint32_t any = 0;
    for (int lane = 0; lane < LANES; lane++) any |= ((words)found)[lane];
    return (any & 0x80008000u) != 0;
}

static void pair_rows(const float *first, const float *second, int width, float *to) {
    for (int i = 0; i < width; i += LANES) {
        words low = words_from_halves(*(const unaligned_halves *)(first + i / 2));
        words high = words_from_halves(*(const unaligned_halves *)(second + i / 2));
        vec_store(to + i, (vec)(low | high << 16));
    }
}

/* ---- Weights ---- */

enum { STRETCH = 16 }; /* the vectors of scores between two steps of the product beside them */

VECTOR_INLINE float *pair_of_key(rg_scores s, float *by_keys, int key, int lane) {
    return by_keys + side_index((s.first_key % RG_KEY_TILE + key) / 2, lane);
}

VECTOR_INLINE void weigh_lanes(rg_scores s, int lane, vec peak, const float *dropout, vec *total, float *by_keys,
                               product_steps *beside) {
    int key = s.first_key % 2;
    float *to = pair_of_key(s, by_keys, 0, lane);
    if (key) {
        vec_store(to, vec_pair((vec){0}, take_weight(s, 0, lane, peak, dropout, total)));
        to += PANEL;
    }
    while (key + 2 <= s.keys) {
        take_step(beside);
        for (int end = min_int(key + STRETCH, s.keys - 1); key < end; key += 2, to += PANEL) {
            vec first = take_weight(s, key, lane, peak, dropout, total);
            vec_store(to, vec_pair(first, take_weight(s, key + 1, lane, peak, dropout, total)));
        }
    }
    if (key < s.keys) vec_store(to, vec_pair(take_weight(s, key, lane, peak, dropout, total), (vec){0}));
}

static void softmax(const rg_scores *scores, const float *dropout, float *max, float *sum, float *keep,
                    const rg_paired_scores *out) {
    const rg_scores s = *scores;
    product_steps beside;
    begin_steps(&beside, out->beside);
    for (int lane = 0; lane < s.queries; lane += LANES) {
        vec peak = column_max(s, lane, vec_load(max + lane)), total = {0};
        if (dropout) {
            weigh_lanes(s, lane, peak, dropout, &total, out->by_keys, &beside);
        } else {
            weigh_lanes(s, lane, peak, NULL, &total, out->by_keys, &beside);
        }
        update_sums(peak, total, max + lane, sum + lane, keep + lane);
    }
    end_steps(&beside);
}

/* Two vectors of queries. `used` has the bits of those that exist. */
typedef struct {
    int lane;
    statistics low, high;
    words used;
} lane_pairs;

/* Stores one key's pairs of queries, and returns those of its gradient. */
VECTOR_INLINE words differentiate_key(rg_scores s, rg_score_gradients g, rg_paired_scores out, const lane_pairs *at,
                                      int key) {
    derivative low = derivative_at(s, g, at->low, key, at->lane);
    derivative high = derivative_at(s, g, at->high, key, at->lane + LANES);
    words d_scores = (words)vec_pair(low.d_score, high.d_score) & at->used;
    ptrdiff_t index = key * out.pitch + at->lane / 2;
    vec_store(out.weights + index, (vec)((words)vec_pair(low.weight, high.weight) & at->used));
    vec_store(out.d_scores + index, (vec)d_scores);
    return d_scores;
}

/* Two keys' pairs of queries become two queries' pairs of keys. */
VECTOR_INLINE void store_by_keys(float *to, words first, words second) {
    vec_store(to, (vec)((first & 0xFFFFu) | second << 16));
    vec_store(to + LANES, (vec)(first >> 16 | (second & 0xFFFF0000u)));
}

VECTOR_INLINE void differentiate_lanes(rg_scores s, rg_score_gradients g, rg_paired_scores out, int lane,
                                       product_steps *beside) {
    ints query;
    for (int i = 0; i < LANES; i++) query[i] = lane + i;
    words used = ((words)(query < s.queries) & 0xFFFFu) | (words)(query + LANES < s.queries) << 16;
    const lane_pairs at = {lane, statistics_at(g, lane), statistics_at(g, lane + LANES), used};
    int key = s.first_key % 2;
    float *to = pair_of_key(s, out.by_keys, 0, lane);
    if (key) {
        store_by_keys(to, (words){0}, differentiate_key(s, g, out, &at, 0));
        to += PANEL;
    }
    while (key + 2 <= s.keys) {
        take_step(beside);
        for (int end = min_int(key + STRETCH / 2, s.keys - 1); key < end; key += 2, to += PANEL) {
            words first = differentiate_key(s, g, out, &at, key);
            store_by_keys(to, first, differentiate_key(s, g, out, &at, key + 1));
        }
    }
    if (key < s.keys) store_by_keys(to, differentiate_key(s, g, out, &at, key), (words){0});
}

static void differentiate(const rg_scores *scores, const rg_score_gradients *gradients, const rg_paired_scores *out) {
    rg_score_gradients bare = *gradients;
    bare.dropout = bare.cap_slopes = NULL;
    product_steps beside;
    begin_steps(&beside, out->beside);
    for (int lane = 0; lane < PANEL; lane += 2 * LANES) {
        if (gradients->dropout || gradients->cap_slopes) {
            differentiate_lanes(*scores, *gradients, *out, lane, &beside);
        } else {
            differentiate_lanes(*scores, bare, *out, lane, &beside);
        }
    }
    end_steps(&beside);
}

#define BF16_KERNELS                                                                                                   \
    .lanes = LANES, .grain = GRAIN, .copy_rows = copy_rows, .pair_rows = pair_rows, .multiply = multiply,              \
    .softmax = softmax, .differentiate = differentiate

#endif
