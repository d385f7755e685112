/* A warpgroup's arithmetic on 64 keys by 64 queries. S and dP are transposed, so that P and dS feed wgmma from
 * registers. A slice is 16 queries: eight scores of each thread. */
#ifndef HOPPER_KEY_MATH_H
#define HOPPER_KEY_MATH_H

#include "hopper/items.h"
#include "score/gradient.h"
#include "score/ramp.h"
#include "sum/runs.h"
#if SCORES & SCORE_FUNCTION_KEY_SUMS
#include "score/key_sums.h"
#endif

/* Where the arithmetic takes longer than the products, a warp leaves out the slices that see none of its keys. */
#define SKIPS_SLICES (MASKED && DIM_QK <= 64)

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
    u32 kept;     /* by dropout */
    u32 bias[16]; /* with STAGED_BIAS */
#if SCORES & SCORE_FUNCTION
    ScoreHead head; /* these two are read from the item before the wait for S */
    int item_key;
    float key_sums[2]; /* of the step's dS */
#endif
#if HAS_RAMP
    Ramp ramp;      /* each lane has the incline of one of 32 heads of the item */
    int ramp_heads; /* the first of those, or -1 */
    int takes_ramp; /* the step does, and its lse has the term of the thread's first row in it */
    float second;   /* what its second row adds */
    float scale;    /* from a score to its exponent */
#endif
#if MASKED
    const MaskSide *side;
    u32 cell;        /* of this one */
    u32 quarters[2]; /* what that shows of the thread's two rows */
#endif
} ScoreState;

/* `key` is the warp's first. The scale is pinned, or each step would begin by waiting for it from constant memory. */
INLINE ScoreState score_state_make(const Call *call, int key) {
    ScoreState state = {call, 0, {0, 0}, {0, 0}, key, logit_scale(call) * LOG2_E, call_dropout(call)};
    if (!SCORES) pin_floats(&state.exponent_scale, 1);
    return state;
}

INLINE void begin_item(ScoreState *state, const Item *item) {
    state->item = item;
#if HAS_RAMP
    state->ramp_heads = -1;
#endif
}

INLINE void begin_pass(ScoreState *state, const Item *item, int pass) {
    begin_item(state, item);
    state->step = pass_start(uniform_step(item->first), pass);
    state->stride = uniform_step(item->stride);
}

INLINE void advance(ScoreState *state, const BackwardParams *p) {
    state->step = next_step(p, state->step, state->stride);
}

#if MASKED
INLINE u32 own_quarter(const ScoreState *state, int r) {
    int lane = (int)thread_index_anew() % 32;
    return cell_quarter(state->side, state->cell, state->key + lane / 4 + 8 * r, lane);
}

/* The bitmap comes from global memory while S is made, unless a feature's own loads need the registers. */
#define LOADS_BITMAP_LATE LOADS_FOR_EACH_SCORE

/* In the place of `advance`. `next` has the warp's own cell first. */
INLINE void go_to_step(ScoreState *state, const BackwardParams *p, Step next) {
    state->side = &p->mask.by_key;
    state->step = uniform_step(next);
    state->cell = (u32)warp_uniform((int)next.cells[0]);
    UNROLL for (int r = 0; r < 2 && !LOADS_BITMAP_LATE; r++) state->quarters[r] = own_quarter(state, r);
}
#endif

/* The tiles that need no mask for the 64 keys from `key` on are those that start in this range. */
INLINE Range uniform_unmasked_rows(Band band, int key) {
    Range rows = {warp_uniform(key + 64 > band.keys ? WALK_NEVER : first_unmasked_row(band, key + 64)),
                  warp_uniform(end_of_unmasked_rows(band, key, 64))};
    if (SCORES & SCORE_NEEDS_ROW_MASK) rows.end = min_int(rows.end, warp_uniform(band.rows - 63));
    return rows;
}

INLINE u32 stats_are_large(u32 stats) { return shared_load_word(stats + STATS_LARGE_AT(64)); }

/* For a step that needs a mask or has large stats. */
typedef struct {
    u32 visible[2]; /* the scores of each row */
    u32 stats;
    int large;
    float exponent_scale;
} MaskedStep;

/* Where the stats are large, a slice's logits lose their references, and each query's excess replaces its lse. */
INLINE void take_large_stats(float *logits, float *lse, const ScoreState *state, u32 stats, int slice) {
    const LargeRows *large = shared_large_rows(stats, 64);
    int own = state->step.row % STATS_ROWS + 16 * slice + 2 * (int)(thread_index_anew() % 4);
    take_references(logits, 8, 16, logit_scale(state->call), lse);
    load_excess(lse, 16, large, own);
}

