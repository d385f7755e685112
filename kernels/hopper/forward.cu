/* The forward for sm_90.
 *
 * The grid is persistent, and forward_traffic.h feeds it. Each consumer warpgroup owns 64 rows of a tile, and repeats
 * one step:
 *
 *     wait for its turn; start S = Q K^T of this block and O += P V of the block before; pass the turn on;
 *     turn S into P, while the tensor cores finish its P V and then serve the other warpgroups.
 *
 * The steps run on across tiles where they can: "the block before" may be the last one of the previous tile.
 *
 * Only a tile's first block takes a maximum. If a later block's sum shows that this has become too low, the block is
 * done again from S, which is still in registers. So the time depends on the data, and the result does not. */
#include "hopper/forward_traffic.h"
#include "hopper/splits.h"
#include "sum/rows_carry.h"

enum { RUN_BLOCKS = (RUN_KEYS(BLOCK_N) + BLOCK_N - 1) / BLOCK_N };

/* Lives in registers: every function is inlined, and every index is a constant. */
typedef struct {
    u32 q[DIM_QK / 4];
    float s[BLOCK_N / 2];
    u32 p[BLOCK_N / 4];
    float o[DIM_V / 2];
    Rows rows;
    u64 kept; /* by dropout, of the current block */
    Dropout dropout;
    u32 tiles;       /* before the current one */
    int key, blocks; /* the current block's first key, and the blocks left with it that this warpgroup sees */
    int hidden;      /* the blocks after those */
    Range unmasked;
    u32 k_skew, v_skew; /* bytes; V's is that of the block before */
    Ring q_ring, k_ring, v_ring, o_ring;
    int group, warp, lane;
    Shared *shared;
} Consumer;

/* 0 is the current tile, and 1 the one before. */
INLINE const Tile *tile_back(const Consumer *c, u32 back) { return &c->shared->queue.tiles[(c->tiles - back) % TILES]; }

/* The token of the warp's first row. */
INLINE int warp_row(const Consumer *c, const ForwardParams *p, const Tile *tile) {
    return tile->row + (16 * c->warp >> p->work.gqa_shift);
}

INLINE u32 query_matrix(const Consumer *c) {
    return shared_address(c->shared->q[c->group]) + c->q_ring.stage * Q_BYTES;
}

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

/* Q's buffer is released only once a wgmma has used the registers. Releasing it straight after ldmatrix is a race: TMA
 * then overwrites rows that are not yet read. */
INLINE void load_fragments(Consumer *c) {
    if (Q_IN_REGISTERS) fragments_load(c->q, DIM_QK, query_matrix(c), c->warp % 4);
}

INLINE void take_tile(Consumer *c, const ForwardParams *p) {
    c->tiles++;
    const Tile *tile = tile_back(c, 0);
    ring_wait_full(&c->q_ring);
    int skew = SKEW ? tile->skews[c->group] : 0;
    pin_words((u32 *)&skew, SKEW); /* loaded with the rest, not after the branch that follows */
    c->blocks = tile->seen[c->group];
    c->hidden = tile->blocks - c->blocks;
    c->key = tile->key + skew;
    c->k_skew = (u32)skew * ROW_BYTES;
    c->unmasked = unmasked_keys(tile->band, warp_row(c, p, tile), p->work.gqa_shift);
}

INLINE void sign_queries(Consumer *c, const ForwardParams *p) {
    if (!MAKES_LOGITS && p->q_factor != 1) multiply_queries(c, p->q_factor);
}

INLINE void start_qk(Consumer *c) {
    u32 k = operand_of(shared_address(c->shared->k) + c->k_ring.stage * K_BYTES + c->k_skew, KV_ROWS);
    if (Q_IN_REGISTERS) pin_words(c->q, DIM_QK / 4);
    ring_wait_full(&c->k_ring);
    ping_pong_wait(c->group);
#if !Q_IN_REGISTERS
    u32 q = fresh_operand(query_matrix(c), 64);
#endif
    wgmma_fence();
    UNROLL for (int i = 0; i < DIM_QK / 16; i++) {
#if Q_IN_REGISTERS
        WGMMA_RS(BLOCK_N, c->s, i > 0, &c->q[4 * i], k_major(k, KV_ROWS, i), K_MAJOR);
#else
        WGMMA_SS(BLOCK_N, c->s, i > 0, k_major(q, 64, i), K_MAJOR, k_major(k, KV_ROWS, i), K_MAJOR);
#endif
    }
    wgmma_commit();
}

