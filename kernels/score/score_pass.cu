/* The further pass over a call's scores: after a forward for the largest logits, and after a backward for the gradients
 * of arrays. A backward also launches it to clear those gradients' sums, and to round exact ones. */
#if SUMS_GRADIENTS
#include "score/array_gradients.h"
#else
#include "score/largest_logits.h"
#endif

#define RESIDENT_CTAS (DIM > (SUMS_GRADIENTS ? 64 : 128) || STRIDED || IN_IS_F32 || SCORES & SCORE_READS_MEMORY ? 2 : 3)

KERNEL(regard_score_pass, PASS_THREADS, RESIDENT_CTAS, PassParams) {
    const OgradParams *p = &params.rows;
#if SUMS_GRADIENTS
    if (params.task != WALKS_SCORES) {
        settle_sums(&params);
        return;
    }
#else
    if (p->list.entries) fill_other_rows(&params);
#endif
    NO_UNROLL for (u32 ticket = cta_index(); ticket < work_tickets(&p->list); ticket += cta_count()) {
        Work work = work_of_ticket(&p->call, &p->list, ticket);
        Range rows = rows_of_item(&p->list, &work);
        int shift = SUMS_GRADIENTS ? 0 : params.gqa_shift;
        NO_UNROLL for (int head = work.head << shift; head < (work.head + 1) << shift; head++) {
            NO_UNROLL for (int row = rows.begin; row < rows.end; row += PASS_TILE) {
                walk_keys(&params, begin_pass_walk(p, &work, head, row));
            }
        }
    }
}
