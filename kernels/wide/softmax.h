/* A scorer's arithmetic in a forward: online softmax on its warp's strip of 16 queries. gradients.h has the same names
 * for a backward. */
#ifndef WIDE_SOFTMAX_H
#define WIDE_SOFTMAX_H

#include "sum/rows_carry.h"
#include "wide/orders.h"
#if CACHED
#include "wide/splits.h"
#else
#include "wide/tiles.h"
#endif

#define HEADROOM 6.0f

enum {
    RUN = 256 * STEP < RUN_KEYS(STEP) ? 256 * STEP : RUN_KEYS(STEP), /* each step may round a row's sum by 2^-24 */
    STRIP_CARRY = 2                                                  /* pieces */
};

typedef struct {
    int first; /* row */
    Dropout dropout;
    Rows rows;
    float scales[2];
} Strip;

/* `held` is what the strip has of Q in registers. */
INLINE void begin_strip(Strip *strip, u32 *held, const Params *p, const Item *item) {
    Rows none = {{LOWEST_FLOAT, LOWEST_FLOAT}, {0, 0}};
    strip->rows = none;
    begin_rows(strip->scales, held, p, item, strip->first);
}

/* Starts the loads that a step's weights need. */
INLINE void ask_for_step(Strip *strip, const Params *p, const Item *item, Step step) {
    (void)strip, (void)p, (void)item, (void)step;
}

/* Makes P from S, as an A operand, and returns the order to add it.
 *
 * The reference stays until a logit exceeds it by HEADROOM, so most steps need no shuffle and no rescaling. It is
 * subtracted before the change of base, which is exact however large the logits are. */
INLINE Order make_weights(u32 *weights, float *s, const float *dp, Strip *strip, const Params *p, const Item *item,
                          Step step, Sight sight) {
    (void)dp;
    Rows *rows = &strip->rows;
    make_masked_logits(s, p, item, step, strip->first, sight, strip->scales);
    float ones[4] = {1, 1, 1, 1}; /* as an accumulator of eight columns */
    float rise = max_float(largest_own_score(s, STEP, 0) - rows->top[0], largest_own_score(s, STEP, 1) - rows->top[1]);
    if (warp_any(rise > HEADROOM)) rows_raise(rows, ones, 8, s, STEP, 1);

    const Rows at_zero = {{0, 0}, {0, 0}};
    float sums[2] = {-0.0f, -0.0f}, factors[2] = {ones[0], ones[2]};
    UNROLL for (int i = 0; i < EACH; i++) s[i] -= rows->top[i / 2 % 2];
    exponentiate(weights, sums, &at_zero, s, 0, STEP, 1, 1);
    UNROLL for (int r = 0; r < 2; r++) rows->sum[r] += sums[r];
    drop_pairs(weights, 0, STEP, kept_in_step(p, item, step, strip->first, strip->dropout));
    return order_of(ADDS, factors);
}

/* The number of the run of sum/carry.h that a step lies in. It goes by position, so a hidden block changes no run. */
INLINE u32 run_of(const Item *item, Step step, u32 steps_before) {
    (void)steps_before;
    return (u32)distance_of(item, step) / RUN;
}

INLINE Order close_run(Strip *strip, Carried *carry, int is_first, int is_last) {
    CarryFactors factors = carry_rows(carry + hidden_zero(), strip->rows.top, strip->rows.sum, 2, is_first, is_last);
    return order_to_close(factors, is_first, is_last);
}

INLINE Order end_strip(Strip *strip, const Params *p, const Item *item, int *mark) {
    RowEnd ends[2];
    int in_floats = end_rows(ends, &strip->rows, p, item, strip->first, mark);
    return order_to_store(ends, in_floats);
}

#endif
