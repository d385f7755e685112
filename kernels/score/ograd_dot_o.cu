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

/* Rows past the end repeat earlier ones, so that all loads can be in flight at once. */
INLINE int row_to_read(const Work *work, int row) {
    return row < work->q.length ? row : clamp_int(row - 16, 0, work->q.length - 1);
}

/* Returns whether the thread's first two rows of o are alike, or its last two. */
INLINE int dot_rows(float *dots, const Call *call, const Work *work, int first_row) {
    float alike[2] = {0, 0};
    UNROLL for (int i = 0; i < 4; i++) dots[i] = 0;
    for (int column = (int)thread_index() % 8 * 8; column < COLUMNS_OF(call->dim_v); column += 64) {
        u32 o[16], d_o[16];
        UNROLL for (int i = 0; i < 4; i++) {
            int row = row_to_read(work, first_row + dot_row(i));
            chunk_read(&o[4 * i], element_of(&call->o, work, row, column), call->o.dim);
            chunk_read(&d_o[4 * i], element_of(&call->d_o, work, row, column), call->d_o.dim);
        }
        UNROLL for (int i = 0; i < 16; i++) {
            if (IN_IS_F32) dots[i / 4] = multiply_add(float_of_bits(o[i]), float_of_bits(d_o[i]), dots[i / 4]);
            if (IN_IS_F32) continue;
            dots[i / 4] = multiply_add(pair_low(o[i]), pair_low(d_o[i]), dots[i / 4]);
            dots[i / 4] = multiply_add(pair_high(o[i]), pair_high(d_o[i]), dots[i / 4]);
        }
        UNROLL for (int i = 0; !IN_IS_F32 && i < 8; i++) {
            u32 x = o[i / 4 * 8 + i % 4], y = o[i / 4 * 8 + i % 4 + 4];
            alike[i / 4] += likeness(pair_low(x), pair_low(y)) + likeness(pair_high(x), pair_high(y));
        }
    }
    UNROLL for (int distance = 4; distance > 0; distance /= 2) {
        UNROLL for (int i = 0; i < 4; i++) dots[i] += warp_exchange(dots[i], distance);
        UNROLL for (int i = 0; !IN_IS_F32 && i < 2; i++) alike[i] += warp_exchange(alike[i], distance);
    }
    return alike[0] > 0 || alike[1] > 0;
}

/* The largest element of any sample's mean, for the warp's rows from `first_row` on. */
INLINE float mean_key(const Call *call, const Work *work, int first_row) {
    Band band = band_of_work(call, work);
    Range keys = band_keys(band, first_row, first_row + 16);
    int diagonal = first_row + window_diagonal(call->window, band.rows, band.keys);
    const char *k = view_row(&call->k, work->sequence, work->kv.start, kv_head_of(call, work->head));
    float mean = 0;
    NO_UNROLL for (int sample = 0; keys.begin < keys.end && sample < DELTA_SAMPLES; sample++) {
        NO_UNROLL for (int column = 2 * (int)(thread_index_anew() % 32); column < call->dim_qk; column += 64) {
            float low = 0, high = 0;
            NO_UNROLL for (int first = 0; first < SAMPLE_KEYS; first += 4) {
                UNROLL for (int i = first; i < first + 4; i++) {
                    const char *key = k + sampled_key(sample, i, keys, diagonal) * call->k.token;
                    u32 pair = pair_read(key + column_bytes(call->k.dim, column), call->k.dim);
                    low += pair_low(pair);
                    high += pair_high(pair);
                }
            }
            mean = max_float(mean, max_float(abs_float(low), abs_float(high)) * (1.0f / SAMPLE_KEYS));
        }
    }
    UNROLL for (int distance = 16; distance > 0; distance /= 2) mean = max_float(mean, warp_exchange(mean, distance));
    return mean;
}

