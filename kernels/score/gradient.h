/* From logits and the stats of stats.h back to P, and from P and dP to dS. */
#ifndef SCORE_GRADIENT_H
#define SCORE_GRADIENT_H

#include "score/hook.h"
#include "score/stats.h"

/* ---- P, in QUAD_COLUMNS. `stats` is the address of a tile's in shared memory. ---- */

/* One array of the stats, for `columns` queries from the tile's query `first` on. A thread has a quarter of them. */
INLINE void load_columns(float *own, u32 array, int first, int columns) {
    UNROLL for (int i = 0; i < columns / 16; i++) {
        shared_load_floats(&own[4 * i], array + (u32)(4 * first + 64 * i) + thread_index() % 32 % 4 * 16);
    }
}

INLINE const LargeRows *shared_large_rows(u32 stats, int rows) {
    return large_rows_of((const char *)shared_memory() + (stats - shared_address(shared_memory())), rows);
}

/* In a large tile, `count` logits take their scale and lose their query's reference. */
INLINE void take_references(float *logits, int count, int columns, float scale, const float *references) {
    UNROLL for (int i = 0; i < count; i++) {
        logits[i] = multiply_rounded(logits[i], scale) - references[column_of(i % (columns / 2))];
    }
}

/* Each query's excess then takes the place of its lse. `own` is the thread's first query, within the large tile. */
INLINE void load_excess(float *lse, int columns, const LargeRows *large, int own) {
    UNROLL for (int j = 0; j < columns / 4; j++) lse[j] = excess_of(large, own + j / 2 * 8 + j % 2);
}

/* P of one logit. `lse` is as in the stats, and `scale` has log2(e) in it too. */
INLINE float weight_of(float logit, float scale, float lse) { return fast_exp2(multiply_add(logit, scale, -lse)); }

/* ---- dS ---- */

/* The gradient by the logit of score i, whose P is taken before dropout. */
INLINE float score_gradient(const Call *call, float p, float dp, float delta, u64 kept, int i) {
    if (!(SCORES & SCORE_DROPOUT)) return p * (dp - delta);
    return p * multiply_add(kept >> i & 1 ? dp : 0, keep_scale(call), -delta);
}

/* Where dP comes later than P, or in another warp, a kernel sends it one number: P times the logit's slope, negated
 * if dropout drops it. Unless this is set, that is P itself. */
#define SENDS_MORE_THAN_P ((SCORES & (SCORE_HAS_SLOPE | SCORE_DROPOUT)) != 0)

/* A signed slope leaves no room for that. The number is then never negated, and its receiver must know what is kept. */
#define SENDS_DROPOUT_IN_SIGN (SCORES & SCORE_DROPOUT && !(SCORES & SCORE_SLOPE_IS_SIGNED))

/* dS from that number, for score i. */
INLINE float sent_gradient(const Call *call, float sent, float dp, float delta, u64 kept, int i) {
    if (!SENDS_DROPOUT_IN_SIGN) return score_gradient(call, sent, dp, delta, kept, i);
    return score_gradient(call, abs_float(sent), dp, delta, ~bits_of_float(sent) >> 31, 0);
}

#endif
