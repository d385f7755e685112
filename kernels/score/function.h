/* A printed score function on a warp's scores, in any layout of quads. */
#ifndef SCORE_FUNCTION_H
#define SCORE_FUNCTION_H

#include "function/printed.h"
#include "score/head.h"

enum { MOST_OWN_SCORES = 64 };

/* Whether a thread has one entry for each row of its scores. */
INLINE int is_by_row(Table table, ScorePlace at) {
    return table.along == ALONG_NOTHING || table.along == (at.layout == QUAD_COLUMNS ? ALONG_KEYS : ALONG_QUERIES);
}

INLINE Pair pair_of_score(const ScoreHead *head, ScorePlace at, int i) {
    ScorePlace corner = place_of(at.layout, 0, 0, at.columns, 0);
    Pair pair = {head->sequence,
                 head->head,
                 query_of_score(at, 0),
                 key_of_score(at, 0),
                 query_of_score(corner, i),
                 key_of_score(corner, i),
                 at.layout == QUAD_ROWS};
    *(at.layout == QUAD_COLUMNS ? &pair.query : &pair.key) -= at.columns_before;
    *(at.layout == QUAD_COLUMNS ? &pair.down : &pair.across) += at.columns_before;
#if SCORES & SCORE_FUNCTION
    UNROLL for (int number = 0; number < ASKED_TABLES; number++) {
        Table table = function_table(number);
        int score = is_by_row(table, at) ? i & 2 : at.columns_before / 2 + i;
        if (number >= head->asked_tables || table.bytes != 4 ||
            !(is_by_row(table, at) || score < head->asked_columns / 2))
            continue;
        pair.known |= 1u << number;
        pair.entries[number] = head->entries[number][score];
    }
#endif
    return pair;
}

/* Leaves each score's slope in `s`, unless that is `logits`. */
INLINE void apply_function(float *logits, float *s, const Call *call, const ScoreHead *head, ScorePlace at) {
    float values[MOST_OWN_SCORES], slopes[MOST_OWN_SCORES];
    if (SCORES & SCORE_IS_LONG) { /* through local memory, which keeps the time to compile and the code short */
        UNROLL for (int i = 0; i < score_count(at); i++) values[i] = s[i];
        NO_UNROLL for (int i = 0; i < score_count(at); i++) {
            values[i] = function_value(call, pair_of_score(head, at, i), values[i], &slopes[i]);
        }
    }
    UNROLL for (int i = 0; i < score_count(at); i++) {
        if (!(SCORES & SCORE_IS_LONG)) values[i] = function_value(call, pair_of_score(head, at, i), s[i], &slopes[i]);
        float cap_slope = uses(call, SCORE_SOFTCAP) ? multiply_add(-s[i], s[i], 1) : 1;
        s[i] = SCORES & SCORE_FUNCTION_SLOPE ? slopes[i] * cap_slope : cap_slope;
        logits[i] = values[i];
    }
}

#if TARGET == 90 && SCORES & SCORE_FUNCTION
/* For a warp that is about to wait for these scores: loads the entries of the first `columns` columns, 64 at most, and
 * brings those of the rest into L1. */
INLINE void ask_for_tables(const Call *call, ScoreHead *head, ScorePlace at, int columns) {
    int tables = SCORES & SCORE_IS_LONG ? 0 : min_int(VALUE_TABLES, ASKED_TABLES);
    UNROLL for (int number = 0; number < tables; number++) {
        Table table = function_table(number);
        UNROLL for (int i = 0; i < columns / 2 && table.bytes == 4; i++) {
            head->entries[number][i] = word_in_table(call, table, pair_of_score(head, at, i));
        }
        Pair spread = pair_of_score(head, at, 0);
        *(at.layout == QUAD_ROWS ? &spread.across : &spread.down) = at.lane * at.columns / 32;
        if (!is_by_row(table, at) && columns < at.columns) prefetch_near(own_entry(call, table, spread));
    }
    head->asked_tables = tables;
    head->asked_columns = columns;
}
#endif

#endif
