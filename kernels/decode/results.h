/* What a split leaves of a row, beside its o. */
#ifndef DECODE_RESULTS_H
#define DECODE_RESULTS_H

#include "decode/faults.h"
#include "decode/rows.h"
#include "decode/widen.h"
#include "score/softmax.h"

typedef struct {
    float factor; /* that turns its accumulator into o */
    float lse;    /* if the split is its only one */
    Weight weight;
} RowResult;

/* Of an FP8 cache. */
INLINE float scale_of_values(const DecodeParams *p, const Sequence *sequence, int head_kv) {
    return head_value(&p->v_descale, sequence->index, head_kv, 1) * WIDEN_FACTOR;
}

/* All lanes must call it. */
INLINE RowResult result_of_row(const Call *call, const Rows *rows, int r, Row row, int is_whole, float v_scale) {
    float sink = call->sinks && is_whole && row.is_real ? call->sinks[row.head] : MINUS_INFINITY, lse;
    float factor = row_finish(&lse, rows, r, sink) * v_scale;
    RowResult result = {factor, lse, {rows->top[r], quad_sum(rows->sum[r]) * (float)(1 << P_SHIFT)}};
    return result;
}

/* Tells combine where the row's partials are. `token` counts from the start of the token axis. */
INLINE void list_partials(const DecodeParams *p, const Split *split, Row row, int token, int lane) {
    if (lane % 4 == 0 && split->is_first && p->partials.rows) {
        RowPartials made = {row.partial, row.partial + p->division.split_step, split->count, 0};
        p->partials.rows[index_of_row(&p->call, split->sequence.index, token, row.head)] = made;
    }
}

#endif
