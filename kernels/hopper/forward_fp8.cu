/* The FP8 forward for sm_90. Its consumers repeat the step of forward.cu, but without ping-pong, and end a tile before
 * they begin the next. producers_fp8.h feeds them.
 *
 * Only the first block of a run of keys takes a maximum. If a later block's P reaches the top of its type, or the mean
 * P sinks towards the bottom, the block is done again from S, which is still in registers. */
#include "hopper/consumer.h"
#include "hopper/producers_fp8.h"
#include "io/fp8_output.h"
#include "score/softmax_fp8.h"
#include "sum/rows_carry.h"

enum {
    STRETCH_BLOCKS = (FP8_STRETCH_KEYS + BLOCK_N - 1) / BLOCK_N,
    RUN_BLOCKS = RUN_KEYS(BLOCK_N) / FP8_STRETCH_KEYS * STRETCH_BLOCKS,
    EARLY_KEYS = 32, /* of a block; their P is made while P V still runs */
    CONSUMER_REGISTERS = CONSUMERS == 3 ? 160 : 232
};

INLINE NearCarry *own_carry(const Consumer *c, const Params *p) {
#if FP8_CARRY_IS_SHARED(DIM_V)
    (void)p;
    return &c->shared->carries[c->warp];
#else
    return (NearCarry *)p->carries + cta_index() * 4 * CONSUMERS + c->warp;
#endif
}

INLINE void take_queries(Consumer *c, const Params *p) {
    const Tile *tile = tile_back(c, 0);
    c->key = warp_uniform(tile->key);
    c->scale = tile->extras.scales.scale;
    Range unmasked = own_unmasked_keys(c, p, tile);
    c->unmasked.begin = warp_uniform(unmasked.begin);
    c->unmasked.end = warp_uniform(MAKES_LOGITS || tile->extras.scales.factor == 1 ? unmasked.end : 0);
    ring_wait_full(&c->q_ring);
    load_query_fragments(c);
    if (!WIDENS) return;
    widen_strip(query_matrix(c), 64, c->warp % 4);
    fence_async_shared();
    barrier_sync(1 + c->group, 128);
}

INLINE void store_output(Consumer *c, const Params *p) {
    const Tile *tile = tile_back(c, 0);
    const Call *call = &p->work.call;
    int row = warp_row(c, p, tile), shift = p->work.gqa_shift;
    float lse[2], factor[2];
    rows_finish(lse, factor, &c->rows, own_sink(c, p, tile));

    /* Lanes 0 and 1 of a quad write the lse of its two rows. */
    char *to = tile_row(tile, &call->lse, tile->extras.lse_row, row, shift, c->lane % 2);
    if (WIDENS) global_store_word_if((to != 0) & (c->lane % 4 < 2), to, bits_of_float(c->lane % 2 ? lse[1] : lse[0]));

    char *o[2];
    UNROLL for (int r = 0; r < 2; r++) o[r] = tile_row(tile, &call->o, tile->extras.o_row, row, shift, r);
    store_fp8_output(&p->fp8, tile->extras.scales, o, call->dim_v, c->o, DIM_V, factor);
}

/* Of a run, which may be the tile's first. */
INLINE void first_block(Consumer *c, const Params *p, int is_first) {
    start_qk(c);
    WGMMA_WAIT(0);
    finish_qk(c, p, is_first);
    rows_begin(&c->rows, c->s, BLOCK_N, c->scale);
    leave_room(&c->rows);
    exponentiate_block(c->p, c->rows.sum, &c->rows, c->s, BLOCK_N, c->scale);
    floats_clear(c->o, DIM_V / 2);
    c->least = least_block_sum(BLOCK_N);
}

/* Moves the reference, rescales o, and makes P and its `sums` again. */
INLINE void exponentiate_again(Consumer *c, float *sums, const float *totals, int is_light) {
    /* A heavy key must leave the accumulator, or it would cut the light ones short. This block's gets there next. */
    if (warp_any(is_light)) c->stop = c->blocks;
    if (warp_any(rows_make_room(&c->rows, totals, c->least, c->o, DIM_V, c->s, BLOCK_N, c->scale))) {
        c->heavy_until = c->blocks - 1;
        c->stop = max_int(c->stop, c->heavy_until);
    }
    sums[0] = sums[1] = 0;
    exponentiate_fp8(c->p, sums, &c->rows, c->s, 0, BLOCK_N, c->scale, 0);
}

/* Any other block: the hot loop. */
INLINE void next_block(Consumer *c, const Params *p) {
    float sums[2] = {0, 0};
    c->key = next_key(tile_back(c, 0), c->key);

    /* Start this block's S = Q K^T and the last one's o += P V. Wait for S alone, and make its logits. */
    pin_pv(c);
    start_qk(c);
    start_pv(c, EARLY_KEYS);
    WGMMA_WAIT(1);
    finish_qk(c, p, 0);

    /* P of the early keys, whose registers P V has let go. */
    int saturates = exponentiate_fp8(c->p, sums, &c->rows, c->s, 0, EARLY_KEYS, c->scale, 1);
    keep_ahead_of_wait(c, sums);

    /* Wait for P V, and make the rest of P. */
    finish_pv(c);
    saturates |= exponentiate_fp8(c->p, sums, &c->rows, c->s, EARLY_KEYS, BLOCK_N, c->scale, 1);

    /* Rarely, the reference was too low or too high. */
    float totals[2] = {c->rows.sum[0] + sums[0], c->rows.sum[1] + sums[1]};
    c->least += least_block_sum(BLOCK_N);
    int is_light = (totals[0] < c->least) | (totals[1] < c->least);
    if (warp_any(saturates | rows_are_large(&c->rows) | is_light)) exponentiate_again(c, sums, totals, is_light);
    UNROLL for (int r = 0; r < 2; r++) c->rows.sum[r] += sums[r];
}

