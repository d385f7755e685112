/* The 16-bit forward for sm_90.
 *
 * The grid is persistent, and producers_16.h feeds it. Each consumer warpgroup owns 64 rows of a query tile, and
 * repeats one step, in ping-pong with the others:
 *
 *     start S = Q K^T of this block and o += P V of the block before; let the next warpgroup start its own;
 *     turn S into P, while the tensor cores finish this P V and then serve the other warpgroups.
 *
 * The steps run on across tiles where they can: "the block before" may be the last one of the previous tile.
 *
 * Only a tile's first block takes a maximum. If a later block's sum shows that this reference has become too low, the
 * block is done again from S, which is still in registers. The warp is then wary for some blocks: it looks at their
 * maxima first, which costs far less than doing them twice. */
#include "hopper/consumer.h"
#include "hopper/producers_16.h"
#include "hopper/splits.h"
#include "sum/rows_carry.h"

enum {
    RUN_BLOCKS = (RUN_KEYS(BLOCK_N) + BLOCK_N - 1) / BLOCK_N,
    WARY_BLOCKS = 8, /* after the last that rose above the reference */

    /* Of a block; their P is made while P V still runs. More of them hide the loads of a function's tables. */
    EARLY_KEYS = CONSUMERS == 3 || SKIPS_SLICES                           ? 0
                 : SCORES & SCORE_FUNCTION && !HAS_RAMP && BLOCK_N == 128 ? 64
                                                                          : 32
};

/* Whether a tile's last P V may wait for the next tile's first Q K^T. Unless o has room of its own, the next Q comes
 * too late. With loads for each score, a third copy of them would take too long to compile. */
INLINE int runs_on(const Params *p) { return O_THROUGH_SHARED && !LOADS_FOR_EACH_SCORE && p->work.splits == 1; }

/* ---- Queries and scores ---- */

/* Softmax needs a positive scale, so its sign goes into Q. */
INLINE void multiply_queries(Consumer *c, float factor) {
    UNROLL for (int i = 0; i < DIM_QK / 16; i++) {
        u32 *q = Q_IN_REGISTERS ? &c->q[4 * i] : c->q, address = query_matrix(c) + fragment_offset(64, c->warp % 4, i);
        if (!Q_IN_REGISTERS) load_matrices(q, address);
        UNROLL for (int j = 0; j < 4; j++) q[j] = pack_pair(pair_low(q[j]) * factor, pair_high(q[j]) * factor);
        if (!Q_IN_REGISTERS) store_matrices(address, q);
    }
    if (Q_IN_REGISTERS) return;
    fence_async_shared();
    barrier_sync(1 + CONSUMERS + c->group, 128);
}

INLINE void take_tile(Consumer *c, const Params *p) {
    c->tiles++;
    const Tile *tile = tile_back(c, 0);
    ring_wait_full(&c->q_ring);
    int skew = SKEW ? tile->skews[c->group] : 0;
    pin_words((u32 *)&skew, SKEW); /* loaded with the rest, not after the branch that follows */
    c->blocks = tile->seen[c->group];
    c->hidden = tile->blocks - c->blocks;
#if MASKED
    c->token = warp_row(c, p, tile) + (c->lane / 4 >> p->work.gqa_shift);
#else
    c->key = tile->key + skew - HIDDEN_COME_FIRST * c->hidden * BLOCK_N;
#endif
    c->k_skew = (u32)skew * ROW_BYTES;
    c->unmasked = own_unmasked_keys(c, p, tile);
    if (STAGED_BIAS && c->blocks > 0) request_block_bias(c, p, c->key);
}

INLINE void sign_queries(Consumer *c, const Params *p) {
    if (!MAKES_LOGITS && p->q_factor != 1) multiply_queries(c, p->q_factor);
}

INLINE void pass_turn(Consumer *c) {
    ping_pong_pass(c->group);
    WITH_MASK(if (!TAKES_NOTE_EARLY) take_note(c);)
}

INLINE void start_products(Consumer *c, int early_keys) {
    pin_pv(c);
    start_qk(c);
    start_pv(c, early_keys);
    pass_turn(c);
}

