/* A warpgroup's arithmetic on 64 keys by 64 queries. S and dP are transposed, so that P and dS feed wgmma from
 * registers. A chunk is 16 queries: eight scores of each thread. */
#ifndef HOPPER_KEY_MATH_H
#define HOPPER_KEY_MATH_H

#include "hopper/items.h"
#include "score/hook.h"
#include "sum/runs.h"

/* ---- Products ---- */

/* out (keys x queries) = left (keys x dims) right^T. `left_registers` is NULL or holds the fragments of `left`. */
INLINE void start_scores(float *out, int dim, u32 left, const u32 *left_registers, u32 right) {
    u32 a = left_registers ? 0 : fresh_operand(left, 64), b = operand_of(right, 64);
    UNROLL for (int k = 0; k < dim / 16; k++) {
        if (left_registers)
            WGMMA_RS(64, out, k > 0, &left_registers[4 * k], k_major(b, 64, k), K_MAJOR);
        else
            WGMMA_SS(64, out, k > 0, k_major(a, 64, k), K_MAJOR, k_major(b, 64, k), K_MAJOR);
    }
    wgmma_commit();
}

/* dK or dV (keys x dims) += weights (keys x queries) matrix (queries x dims) */
INLINE void start_key_gradient(float *sum, int is_keys, u32 *weights, u32 matrix) {
    u32 b = operand_of(matrix, 64);
    pin_words(weights, 16);
    wgmma_fence();
    UNROLL for (int k = 0; k < 4; k++) {
        if (is_keys)
            WGMMA_RS(DIM_QK, sum, 1, &weights[4 * k], mn_major(b, k), MN_MAJOR);
        else
            WGMMA_RS(DIM_V, sum, 1, &weights[4 * k], mn_major(b, k), MN_MAJOR);
    }
    wgmma_commit();
}

/* ---- Scores ---- */

/* What a warp's weights depend on in one step. */
typedef struct {
    const Call *call;
    const Item *item;
    Step step, stride;
    int key; /* the warp's first, within the item */
    float exponent_scale;
    Dropout dropout;
} Weighing;

/* `key` is the warp's first. The scale is pinned, or each step would begin by waiting for it from constant memory. */
INLINE Weighing weighing_make(const Call *call, int key) {
    Weighing w = {call, 0, {0, 0}, {0, 0}, key, logit_scale(call) * LOG2_E, call_dropout(call)};
    if (!SCORES) pin_floats(&w.exponent_scale, 1);
    return w;
}

INLINE void begin_pass(Weighing *w, const Item *item, int pass) {
    w->item = item;
    w->step = pass_start(uniform_step(item->first), pass);
    w->stride = uniform_step(item->stride);
}

INLINE void advance(Weighing *w, const BackwardParams *p) { w->step = next_step(p, w->step, w->stride); }

/* The tiles that need no mask for the 64 keys from `key` on are those that start in this range. */
INLINE Range unmasked_rows(Band band, int key) {
    Range rows = {warp_uniform(key + 64 > band.keys ? RAGGED_SIZE : key + 64 - band.end),
                  warp_uniform(key - band.first - 62)};
    return rows;
}

INLINE u32 stats_are_large(u32 stats) { return shared_load_word(stats + 512); }

/* A chunk's scores lie in four columns. */
INLINE void load_chunk_columns(float *four, u32 stats, int chunk) {
    shared_load_floats(four, stats + 64 * chunk + thread_index() % 4 * 16);
}

INLINE void load_columns(float *columns, u32 stats) {
    UNROLL for (int i = 0; i < 4; i++) load_chunk_columns(&columns[4 * i], stats, i);
}

/* For a step that needs a mask or has large stats. */
typedef struct {
    u32 visible[2]; /* the scores of each row */
    u32 stats;
    int large;
    float exponent_scale;
} Care;

/* Where the stats are large, a chunk's logits lose their rows' references, and the rows' excess takes the place of lse.
 */
INLINE void take_references(float *logits, float *lse, const Weighing *w, u32 stats, int chunk) {
    const LargeRows *large =
        large_rows_of((const char *)shared_memory() + (stats - shared_address(shared_memory())), 64);
    int row = w->step.row % STATS_ROWS + 16 * chunk + 2 * (int)(thread_index_anew() % 4);
    UNROLL for (int i = 0; i < 8; i++) {
        logits[i] = multiply_rounded(logits[i], logit_scale(w->call)) - lse[column_of(i)];
    }
    UNROLL for (int j = 0; j < 4; j++) lse[j] = excess_of(large, row + j / 2 * 8 + j % 2);
}