/* A run's blocks after its first, down to c->blocks == last, and its last P V. The tensor cores add up one stretch. */
INLINE void later_blocks(Consumer *c, const Params *p, int last) {
    int has_carry = 0;
    c->heavy_until = 0;
    while (c->blocks > last) {
        c->stop = max_int((int)((u32)(c->blocks - 1) / STRETCH_BLOCKS * STRETCH_BLOCKS), last);
        if (c->heavy_until < c->blocks) c->stop = max_int(c->stop, c->heavy_until);
        NO_UNROLL
        do {
            c->blocks--;
            next_block(c, p);
        } while (c->blocks > c->stop);
        if (c->blocks == last) break;
        if (has_carry) near_carry_add(own_carry(c, p), c->lane, &c->rows, c->o);
        near_carry_take(own_carry(c, p), c->lane, &c->rows, c->o);
        has_carry = 1;
    }
    pin_pv(c);
    start_pv(c, 0);
    finish_pv(c);
    if (has_carry) near_carry_add(own_carry(c, p), c->lane, &c->rows, c->o);
}

/* Runs and stretches are counted from the tile's end. */
INLINE void run_tile(Consumer *c, const Params *p) {
    Carried carry[ROWS_CARRY_PIECES(DIM_V / 2, CARRY_STAGED)];
    take_queries(c, p);
    for (int is_first = 1;; is_first = 0, c->blocks--, c->key = next_key(tile_back(c, 0), c->key)) {
        first_block(c, p, is_first);
        later_blocks(c, p, (int)((u32)(c->blocks - 1) / RUN_BLOCKS * RUN_BLOCKS) + 1);
        if (USUALLY(is_first && c->blocks == 1)) break;
        rows_carry_add(carry, CARRY_STAGED, c->rows.top, c->rows.sum, 2, c->o, DIM_V / 2, is_first, c->blocks == 1);
        if (c->blocks == 1) break;
    }
    store_output(c, p);
}

INLINE void consume(const Params *p, Shared *shared, int warp) {
    Consumer consumer, *c = &consumer;
    consumer_init(c, shared, warp);
    c->k_skew = c->v_skew = 0;
    c->q_ring = ring_make(&shared->q_slots[c->group * Q_STAGES], Q_STAGES);
    c->k_ring = ring_make(shared->k_slots, KV_STAGES);
    c->v_ring = ring_make(shared->vt_slots, KV_STAGES);

    for (c->tiles = 0;; c->tiles++) {
        const Tile *tile = await_tile(&shared->queue, c->tiles);
        int blocks = warp_uniform(tile->blocks), seen = warp_uniform(tile->seen[c->group]);
        if (blocks == 0) return;
        c->blocks = seen;
        if (seen > 0) run_tile(c, p);
        sync_warp(); /* or else ptxas takes this loop for divergent, and gives up the uniform registers */
        mbarrier_arrive_warp(tile_release_barrier(&shared->queue, c->tiles));

        /* Pass the blocks that only other warpgroups see. */
        NO_UNROLL for (int i = seen; i < blocks; i++) {
            skip_block(&c->k_ring);
            skip_block(&c->v_ring);
        }
    }
}

KERNEL(regard_hopper_forward_fp8, TILES_THREADS(CONSUMERS), 1, Fp8ForwardParams) {
    Shared *shared = (Shared *)shared_memory();
    int warp = warp_uniform((int)(thread_index() / 32));
    if (warp == 0 && elect_one()) {
        queue_init(&shared->queue);
        slots_init(shared->q_slots, CONSUMERS * Q_STAGES, 1, 4);
        slots_init(shared->k_slots, KV_STAGES, WIDENS ? 2 : 1, 4 * CONSUMERS);
        if (WIDENS) slots_init(shared->narrow_k_slots, KV_STAGES, 1, 1);
        slots_init(shared->v_slots, KV_STAGES, 1, 2);
        slots_init(shared->vt_slots, KV_STAGES, 2, 4 * CONSUMERS);
        mbarrier_init_fence();
    }
    if (warp == 1 && elect_one()) {
        tma_prefetch_map(&params.q);
        tma_prefetch_map(&params.k);
        tma_prefetch_map(&params.v);
    }
    sync_cta();
    wait_for_previous_kernel();

    if (warp < 4) {
        REGISTERS_SHRINK_TO(PRODUCER_REGISTERS);
        if (warp >= 2)
            run_converter(shared, (u32)warp - 2);
        else if (warp == 0 && elect_one())
            run_scheduler(&params.work, &shared->queue);
        else if (warp == 1 && elect_one())
            run_loader(&params, shared);
    } else {
        REGISTERS_GROW_TO(CONSUMER_REGISTERS);
        consume(&params, shared, warp - 4);
    }
}
