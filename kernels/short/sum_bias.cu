/* Runs after the backward over short sequences: adds up the CTAs' sums of dBias, in a fixed order. */
#include "mma/bias_tile.h"
#include "short/spec.h"

enum { AT_ONCE = 16 }; /* loads in flight */

KERNEL(regard_short_sum_bias, SUM_BIAS_THREADS, 8, ShortParams) {
    const Call *call = &params.call;
    const View *out = &call->d_bias, *records = &params.records;
    u32 keys = dbias_tiles(out->dim, call->keys.tokens, 1), rows = dbias_tiles(out->token, call->queries.tokens, 1);
    u64 element = (u64)cta_index() * SUM_BIAS_THREADS + thread_index();
    int key = (int)(element % keys), row = (int)(element / keys % rows), head = (int)(element / keys / rows);
    wait_for_previous_kernel();
    if ((u32)head >= dbias_tiles(out->head, call->heads_q, 1)) return;

    /* A team's records are adjacent, so a sum over the heads too takes all records in turn. */
    const char *first = view_row(records, 0, row, head) + key * records->dim;
    int terms = params.teams * (out->head ? 1 : call->heads_q);
    i64 apart = out->head ? records->batch : records->head;
    float total = 0;
    NO_UNROLL for (int term = 0; term < terms; term += AT_ONCE) {
        float sum = 0;
        UNROLL for (int i = 0; i < AT_ONCE; i++) sum +=
            term + i < terms ? *(const float *)(first + (term + i) * apart) : 0;
        total += sum;
    }
    store_bias_element(view_row(out, 0, row, head) + key * out->dim, call->bias_dtype, total);
}