/* Packs a chunk of P for dV, and leaves in `s` the weight of dP - delta in dS, negated if dropped. `care` may be NULL.
 */
INLINE void weigh_chunk(u32 *packed, float *s, float *lse, const Weighing *w, const Care *care, int chunk) {
    const Item *item = w->item;
    ScoreHead head = score_head(w->call, item->sequence, item->q.head + w->step.head, item->band.rows, item->band.keys);
    ScorePlace at = {w->step.row + 16 * chunk, item->key + w->key, 16, 1, (int)thread_index() % 32};
    float p[8];
    s += 8 * chunk;
    packed += 4 * chunk;
    make_logits(p, s, w->call, &head, at);
    u64 kept = kept_scores(w->call, w->dropout, &head, at);
    if (MAKES_LOGITS && care && care->large) take_references(p, lse, w, care->stats, chunk);
    UNROLL for (int i = 0; i < 8; i++) {
        p[i] = fast_exp2(multiply_add(p[i], care ? care->exponent_scale : w->exponent_scale, -lse[column_of(i)]));
        if (care) p[i] = care->visible[i / 2 % 2] & (1u << (4 * chunk + column_of(i))) ? p[i] : 0;
        s[i] = kept >> i & 1 ? p[i] * cap_slope(w->call, s[i]) : -p[i] * cap_slope(w->call, s[i]);
    }
    UNROLL for (int i = 0; i < 4; i++) packed[i] = pack_pair(p[2 * i], p[2 * i + 1]);
    drop_pairs(packed, 0, 16, kept);
}

/* The weights in 16 bits, for where there is no room to keep them in fp32 until dP is ready. */
INLINE void pack_weights(u32 *packed, const u32 *probabilities, const float *s) {
    UNROLL for (int i = 0; i < 16; i++) {
        packed[i] = SCORES & (SCORE_SOFTCAP | SCORE_DROPOUT) ? pack_pair(s[2 * i], s[2 * i + 1]) : probabilities[i];
    }
}

INLINE void unpack_chunk(float *s, const u32 *four, int chunk) {
    UNROLL for (int i = 0; i < 4; i++) {
        s[8 * chunk + 2 * i] = pair_low(four[i]);
        s[8 * chunk + 2 * i + 1] = pair_high(four[i]);
    }
}

/* Packs a chunk of dS, from what weigh_chunk left. */
INLINE void differentiate_chunk(u32 *packed, const float *weights, const float *dp, const float *deltas,
                                const Call *call, int chunk) {
    float ds[8];
    UNROLL for (int i = 0; i < 8; i++) {
        ds[i] = sent_gradient(call, weights[8 * chunk + i], dp[8 * chunk + i], deltas[4 * chunk + column_of(i)]);
    }
    UNROLL for (int i = 0; i < 4; i++) packed[4 * chunk + i] = pack_pair(ds[2 * i], ds[2 * i + 1]);
}

/* weigh_chunk for all four, whose lse is loaded. */
INLINE void weigh(u32 *packed, float *s, float *lse, const Weighing *w, Range unmasked, u32 stats, int large) {
    if (large || w->step.row < unmasked.begin || w->step.row >= unmasked.end) {
        Care care = {{0, 0}, stats, large, large ? LOG2_E : w->exponent_scale};
        if (!MAKES_LOGITS && !USUALLY(!large)) { /* all at once, so that no branch splits the chunks */
            UNROLL for (int i = 0; i < 4; i++) take_references(&s[8 * i], &lse[4 * i], w, stats, i);
        }
        UNROLL for (int r = 0; r < 2; r++) {
            care.visible[r] =
                visible_queries(w->item->band, w->item->key + w->key, w->step.row, r, (int)thread_index() % 32);
        }
        UNROLL for (int i = 0; i < 4; i++) weigh_chunk(packed, s, &lse[4 * i], w, &care, i);
    } else {
        UNROLL for (int i = 0; i < 4; i++) weigh_chunk(packed, s, &lse[4 * i], w, 0, i);
    }
}

#endif
