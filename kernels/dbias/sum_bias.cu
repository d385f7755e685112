/* Adds up the teams' parts of dBias, in a fixed order. */
#include "dbias/spec.h"
#include "dbias/tile.h"

enum { AT_ONCE = 16 }; /* loads in flight */

KERNEL(regard_sum_bias, SUM_BIAS_THREADS, 8, SumBiasParams) {
    const Call *call = &params.call;
    const View *out = &call->d_bias, *parts = &params.parts.sums;
    u32 keys = dbias_tiles(out->dim, call->keys.tokens, 1), rows = dbias_tiles(out->token, call->queries.tokens, 1);
    u64 element = (u64)cta_index() * SUM_BIAS_THREADS + thread_index();
    int key = (int)(element % keys), row = (int)(element / keys % rows), head = (int)(element / keys / rows);
    wait_for_previous_kernel();
    if ((u32)head >= dbias_tiles(out->head, call->heads_q, 1)) return;

    /* A team's heads are adjacent, so a sum over those too takes all parts in turn. */
    const char *first = view_row(parts, 0, row, head) + key * parts->dim;
    int terms = params.parts.teams * (out->head ? 1 : call->heads_q);
    i64 apart = out->head ? parts->batch : parts->head;
    float total = 0;
    NO_UNROLL for (int term = 0; term < terms; term += AT_ONCE) {
        float sum = 0;
        UNROLL for (int i = 0; i < AT_ONCE; i++) sum +=
            term + i < terms ? *(const float *)(first + (term + i) * apart) : 0;
        total += sum;
    }
    store_bias_element(view_row(out, 0, row, head) + key * out->dim, call->bias_dtype, total);
}
