/* The forward over short sequences. A row's keys are one block, so softmax takes its true maximum, once. */
#include "score/softmax.h"
#include "short/items.h"

STATIC_ASSERT(SHORT_FORWARD_SHARED(TOKENS, DIM, STAGES) <= MMA_SHARED_LIMIT, "too much shared memory");

/* Lanes 0 and 1 of a quad write its two rows. */
INLINE void store_lse(const Call *call, Item item, const float *lse) {
    int lane = (int)own_lane(), row = warp_row() + lane / 4 + 8 * (lane % 2);
    if (!call->lse.data) return;
    global_store_word_if(lane % 4 < 2 && row < call->queries.tokens,
                         view_row(&call->lse, item.sequence, row, item.head),
                         bits_of_float(lane % 2 ? lse[1] : lse[0]));
}

KERNEL(regard_short_forward, THREADS, SHORT_FORWARD_CTAS(TOKENS, DIM), ShortParams) {
    const Call *call = &params.call;
    Dropout dropout = call_dropout(call);
    float bias[SCORES_EACH];
    u32 n = 0;
    NO_UNROLL for (Item item = first_item(&params); item_exists(call, item); item = item_after(&params, item), n++) {
        float s[SCORES_EACH], o[DIM / 2], lse[2], factors[2];
        u32 weights[TOKENS / 4];
        Rows rows;

        /* S = Q K^T, and from it masked logits */
        hold_bias(bias, &params, item, n);
        u32 stage = await_inputs(&params, item, n, SHORT_FORWARD_INPUTS);
        item_logits(s, call, stage, bias);

        /* P, and o = P V */
        ScoreHead head = head_of_item(call, item);
        rows_begin(&rows, s, TOKENS, 1);
        exponentiate(weights, rows.sum, &rows, s, 0, TOKENS, 1, 0);
        drop_pairs(weights, 0, TOKENS, kept_scores(call, dropout, &head, own_place()));
        multiply_scores(o, weights, input(stage, INPUT_V));

        /* The results */
        rows_finish(lse, factors, &rows, MINUS_INFINITY);
        UNROLL for (int r = 0; r < 2; r++) factors[r] *= keep_scale(call);
        write_rows(item_rows(&call->o, item, call->queries.tokens, warp_row(), call->dim_v), input(stage, INPUT_Q), o,
                   factors);
        store_lse(call, item, lse);
    }
}