/* Of `columns` queries from the step's `first` on. */
INLINE ScorePlace step_place(const ScoreState *state, int first, int columns) {
    ScorePlace at = place_of(QUAD_COLUMNS, state->step.row + first, state->item->key + state->key, columns,
                             (int)thread_index() % 32);
    at.bias = &state->bias[first / 4];
    return at;
}

INLINE ScoreHead step_head(const ScoreState *state) {
    const Item *item = state->item;
    return score_head(state->call, item->sequence, item->q.head + state->step.head, item->band.rows, item->band.keys);
}

/* Comes before S, beside which there would be no registers for it. The pins keep each round's key out of them too. */
INLINE void draw_dropout(ScoreState *state) {
    ScoreHead head = step_head(state);
    Dropout dropout = state->dropout;
    if (SCORES & SCORE_DROPOUT) pin_words(&dropout.key_low, 1), pin_words(&dropout.key_high, 1);
    ScorePlace at = step_place(state, 0, 64);
    if (SCORES & SCORE_DROPOUT) at.lane = (int)thread_index_anew() % 32;
    state->kept = (u32)kept_scores(state->call, dropout, &head, at);
    if (SCORES & SCORE_DROPOUT) pin_words(&state->kept, 1);
}

INLINE void ask_for_features(ScoreState *state) {
    (void)state;
#if SCORES & SCORE_FUNCTION
    state->head = step_head(state);
    state->item_key = state->item->key;
    ask_for_tables(state->call, &state->head, step_place(state, 0, 64), VALUE_TABLES > 1 ? 16 : 64);
#endif
}

/* Otherwise the step takes weigh_slice with a MaskedStep. */
INLINE int is_plain_step(const ScoreState *state, Range unmasked, int large) {
    return !(SCORES & SCORE_IS_LONG || large || state->step.row < unmasked.begin ||
             state->step.row >= unmasked.end WITH_MASK(|| state->cell != CELL_FULL));
}

#if HAS_RAMP
INLINE void begin_ramps(ScoreState *state) {
    const Item *item = state->item;
    ScorePlace at = place_of(QUAD_COLUMNS, 0, item->key + state->key, 64, (int)thread_index_anew() % 32);
    state->ramp_heads = state->step.head & -32;
    int own = min_int(item->q.head + state->ramp_heads + at.lane, state->call->heads_q - 1);
    ScoreHead head = score_head(state->call, item->sequence, own, item->band.rows, item->band.keys);
    state->ramp = begin_ramp(state->call, &head, item->band, at);
}
#endif

/* Comes just before the wait for S, which hides its loads and its arithmetic. */
INLINE void prepare_features(ScoreState *state, float *lse, Range unmasked, int large) {
    (void)lse, (void)unmasked, (void)large;
#if HAS_RAMP
    if (state->ramp_heads != (state->step.head & -32)) begin_ramps(state);
    Ramp ramp = state->ramp;
    ramp.incline = float_of_bits(warp_read(bits_of_float(ramp.incline), state->step.head & 31));
    Incline incline;
    state->takes_ramp = find_incline(&incline, &ramp, place_of(QUAD_COLUMNS, 0, 0, 64, 0), state->step.row) &&
                        is_plain_step(state, unmasked, large);
    state->second = -8 * incline.by_column;
    if (!state->takes_ramp) return;
    UNROLL for (int j = 0; j < 16; j++) lse[j] -=
        multiply_add(incline.by_column, ramp_column(score_index(0, j)), incline.first[0]);
    state->scale = state->call->scale * LOG2_E;
    pin_floats(&state->scale, 1);
    pin_floats(lse, 16);
#else
    ask_for_features(state);
#endif
}

/* Packs a slice of P for dV, and leaves in `s` what sent_gradient needs. `masked` may be NULL. */
INLINE void weigh_slice(u32 *packed, float *s, float *lse, const ScoreState *state, const MaskedStep *masked,
                        int slice) {
#if SCORES & SCORE_FUNCTION
    ScoreHead head = state->head;
    ScorePlace at = step_place(state, 16 * slice, 16);
    at.key = state->item_key + state->key;
    at.columns_before = 16 * slice;
#else
    ScoreHead head = step_head(state);
    ScorePlace at = step_place(state, 16 * slice, 16);
#endif
    float p[8];
    s += 8 * slice;
    packed += 4 * slice;
    make_logits(p, s, state->call, &head, at);
    u32 kept = state->kept >> 8 * slice;
    if (MAKES_LOGITS && masked && masked->large) take_large_stats(p, lse, state, masked->stats, slice);
    UNROLL for (int i = 0; i < 8; i++) {
        /* NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): make_logits has set all eight. */
        p[i] = weight_of(p[i], masked ? masked->exponent_scale : state->exponent_scale, lse[column_of(i)]);
        if (masked) p[i] = masked->visible[i / 2 % 2] & (1u << (4 * slice + column_of(i))) ? p[i] : 0;
        s[i] = kept >> i & 1 || !SENDS_DROPOUT_IN_SIGN ? times_slope(state->call, p[i], s[i])
                                                       : times_slope(state->call, -p[i], s[i]);
    }
    UNROLL for (int i = 0; i < 4; i++) packed[i] = pack_pair(p[2 * i], p[2 * i + 1]);
    drop_pairs(packed, 0, 16, kept);
}