INLINE void apply_features(Consumer *c, const ForwardParams *p) {
    const Tile *tile = tile_back(c, 0);
    ScoreHead head = {tile->sequence, tile->q.head, tile->band.rows, tile->band.keys, tile->extras.slope};
    ScorePlace at = {tile->row + 16 * c->warp, c->key, BLOCK_N, 0, c->lane};
    c->kept = kept_scores(&p->work.call, c->dropout, &head, at);

    /* The addresses of a whole block of bias would not fit in the registers. */
    enum { FIRST = SCORES == SCORE_BIAS ? BLOCK_N / 32 * 16 : BLOCK_N };
    ScorePlace rest = {at.query, at.key + FIRST, BLOCK_N - FIRST, 0, c->lane};
    at.columns = FIRST;
    make_logits(c->s, c->s, &p->work.call, &head, at);
    if (rest.columns > 0) make_logits(c->s + FIRST / 2, c->s + FIRST / 2, &p->work.call, &head, rest);
}

INLINE void finish_qk(Consumer *c, const ForwardParams *p, int is_first) {
    pin_floats(c->s, BLOCK_N / 2);
    ring_release(&c->k_ring);
    if (Q_IN_REGISTERS ? is_first : c->blocks == 1) ring_release(&c->q_ring);
    c->v_skew = c->k_skew;
    apply_features(c, p);
    if (c->key >= c->unmasked.begin && c->key < c->unmasked.end) return;
    const Tile *tile = tile_back(c, 0);
    mask_keys_of_heads(c->s, BLOCK_N, tile->band, warp_row(c, p, tile), p->work.gqa_shift, c->key, c->lane,
                       MINUS_INFINITY);
}

/* The first early_keys keys are committed apart, so that their part of P is free before the rest. */
INLINE void start_pv(Consumer *c, int early_keys) {
    u32 v = operand_of(shared_address(c->shared->v) + c->v_ring.stage * V_BYTES + c->v_skew, KV_ROWS);
    ring_wait_full(&c->v_ring);
    wgmma_fence();
    UNROLL for (int i = 0; i < BLOCK_N / 16; i++) {
        WGMMA_RS(DIM_V, c->o, 1, &c->p[4 * i], mn_major(v, i), MN_MAJOR);
        if (16 * (i + 1) == early_keys) wgmma_commit();
    }
    wgmma_commit();
}

INLINE void pin_pv(Consumer *c) {
    pin_words(c->p, BLOCK_N / 4);
    pin_floats(c->o, DIM_V / 2);
}

INLINE void finish_pv(Consumer *c) {
    WGMMA_WAIT(0);
    pin_pv(c);
    ring_release(&c->v_ring);
}

INLINE void start_products(Consumer *c, int early_keys) {
    pin_pv(c);
    start_qk(c);
    start_pv(c, early_keys);
    ping_pong_pass(c->group);
}

/* ---- Results ---- */

INLINE char *own_row(const Consumer *c, const ForwardParams *p, const Tile *tile, const View *view, int r) {
    char *first = view->data ? view_row(view, tile->sequence, tile->start, tile->q.head) : 0;
    return tile_row(tile, view, first, warp_row(c, p, tile), p->work.gqa_shift, r);
}

INLINE float own_sink(const Consumer *c, const ForwardParams *p, const Tile *tile) {
    return p->work.call.sinks ? tile->extras.sinks[c->lane / 4] : MINUS_INFINITY;
}

/* The part of a tile's end that does not need its last P V, and so fills the wait for it: lse, and o's factors. */
INLINE void send_lse(const Consumer *c, const ForwardParams *p, const Tile *tile, float *factor) {
    float lse[2];
    rows_finish(lse, factor, &c->rows, own_sink(c, p, tile));
    UNROLL for (int r = 0; r < 2; r++) factor[r] *= keep_scale(&p->work.call);
    c->shared->lse[16 * c->warp + c->lane / 4 + 8 * (c->lane % 2)] = c->lane % 2 ? lse[1] : lse[0];
}

