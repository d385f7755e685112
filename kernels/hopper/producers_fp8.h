/* The producers of the FP8 forward, beside the scheduler: one thread loads, and two warps convert.
 *
 * FP8 products take only K-major operands, so the converters transpose each block of V in shared memory. They also
 * widen K for a call that asks for lse: see io/fp8.h. */
#ifndef HOPPER_PRODUCERS_FP8_H
#define HOPPER_PRODUCERS_FP8_H

#include "hopper/kv_source.h"
#include "hopper/operands_fp8.h"

/* ---- The loader ---- */

/* Each warpgroup takes one of its slots for each tile of which it sees a block. `loads` counts those. */
INLINE void feed_queries(const Params *p, const Tile *tile, const Slot *slots, u32 *loads, int gqa_shift) {
    const Shared *shared = (const Shared *)shared_memory();
    UNROLL for (int group = 0; group < CONSUMERS; group++) {
        if (tile->seen[group] == 0) continue;
        const Slot *slot = &slots[group * (u32)Q_STAGES + loads[group] % Q_STAGES];
        await(empty_of(slot), loads[group] / Q_STAGES - 1);
        int row = token_at(tile, 64 * group, gqa_shift);
        u32 stage = loads[group]++ % Q_STAGES, full = full_of(slot);
        mbarrier_arrive_expect(full, FP8_MATRIX_BYTES(64, DIM_QK));
        matrix_load(shared_address(shared->q[group][stage]), 64, DIM_QK / 2, &p->q, tile->q, row, full, evict_normal());
    }
}

/* Q comes after the first block, because its buffer is the last to become free. */
INLINE void run_loader(const Params *p, Shared *shared) {
    KvSource keys = kv_source(shared->k_slots, KV_STAGES, shared->k, K_BYTES, BLOCK_N, DIM_QK / 2, &p->k);
    KvSource values = kv_source(shared->v_slots, KV_STAGES, shared->v, V_BYTES, BLOCK_N, DIM_V / 2, &p->v);
    if (WIDENS) keys.landing = shared_address(shared->narrow_k_slots) - shared_address(shared->k_slots);
    u32 loads[CONSUMERS] = {0};
    for (u32 n = 0;; n++) {
        const Tile *tile = await_tile(&shared->queue, n);
        int blocks = tile->blocks;
        if (blocks == 0) return;
        NO_UNROLL for (int i = 0, key = tile->key; i < blocks; i++, key = next_key(tile, key)) {
            if (i == max_int(blocks - DRAW_AHEAD, 0)) ask_for_tile(&shared->queue);
            kv_feed(&keys, tile->k, key);
            kv_feed(&values, tile->v, key);
            if (i == 0) feed_queries(p, tile, shared->q_slots, loads, p->work.gqa_shift);
        }
        mbarrier_arrive(tile_release_barrier(&shared->queue, n));
    }
}

/* ---- The converters ---- */

/* Their rings all move together, so each keeps one, and finds the others from it. */
INLINE Ring ring_beside(Ring ring, const Slot *slots) {
    ring.slots = shared_address(slots);
    return ring;
}

/* Widens the 16 rows from 16 * strip on, in place: going from the right, it overwrites only what it has read. */
INLINE void widen_strip(u32 matrix, int rows, int strip) {
    enum { AT_ONCE = DIM_QK == 256 ? 4 : 2 };
    UNROLL for (int first = DIM_QK / 32 - AT_ONCE; first >= 0; first -= AT_ONCE) {
        u32 narrow[AT_ONCE][4], wide[8];
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            load_matrices(narrow[i], matrix + fragment_offset(rows, strip, first + i));
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            widen_fragment(wide, narrow[i]);
            store_matrices(matrix + fragment_offset(rows, strip, 2 * (first + i)), wide);
            store_matrices(matrix + fragment_offset(rows, strip, 2 * (first + i) + 1), wide + 4);
        }
    }
}

INLINE void publish(const Ring *ring) {
    fence_async_shared();
    hand_over(ring_full(ring));
}

INLINE void widen_keys(Shared *shared, u32 warp, Ring ring) {
    Ring narrow = ring_beside(ring, shared->narrow_k_slots), wide = ring_beside(ring, shared->k_slots);
    ring_wait_full(&narrow);
    NO_UNROLL for (int strip = (int)warp; strip < BLOCK_N / 16; strip += 2) {
        widen_strip(shared_address(shared->k) + ring.stage * K_BYTES, BLOCK_N, strip);
    }
    publish(&wide);
}

/* Each of the two warps takes every other 16 columns. */
INLINE void transpose_block(u32 from, u32 to, u32 warp) {
    enum { AT_ONCE = PRODUCER_REGISTERS >= 40 && DIM_V > 64 ? 4 : 2 };
    u32 lane = thread_index() % 32;
    from += lane * ROW_BYTES + (warp ^ lane % 8) * 16;
    to += warp * 512 + lane / 16 * 256 + lane % 8 * 32 + ((lane / 8 ^ lane / 4) & 1) * 16;
    NO_UNROLL for (int step = 0; step < BLOCK_N / 32; step++, from += 32 * ROW_BYTES, to += VT_BYTES) {
        UNROLL for (int first = 0; first < DIM_V / 32; first += AT_ONCE) {
            u32 loaded[AT_ONCE][4], b[4];
            UNROLL for (int i = first; i < first + AT_ONCE; i++) {
                load_matrices_transposed(loaded[i - first], (from ^ (i % 4 * 32)) + i / 4 * BLOCK_N * ROW_BYTES);
            }
            UNROLL for (int i = first; i < first + AT_ONCE; i++) {
                transpose_values(b, loaded[i - first]);
                store_matrices(to + i * 1024, b);
            }
        }
    }
}

INLINE void run_converter(Shared *shared, u32 warp) {
    Ring from = ring_make(shared->v_slots, KV_STAGES);
    for (u32 n = 0;; n++) {
        int blocks = warp_uniform(await_tile(&shared->queue, n)->blocks);
        if (blocks == 0) return;
        mbarrier_arrive_warp(tile_release_barrier(&shared->queue, n));
        NO_UNROLL for (; blocks > 0; blocks--) {
            Ring to = ring_beside(from, shared->vt_slots);
            if (WIDENS) widen_keys(shared, warp, from);
            ring_wait_full(&from);
            ring_wait_empty(&to);
            transpose_block(shared_address(shared->v) + from.stage * V_BYTES,
                            shared_address(shared->vt) + to.stage * BLOCK_N * DIM_V, warp);
            publish(&to);
            ring_release(&from);
        }
    }
}

#endif
