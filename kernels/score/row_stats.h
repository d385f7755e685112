/* Reads the stats of one query from global memory, whatever the height of their tiles. */
#ifndef SCORE_ROW_STATS_H
#define SCORE_ROW_STATS_H

#include "score/softmax.h"

/* A tile of scores. */
typedef struct {
    int sequence, head, row, key;
    Span q, kv;
} Place;

typedef struct {
    float first, delta; /* of the two arrays */
    const LargeRows *large;
    int is_large, row;
} RowStats;

/* No load waits for another. The row must be one of the sequence's. */
INLINE RowStats load_row_stats(const OgradParams *p, int sequence, int head, int row) {
    int rows = p->list.tile_size, own = row & (rows - 1);
    u32 first = p->first_query_tiles ? p->first_query_tiles[sequence] : (u32)sequence * p->list.tiles;
    u64 tile = (u64)(first + ((u32)row >> (31 - leading_zeros((u32)rows)))) * (u32)p->call.heads_q + (u32)head;
    const char *stats = p->stats + tile * STATS_BYTES((u32)rows);
    const float *values = (const float *)stats + stats_slot(own);
    RowStats loaded = {values[0], values[rows], large_rows_of(stats, rows), large_rows_of(stats, rows)->count, own};
    return loaded;
}

/* Outside a large tile, the whole lse passes for the excess. */
INLINE RowWeight weight_of_stats(RowStats stats) {
    RowWeight weight = {0, stats.first};
    if (stats.is_large) {
        weight.reference = stats.first;
        weight.excess = excess_of(stats.large, stats.row);
    }
    return weight;
}

/* Of any row. Also sets its delta. */
INLINE RowWeight row_stats(float *delta, const OgradParams *p, const Place *at, int row) {
    RowWeight found = {-MINUS_INFINITY, 0};
    if (row >= at->q.length) return found;
    RowStats stats = load_row_stats(p, at->sequence, at->head, row);
    *delta = stats.delta;
    return weight_of_stats(stats);
}

#endif
