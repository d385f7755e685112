/* Runs before a backward, to zero the sums of score_gradients, and in a deterministic call after it too, to round them.
 */
#include "sum/exact.h"

KERNEL(regard_settle_sums, SPREAD_THREADS, 1, SettleParams) {
    NO_UNROLL for (int i = 0; i < SUMMED_GRADIENTS; i++) {
        Gradient gradient = params.gradients[i];
        i64 count = gradient.exact && !params.rounds ? gradient.count * EXACT_WORDS : gradient.count;
        for (i64 at = cta_index() * SPREAD_THREADS + thread_index(); at < count;
             at += (i64)cta_count() * SPREAD_THREADS) {
            if (params.rounds)
                gradient.values[at] = exact_round(gradient.exact + at * EXACT_WORDS);
            else if (gradient.exact)
                gradient.exact[at] = 0;
            else
                gradient.values[at] = 0;
        }
    }
}
