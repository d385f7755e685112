/* The element mask: which of a thread's scores the band shows, as one word of bits for each row. */
#ifndef SCORE_MASK_H
#define SCORE_MASK_H

#include "math/band.h"
#include "score/features.h"
#include "score/layout.h"

/* Bit j is set if this thread's j-th score of a row lies before `column`. */
INLINE u32 scores_before(int column, int lane) {
    u32 ahead = (u32)max_int(column - 2 * (lane % 4), 0);
    return low_bits(ahead / 8 * 2 + (u32)min_int((int)(ahead % 8), 2));
}

/* Testing constant bits of one word compiles to one select for each score. */
INLINE void keep_scores(float *s, int columns, int r, u32 kept, float hidden) {
    UNROLL for (int j = 0; j < columns / 4; j++) {
        s[score_index(r, j)] = kept & (1u << j) ? s[score_index(r, j)] : hidden;
    }
}

/* For a row that is `query`, and whose first column is `key`. Bit j is for its j-th score. */
INLINE u32 visible_keys(Band band, int query, int key, int lane) {
    return scores_before(min_int(query + band.end, band.keys) - key, lane) &
           ~scores_before(query + band.first - key, lane);
}

/* In QUAD_COLUMNS, whose first row is key `key` and first column query `row`. Bit j is for the j-th score of row r. */
INLINE u32 visible_queries(Band band, int key, int row, int r, int lane) {
    int own = key + lane / 4 + 8 * r, end = own < band.keys ? own - band.first + 1 - row : 0;
    if (SCORES & SCORE_NEEDS_ROW_MASK) end = min_int(end, band.rows - row);
    return scores_before(end, lane) & ~scores_before(own - band.end + 1 - row, lane);
}

INLINE void mask_thread_row(float *s, Band band, ScorePlace at, float hidden) {
    int query = query_of_score(at, 0);
    int begin = query + band.first - at.key, end = min_int(query + band.end, band.keys) - at.key;
    UNROLL for (int i = 0; i < at.columns; i += 32) {
        u32 kept = low_bits((u32)max_int(end - i, 0)) & ~low_bits((u32)max_int(begin - i, 0));
        UNROLL for (int j = 0; j < 32; j++) s[i + j] = kept & 1u << j ? s[i + j] : hidden;
    }
}

/* Puts `hidden` in place of the scores outside the band. It selects, so a hidden score may have been anything. */
INLINE void mask_scores(float *s, Band band, ScorePlace at, float hidden) {
    if (at.layout == QUAD_ROWS) {
        UNROLL for (int r = 0; r < 2; r++) {
            int query = at.query + ((at.lane / 4 + 8 * r) >> at.gqa_shift);
            keep_scores(s, at.columns, r, visible_keys(band, query, at.key, at.lane), hidden);
        }
    } else if (at.layout == QUAD_COLUMNS) {
        UNROLL for (int r = 0; r < 2; r++) {
            keep_scores(s, at.columns, r, visible_queries(band, at.key, at.query, r, at.lane), hidden);
        }
    } else {
        mask_thread_row(s, band, at, hidden);
    }
}

#endif
