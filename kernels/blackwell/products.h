/* The threads that feed the tensor cores: two in each CTA load, and two in the leader issue the products. */
#ifndef BLACKWELL_PRODUCTS_H
#define BLACKWELL_PRODUCTS_H

#include "blackwell/pipeline.h"
#include "io/ragged.h"

/* ---- Loading ---- */

/* Waits until the ring's stage is free. The leader then expects `bytes` from each CTA. */
INLINE void claim_stage(const Ring *ring, u32 bytes) {
    ring_wait_empty(ring);
    if (pair_rank() == 0) mbarrier_arrive_expect(ring_full(ring), 2 * bytes);
}

INLINE void load_box(const Ring *ring, const char *to, const TensorMap *map, Origin origin, int row, int column) {
    int at[5] = {column, origin.head, origin.row + row, origin.low, origin.high};
    tma_load_for_pair(shared_address(to), map, at, ring_full(ring));
}

/* A CTA must outlive the commits that are on their way to it. */
INLINE void drain(Ring *ring) {
    NO_UNROLL for (u32 i = 0; i < ring->stages; i++, ring_advance(ring)) ring_wait_empty(ring);
}

/* Loads K and Q, or else V. `of_keys` is a constant. A CTA's half of a step is some keys of K, and some columns of V.
 */
INLINE void run_loader(const BlackwellParams *p, Shared *shared, int of_keys) {
    Ring q = ring_make(shared->q_slots, Q_STAGES),
         r = ring_make(of_keys ? shared->k_slots : shared->v_slots, KV_STAGES);
    int key = of_keys ? (int)pair_rank() * KEYS / 2 : 0, column = of_keys ? 0 : (int)pair_rank() * DIM / 2;
    EACH_TICKET(ticket, p) {
        Tile tile = tile_of_ticket(p, ticket);
        Origin q_origin = origin_of(&p->call.q, tile.work.sequence, tile.work.q, tile.work.head);
        Origin origin = origin_of(of_keys ? &p->call.k : &p->call.v, tile.work.sequence, tile.work.kv, tile.kv_head);
        NO_UNROLL for (int step = 0; step < tile.steps; step++, ring_advance(&r)) {
            claim_stage(&r, HALF_BYTES);
            load_box(&r, (of_keys ? shared->k : shared->v)[r.stage], of_keys ? &p->k : &p->v, origin,
                     tile.key + step * KEYS + key, column);
            if (!of_keys || step > 0) continue;
            claim_stage(&q, BLACKWELL_Q_BYTES); /* after K, since its buffer may free later */
            UNROLL for (int group = 0; group < GROUPS; group++) {
                load_box(&q, shared->q[q.stage][group], &p->q, q_origin, first_row(&tile, group), 0);
            }
            ring_advance(&q);
        }
    }
    drain(&r);
    if (of_keys) drain(&q);
}

/* ---- Descriptors ---- */

/* The instruction descriptor of both products, which have 256 x 128 results. */
enum {
    FORM_F32_RESULT = 1 << 4,
    FORM_TYPES = FP8_DTYPE == DTYPE_E5M2 ? 1 << 7 | 1 << 10 : 0,
    FORM_SHAPE = 128 / 8 << 17 | 256 / 16 << 24 | K_DIM << 29,
    FORM = FORM_F32_RESULT | FORM_TYPES | FORM_SHAPE,
    FORM_B_TRANSPOSED = 1 << 16 /* the summed index runs down b's rows */
};

STATIC_ASSERT(KEYS == 128 && DIM == 128 && GROUP_ROWS == 128, "the products have another shape");

/* For a matrix whose swizzled rows have 128 or 64 bytes. It is one such row wide, so the leading offset is unused.
 * The fields, from the top: the swizzle, a fixed 1, the bytes between groups of 8 rows, and the address. In a cluster,
 * the higher bits of a shared address name the CTA. */
INLINE u64 matrix_descriptor(const char *matrix, u32 row_bytes) {
    u32 high = (row_bytes == 128 ? 2u : 4u) << 29 | 1 << 14 | 8 * row_bytes >> 4;
    return (u64)high << 32 | (shared_address(matrix) & 0x3ffff) >> 4;
}

/* ---- Issuing ---- */

INLINE void release_stage(Ring *ring) {
    tensor_commit(ring_empty(ring));
    ring_advance(ring);
}

/* S = Q K^T */
INLINE void multiply_keys(const BlackwellParams *p, const Shared *shared) {
    Ring q = ring_make(shared->q_slots, Q_STAGES), k = ring_make(shared->k_slots, KV_STAGES);
    u32 s = shared->tmem + S_TMEM, issued = 0;
    EACH_TICKET(ticket, p) {
        Tile tile = tile_of_ticket(p, ticket);
        if (tile.steps == 0) continue;
        ring_wait_full(&q);
        NO_UNROLL for (int step = 0; step < tile.steps; step++, release_stage(&k)) {
            ring_wait_full(&k);
            UNROLL for (int group = 0; group < GROUPS; group++) {
                if (!in_range(tile.seen[group], step)) continue;
                take_tmem(shared_address(&shared->s_empty), issued++ - 1);
                UNROLL for (int i = 0; i < DIM; i += PRODUCT_K) {
                    tensor_product(s, i > 0, matrix_descriptor(&shared->q[q.stage][group][i], DIM),
                                   matrix_descriptor(&shared->k[k.stage][i], DIM), FORM);
                }
                tensor_commit(shared_address(&shared->s_full[group]));
            }
        }
        release_stage(&q);
    }
}

/* o += P V, from nothing in each run */
INLINE void multiply_values(const BlackwellParams *p, const Shared *shared) {
    Ring v = ring_make(shared->v_slots, KV_STAGES);
    u32 tmem = shared->tmem, issued[GROUPS] = {0};
    EACH_TICKET(ticket, p) {
        Tile tile = tile_of_ticket(p, ticket);
        NO_UNROLL for (int step = 0; step < tile.steps; step++, release_stage(&v)) {
            ring_wait_full(&v);
            UNROLL for (int group = 0; group < GROUPS; group++) {
                if (!in_range(tile.seen[group], step)) continue;
                take_tmem(full_of(&shared->p_slots[group]), issued[group]++);
                UNROLL for (int i = 0; i < KEYS; i += PRODUCT_K) {
                    tensor_product_from_tmem(
                        tmem + O_TMEM + group * DIM, i > 0 || (u32)(step - tile.seen[group].begin) % RUN_STEPS > 0,
                        tmem + P_TMEM + (group * KEYS + i) / 4,
                        matrix_descriptor(&shared->v[v.stage][i * DIM / 2], DIM / 2), FORM | FORM_B_TRANSPOSED);
                }
                tensor_commit(empty_of(&shared->p_slots[group]));
            }
        }
    }
}

#endif