/* Of the terms of a row's delta. The lanes that are four apart share the row, as they do its stats. */
INLINE float sum_of_squares(const Call *call, const Work *work, int row) {
    float squares = 0;
    NO_UNROLL for (int column = (int)(thread_index_anew() & 4) * 2; row < work->q.length && column < call->dim_v;
                   column += 16) {
        u32 o[4], d_o[4];
        chunk_read(o, element_of(&call->o, work, row, column), call->o.dim);
        chunk_read(d_o, element_of(&call->d_o, work, row, column), call->d_o.dim);
        UNROLL for (int i = 0; i < 4; i++) {
            float low = pair_low(o[i]) * pair_low(d_o[i]), high = pair_high(o[i]) * pair_high(d_o[i]);
            squares += low * low + high * high;
        }
    }
    return squares + warp_exchange(squares, 4);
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

/* Reasons for a warp to look again. */
enum { TILE_IS_LARGE = 1, ROWS_ARE_ALIKE = 2 };

INLINE float d_lse_of(const Call *call, const Work *work, int row) {
    return call->d_lse.data && row < work->q.length ? *(const float *)element_of(&call->d_lse, work, row, 0) : 0;
}

/* Returns those that the warp has, which leaves the rest to revise_stats. */
INLINE int write_stats(const OgradParams *p, const Tile *tile) {
    const Call *call = &p->call;
    const Work *work = &tile->work;
    int lane = (int)thread_index_anew() % 32, row = stats_row(), large = sees_large_lse(p, tile);
    float lse = row_lse(call, work, tile->first_row + row), dots[4], *stats = stats_of(p, tile);
    int alike = dot_rows(dots, call, work, tile->first_row);

    /* An empty row tells nothing of the one that it was compared with. */
    alike |= !IN_IS_F32 && lse == INFINITE && tile->first_row + row < work->q.length;
    int reasons =
        (warp_any(large) ? TILE_IS_LARGE : 0) | (warp_any(alike) && warp_any(lse < INFINITE) ? ROWS_ARE_ALIKE : 0);

    float delta = lane % 4 == 0 ? dots[0] : lane % 4 == 1 ? dots[1] : lane % 4 == 2 ? dots[2] : dots[3];
    delta = lse == INFINITE ? 0 : delta - d_lse_of(call, work, tile->first_row + row);
    if (writes_stats()) {
        stats[stats_slot(row)] = lse * LOG2_E;
        stats[TILE_ROWS + stats_slot(row)] = delta;
    }
    LargeRows none = {0, 0, 0};
    if (thread_index() == 0) *(LargeRows *)&stats[2 * TILE_ROWS] = none;
    RowWeight weight = {lse, 0};
    if (call->d_sinks && !reasons) write_sink_term(p, tile, weight, delta);
    return reasons;
}

INLINE void revise_stats(const OgradParams *p, const Tile *tile, int reasons) {
    const Call *call = &p->call;
    int first = warp_uniform(stats_row() / 16 * 16);
    int corrects = !IN_IS_F32 && reasons & ROWS_ARE_ALIKE;
    if (corrects) {
        float squares = sum_of_squares(call, &tile->work, tile->first_row + stats_row());
        corrects = warp_any(rounding_shows(call->scale, squares, mean_key(call, &tile->work, tile->first_row + first)));
    }
    float dots[2], lse = row_lse(call, &tile->work, tile->first_row + stats_row());
    sync_warp();
    UNROLL for (int r = 0; r < 2; r++) {
        int row = first + (int)thread_index_anew() % 32 / 4 + 8 * r;
        dots[r] = stats_of(p, tile)[TILE_ROWS + stats_slot(row)] + d_lse_of(call, &tile->work, tile->first_row + row);
    }
    sync_warp();
    Reweighed found = reweigh(call, &tile->work, tile->first_row + first, stats_row() % 16, lse, corrects,
                              dots WITH_MASK(, &p->mask));
    float *stats = stats_of(p, tile) + stats_slot(stats_row());
    if (corrects) {
        float squares = sum_of_squares(call, &tile->work, tile->first_row + stats_row());
        if (writes_stats() && is_rounding(found.correction, squares, IN_DTYPE)) stats[TILE_ROWS] += found.correction;
    }
    if (call->d_sinks) write_sink_term(p, tile, found.weight, writes_stats() ? stats[TILE_ROWS] : 0);
    if (!(reasons & TILE_IS_LARGE)) return;
    LargeRows rows = {tile->rows, 0, p->excess + entry_of(p, tile)};
    if (thread_index() == 0) *(LargeRows *)&stats_of(p, tile)[2 * TILE_ROWS] = rows;
    if (writes_stats()) *stats = found.weight.reference;
    if (writes_stats() && stats_row() < tile->rows)
        p->excess[entry_of(p, tile) + (u32)stats_row()] = found.weight.excess;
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
    /* Under a mask and without lengths, what comes before is at most an order of the work. One CTA's wait covers it. */
    if (cta_index() > 0) let_next_kernel_start();
    if (!MASKED || params.list.entries || cta_index() == 0) wait_for_previous_kernel();
    if (cta_index() == 0) {
        if (thread_index() == 0) store_for_next_kernel(params.ticket, 0);
        sync_cta();
        let_next_kernel_start();
    }

    /* Backwards, so that what the main kernel reads first is still in L2. */
    NO_UNROLL for (int ticket = (int)(work_tickets(&params.list) - 1 - cta_index()); ticket >= 0;
                   ticket -= (int)cta_count()) {
        Tile tile = tile_of_ticket(&params, ticket);
        int reasons = write_stats(&params, &tile);
        clear_tile(&params, &tile);
        if (!reasons && ticket < (int)cta_count()) return; /* here, since the code beyond would arrive late */
        if (reasons) revise_stats(&params, &tile, reasons);
    }
}
