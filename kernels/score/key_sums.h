/* The gradient of what a function adds for each key: a row sum of dS, in a backward that holds dS in QUAD_COLUMNS. */
#ifndef SCORE_KEY_SUMS_H
#define SCORE_KEY_SUMS_H

#include "score/function.h"

/* `sums` are the thread's own, of its two rows. All lanes must call it. */
INLINE void add_key_sums(const float *sums, const Call *call, const ScoreHead *head, ScorePlace at) {
    int r = at.lane % 2;
    float sum = (r ? sums[1] : sums[0]) + warp_exchange(r ? sums[0] : sums[1], 1);
    sum += warp_exchange(sum, 2);
    Pair pair = {head->sequence, head->head, 0, key_of_score(at, 2 * r), 0, 0, 0};
    UNROLL for (int term = 0; term < TERMS; term++) {
        float *gradient = (float *)words_of_call(call)[function_term(term).word].address;
        float *element = gradient + term_element(call, pair, 0, term);
        if (at.lane % 4 < 2 && sum != 0) atomic_add_float(element, sum);
        sync_warp();
    }
}

#endif
