/* Runs before the backward's main kernel: writes the stats of each query tile, and resets the counters.
 * Constants: IN_DTYPE, TILE_ROWS, and STRIDED if o, dO or dQ cannot be moved 16 bytes at a time. */
#include "score/reweigh.h"
#include "work/walk.h"
#if MASKED
#include "work/mask_walk.h"
#endif

STATIC_ASSERT(TILE_ROWS == 32 || TILE_ROWS == 64 || TILE_ROWS == 128, "unsupported height of a tile of stats");

#define INFINITE float_of_bits(0x7f800000u)

/* Eight lanes share a row, and each warp takes 16 rows, four at a time. */
INLINE int dot_row(int i) {
    u32 thread = thread_index_anew();
    return (int)(thread / 32 * 16 + thread % 32 / 8) + 4 * i;
}

INLINE char *element_of(const View *view, const Work *work, int row, int column) {
    return view_row(view, work->sequence, work->q.start + row, work->head) + column_bytes(view->dim, column);
}

/* Rows past the end repeat the last one, so that all loads can be in flight at once. */
INLINE void dot_rows(float *dots, const Call *call, const Work *work, int first_row) {
    UNROLL for (int i = 0; i < 4; i++) dots[i] = 0;
    for (int column = (int)thread_index() % 8 * 8; column < COLUMNS_OF(call->dim_v); column += 64) {
        u32 o[16], d_o[16];
        UNROLL for (int i = 0; i < 4; i++) {
            int row = min_int(first_row + dot_row(i), work->q.length - 1);
            chunk_read(&o[4 * i], element_of(&call->o, work, row, column), call->o.dim);
            chunk_read(&d_o[4 * i], element_of(&call->d_o, work, row, column), call->d_o.dim);
        }
        UNROLL for (int i = 0; i < 16; i++) {
            if (IN_IS_F32) dots[i / 4] = multiply_add(float_of_bits(o[i]), float_of_bits(d_o[i]), dots[i / 4]);
            if (IN_IS_F32) continue;
            dots[i / 4] = multiply_add(pair_low(o[i]), pair_low(d_o[i]), dots[i / 4]);
            dots[i / 4] = multiply_add(pair_high(o[i]), pair_high(d_o[i]), dots[i / 4]);
        }
    }
    UNROLL for (int i = 0; i < 4; i++) {
        UNROLL for (int distance = 4; distance > 0; distance /= 2) dots[i] += warp_exchange(dots[i], distance);
    }
}

/* +infinity makes every P of the row 0. */
INLINE float row_lse(const Call *call, const Work *work, int row) {
    float lse = row < work->q.length ? *(const float *)element_of(&call->lse, work, row, 0) : INFINITE;
    return lse == -INFINITE ? INFINITE : lse;
}

INLINE void zero_dq(const Call *call, const Work *work, int first_row) {
    const u32 zeros[4] = {0, 0, 0, 0};
    for (int i = 0; i < 4 && first_row + dot_row(i) < work->q.length; i++) {
        for (int column = (int)thread_index() % 8 * 8; column < COLUMNS_OF(call->dim_qk); column += 64)
            chunk_store(element_of(&call->dq, work, first_row + dot_row(i), column), call->dq.dim, zeros);
    }
}

/* One head's tile of queries. */
typedef struct {
    Work work;
    int first_row, rows;
    u32 index; /* of its stats */
} Tile;

INLINE Tile tile_of_ticket(const OgradParams *p, int ticket) {
    Work work = work_of_ticket(&p->call, &p->list, (u32)ticket);
    int first_row = work.rank * TILE_ROWS;
    Tile tile = {work, first_row, min_int(work.q.length - first_row, TILE_ROWS),
                 (work.first_query_tile + (u32)work.rank) * (u32)p->call.heads_q + (u32)work.head};
    return tile;
}

/* Lanes 0 to 3 of each eight write the stats of its four rows. */
INLINE int writes_stats(void) { return thread_index() % 8 < 4; }
INLINE int stats_row(void) { return dot_row((int)thread_index_anew() % 4); }

INLINE float *stats_of(const OgradParams *p, const Tile *tile) {
    return (float *)(p->stats + (u64)tile->index * STATS_BYTES(TILE_ROWS));
}

INLINE u64 entry_of(const OgradParams *p, const Tile *tile) {
    return entry_of_tile(&p->call, &tile->work, tile->first_row, tile->rows, tile->work.head);
}

INLINE void write_sink_term(const OgradParams *p, const Tile *tile, RowWeight weight, float delta) {
    float term = writes_stats() ? -delta * weight_in_row(weight, p->call.sinks[tile->work.head]) : 0;
    UNROLL for (int distance = 16; distance > 0; distance /= 2) term += warp_exchange(term, distance);
    if (thread_index() % 32 == 0) p->sink_terms[(u64)tile->index * (TILE_ROWS / 16) + thread_index_anew() / 32] = term;
}

