/* The gradients of a score function's arrays, and of ALiBi's slopes. It runs after ograd_dot_o, and makes dS again.
 *
 * Each load that gets a gradient has a term for each score: dS times the load's derivative. The terms that its indices
 * cannot tell apart are added up first: those of a row or a head in registers, over the whole walk, and those of a
 * column or a diagonal in shared memory, for each tile. Only these sums go to the gradient, by atomics. */
#ifndef SCORE_ARRAY_GRADIENTS_H
#define SCORE_ARRAY_GRADIENTS_H

#include "score/function.h"
#include "score/gradient.h"
#include "score/pass.h"
#include "sum/exact.h"

/* The slopes' term comes after the function's. */
enum { ALL_TERMS = TERMS + 1 };

typedef struct {
    const PassParams *params;
    ScoreHead head;
    float row_sums[ALL_TERMS][2]; /* of the thread's own scores */
} Sums;

/* ---- To the gradients ---- */

INLINE float warp_sum(float x) {
    UNROLL for (int distance = 16; distance > 0; distance /= 2) x += warp_exchange(x, distance);
    return x;
}

/* All lanes must call it. Where those that have something to add agree on the element, as beyond a clamp, one adds all.
 */
INLINE void add_to_element(const Gradient *gradient, i64 element, float sum) {
    u32 adders = warp_ballot(sum != 0);
    if (!adders || !gradient->count) return;
    int leader = 31 - leading_zeros(adders);
    u64 leading = (u64)warp_read((u32)((u64)element >> 32), leader) << 32 | warp_read((u32)element, leader);
    if (!warp_any(sum != 0 && (u64)element != leading)) {
        sum = warp_sum(sum);
        sum = (int)own_lane() == leader ? sum : 0;
    }
    if (sum != 0 && gradient->exact) exact_add(gradient->exact + element * EXACT_WORDS, sum);
    if (sum != 0 && !gradient->exact) atomic_add_float(gradient->values + element, sum);
    sync_warp();
}

/* `sum` is of terms that share their element with this pair. `s` matters only to a term along pairs. */
INLINE void add_at_pair(const Sums *sums, int term, int query, int key, float s, float sum) {
    Pair at = {sums->head.sequence, sums->head.head, query, key, 0, 0, 0};
    add_to_element(&sums->params->gradients[function_term(term).array],
                   term_element(&sums->params->rows.call, at, s, term), sum);
}

/* A slope belongs to one sequence, but any element of an array may be a sum over a bad one. */
INLINE int is_spoilt(const Call *call, int spoils, int gradient, i64 element) {
    if (spoils != SPOILS_SEQUENCE || gradient != SLOPES_GRADIENT) return spoils != SPOILS_NOTHING;
    return sequence_is_bad(&call->queries, &call->keys, (int)floor_divide(element, call->heads_q));
}

/* Starts each sum at 0, or at NaN where a fault reaches. Or rounds the exact sums into the gradients. */
INLINE void settle_sums(const PassParams *p) {
    int spoils = call_spoils(&p->rows);
    NO_UNROLL for (int i = 0; i < SUMMED_GRADIENTS; i++) {
        Gradient gradient = p->gradients[i];
        for (i64 at = cta_index() * PASS_THREADS + thread_index(); at < gradient.count;
             at += (i64)cta_count() * PASS_THREADS) {
            float first = is_spoilt(&p->rows.call, spoils, i, at) ? float_of_bits(SPOILT_BITS) : 0;
            if (!gradient.exact)
                gradient.values[at] = first;
            else if (p->task == CLEARS_SUMS)
                exact_clear(gradient.exact + at * EXACT_WORDS);
            else
                gradient.values[at] = first + exact_round(gradient.exact + at * EXACT_WORDS);
        }
    }
}

/* ---- One tile's terms ---- */

INLINE float *warp_terms(void) {
    return (float *)((char *)shared_memory() + (i64)2 * PASS_MATRIX_BYTES) + (i64)warp_row() * PASS_PITCH;
}