/* ---- Results ---- */

INLINE char *own_row(const Consumer *c, const Params *p, const Tile *tile, const View *view, int r) {
    char *first = view->data ? view_row(view, tile->sequence, tile->start, tile->q.head) : 0;
    return tile_row(tile, view, first, warp_row(c, p, tile), p->work.gqa_shift, r);
}

/* The part of a tile's end that does not need its last P V, and so fills the wait for it: lse, and o's factors. */
INLINE void send_lse(const Consumer *c, const Params *p, const Tile *tile, float *factor) {
    float lse[2];
    rows_finish(lse, factor, &c->rows, own_sink(c, p, tile));
    UNROLL for (int r = 0; r < 2; r++) factor[r] *= output_scale(&p->work.call, tile);
    c->shared->lse[16 * c->warp + c->lane / 4 + 8 * (c->lane % 2)] = c->lane % 2 ? lse[1] : lse[0];
}

INLINE void send_o(Consumer *c, const Params *p, const Tile *tile, const float *factor) {
#if O_THROUGH_SHARED
    (void)p, (void)tile;
    accumulator_store(shared_address(c->shared->o[c->group]), c->warp % 4, c->o, DIM_V, factor[0], factor[1]);
#else
    UNROLL for (int r = 0; r < 2; r++) {
        char *row = own_row(c, p, tile, &p->work.call.o, r);
        row_store(row, p->work.call.dim_v, c->o, DIM_V, r, factor[r]);
    }
#endif
    hand_over(ring_full(&c->o_ring));
    ring_advance(&c->o_ring);
}

/* A warpgroup that lies before the sequence gives no columns. */
INLINE void store_split(const Consumer *c, const Params *p, const Tile *tile, int has_rows) {
    const Call *call = &p->work.call;
    SplitRows rows = {
        {0, 0}, {0, 0}, {{0}}, own_sink(c, p, tile), output_scale(call, tile), has_rows ? call->dim_v : 0};
    UNROLL for (int r = 0; r < 2 * has_rows; r++) {
        rows.row[r] = own_row(c, p, tile, &call->o, r);
        rows.lse[r] = (float *)own_row(c, p, tile, &call->lse, r);
        rows.softmax.values[r] = c->rows.top[r];
        rows.softmax.values[2 + r] = quad_sum(c->rows.sum[r]);
    }
    split_store(split_record(p->records, tile->ticket, 4 * CONSUMERS, c->warp, DIM_V), rows, c->o,
                has_rows ? DIM_V : 0);
}

INLINE void release_tile(const Consumer *c, u32 back) {
    hand_over(tile_release_barrier(&c->shared->queue, c->tiles - back));
}

/* ---- Blocks ---- */

/* What a block's P is made from, beside S. */
typedef struct {
    Rows rows;
    float scale;
} Reference;

/* Large logits lose their reference first, which takes less code than a second way to exponentiate. So must those of
 * the next block, and that of a row which has seen no key counts as large. */
INLINE Reference take_reference(Consumer *c, const Params *p) {
    Reference from = {c->rows, p->scale}, none = {{{0, 0}, {0, 0}}, 1};
    if (!warp_any(rows_are_large(&c->rows))) return from;
    UNROLL for (int i = 0; i < BLOCK_N / 2; i++) c->s[i] = multiply_rounded(c->s[i], p->scale) - c->rows.top[i / 2 % 2];
    c->wary = max_int(c->wary, 1);
    return none;
}

/* Wariness changes the rounding, so it must not come from whichever tile the CTA had before. */
INLINE void exponentiate_first(Consumer *c, const Params *p) {
    c->wary = 0;
    Reference from = take_reference(c, p);
    exponentiate(c->p, c->rows.sum, &from.rows, c->s, 0, BLOCK_N, from.scale, 1);
    drop_pairs(c->p, 0, BLOCK_N, c->kept);
}

