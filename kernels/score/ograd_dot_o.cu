/* Runs before the backward's main kernel: writes the stats of each query tile, and resets the counters.
 * Constants: IN_DTYPE, TILE_ROWS, and STRIDED if o, dO or dQ cannot be moved 16 bytes at a time. */
#include "mask/bits.h"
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

/* Over the columns of a thread's four rows. */
typedef struct {
    float dots[4], squares[4]; /* of the products of dO and o, and of their squares */
    float alike[2];            /* the likeness of the first two rows of o, and of the last two */
} RowTerms;

INLINE void add_terms(RowTerms *sums, const u32 *o, const u32 *d_o) {
    UNROLL for (int i = 0; i < 16; i++) {
        float *dot = &sums->dots[i / 4], *square = &sums->squares[i / 4];
        if (IN_IS_F32) *dot = multiply_add(float_of_bits(o[i]), float_of_bits(d_o[i]), *dot);
        if (IN_IS_F32) continue;
        float low = pair_low(o[i]) * pair_low(d_o[i]), high = pair_high(o[i]) * pair_high(d_o[i]);
        *dot = *dot + low + high;
        *square = multiply_add(low, low, multiply_add(high, high, *square));
        if (i / 4 % 2 == 0) continue;
        sums->alike[i / 8] +=
            likeness(pair_low(o[i - 4]), pair_low(o[i])) + likeness(pair_high(o[i - 4]), pair_high(o[i]));
    }
}

INLINE RowTerms sum_terms(const Call *call, const Work *work, int first_row) {
    RowTerms sums = {{0, 0, 0, 0}, {0, 0, 0, 0}, {0, 0}};
    for (int column = (int)thread_index() % 8 * 8; column < COLUMNS_OF(call->dim_v); column += 64) {
        u32 o[16], d_o[16];
        UNROLL for (int i = 0; i < 4; i++) {
            int row = row_to_read(work, first_row + dot_row(i));
            chunk_read(&o[4 * i], element_of(&call->o, work, row, column), call->o.dim);
            chunk_read(&d_o[4 * i], element_of(&call->d_o, work, row, column), call->d_o.dim);
        }
        add_terms(&sums, o, d_o);
    }
    return sums;
}

/* Sums four values over the eight lanes that share them, and gives lane i the sum of value i % 4. */
INLINE float own_sum(const float *four, int lane) {
    float two[2];
    UNROLL for (int i = 0; i < 2; i++) {
        two[i] =
            (lane & 1 ? four[2 * i + 1] : four[2 * i]) + warp_exchange(lane & 1 ? four[2 * i] : four[2 * i + 1], 1);
    }
    float half = (lane & 2 ? two[1] : two[0]) + warp_exchange(lane & 2 ? two[0] : two[1], 2);
    return half + warp_exchange(half, 4);
}

/* Whether half of the warp's pairs of rows are, among those in which neither row is empty. */
INLINE int rows_are_alike(const float *alike, int is_empty, int lane) {
    const float by_row[4] = {alike[0], alike[0], alike[1], alike[1]};
    float own = own_sum(by_row, lane);
    u32 empty = warp_ballot(is_empty), told = ~(empty | empty >> 1) & 0x55555555u;
    return 2 * count_bits(warp_ballot(own > 0) & told) >= count_bits(told);
}

/* The largest element of a sample's mean, among the thread's eight columns. */
INLINE float sample_mean(const View *k, const char *columns, int sample, Range keys, int diagonal) {
    u32 pairs[SAMPLE_KEYS];
    float largest = 0;
    UNROLL for (int i = 0; i < SAMPLE_KEYS; i += 4) {
        int key = sampled_key(sample, i + (int)(thread_index_anew() % 32 / 8), keys, diagonal);
        chunk_read(&pairs[i], columns + key * k->token, k->dim);
    }
    UNROLL for (int j = 0; j < 8; j++) {
        float sum = 0;
        UNROLL for (int i = j / 2; i < SAMPLE_KEYS; i += 4) sum += j % 2 ? pair_high(pairs[i]) : pair_low(pairs[i]);
        sum += warp_exchange(sum, 8);
        largest = max_float(largest, abs_float(sum + warp_exchange(sum, 16)));
    }
    return largest * (1.0f / SAMPLE_KEYS);
}

/* The largest of any sample, for the warp's rows from `first_row` on. Few keys average too little to matter. */
INLINE float mean_key(const Call *call, const Work *work, int first_row) {
    Band band = band_of_work(call, work);
    Range keys = band_keys(band, first_row, first_row + 16);
    if (keys.end - keys.begin <= SAMPLE_KEYS) return 0;
    int diagonal = first_row + window_diagonal(call->window, band.rows, band.keys);
    int samples = MASKED || SCORES & SCORE_FUNCTION || uses(call, SCORE_BIAS | SCORE_ALIBI) ? DELTA_SAMPLES : 1;
    const char *k = view_row(&call->k, work->sequence, work->kv.start, kv_head_of(call, work->head));
    float mean = 0;
    NO_UNROLL for (int sample = 0; sample < samples; sample++) {
        NO_UNROLL for (int first = 0; first < call->dim_qk; first += 64) {
            int column = min_int(first + (int)thread_index_anew() % 8 * 8, call->dim_qk - 8);
            mean =
                max_float(mean, sample_mean(&call->k, k + column_bytes(call->k.dim, column), sample, keys, diagonal));
        }
    }
    UNROLL for (int distance = 4; distance > 0; distance /= 2) mean = max_float(mean, warp_exchange(mean, distance));
    return mean;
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

/* No mean key is taken to exceed this, times the scale. So the small dO of real training needs no look at the keys. */
#define LARGEST_MEAN_KEY 256.0f

/* Returns those that the warp has, which leaves the rest to revise_stats. That needs the `squares` of the lane's row.
 */
INLINE int write_stats(const OgradParams *p, const Tile *tile, float *squares) {
    const Call *call = &p->call;
    const Work *work = &tile->work;
    int lane = (int)thread_index_anew() % 32, row = stats_row(), large = sees_large_lse(p, tile);
    float lse = row_lse(call, work, tile->first_row + row), *stats = stats_of(p, tile);
    RowTerms sums = sum_terms(call, work, tile->first_row);
    float delta = own_sum(sums.dots, lane);
    int reasons = warp_any(large) ? TILE_IS_LARGE : 0;
    if (!IN_IS_F32) {
        *squares = own_sum(sums.squares, lane);
        int may_show = warp_any(lse < INFINITE && rounding_shows(1, *squares, LARGEST_MEAN_KEY));
        int is_empty = lse == INFINITE && tile->first_row + row < work->q.length;
        if (rows_are_alike(sums.alike, is_empty, lane) & may_show) reasons |= ROWS_ARE_ALIKE;
    }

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

INLINE void revise_stats(const OgradParams *p, const Tile *tile, int reasons, float squares) {
    const Call *call = &p->call;
    int first = warp_uniform(stats_row() / 16 * 16);
    int corrects = !IN_IS_F32 && reasons & ROWS_ARE_ALIKE &&
                   warp_any(rounding_shows(call->scale, squares, mean_key(call, &tile->work, tile->first_row + first)));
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
    if (writes_stats() && is_rounding(found.correction, squares, IN_DTYPE)) stats[TILE_ROWS] += found.correction;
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
        float squares = 0;
        int reasons = write_stats(&params, &tile, &squares);
        clear_tile(&params, &tile);
        if (!reasons && ticket < (int)cta_count()) return; /* here, since the code beyond would arrive late */
        if (reasons) revise_stats(&params, &tile, reasons, squares);
    }
}
