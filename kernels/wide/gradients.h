/* A scorer's arithmetic in a backward: P or dS of its warp's strip of 16 queries or keys. softmax.h has the same names,
 * and says what they are for. */
#ifndef WIDE_GRADIENTS_H
#define WIDE_GRADIENTS_H

#include "score/gradient.h"
#include "score/row_stats.h"
#include "wide/orders.h"
#include "wide/tiles.h"

enum { STRIP_CARRY = 0 };

/* It has the stats of the thread's queries: with OWNS_KEYS those of the step's columns, and otherwise of its two rows.
 */
typedef struct {
    int first;
    Dropout dropout;
#if OWNS_KEYS
    float lse[STEP / 4], deltas[STEP / 4];
    int is_large;
#else
    RowWeight rows[2];
    float deltas[2];
#endif
} Strip;

#if OWNS_KEYS
INLINE void begin_strip(Strip *strip, u32 *held, const Params *p, const Item *item) {
    (void)strip, (void)held, (void)p, (void)item;
}

INLINE const char *stats_of(const Params *p, const Item *item, Step step) {
    u32 tile = (item->work.first_query_tile + (u32)step.token / TILE) * (u32)call_of(p)->heads_q + (u32)step.head;
    return p->stats.stats + (u64)tile * STATS_BYTES(TILE);
}

INLINE void ask_for_columns(float *own, const char *array) {
    UNROLL for (int i = 0; i < STEP / 16; i++) {
        FourFloats four = *(const FourFloats *)(array + (64 * (u32)i + thread_index_anew() % 4 * 16));
        UNROLL for (int j = 0; j < 4; j++) own[4 * i + j] = four.values[j];
    }
}

INLINE void ask_for_step(Strip *strip, const Params *p, const Item *item, Step step) {
    const char *stats = stats_of(p, item, step), *lse = stats + 4L * (step.token % TILE);
    ask_for_columns(strip->lse, lse);
    if (HAS_DP) ask_for_columns(strip->deltas, lse + STATS_DELTA_AT((i64)TILE));
    strip->is_large = large_rows_of(stats, TILE)->count;
}

INLINE void exponentiate_logits(float *logits, Strip *strip, const Params *p, const Item *item, Step step) {
    if (!USUALLY(!warp_any(strip->is_large))) {
        take_references(logits, EACH, STEP, 1, strip->lse);
        load_excess(strip->lse, STEP, large_rows_of(stats_of(p, item, step), TILE),
                    step.token % TILE + 2 * (int)(thread_index_anew() % 4));
    }
    UNROLL for (int i = 0; i < EACH; i++) logits[i] = weight_of(logits[i], LOG2_E, strip->lse[column_of(i)]);
}

INLINE float delta_of(const Strip *strip, int i) { return strip->deltas[column_of(i)]; }
#else
INLINE void begin_strip(Strip *strip, u32 *held, const Params *p, const Item *item) {
    (void)held;
    Place at = {item->work.sequence, item->work.head, item->token, 0, item->work.q, item->work.kv};
    UNROLL for (int r = 0; r < 2; r++) {
        strip->deltas[r] = 0;
        strip->rows[r] = row_stats(&strip->deltas[r], &p->stats, &at, item->token + row_in_strip(strip->first, r));
    }
    sync_warp();
}

INLINE void ask_for_step(Strip *strip, const Params *p, const Item *item, Step step) {
    (void)strip, (void)p, (void)item, (void)step;
}

INLINE void exponentiate_logits(float *logits, Strip *strip, const Params *p, const Item *item, Step step) {
    (void)p, (void)item, (void)step;
    UNROLL for (int i = 0; i < EACH; i++) logits[i] = weight_in_row(strip->rows[i / 2 % 2], logits[i]);
}

INLINE float delta_of(const Strip *strip, int i) { return strip->deltas[i / 2 % 2]; }
#endif

/* With HAS_DP the weights are dS = P (dP - delta), and otherwise P. */
INLINE Order make_weights(u32 *weights, float *s, const float *dp, Strip *strip, const Params *p, const Item *item,
                          Step step, Sight sight) {
    const Call *call = call_of(p);
    const float ones[2] = {1, 1};
    float made[EACH];
    hook_scores(made, s, p, item, step, strip->first);
    exponentiate_logits(made, strip, p, item, step);
    u64 kept = kept_in_step(p, item, step, strip->first, strip->dropout);
    UNROLL for (int i = 0; HAS_DP && i < EACH; i++) {
        made[i] = times_slope(call, score_gradient(call, made[i], dp[i], delta_of(strip, i), kept, i), s[i]);
    }
    hide_scores(made, p, item, step, strip->first, sight, 0);
    UNROLL for (int i = 0; i < EACH / 2; i++) weights[i] = pack_pair(made[2 * i], made[2 * i + 1]);
    if (!HAS_DP) drop_pairs(weights, 0, STEP, kept);
    return order_of(ADDS, ones);
}

INLINE u32 run_of(const Item *item, Step step, u32 steps_before) {
    (void)item, (void)step;
    return steps_before / (RUN_TERMS / STEP);
}

INLINE Order close_run(Strip *strip, Carried *carry, int is_first, int is_last) {
    (void)strip, (void)carry;
    const CarryFactors ones = {{1, 1}, {1, 1}, {1, 1}};
    return order_to_close(ones, is_first, is_last);
}

INLINE Order end_strip(Strip *strip, const Params *p, const Item *item, const int *mark) {
    (void)mark;
    const Call *call = call_of(p);
    RowEnd ends[2];
    UNROLL for (int r = 0; r < 2; r++) {
        ends[r].to = row_of_item(result_view(call), item, row_in_strip(strip->first, r));
        ends[r].factor = HAS_DP ? call->scale : keep_scale(call);
    }
    return order_to_store(ends, 0);
}

#endif