/* A warp's lanes look at all rows of the tile between them. */
INLINE int sees_large_lse(const OgradParams *p, const Tile *tile) {
    int large = 0, row = tile->first_row + (int)thread_index_anew() % 32;
    UNROLL for (int i = 0; i < TILE_ROWS; i += 32) large |= is_large(row_lse(&p->call, &tile->work, row + i));
    return large;
}

/* Returns whether the tile is large, which leaves the rest to write_large_stats. */
INLINE int write_stats(const OgradParams *p, const Tile *tile) {
    const Call *call = &p->call;
    const Work *work = &tile->work;
    int lane = (int)thread_index_anew() % 32, row = stats_row(), large = sees_large_lse(p, tile);
    float lse = row_lse(call, work, tile->first_row + row), dots[4], *stats = stats_of(p, tile);
    dot_rows(dots, call, work, tile->first_row);
    large = warp_any(large);

    float delta = lane % 4 == 0 ? dots[0] : lane % 4 == 1 ? dots[1] : lane % 4 == 2 ? dots[2] : dots[3];
    if (lse == INFINITE)
        delta = 0;
    else if (call->d_lse.data)
        delta -= *(const float *)element_of(&call->d_lse, work, tile->first_row + row, 0);
    if (writes_stats()) {
        stats[stats_slot(row)] = lse * LOG2_E;
        stats[TILE_ROWS + stats_slot(row)] = delta;
    }
    LargeRows none = {0, 0, 0};
    if (thread_index() == 0) *(LargeRows *)&stats[2 * TILE_ROWS] = none;
    RowWeight weight = {lse, 0};
    if (call->d_sinks && !large) write_sink_term(p, tile, weight, delta);
    return large;
}

INLINE void write_large_stats(const OgradParams *p, const Tile *tile) {
    int row = stats_row();
    float lse = row_lse(&p->call, &tile->work, tile->first_row + row);
    RowWeight weight = reweigh(&p->call, &tile->work, tile->first_row + warp_uniform(row / 16 * 16), row % 16,
                               lse WITH_MASK(, &p->mask));
    float *stats = stats_of(p, tile) + stats_slot(stats_row());
    LargeRows rows = {tile->rows, 0, p->excess + entry_of(p, tile)};
    if (thread_index() == 0) *(LargeRows *)&stats_of(p, tile)[2 * TILE_ROWS] = rows;
    if (writes_stats()) *stats = weight.reference;
    if (writes_stats() && stats_row() < tile->rows) p->excess[entry_of(p, tile) + (u32)stats_row()] = weight.excess;
    if (p->call.d_sinks) write_sink_term(p, tile, weight, writes_stats() ? stats[TILE_ROWS] : 0);
}

INLINE void clear_tile(const OgradParams *p, const Tile *tile) {
    u32 zeros[4] = {0, 0, 0, 0};
    if (thread_index() == 0) p->turns[tile->index] = 0;
    for (u32 at = 16 * thread_index_anew(); at < (u32)tile->rows * p->zeroed_bytes; at += 16 * OGRAD_THREADS(TILE_ROWS))
        global_store_words(p->zeroed + entry_of(p, tile) * p->zeroed_bytes + at, zeros);
#if MASKED
    if (!p->claims) return; /* the main kernels then write all of dQ */
    i64 plane = plane_of(&p->mask.shape, tile->work.sequence, tile->work.head);
    Band band = band_of_work(&p->call, &tile->work);
    Claims claims = {0, blocks_before_key(&p->mask, plane, band, tile->first_row, TILE_ROWS, 2 * CELL, NO_KEY)};
    if (thread_index() == 0) p->claims[tile->index] = claims;
    if (claims.turns == 0)
#else
    if (dq_has_no_turn(band_of_work(&p->call, &tile->work), tile->first_row, TILE_ROWS))
#endif
        zero_dq(&p->call, &tile->work, tile->first_row);
}

/* Of an SM. Addresses take more registers where they are strided, under a mask, and before sm_90, and so
 * do the products of fp32. */
#define RESIDENT_THREADS (STRIDED || MASKED || IN_IS_F32 ? 512 : TARGET < 90 ? 640 : 1024)

KERNEL(regard_ograd_dot_o, OGRAD_THREADS(TILE_ROWS), RESIDENT_THREADS / OGRAD_THREADS(TILE_ROWS), OgradParams) {
    let_next_kernel_start();
    /* Under a mask and without lengths, what comes before is at most an order of the work. One CTA's wait covers it. */
    if (!MASKED || params.list.entries || cta_index() == 0) wait_for_previous_kernel();
    if (cta_index() == 0 && thread_index() == 0) *params.ticket = 0;

    /* Backwards, so that what the main kernel reads first is still in L2. */
    NO_UNROLL for (int ticket = (int)(work_tickets(&params.list) - 1 - cta_index()); ticket >= 0;
                   ticket -= (int)cta_count()) {
        Tile tile = tile_of_ticket(&params, ticket);
        int large = write_stats(&params, &tile);
        clear_tile(&params, &tile);
        if (!large && ticket < (int)cta_count()) return; /* here, since the code beyond would arrive late */
        if (large) write_large_stats(&params, &tile);
    }
}