#if TAKES_RAMP
/* Under a mask each cell of a block has its own incline. */
enum { RAMP_KEYS = MASKED ? 64 : BLOCK_N, RAMPS = BLOCK_N / RAMP_KEYS };
#endif

/* Comes just before the wait for a tile's first S. */
INLINE void prepare_tile(Consumer *c, const Params *p) {
    prepare_features(c, p);
#if TAKES_RAMP
    const Tile *tile = tile_back(c, 0);
    ScoreHead head = head_of_tile(tile, c->lane);
    c->ramp = begin_ramp(&p->work.call, &head, tile->band, own_place(c, p, 0, RAMP_KEYS));
#endif
}

/* The first block of a tile, with no P V to go beside it. */
INLINE void opening_block(Consumer *c, const Params *p) {
    load_query_fragments(c);
    sign_queries(c, p);
    start_qk(c);
    pass_turn(c);
    prepare_tile(c, p);
    WGMMA_WAIT(0);
    finish_qk(c, p, 1);
    rows_begin(&c->rows, c->s, BLOCK_N, p->scale);
    exponentiate_first(c, p);
    floats_clear(c->o, DIM_V / 2);
}

/* The first block of a tile, whose P V completes the tile before. */
INLINE void joining_block(Consumer *c, const Params *p) {
    float factor[2];
    sign_queries(c, p);
    start_products(c, 0);

    /* While they run, end the softmax of the tile before. */
    ring_wait_empty(&c->o_ring);
    send_lse(c, p, tile_back(c, 1), factor);
    release_tile(c, 1);

    /* Take this tile's reference from S. */
    prepare_tile(c, p);
    WGMMA_WAIT(1);
    finish_qk(c, p, 1);
    rows_begin(&c->rows, c->s, BLOCK_N, p->scale);

    /* Send the old o away, and make P. */
    finish_pv(c);
    send_o(c, p, tile_back(c, 1), factor);
    exponentiate_first(c, p);
    floats_clear(c->o, DIM_V / 2);
}

/* P of a block but for its early keys. With SKIPS_SLICES, the block is yet to be masked. */
INLINE void exponentiate_rest(Consumer *c, const Params *p, const Reference *from, float *sums) {
    (void)p;
#if SKIPS_SLICES
    if (c->is_masked) {
        u32 shown[2] = {shown_scores(c, p, 0), shown_scores(c, p, 1)};
        UNROLL for (int i = 0; i < BLOCK_N / 16; i++) {
            UNROLL for (int j = 0; j < 4; j++) c->p[4 * i + j] = 0;
            if (!warp_any((shown[0] | shown[1]) >> 4 * i & 15)) continue;
            UNROLL for (int r = 0; r < 2; r++) keep_scores(&c->s[8 * i], 16, r, shown[r] >> 4 * i, MINUS_INFINITY);
            exponentiate(c->p, sums, &from->rows, c->s, 16 * i, 16 * i + 16, from->scale, 1);
        }
        return;
    }
#endif
    exponentiate(c->p, sums, &from->rows, c->s, EARLY_KEYS, BLOCK_N, from->scale, 1);
}

/* Rarely, the reference was too low: raise it, rescale o, and make P again. */
INLINE void exponentiate_again(Consumer *c, const Params *p, float *sums) {
    sums[0] = sums[1] = 0;
    WITH_MASK(if (SKIPS_SLICES) mask_block(c, p);)
    rows_raise(&c->rows, c->o, DIM_V, c->s, BLOCK_N, p->scale);
    exponentiate(c->p, sums, &c->rows, c->s, 0, BLOCK_N, p->scale, 0);
}

#if TAKES_RAMP
/* From a score to the exponent of its P. */
typedef struct {
    float scale;
    Incline inclines[RAMPS];
} Exponents;

INLINE void add_references(Exponents *e, const Consumer *c) {
    UNROLL for (int i = 0; i < 2 * RAMPS; i++) e->inclines[i / 2].first[i % 2] +=
        multiply_add(c->rows.top[i % 2], -LOG2_E, -P_SHIFT);
}