/* Each lane takes a column at a time, or with a slant of 1 a diagonal. */
INLINE void add_lines(const Sums *sums, int term, ScorePlace at, int slant) {
    NO_UNROLL for (int first = -15 * slant; first < PASS_TILE; first += 32) {
        int top = first + at.lane;
        float sum = 0;
        UNROLL for (int row = 0; row < 16; row++) {
            if ((u32)(top + slant * row) < PASS_TILE) sum += warp_terms()[row * PASS_PITCH + top + slant * row];
        }
        add_at_pair(sums, term, at.query + max_int(-top, 0), at.key + max_int(top, 0), 0, sum);
    }
}

/* The copies go to local memory, and the originals stay in registers. */
INLINE void add_pairs(const Sums *sums, int term, const float *s, const float *terms, ScorePlace at) {
    float copies[2][OWN_SCORES];
    UNROLL for (int i = 0; i < OWN_SCORES; i++) copies[0][i] = s[i], copies[1][i] = terms[i];
    NO_UNROLL for (int i = 0; i < OWN_SCORES; i++) {
        add_at_pair(sums, term, query_of_score(at, i), key_of_score(at, i), copies[0][i], copies[1][i]);
    }
}

INLINE void add_to_rows(float *two, const float *terms) {
    float tile[2] = {0, 0};
    UNROLL for (int i = 0; i < OWN_SCORES; i++) tile[i / 2 % 2] += terms[i];
    two[0] += tile[0];
    two[1] += tile[1];
}

INLINE int is_summed_by_row(int term) { return function_term(term).along <= ALONG_QUERIES; }

INLINE float term_of_score(const Sums *sums, int term, float s, float ds, ScorePlace at, int i) {
    return chain(ds, term_derivative(&sums->params->rows.call, pair_of_score(&sums->head, at, i), s, term));
}

/* `s` is what the function was given. */
INLINE void add_term(Sums *sums, int term, const float *s, const float *ds, ScorePlace at) {
    float terms[OWN_SCORES];
    if (TERMS_ARE_LONG) {
        NO_UNROLL for (int i = 0; i < OWN_SCORES; i++) terms[i] = term_of_score(sums, term, s[i], ds[i], at, i);
    } else {
        UNROLL for (int i = 0; i < OWN_SCORES; i++) terms[i] = term_of_score(sums, term, s[i], ds[i], at, i);
    }
    if (is_summed_by_row(term)) {
        add_to_rows(sums->row_sums[term], terms);
        return;
    }
    if (function_term(term).along == ALONG_PAIRS) {
        add_pairs(sums, term, s, terms, at);
        return;
    }
    ScorePlace corner = place_of(QUAD_ROWS, 0, 0, PASS_TILE, at.lane);
    UNROLL for (int i = 0; i < OWN_SCORES; i++) {
        warp_terms()[query_of_score(corner, i) * PASS_PITCH + key_of_score(corner, i)] = terms[i];
    }
    sync_warp();
    add_lines(sums, term, at, function_term(term).along == ALONG_DIAGONALS);
    sync_warp();
}

INLINE void add_terms(Sums *sums, const float *s, const float *ds, ScorePlace at) {
    const Call *call = &sums->params->rows.call;
    if (TERMS_ARE_LONG) {
        NO_UNROLL for (int term = 0; term < TERMS; term++) add_term(sums, term, s, ds, at);
    } else {
        UNROLL for (int term = 0; term < TERMS; term++) add_term(sums, term, s, ds, at);
    }
    if (!uses(call, SCORE_ALIBI) || !sums->params->gradients[SLOPES_GRADIENT].count) return;
    float terms[OWN_SCORES];
    int diagonal = window_diagonal(call->window, sums->head.rows, sums->head.keys);
    UNROLL for (int i = 0; i < OWN_SCORES; i++) {
        terms[i] = -ds[i] * abs_float((float)(query_of_score(at, i) + diagonal - key_of_score(at, i)));
    }
    add_to_rows(sums->row_sums[TERMS], terms);
}