/* The weights in 16 bits, for where there is no room to keep them in fp32 until dP is ready. */
INLINE void pack_weights(u32 *packed, const u32 *probabilities, const float *s) {
    UNROLL for (int i = 0; i < 16; i++) {
        packed[i] = SENDS_MORE_THAN_P ? pack_pair(s[2 * i], s[2 * i + 1]) : probabilities[i];
    }
}

INLINE void unpack_slice(float *s, const u32 *four, int slice) {
    UNROLL for (int i = 0; i < 4; i++) {
        s[8 * slice + 2 * i] = pair_low(four[i]);
        s[8 * slice + 2 * i + 1] = pair_high(four[i]);
    }
}

/* Packs a slice of dS, from what weigh_slice left. */
INLINE void differentiate_slice(u32 *packed, const float *weights, const float *dp, const float *deltas,
                                ScoreState *state, int slice) {
    float ds[8];
    UNROLL for (int i = 0; i < 8; i++) {
        ds[i] = sent_gradient(state->call, weights[8 * slice + i], dp[8 * slice + i], deltas[4 * slice + column_of(i)],
                              state->kept, 8 * slice + i);
    }
    UNROLL for (int i = 0; i < 4; i++) packed[4 * slice + i] = pack_pair(ds[2 * i], ds[2 * i + 1]);
#if SCORES & SCORE_FUNCTION_KEY_SUMS
    UNROLL for (int i = 0; i < 8; i++) state->key_sums[i / 2 % 2] =
        slice || i & 5 ? state->key_sums[i / 2 % 2] + ds[i] : ds[i];
#endif
}

/* Comes where the warp waits for a product anyway. */
INLINE void send_key_sums(const ScoreState *state) {
    (void)state;
#if SCORES & SCORE_FUNCTION_KEY_SUMS
    ScoreHead head = step_head(state);
    ScorePlace at = step_place(state, 0, 64);
    at.lane = (int)thread_index_anew() % 32;
    add_key_sums(state->key_sums, state->call, &head, at);
#endif
}

/* weigh_slice for all four slices, whose lse is loaded. */
INLINE void weigh(u32 *packed, float *s, float *lse, ScoreState *state, Range unmasked, u32 stats, int large) {
#if HAS_RAMP
    (void)unmasked;
    if (!state->takes_ramp) {
        ask_for_features(state);
#else
    if (!is_plain_step(state, unmasked, large)) {
#endif
        MaskedStep masked = {{0, 0}, stats, large, large ? LOG2_E : state->exponent_scale};
        if (!MAKES_LOGITS && !USUALLY(!large)) { /* all at once, so that no branch splits the slices */
            UNROLL for (int i = 0; i < 4; i++) take_large_stats(&s[8 * i], &lse[4 * i], state, stats, i);
        }
        UNROLL for (int r = 0; r < 2; r++) {
            masked.visible[r] = visible_queries(state->item->band, state->item->key + state->key, state->step.row, r,
                                                (int)(MASKED ? thread_index_anew() : thread_index()) % 32);
            WITH_MASK(masked.visible[r] &= LOADS_BITMAP_LATE ? own_quarter(state, r) : state->quarters[r];)
        }
        u32 any = SKIPS_SLICES ? warp_or(masked.visible[0] | masked.visible[1]) : ~0u;
        UNROLL for (int i = 0; i < 4; i++) {
            if (any >> 4 * i & 15) {
                weigh_slice(packed, s, &lse[4 * i], state, &masked, i);
                continue;
            }
            floats_clear(&s[8 * i], 8);
            UNROLL for (int j = 0; j < 4; j++) packed[4 * i + j] = 0;
        }
    } else {
#if HAS_RAMP
        UNROLL for (int i = 0; i < 32; i++) {
            float own_lse = i & 2 ? lse[column_of(i)] - state->second : lse[column_of(i)];
            s[i] = weight_of(s[i], state->scale, own_lse);
        }
        UNROLL for (int i = 0; i < 16; i++) packed[i] = pack_pair(s[2 * i], s[2 * i + 1]);
#else
        UNROLL for (int i = 0; i < 4; i++) weigh_slice(packed, s, &lse[4 * i], state, 0, i);
#endif
    }
}

#endif