/* Returns whether they hold for the whole block. The pins keep this work ahead of the wait for S. */
INLINE int find_exponents(Exponents *e, const Consumer *c, const Params *p) {
#if MASKED
    const int *keys = c->keys;
#else
    const int *keys = &c->key;
#endif
    int hold = 1;
    ScorePlace shape = {QUAD_ROWS, 0, 0, RAMP_KEYS, 0, SCORES & SCORE_NEEDS_ONE_HEAD ? 0 : p->work.gqa_shift};
    UNROLL for (int i = 0; i < RAMPS; i++) hold &= find_incline(&e->inclines[i], &c->ramp, shape, keys[i]);
    e->scale = p->work.call.scale * LOG2_E;
    add_references(e, c);
    UNROLL for (int i = 0; i < RAMPS; i++) pin_floats(e->inclines[i].first, 2);
    return hold;
}

INLINE void exponentiate_ramps(Consumer *c, float *sums, const Exponents *e, int begin, int end) {
    UNROLL for (int i = begin / 4; i < end / 4; i++) {
        const Incline *incline = &e->inclines[4 * i / RAMP_KEYS];
        float two[2];
        UNROLL for (int j = 0; j < 2; j++) {
            float column = ramp_column((2 * i + j) % (RAMP_KEYS / 2));
            float offset = multiply_add(incline->by_column, column, incline->first[i % 2]);
            two[j] = fast_exp2(multiply_add(c->s[2 * i + j], e->scale, offset));
        }
        sums[i % 2] = sums[i % 2] + two[0] + two[1];
        c->p[i] = pack_pair(two[0], two[1]);
    }
}

/* As make_weights below. A block on one side of the diagonal skips the hook, unless it must be done again. It must be
 * if it is masked and the scale is not positive, since the sums are then not finite. */
INLINE void make_weights(Consumer *c, const Params *p, float *sums) {
    float limit = rows_are_large(&c->rows) ? -1 : P_LIMIT;
    pin_floats(&limit, 1);
    Exponents e;
    int skips_hook = find_exponents(&e, c, p);
    WGMMA_WAIT(1);
    release_qk(c, 0);
    if (!USUALLY(skips_hook)) {
        Exponents flat = {LOG2_E};
        e = flat;
        add_references(&e, c);
        prepare_features(c, p);
        make_block_logits(c, p);
    }
    mask_block(c, p);
    exponentiate_ramps(c, sums, &e, 0, EARLY_KEYS);
    if (EARLY_KEYS > 0) keep_ahead_of_wait(c, sums);
    finish_pv(c);
    exponentiate_ramps(c, sums, &e, EARLY_KEYS, BLOCK_N);
    if (!warp_any(!(sums[0] + sums[1] <= limit))) return;
    if (skips_hook) {
        prepare_features(c, p);
        make_block_logits(c, p);
        mask_block(c, p);
    }
    exponentiate_again(c, p, sums);
}
#else
/* Raises the reference if the block's P could pass the limit. Only that needs P V to have ended. */
INLINE Reference look_first(Consumer *c, const Params *p) {
    WITH_MASK(if (SKIPS_SLICES) mask_block(c, p);)
    int rises = 0;
    UNROLL for (int r = 0; r < 2; r++) {
        rises |= multiply_rounded(largest_own_score(c->s, BLOCK_N, r), p->scale) - c->rows.top[r] > P_HEADROOM;
    }
    c->wary--;
    if (warp_any(rises)) {
        WGMMA_WAIT(0);
        pin_floats(c->o, DIM_V / 2);
        rows_raise(&c->rows, c->o, DIM_V, c->s, BLOCK_N, p->scale);
        if (c->wary > 0) c->wary = WARY_BLOCKS;
    }
    return take_reference(c, p);
}