/* Of a quad's four lanes, the first two get the sums of its two rows. */
INLINE float own_row_sum(const float *two) {
    float upper = quad_sum(two[0]), lower = quad_sum(two[1]);
    return own_lane() % 4 == 0 ? upper : own_lane() % 4 == 1 ? lower : 0;
}

INLINE void add_row_sum(const Sums *sums, int term, ScorePlace at) {
    if (!is_summed_by_row(term)) return;
    add_at_pair(sums, term, query_of_score(at, 2 * (at.lane % 2)), 0, 0, own_row_sum(sums->row_sums[term]));
}

INLINE void add_row_sums(const Sums *sums, ScorePlace at) {
    const PassParams *p = sums->params;
    if (TERMS_ARE_LONG) {
        NO_UNROLL for (int term = 0; term < TERMS; term++) add_row_sum(sums, term, at);
    } else {
        UNROLL for (int term = 0; term < TERMS; term++) add_row_sum(sums, term, at);
    }
    add_to_element(&p->gradients[SLOPES_GRADIENT], (i64)sums->head.sequence * p->rows.call.heads_q + sums->head.head,
                   own_row_sum(sums->row_sums[TERMS]));
}

/* ---- The walk ---- */

INLINE void ask_for_tile(const Call *call, const PassWalk *walk) {
    ask_for_keys(0, call, &call->k, walk, call->dim_qk);
    ask_for_keys(1, call, &call->v, walk, call->dim_v);
}

INLINE void walk_keys(const PassParams *p, PassWalk walk) {
    if (!has_tile(&walk)) return;
    const Call *call = &p->rows.call;
    Dropout dropout = call_dropout(call);
    Sums sums = {p, score_head(call, walk.at.sequence, walk.at.head, walk.band.rows, walk.band.keys), {{0, 0}}};
    float s[OWN_SCORES], ds[OWN_SCORES], logits[OWN_SCORES], given[OWN_SCORES], deltas[2] = {0, 0};
    HeldRows q, d_o;
    RowWeight rows[2];
    UNROLL for (int r = 0; r < 2; r++) rows[r] =
        row_stats(&deltas[r], &p->rows, &walk.at, query_of_score(warp_place(&walk), 2 * r));
    hold_rows(q, 0, &call->q, &walk.at, call->dim_qk);
    hold_rows(d_o, 1, &call->d_o, &walk.at, call->dim_v);
    ask_for_tile(call, &walk);
    NO_UNROLL while (has_tile(&walk)) {
        /* S = Q K^T and dP = dO V^T. The next keys then come during the arithmetic. */
        PassWalk tile = walk;
        ScorePlace at = warp_place(&tile);
        walk_to(&walk, &p->rows, walk.at.key + PASS_TILE);
        finish_loads(PASS_THREADS);
        multiply_by_tile(s, q, 0);
        multiply_by_tile(ds, d_o, 1);
        sync_cta();
        ask_for_tile(call, &walk);

        /* dS = P (dP - delta) */
        UNROLL for (int i = 0; i < OWN_SCORES; i++) given[i] =
            uses(call, SCORE_SOFTCAP) ? capped_score(call, &sums.head, s[i]) : s[i];
        make_tile_logits(logits, s, call, &sums.head, at);
        u64 kept = kept_scores(call, dropout, &sums.head, at);
        UNROLL for (int i = 0; i < OWN_SCORES; i++) {
            ds[i] = score_gradient(call, weight_in_row(rows[i / 2 % 2], logits[i]), ds[i], deltas[i / 2 % 2], kept, i);
        }
        hide_scores(ds, &p->rows, &tile, 0);
        add_terms(&sums, given, ds, at);
    }
    add_row_sums(&sums, warp_place(&walk));
}

#endif
