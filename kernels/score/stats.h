/* What the backward needs of each query row. ograd_dot_o writes it. The host includes this too.
 *
 * The stats of one head's tile of `rows` queries are:
 *
 *   [rows] floats  lse * log2(e); +infinity for a row that is empty or past the end
 *   [rows] floats  delta: the sum of dO * o, less dLSE, and corrected where math/delta.h says; 0 for such a row
 *   LargeRows
 *
 * Rows are in the order of stats_slot. Tile t of a head is at index (first_query_tile + t) * heads_q + head.
 *
 * A tile with an lse beyond LARGE_LOGIT is large. The rounding of such an lse has lost part of the row's sum, or all of
 * it. So the first array then holds a reference logit, and P = 2^((logit - reference) * log2(e) - excess). */
#ifndef SCORE_STATS_H
#define SCORE_STATS_H

#include "work/tickets.h"

typedef struct ALIGNED(16) {
    int count; /* of the tile's rows in the sequence; 0 unless the tile is large */
    int unused;
    const float *excess; /* of each of those, in order */
} LargeRows;

#define STATS_DELTA_AT(rows) (4 * (rows))
#define STATS_LARGE_AT(rows) (8 * (rows))
#define STATS_BYTES(rows) (STATS_LARGE_AT(rows) + 16)

/* With queries along an accumulator's columns, a thread finds its four of each 16 in one 16-byte load. */
INLINE int stats_slot(int row) { return row / 16 * 16 + row / 2 % 4 * 4 + row / 8 % 2 * 2 + row % 2; }

INLINE const LargeRows *large_rows_of(const char *stats, int rows) {
    return (const LargeRows *)(stats + STATS_LARGE_AT((i64)rows));
}

/* In a large tile. A row past the end gets some finite value. */
INLINE float excess_of(const LargeRows *large, int row) { return large->excess[min_int(row, large->count - 1)]; }

/* For an array with one entry for each query and head, whatever the lengths: where a tile's `rows` rows begin, one
 * after the other. `row` is its first, and `rows` counts only those in the sequence. */
INLINE u64 entry_of_tile(const Call *call, const Work *work, int row, int rows, int head) {
    u64 first = call->queries.offsets ? (u64)work->q.start : (u64)work->sequence * (u32)call->queries.tokens;
    return (first + (u32)row) * (u32)call->heads_q + (u64)(u32)head * (u32)rows;
}

#endif