/* Makes P while the products run. */
INLINE void make_weights(Consumer *c, const Params *p, float *sums) {
    /* Wait for S alone, and make its logits. */
    prepare_features(c, p);
    WGMMA_WAIT(1);
    finish_qk(c, p, 0);
    Reference from = {c->rows, p->scale};
    int is_wary = c->wary > 0;
    if (!USUALLY(!is_wary)) from = look_first(c, p);

    /* P of the early keys, whose registers P V has let go. */
    exponentiate(c->p, sums, &from.rows, c->s, 0, EARLY_KEYS, from.scale, 1);
    if (EARLY_KEYS > 0) keep_ahead_of_wait(c, sums);

    /* Wait for P V, and make the rest of P. */
    finish_pv(c);
    exponentiate_rest(c, p, &from, sums);
    if (warp_any(!(sums[0] + sums[1] <= P_LIMIT)) && !is_wary) {
        exponentiate_again(c, p, sums);
        c->wary = WARY_BLOCKS;
    }
}
#endif

/* Any other block: the hot loop. */
INLINE void next_block(Consumer *c, const Params *p) {
    float sums[2] = {0, 0};
#if !MASKED
    c->key = next_key(tile_back(c, 0), c->key);
#endif

    /* Start this block's S = Q K^T and the last one's o += P V, and turn S into P. */
    start_products(c, EARLY_KEYS);
    make_weights(c, p, sums);

    /* The row sums count what dropout drops. */
    drop_pairs(c->p, 0, BLOCK_N, c->kept);
    c->rows.sum[0] += sums[0];
    c->rows.sum[1] += sums[1];
}

/* Between two blocks, o lacks the P V of the one before. It is done here, and the next step repeats it with P = 0. */
INLINE void end_run(Consumer *c, Carried *carry, int is_first) {
    pin_pv(c);
    start_pv(c, 0);
    WGMMA_WAIT(0);
    pin_pv(c);
    UNROLL for (int i = 0; i < P_WORDS; i++) c->p[i] = 0;
    rows_carry_add(carry, CARRY_STAGED, c->rows.top, c->rows.sum, 2, c->o, DIM_V / 2, is_first, c->blocks == 0);
}

/* A tile's blocks after its first, in runs that are counted from the end. */
INLINE void later_blocks(Consumer *c, const Params *p) {
    Carried carry[ROWS_CARRY_PIECES(DIM_V / 2, CARRY_STAGED)];
    int after = (int)((u32)(c->blocks - 1) / RUN_BLOCKS * RUN_BLOCKS);
    for (int is_first = 1;; is_first = 0, after -= RUN_BLOCKS, c->blocks++) {
        NO_UNROLL while (--c->blocks > after) next_block(c, p);
        if (USUALLY(is_first && after == 0)) return;
        end_run(c, carry, is_first);
        if (after == 0) return;
    }
}

INLINE void skip_keys(Consumer *c) {
    skip_block(&c->k_ring);
    ping_pong_wait(c->group);
    ping_pong_pass(c->group);
}

/* The blocks that only other warpgroups see. The first `passed` lack only their V. */
INLINE void pass_hidden_blocks(Consumer *c, int passed) {
    NO_UNROLL for (int i = 0; i < c->hidden; i++) {
        if (i >= passed) skip_keys(c);
        skip_block(&c->v_ring);
    }
    c->hidden = 0;
}

/* A tile's last P V, with no Q K^T to go beside it. */
INLINE void closing_block(Consumer *c, const Params *p, const Tile *tile) {
    float factor[2] = {0, 0};
    pin_pv(c);
    start_pv(c, 0);
    ring_wait_empty(&c->o_ring);
    if (p->work.splits == 1) send_lse(c, p, tile, factor);
    finish_pv(c);
    if (p->work.splits == 1)
        send_o(c, p, tile, factor);
    else
        store_split(c, p, tile, 1);
}

/* Runs through one tile or more. True if it has taken a further one, whose first block this warpgroup does not see. */
INLINE int run_tiles(Consumer *c, const Params *p) {
    int went_on;
    if (HIDDEN_COME_FIRST) pass_hidden_blocks(c, 0);
    opening_block(c, p);
    for (;;) {
        later_blocks(c, p);
        went_on = runs_on(p) && c->hidden == 0;
        if (!went_on) break;
        take_tile(c, p);
        load_query_fragments(c);
        if (c->blocks == 0 || (HIDDEN_COME_FIRST && c->hidden > 0)) break;
        joining_block(c, p);
    }
    if (!went_on && c->hidden > 0) skip_keys(c); /* first, so that the others need not wait for the tile's end */
    closing_block(c, p, tile_back(c, (u32)went_on));
    if (went_on) release_tile(c, 1);
    return went_on;
}

