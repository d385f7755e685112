/* The stats of one row, for a kernel whose tiles are not those of the stats. */
#ifndef SCORE_ROW_STATS_H
#define SCORE_ROW_STATS_H

#include "score/hook.h"
#include "score/softmax.h"

/* A tile of scores. */
typedef struct {
    int sequence, head, row, key;
    Span q, kv;
} Place;

/* Also sets the row's delta. */
INLINE RowWeight row_stats(float *delta, const OgradParams *p, const Place *at, int row) {
    RowWeight found = {-MINUS_INFINITY, 0};
    if (row >= at->q.length) return found;
    int rows = p->list.tile_size, slot = stats_slot(row % rows);
    u32 first = p->first_query_tiles ? p->first_query_tiles[at->sequence] : (u32)at->sequence * p->list.tiles;
    u64 tile = (u64)(first + (u32)(row / rows)) * (u32)p->call.heads_q + (u32)at->head;
    const float *stats = (const float *)(p->stats + tile * STATS_BYTES((u32)rows));
    float lse = *(const float *)view_row(&p->call.lse, at->sequence, at->q.start + row, at->head);
    const LargeRows *large = large_rows_of((const char *)stats, rows);
    if (lse != MINUS_INFINITY) found.reference = large->count ? stats[slot] : lse;
    if (large->count) found.excess = excess_of(large, row % rows);
    *delta = stats[rows + slot];
    return found;
}

#endif
