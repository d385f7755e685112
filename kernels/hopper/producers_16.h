/* The producers of the 16-bit forward, beside the scheduler: one thread or warp loads, and two warps store. */
#ifndef HOPPER_PRODUCERS_16_H
#define HOPPER_PRODUCERS_16_H

#include "hopper/kv_source.h"
#include "hopper/operands_16.h"

/* Small pages take a TMA instruction for each PAGED_KEYS keys and each panel. A single warp could not start them in
 * time, so V has a loader of its own, in place of a storer. */
#define LOADS_V_APART PAGED

enum { STORERS = LOADS_V_APART ? 1 : 2 };

/* ---- The loader ---- */

INLINE KvSource source_of_keys(const Params *p, Shared *shared) {
    return kv_source(shared->k_slots, KV_STAGES, shared->k, K_BYTES, KV_ROWS, DIM_QK, &p->k);
}

INLINE KvSource source_of_values(const Params *p, Shared *shared) {
    return kv_source(shared->v_slots, KV_STAGES, shared->v, V_BYTES, KV_ROWS, DIM_V, &p->v);
}

INLINE void load_queries(const Params *p, const Tile *tile, int row, int group, u32 stage, u32 barrier) {
    const Shared *shared = (const Shared *)shared_memory();
    mbarrier_arrive_expect(barrier, Q_BYTES);
    matrix_load(shared_address(shared->q[group][stage]), 64, DIM_QK, &p->q, tile->q, row, barrier, evict_normal());
}

INLINE void feed_queries(const Params *p, Shared *shared, const Tile *tile, u32 n) {
    NO_UNROLL for (int group = 0; group < CONSUMERS; group++) {
        const Slot *slot = &shared->q_slots[group][n % Q_STAGES];
        await(empty_of(slot), n / Q_STAGES - 1);
        if (!leads_loader()) continue;
        if (tile->seen[group] > 0)
            load_queries(p, tile, tile->row + (64 * group >> p->work.gqa_shift), group, n % Q_STAGES, full_of(slot));
        else
            mbarrier_arrive(full_of(slot));
    }
}

/* It loads all in the order of use, which is also the order in which memory serves it. V runs a block behind. */
INLINE void run_loader(const Params *p, Shared *shared) {
    BlockKey v_key;
    int owes_v = 0;
    KvSource keys = source_of_keys(p, shared), values = source_of_values(p, shared);
    WITH_PAGES(use_pages(&keys, &p->cache, &p->work.call.k, p->work.call.dim_qk, &shared->landings[0]);)
    keys.rows = values.rows = FORWARD_KV_ROWS(CONSUMERS, BLOCK_N, SKEW, p->work.gqa_shift);
    KvOrigin v = {0, 0, 0, 0};
    for (u32 n = 0;; n++) {
        const Tile *tile = await_tile(&shared->queue, n);
        int blocks = tile->blocks, asks_at = min_int(blocks, DRAW_AHEAD);
        BlockKey key = tile->key;
        if (O_THROUGH_SHARED || blocks == 0) feed_queries(p, shared, tile, n);
        if (blocks == 0) break;
        NO_UNROLL for (; blocks > 0; blocks--, key = next_key(tile, key)) {
            if (blocks == asks_at && leads_loader()) ask_for_tile(&shared->queue);
            WITH_MASK(note_block(shared->notes, &keys, &p->mask, tile, p->work.gqa_shift, key);)
            kv_feed(&keys, tile->k, key);
            if (!O_THROUGH_SHARED && blocks == tile->blocks)
                feed_queries(p, shared, tile, n); /* Q's buffer is the last to be free */
            if (owes_v) kv_feed(&values, v, v_key);
            v = tile->v;
            v_key = key;
            owes_v = !LOADS_V_APART;
        }
        if (leads_loader()) mbarrier_arrive(tile_release_barrier(&shared->queue, n));
        if (O_THROUGH_SHARED || LOADS_V_APART) continue;
        kv_feed(&values, v, v_key);
        owes_v = 0;
    }
    if (owes_v) kv_feed(&values, v, v_key);
}

INLINE void run_value_loader(const Params *p, Shared *shared) {
    KvSource values = source_of_values(p, shared);
    WITH_PAGES(use_pages(&values, &p->cache, &p->work.call.v, p->work.call.dim_v, &shared->landings[1]);)
    for (u32 n = 0;; n++) {
        const Tile *tile = await_tile(&shared->queue, n);
        int blocks = tile->blocks;
        if (blocks == 0) return;
        NO_UNROLL for (BlockKey key = tile->key; blocks > 0; blocks--, key = next_key(tile, key)) {
            kv_feed(&values, tile->v, key);
        }
        hand_over(tile_release_barrier(&shared->queue, n));
    }
}

/* ---- The storers: each is a whole warp, and they share the warpgroups out ---- */

/* Works out its addresses before it waits, since the last store of all ends the kernel. */
INLINE void store_rows(const Params *p, const Shared *shared, const Tile *tile, int group, u32 phase) {
    const Call *call = &p->work.call;
    int shift = p->work.gqa_shift, first = tile->row + (64 * group >> shift), lane = (int)thread_index() % 32;
    int token = first + (lane >> shift), head = tile->q.head + head_of_row(lane, shift);
    int rows_left = call->lse.data ? tile->band.rows - token : 0;
    u64 lse = (u64)call->lse.data +
              (u64)(tile->sequence * call->lse.batch + (tile->start + token) * call->lse.token + head * call->lse.head);
#if O_THROUGH_SHARED
    Span span = {tile->start, tile->band.rows};
    Origin origin = origin_of(&call->o, tile->sequence, span, tile->q.head);
#endif

    await(full_of(&shared->o_slots[group]), phase);
#if O_THROUGH_SHARED
    if (elect_one()) { /* TMA drops the rows past the end */
        fence_async_shared();
        matrix_store(shared_address(shared->o[group]), DIM_V, &p->o, origin, first, evict_normal());
    }
#endif
    UNROLL for (int row = 0; row < 64; row += 32) {
        if (row >> shift < rows_left)
            *(float *)(lse + (u64)((row >> shift) * call->lse.token)) = shared->lse[64 * group + row + lane];
    }
    bulk_wait_read();
    hand_over(empty_of(&shared->o_slots[group]));
}

INLINE void run_storer(const Params *p, Shared *shared, int first_group) {
    u32 parities = 0;
    for (u32 n = 0;; n++) {
        const Tile *tile = await_tile(&shared->queue, n);
        if (tile->blocks == 0) return;
        NO_UNROLL for (int group = first_group; group < CONSUMERS && p->work.splits == 1; group += STORERS) {
            if (tile->seen[group] == 0) continue;
            store_rows(p, shared, tile, group, parities >> group);
            parities ^= 1u << group;
        }
        hand_over(tile_release_barrier(&shared->queue, n));
    }
}

#endif