INLINE void consume(const Params *p, Shared *shared, int warp) {
    Consumer consumer, *c = &consumer;
    consumer_init(c, shared, warp);
    c->dropout = call_dropout(&p->work.call);
    c->tiles = ~0u;
    WITH_MASK(c->params = p;)
    c->q_ring = ring_make(shared->q_slots[c->group], Q_STAGES);
    c->k_ring = ring_make(shared->k_slots, KV_STAGES);
    c->v_ring = ring_make(shared->v_slots, KV_STAGES);
    c->o_ring = ring_make(&shared->o_slots[c->group], 1);

    if (c->group == CONSUMERS - 1) ping_pong_pass(c->group);
    for (;;) {
        take_tile(c, p);
        int has_rows;
        do has_rows = c->blocks > 0 && !run_tiles(c, p);
        while (HIDDEN_COME_FIRST && c->blocks > 0);
        if (!has_rows) {
            if (c->hidden == 0) break; /* no work is left */
            ring_release(&c->q_ring);
            if (p->work.splits > 1) store_split(c, p, tile_back(c, 0), 0);
        }
        release_tile(c, 0);
        pass_hidden_blocks(c, has_rows);
    }
    if (c->group == 0) ping_pong_wait(c->group); /* takes the last pass of the ping-pong */
}

KERNEL(regard_hopper_forward, TILES_THREADS(CONSUMERS), 1, ForwardParams) {
    Shared *shared = (Shared *)shared_memory();
    int warp = warp_uniform((int)(thread_index() / 32));
    if (warp == 0 && elect_one()) {
        queue_init(&shared->queue);
        mbarrier_init_fence();
    }
    if (warp == 1 && elect_one()) {
        UNROLL for (int group = 0; group < CONSUMERS; group++) slots_init(shared->q_slots[group], Q_STAGES, 1, 4);
        slots_init(shared->k_slots, KV_STAGES, 1, 4 * CONSUMERS);
        slots_init(shared->v_slots, KV_STAGES, 1, 4 * CONSUMERS);
        WITH_PAGES(if (WIDENS_CACHE) slots_init(shared->landings, 2, 1, 1);)
        slots_init(shared->o_slots, CONSUMERS, 4, 1);
        mbarrier_init_fence();
    }
    if (warp == 2 && elect_one()) {
        tma_prefetch_map(&params.q);
        tma_prefetch_map(&params.k);
        tma_prefetch_map(&params.v);
        tma_prefetch_map(&params.o);
    }
    sync_cta();
    if (params.work.list.entries) wait_for_previous_kernel();

    /* The decodes of a mixed batch, or sum_parts, take each SM that this kernel leaves. */
    if (PAGED || params.work.splits > 1) let_next_kernel_start();

    /* ptxas lays the last branch out first, where the launch has begun to fetch. The first load waits for this code. */
    if (warp >= 4) {
        REGISTERS_GROW_TO(CONSUMERS == 2 ? 232 : 160);
        if (SCORES & SCORE_FUNCTION) wait_for_previous_kernel(); /* for its tables */
        consume(&params, shared, warp - 4);
        return;
    }
    REGISTERS_SHRINK_TO(CONSUMERS == 2 ? 40 : 32);
    if (warp >= 4 - STORERS)
        run_storer(&params, shared, warp - (4 - STORERS));
    else if (LOADS_V_APART && warp == 2)
        run_value_loader(&params, shared);
    else if (!(LOADER_IS_WARP && warp == 1) && !elect_one())
        return;
    else if (warp == 1)
        run_loader(&params, shared);
    else
        run_scheduler(&params.work, &shared->queue WITH_MASK(, &params.mask) WITH_PAGES(, &params.cache));
}
