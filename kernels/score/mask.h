/* Masks on a warp's 16 rows of scores, in the accumulator layout of mma and wgmma.
 *
 * A thread holds two rows, lane / 4 and lane / 4 + 8, and shares each with the rest of its quad. `columns` is a
 * constant, a multiple of 16 up to 128. In the backward the rows are keys and the columns are queries. */
#ifndef SCORE_MASK_H
#define SCORE_MASK_H

#include "math/band.h"
#include "ptx/ptx.h"

#define MINUS_INFINITY float_of_bits(0xff800000u)

/* The index of a thread's j-th score in its row r, which lies in column 8 (j / 2) + 2 (lane % 4) + j % 2. */
INLINE int score_index(int r, int j) { return j / 2 * 4 + 2 * r + j % 2; }

/* The inverse: the j of the score with this index. */
INLINE int column_of(int score) { return score / 4 * 2 + score % 2; }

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

/* Keeps the columns [begin, end) of row r. */
INLINE void keep_columns(float *s, int columns, int r, int begin, int end, int lane, float hidden) {
    keep_scores(s, columns, r, scores_before(end, lane) & ~scores_before(begin, lane), hidden);
}

/* The warp's first row is query `row`, and its first column is key `key`. Each query fills 2^shift rows. */
INLINE void mask_keys_of_heads(float *s, int columns, Band band, int row, int shift, int key, int lane, float hidden) {
    UNROLL for (int r = 0; r < 2; r++) {
        int own = row + ((lane / 4 + 8 * r) >> shift);
        keep_columns(s, columns, r, own + band.first - key, min_int(own + band.end, band.keys) - key, lane, hidden);
    }
}

INLINE void mask_keys(float *s, int columns, Band band, int row, int key, int lane, float hidden) {
    mask_keys_of_heads(s, columns, band, row, 0, key, lane, hidden);
}

/* The warp's first row is key `key`, and its first column is query `row`. Bit j is for the j-th score of row r. */
INLINE u32 visible_queries(Band band, int key, int row, int r, int lane) {
    int own = key + lane / 4 + 8 * r, end = own < band.keys ? own - band.first + 1 - row : 0;
    return scores_before(end, lane) & ~scores_before(own - band.end + 1 - row, lane);
}

INLINE void mask_queries(float *s, int columns, Band band, int key, int row, int lane, float hidden) {
    UNROLL for (int r = 0; r < 2; r++) keep_scores(s, columns, r, visible_queries(band, key, row, r, lane), hidden);
}

#endif