INLINE void send_o(Consumer *c, const ForwardParams *p, const Tile *tile, const float *factor) {
#if ROOMY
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
INLINE void store_split(const Consumer *c, const ForwardParams *p, const Tile *tile, int has_rows) {
    const Call *call = &p->work.call;
    SplitLane lane = {
        {0, 0}, {0, 0}, {0, 0}, {0, 0}, own_sink(c, p, tile), keep_scale(call), has_rows ? call->dim_v : 0};
    UNROLL for (int r = 0; r < 2 * has_rows; r++) {
        lane.row[r] = own_row(c, p, tile, &call->o, r);
        lane.lse[r] = (float *)own_row(c, p, tile, &call->lse, r);
        lane.top[r] = c->rows.top[r];
        lane.sum[r] = c->rows.sum[r];
    }
    split_store(split_record(p->records, tile->ticket, 4 * CONSUMERS, c->warp, DIM_V), lane, c->o,
                has_rows ? DIM_V : 0);
    sync_warp(); /* without it ptxas takes the whole tile loop for divergent, and gives up the uniform registers */
}

INLINE void release_tile(const Consumer *c, u32 back) {
    hand_over(tile_release_barrier(&c->shared->queue, c->tiles - back));
}

/* ---- Blocks ---- */

/* Large logits lose their reference first, which takes less code than a second way to exponentiate. */
INLINE void exponentiate_first(Consumer *c, const ForwardParams *p) {
    Rows from = c->rows;
    float scale = p->scale;
    if (warp_any(rows_are_large(&c->rows))) {
        UNROLL for (int i = 0; i < BLOCK_N / 2; i++) c->s[i] = multiply_rounded(c->s[i], scale) - from.top[i / 2 % 2];
        from.top[0] = from.top[1] = 0;
        scale = 1;
    }
    exponentiate(c->p, c->rows.sum, &from, c->s, 0, BLOCK_N, scale, 1);
    drop_pairs(c->p, 0, BLOCK_N, c->kept);
}

/* The first block of a tile, with no P V to go beside it. */
INLINE void opening_block(Consumer *c, const ForwardParams *p) {
    load_fragments(c);
    sign_queries(c, p);
    start_qk(c);
    ping_pong_pass(c->group);
    WGMMA_WAIT(0);
    finish_qk(c, p, 1);
    rows_begin(&c->rows, c->s, BLOCK_N, p->scale);
    exponentiate_first(c, p);
    accumulator_clear(c->o, DIM_V);
}

/* The first block of a tile, whose P V completes the tile before. */
INLINE void joining_block(Consumer *c, const ForwardParams *p) {
    float factor[2];
    sign_queries(c, p);
    start_products(c, 0);
    ring_wait_empty(&c->o_ring);
    send_lse(c, p, tile_back(c, 1), factor);
    release_tile(c, 1);
    WGMMA_WAIT(1);
    finish_qk(c, p, 1);
    rows_begin(&c->rows, c->s, BLOCK_N, p->scale);
    finish_pv(c);
    send_o(c, p, tile_back(c, 1), factor);
    exponentiate_first(c, p);
    accumulator_clear(c->o, DIM_V);
}

/* Any other block: the hot loop. */
INLINE void next_block(Consumer *c, const ForwardParams *p) {
    float sums[2] = {0, 0};
    c->key = next_key(tile_back(c, 0), c->key);
    float limit = rows_are_large(&c->rows) ? -1 : P_LIMIT;
    pin_floats(&limit, 1); /* made here, where the warp has time */
    start_products(c, EARLY_KEYS);
    WGMMA_WAIT(1);
    finish_qk(c, p, 0);
    exponentiate(c->p, sums, &c->rows, c->s, 0, EARLY_KEYS, p->scale, 1);
    /* ptxas lifts a wgmma wait above arithmetic, but not above a store that needs its result. */
    if (EARLY_KEYS > 0) shared_store_volatile(shared_address(c->shared->unread), sums[0], sums[1]);
    finish_pv(c);
    exponentiate(c->p, sums, &c->rows, c->s, EARLY_KEYS, BLOCK_N, p->scale, 1);
    if (warp_any(!(sums[0] + sums[1] <= limit))) {
        sums[0] = sums[1] = 0;
        rows_raise(&c->rows, c->o, DIM_V, c->s, BLOCK_N, p->scale);
        exponentiate(c->p, sums, &c->rows, c->s, 0, BLOCK_N, p->scale, 0);
    }
    drop_pairs(c->p, 0, BLOCK_N, c->kept);
    c->rows.sum[0] += sums[0];
    c->rows.sum[1] += sums[1];
}

/* Between two blocks, o lacks the P V of the one before. That is done here, and the next step repeats it with a P of 0.
 */
INLINE void end_run(Consumer *c, Carried *carry, int is_first) {
    pin_pv(c);
    start_pv(c, 0);
    WGMMA_WAIT(0);
    pin_pv(c);
    UNROLL for (int i = 0; i < BLOCK_N / 4; i++) c->p[i] = 0;
    rows_carry_add(carry, CARRY_STAGED, c->rows.top, c->rows.sum, 2, c->o, DIM_V / 2, is_first, c->blocks == 0);
}

/* A tile's blocks after its first, in runs that are counted from the end. */
INLINE void later_blocks(Consumer *c, const ForwardParams *p) {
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

/* A tile's last P V, with no Q K^T to go beside it. */
INLINE void closing_block(Consumer *c, const ForwardParams *p, const Tile *tile) {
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

/* Runs through one tile or more. True if it has taken a further one, of which this warpgroup sees nothing. */
INLINE int run_tiles(Consumer *c, const ForwardParams *p) {
    int went_on;
    opening_block(c, p);
    for (;;) {
        later_blocks(c, p);
        went_on = runs_on(p) && c->hidden == 0;
        if (!went_on) break;
        take_tile(c, p);
        load_fragments(c);
        if (c->blocks == 0) break;
        joining_block(c, p);
    }
    if (!went_on && c->hidden > 0) skip_keys(c); /* first, so that the others need not wait for the tile's end */
    closing_block(c, p, tile_back(c, (u32)went_on));
    if (went_on) release_tile(c, 1);
    return went_on;
}

INLINE void consume(const ForwardParams *p, Shared *shared, int warp) {
    Consumer consumer, *c = &consumer;
    c->shared = shared;
    c->warp = warp;
    c->group = warp / 4;
    c->lane = (int)(thread_index() % 32);
    c->dropout = call_dropout(&p->work.call);
    c->tiles = ~0u;
    c->q_ring = ring_make(shared->q_slots[c->group], Q_STAGES);
    c->k_ring = ring_make(shared->k_slots, KV_STAGES);
    c->v_ring = ring_make(shared->v_slots, KV_STAGES);
    c->o_ring = ring_make(&shared->o_slots[c->group], 1);

    if (c->group == CONSUMERS - 1) ping_pong_pass(c->group);
    for (;;) {
        take_tile(c, p);
        int has_rows = c->blocks > 0 && !run_tiles(c, p);
        if (!has_rows) {
            if (c->hidden == 0) break;
            ring_release(&c->q_ring);
            if (p->work.splits > 1) store_split(c, p, tile_back(c, 0), 0);
        }
        release_tile(c, 0);
        NO_UNROLL for (int i = 0; i < c->hidden; i++) {
            if (i >= has_rows) skip_keys(c);
            skip_block(&c->v_ring);
        }
    }
    if (c->group == 0) ping_pong_wait(c->group); /* takes the last turn passed */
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

    /* ptxas lays the last branch out first, where the launch has begun to fetch. The first load waits for this code. */
    if (warp >= 4) {
        REGISTERS_GROW_TO(CONSUMERS == 2 ? 232 : 160);
        consume(&params, shared, warp - 4);
        return;
    }
    REGISTERS_SHRINK_TO(CONSUMERS == 2 ? 40 : 32);
    if (warp >= 2)
        run_storer(&params, shared, warp - 2);
    else if (!elect_one())
        return;
    else if (warp == 1)
        run_loader(&params, shared);
    else
        draw_tiles(&params.work, &shared->queue);
}
