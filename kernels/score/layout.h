/* Which scores a thread holds. Masks, the score hook and softmax are written against these layouts.
 *
 *     QUAD_ROWS     An accumulator of mma or wgmma. A warp has a strip of 16 rows, which are queries. A thread holds
 *                   the rows lane / 4 and lane / 4 + 8, and shares each with the rest of its quad of four lanes.
 *     QUAD_COLUMNS  The same, transposed: the rows are keys, and the columns queries. The backward uses it.
 *     QUAD_ROW      One of a thread's two rows alone, for a kernel whose rows have no pattern. Its query is its own.
 *     THREAD_ROW    Tensor memory. A warp has 32 queries, and each thread one whole row. */
#ifndef SCORE_LAYOUT_H
#define SCORE_LAYOUT_H

#include "ptx/ptx.h"

#define MINUS_INFINITY float_of_bits(0xff800000u)

enum { QUAD_ROWS, QUAD_COLUMNS, QUAD_ROW, THREAD_ROW };

/* Where a warp's scores lie in their sequence. */
typedef struct {
    int layout;     /* a constant */
    int query, key; /* the first of each */
    int columns;    /* a constant: a multiple of 16, up to 128 */
    int lane;
    int gqa_shift;      /* pack GQA, in QUAD_ROWS: each query fills 2^gqa_shift rows, one for each of as many heads */
    int columns_before; /* a constant: it is the later part of a wider place, whose addresses it shares */
    const u32 *bias;    /* with STAGED_BIAS: the registers that hold it, a word for each two scores */
} ScorePlace;

INLINE ScorePlace place_of(int layout, int query, int key, int columns, int lane) {
    ScorePlace at = {layout, query, key, columns, lane, 0, 0, 0};
    return at;
}

INLINE int score_count(ScorePlace at) {
    return at.columns / (at.layout == THREAD_ROW ? 1 : at.layout == QUAD_ROW ? 4 : 2);
}

/* The first of this thread's scores that shares a row with score i. */
INLINE int first_in_row(ScorePlace at, int i) {
    return at.layout == QUAD_ROWS || at.layout == QUAD_COLUMNS ? i & 2 : 0;
}

/* With pack GQA, how many heads a warp's row `row` lies after the first. A thread's two rows have the same. */
INLINE int head_of_row(int row, int gqa_shift) { return row & ((1 << gqa_shift) - 1); }

/* The query and key of this thread's score i. */
INLINE int query_of_score(ScorePlace at, int i) {
    if (at.layout == THREAD_ROW) return at.query + at.lane;
    if (at.layout == QUAD_ROW) return at.query;
    if (at.layout == QUAD_COLUMNS) return at.query + 2 * (at.lane % 4) + (i / 4 * 8 + i % 2);
    return at.query + (at.lane / 4 >> at.gqa_shift) + ((i & 2) * 4 >> at.gqa_shift);
}

INLINE int key_of_score(ScorePlace at, int i) {
    if (at.layout == THREAD_ROW) return at.key + i;
    if (at.layout == QUAD_COLUMNS) return at.key + at.lane / 4 + (i & 2) * 4;
    return at.key + 2 * (at.lane % 4) + (i / (at.layout == QUAD_ROW ? 2 : 4) * 8 + i % 2);
}

/* ---- Quads ---- */

/* The index of a thread's j-th score in its row r, which lies in column 8 (j / 2) + 2 (lane % 4) + j % 2. */
INLINE int score_index(int r, int j) { return j / 2 * 4 + 2 * r + j % 2; }

/* The inverse: the j of the score with this index. */
INLINE int column_of(int score) { return score / 4 * 2 + score % 2; }

INLINE float quad_max(float x) {
    x = max_float(x, warp_exchange(x, 1));
    return max_float(x, warp_exchange(x, 2));
}

INLINE float quad_sum(float x) {
    x += warp_exchange(x, 1);
    return x + warp_exchange(x, 2);
}

INLINE void floats_clear(float *values, int count) { UNROLL for (int i = 0; i < count; i++) values[i] = 0; }

#endif
