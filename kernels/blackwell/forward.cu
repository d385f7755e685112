/* The FP8 forward for sm_100, sm_103 and sm_107.
 *
 * The grid is persistent, and its CTAs work in pairs. A tile is 512 query rows of one head, in two groups, and a step
 * is 128 keys. Each CTA loads half of a step's K and V, and one product serves the rows of both (products.h).
 *
 * S, P and o lie in tensor memory. A CTA has a warpgroup for each group, with a row for each thread, which repeats:
 *
 *     take S into registers and free its TMEM; make P; wait for the previous P V; rescale o if need be; hand P over.
 *
 * So the next S is made while this one becomes P, and exponentials, which take longer than the products, never pause.
 * No two products rely on running in order unless they have the same result. */
#include "blackwell/products.h"
#include "io/fp8_output.h"
#include "score/softmax_fp8.h"

enum {
    PIECE = 32, /* columns of one load or store of tensor memory */
    OUT_BYTES = DTYPE_BYTES(OUT_DTYPE),
    BOX_BYTES = 32 * 128 /* of o: 128 bytes of each of a warp's rows */
};

/* A row's reference is raised only for a logit this far above it. Up to there, P stays within its type. */
#define HEADROOM (FP8_DTYPE == DTYPE_E4M3 ? 2.5f : 5.25f)

/* It falls when the mean weight of the run is below 2^-DEPTH of its own. In e4m3, less than 1% underflows till then. */
#define DEPTH 8

/* Lives in registers: every function is inlined, and every index is a constant. */
typedef struct {
    float top, sum;        /* as in Rows, but of a whole row */
    u32 steps;             /* so far, over all tiles */
    u32 magnitude;         /* for out_amax */
    u32 tmem;              /* column 0 of the warp's lanes */
    int group, warp, lane; /* `warp` counts within the group */
    ScoreHead head;
    Shared *shared;
} Row;

/* ---- Softmax ---- */

INLINE void take_scores(const Row *r, float *s) {
    take_tmem(shared_address(&r->shared->s_full[r->group]), r->steps);
    UNROLL for (int i = 0; i < KEYS; i += PIECE) tensor_load(&s[i], r->tmem + S_TMEM + i);
    tensor_wait_loads();
    give_tmem(shared_address(&r->shared->s_empty));
}

/* Returns the factor for the row's sums: mostly 1. `keys` counts those of the run, with this step's. */
INLINE float move_reference(Row *r, const float *s, float scale, int keys) {
    float four[4] = {s[0], s[1], s[2], s[3]};
    UNROLL for (int i = 4; i < KEYS; i++) four[i % 4] = max_float(four[i % 4], s[i]);
    float largest = multiply_rounded(max_float(max_float(four[0], four[1]), max_float(four[2], four[3])), scale);
    float before = r->top;
    r->top = largest - before > HEADROOM ? largest : before;
    if (r->sum < light_sum(keys, DEPTH)) r->top = max_float(largest, lowest_reference(before, r->sum));
    return r->top == before ? 1 : reference_factor(before, r->top);
}

