/* Each row's largest logit. The forwards take no true maximum, so this makes the scores again. */
#ifndef SCORE_LARGEST_LOGITS_H
#define SCORE_LARGEST_LOGITS_H

#include "score/pass.h"

INLINE void walk_keys(const PassParams *p, PassWalk walk) {
    const Call *call = &p->rows.call;
    ScoreHead head = score_head(call, walk.at.sequence, walk.at.head, walk.band.rows, walk.band.keys);
    float s[OWN_SCORES], largest[2] = {MINUS_INFINITY, MINUS_INFINITY};
    int has_nan[2] = {0, 0}; /* which a maximum passes over */
    HeldRows q;
    hold_rows(q, 0, &call->q, &walk.at, call->dim_qk);
    ask_for_keys(0, call, &call->k, &walk, call->dim_qk);
    NO_UNROLL while (has_tile(&walk)) {
        /* S = Q K^T. The next keys then come during the arithmetic. */
        PassWalk tile = walk;
        walk_to(&walk, &p->rows, walk.at.key + PASS_TILE);
        finish_loads(PASS_THREADS);
        multiply_by_tile(s, q, 0);
        sync_cta();
        ask_for_keys(0, call, &call->k, &walk, call->dim_qk);

        make_tile_logits(s, s, call, &head, warp_place(&tile));
        hide_scores(s, &p->rows, &tile, MINUS_INFINITY);
        UNROLL for (int r = 0; r < 2; r++) largest[r] = max_float(largest[r], largest_own_score(s, PASS_TILE, r));
        UNROLL for (int i = 0; i < OWN_SCORES; i++) has_nan[i / 2 % 2] |= is_nan(s[i]);
    }
    UNROLL for (int r = 0; r < 2; r++) {
        int row = query_of_score(warp_place(&walk), 2 * r);
        float found = quad_max(largest[r]);
        if (quad_max((float)has_nan[r]) != 0) found = float_of_bits(SPOILT_BITS);
        if (row < walk.band.rows && own_lane() % 4 == 0)
            *(float *)view_row(&p->max_logit, walk.at.sequence, walk.at.q.start + row, walk.at.head) = found;
    }
}

/* The rows that no item has. */
INLINE void fill_other_rows(const PassParams *p) {
    const Call *call = &p->rows.call;
    i64 tokens = (i64)(call->queries.offsets ? 1 : call->batch) * call->queries.tokens;
    if ((i64)cta_index() * PASS_THREADS >= tokens) return;
    int spoils = call_spoils(&p->rows);
    for (i64 at = cta_index() * PASS_THREADS + thread_index(); at < tokens; at += (i64)cta_count() * PASS_THREADS) {
        int sequence = (int)floor_divide(at, call->queries.tokens),
            token = (int)(at - (i64)sequence * call->queries.tokens);
        int kind = token_kind(&call->queries, &call->keys, call->batch, spoils, sequence, token);
        for (int head = 0; kind != TOKEN_IN_USE && head < call->heads_q; head++)
            *(float *)view_row(&p->max_logit, sequence, token, head) =
                kind == TOKEN_SPOILT ? float_of_bits(SPOILT_BITS) : MINUS_INFINITY;
    }
}

#endif