/* Makes P as rows_weight does, and returns its sum before rounding. */
INLINE float exponentiate_row(u32 *p, float *s, float top, float scale) {
    if (abs_float(top) > LARGE_LOGIT) {
        UNROLL for (int i = 0; i < KEYS; i++) s[i] = multiply_rounded(s[i], scale) - top;
        scale = 1;
        top = 0;
    }
    sync_warp();
    float sums[4] = {0, 0, 0, 0}, offset = multiply_add(top, -LOG2_E, -P_SHIFT);
    UNROLL for (int i = 0; i < KEYS; i += 2) {
        multiply_add_two(&s[i], scale * LOG2_E, offset);
        s[i] = fast_exp2(s[i]);
        s[i + 1] = fast_exp2(s[i + 1]);
        add_two(&sums[i % 4], &s[i]);
        if (i % 4) p[i / 4] = pack_fp8(s[i - 2], s[i - 1], s[i], s[i + 1]);
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

/* Until then P and o belong to the tensor cores. */
INLINE void await_previous_product(const Row *r) { take_tmem(empty_of(&r->shared->p_slots[r->group]), r->steps - 1); }

INLINE u32 output_tmem(const Row *r) { return r->tmem + O_TMEM + (u32)r->group * DIM; }

INLINE void store_piece(const Row *r, u32 column, const float *o, float factor) {
    u32 words[PIECE];
    UNROLL for (int i = 0; i < PIECE; i++) words[i] = bits_of_float(o[i] * factor);
    tensor_store(output_tmem(r) + column, words);
}

INLINE void rescale_output(const Row *r, float factor) {
    NO_UNROLL for (u32 column = 0; column < DIM; column += PIECE) {
        float o[PIECE];
        tensor_load(o, output_tmem(r) + column);
        tensor_wait_loads();
        store_piece(r, column, o, factor);
    }
}

/* The warp's rows start at `row`. `index` counts the steps of a run, whose first P V overwrites o. */
INLINE void take_step(Row *r, const Call *call, Band band, Fp8Scales scales, int row, int key, int index) {
    float s[KEYS];
    u32 p[KEYS / 4];

    /* Take S into registers, which frees its TMEM for the other group, and make masked logits. */
    ScorePlace at = place_of(THREAD_ROW, row, key, KEYS, r->lane);
    take_scores(r, s);
    make_logits(s, s, call, &r->head, at);
    if (!MAKES_LOGITS && scales.factor != 1) {
        UNROLL for (int i = 0; i < KEYS; i++) s[i] *= scales.factor;
    }
    if (!band_covers(band, row, 32, key, KEYS)) mask_scores(s, band, at, MINUS_INFINITY);

    /* Move the reference if need be, and make P. */
    float factor = move_reference(r, s, scales.scale, (index + 1) * KEYS);
    r->sum = multiply_add(r->sum, factor, exponentiate_row(p, s, r->top, scales.scale));

    /* Wait for the P V before, rescale o if the reference moved, and hand P to the products. */
    await_previous_product(r);
    tensor_store(r->tmem + P_TMEM + (u32)r->group * KEYS / 4, p);
    if (warp_any(index > 0 && factor != 1)) rescale_output(r, factor);
    tensor_wait_stores();
    give_tmem(full_of(&r->shared->p_slots[r->group]));
    r->steps++;
}

/* The last run leaves the whole sum in o's TMEM. */
INLINE void end_run(Row *r, Carried *carry, int is_first, int is_last) {
    float o[DIM];
    await_previous_product(r);
    UNROLL for (int i = 0; i < DIM; i += PIECE) tensor_load(&o[i], output_tmem(r) + i);
    tensor_wait_loads();
    rows_carry_add(carry, CARRY_STAGED, &r->top, &r->sum, 1, o, DIM, is_first, is_last);
    if (!is_last) return;
    UNROLL for (u32 column = 0; column < DIM; column += PIECE) store_piece(r, column, &o[column], 1);
    tensor_wait_stores();
}

INLINE void take_steps(Row *r, const Call *call, const Tile *tile, Fp8Scales scales, int row, int begin, int end) {
    Carried carry[ROWS_CARRY_PIECES(DIM, CARRY_STAGED)];
    NO_UNROLL for (int first = begin;; first += RUN_STEPS) {
        int left = end - first;
        r->top = LOWEST_FLOAT;
        r->sum = 0;
        NO_UNROLL for (int i = 0; i < min_int(left, RUN_STEPS); i++) {
            take_step(r, call, tile->band, scales, row, tile->key + (first + i) * KEYS, i);
        }
        if (end - begin > RUN_STEPS) end_run(r, carry, first == begin, left <= RUN_STEPS);
        if (left <= RUN_STEPS) return;
    }
}

/* ---- The output ---- */

/* Rounds a piece of the thread's row into its warp's boxes. */
INLINE void stage_piece(u32 boxes, int lane, int column, const float *o) {
    UNROLL for (int i = 0; i < PIECE; i += 16 / OUT_BYTES) {
        float words[4];
        UNROLL for (int j = 0; j < 4; j++) words[j] = float_of_bits(pack_output(OUT_DTYPE, &o[i + 4 / OUT_BYTES * j]));
        int byte = (column + i) * OUT_BYTES;
        shared_store_floats(boxes + (u32)(byte / 128 * BOX_BYTES + lane * 128 + (byte % 128 ^ lane % 8 * 16)), words);
    }
}

/* Each warp sends its own 32 rows, and TMA drops those past the end. Without steps, o's TMEM holds nothing. */
INLINE void store_output(Row *r, const BlackwellParams *p, const Tile *tile, Fp8Scales scales, int row, int has_steps) {
    const Work *work = &tile->work;
    const Call *call = &p->call;
    int own = row + r->lane, is_row = own < tile->band.rows;
    float lse, sink = call->sinks ? call->sinks[work->head] : MINUS_INFINITY;
    float factor = finish_softmax(&lse, r->top, r->sum, sink) * scales.v;
    if (call->lse.data && is_row) *(float *)view_row(&call->lse, work->sequence, work->q.start + own, work->head) = lse;

    u32 boxes = shared_address(r->shared->o) + (u32)(4 * r->group + r->warp) * OUT_BYTES * BOX_BYTES, magnitude = 0;
    bulk_wait_read();
    sync_warp();
    await_previous_product(r);
    UNROLL for (int column = 0; column < DIM; column += PIECE) {
        float o[PIECE] = {0};
        if (has_steps) tensor_load(o, output_tmem(r) + column);
        tensor_wait_loads();
        UNROLL for (int i = 0; i < PIECE; i++) {
            magnitude = larger_magnitude(magnitude, o[i]);
            o[i] *= factor * scales.out;
        }
        stage_piece(boxes, r->lane, column, o);
    }
    if (is_row) r->magnitude = larger_magnitude(r->magnitude, float_of_bits(magnitude) * factor);

    fence_async_shared();
    sync_warp();
    if (elect_one() && row < tile->band.rows) {
        Origin origin = origin_of(&call->o, work->sequence, work->q, work->head);
        UNROLL for (int i = 0; i < OUT_BYTES; i++) {
            int at[5] = {128 * i, origin.head, origin.row + row, origin.low, origin.high};
            tma_store(&p->o, at, boxes + i * BOX_BYTES, evict_normal());
        }
        bulk_commit();
    }
    sync_warp();
}

INLINE void attend(const BlackwellParams *p, Shared *shared, int warp) {
    Row r = {0};
    r.tmem = shared->tmem + ((u32)warp % 4 * 32 << 16);
    r.group = warp / 4;
    r.warp = warp % 4;
    r.lane = (int)thread_index() % 32;
    r.shared = shared;
    EACH_TICKET(ticket, p) {
        Tile tile = tile_of_ticket(p, ticket);
        Fp8Scales scales = fp8_scales(&p->call, &p->fp8, tile.work.sequence, tile.kv_head);
        int row = first_row(&tile, r.group) + 32 * r.warp;
        Range first = tile.seen[0], second = tile.seen[1], seen = r.group ? second : first;
        r.head = score_head(&p->call, tile.work.sequence, tile.work.head, tile.band.rows, tile.band.keys);
        r.head.descale = scales.factor;
        take_steps(&r, &p->call, &tile, scales, row, seen.begin, seen.end);
        store_output(&r, p, &tile, scales, row, seen.begin < seen.end);
    }
    if (p->fp8.out_amax) report_magnitude(&p->fp8, r.magnitude);
    bulk_wait_read(); /* shared memory must outlive the store */
}

/* ---- The kernel ---- */

INLINE void feed(const BlackwellParams *p, Shared *shared, int warp) {
    if (warp == 0)
        run_loader(p, shared, 1);
    else if (warp == 1)
        run_loader(p, shared, 0);
    else if (warp == 2 && pair_rank() == 0)
        multiply_keys(p, shared);
    else if (pair_rank() == 0)
        multiply_values(p, shared);
}

INLINE void meet_pair(void) {
    sync_warp();
    tensor_fence_before_sync();
    sync_pair();
    tensor_fence_after_sync();
}

KERNEL(regard_blackwell_forward, BLACKWELL_THREADS, 1, BlackwellParams) {
    Shared *shared = (Shared *)shared_memory();
    int warp = warp_uniform((int)(thread_index() / 32));
    if (warp == 0 && elect_one()) barriers_init(shared);
    if (warp == 1 && elect_one()) {
        tma_prefetch_map(&params.q);
        tma_prefetch_map(&params.k);
        tma_prefetch_map(&params.v);
        tma_prefetch_map(&params.o);
    }
    meet_pair(); /* an allocation needs both CTAs to have started */
    if (warp == 0) tensor_allocate(shared_address(&shared->tmem), TMEM_COLUMNS);
    meet_pair();

    if (warp < 4) {
        REGISTERS_SHRINK_TO(56);
        if (elect_one()) feed(&params, shared, warp);
    } else {
        REGISTERS_GROW_TO(224);
        attend(&params, shared, warp - 4);
    }
    meet_pair();
    if (warp == 0) tensor_free(shared->tmem, TMEM_COLUMNS);
}
