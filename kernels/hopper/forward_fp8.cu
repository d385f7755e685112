/* The FP8 forward for sm_90. Its consumers repeat the step of forward.cu, but take no turns, and end a tile before
 * they begin the next.
 *
 * FP8 products take only K-major operands, so two producer warps transpose each block of V in shared memory. They
 * also widen K for a call that asks for lse: see score/softmax_fp8.h. One thread feeds all of Q, K and V.
 *
 * Only the first block of a run of keys takes a maximum. If a later block's P reaches the top of its type, or the mean
 * P sinks towards the bottom, the block is done again from S, which is still in registers. */
#include "hopper/fp8_carry.h"
#include "score/softmax_fp8.h"

#define HOLDS_Q (QK_FORM == QK_HELD)
#define WIDENS (QK_FORM == QK_WIDE)

typedef struct {
    char *o_row, *lse_row; /* the sequence's row 0; lse_row may be NULL */
    Fp8Scales scales;
    float sinks[1 << MOST_GQA_SHIFT];
} TileExtras;

#include "hopper/tiles.h"

STATIC_ASSERT(DIM_QK % 64 == 0 && DIM_QK <= 256 && DIM_V % 64 == 0 && DIM_V <= 256, "unsupported head dim");
STATIC_ASSERT(CONSUMERS == 2 || CONSUMERS == 3, "registers are shared out among two or three consumers");
STATIC_ASSERT(BLOCK_N % 32 == 0 && BLOCK_N <= 256, "a product takes 32 keys, and a TMA box at most 256");
STATIC_ASSERT(FP8_STAGES(DIM_QK, DIM_V, CONSUMERS, BLOCK_N, QK_FORM) >= 2, "too much shared memory");

enum {
    Q_STAGES = FP8_Q_STAGES(QK_FORM),
    STAGES = FP8_STAGES(DIM_QK, DIM_V, CONSUMERS, BLOCK_N, QK_FORM),
    Q_BYTES = FP8_QK_BYTES(64, DIM_QK, QK_FORM),
    K_BYTES = FP8_QK_BYTES(BLOCK_N, DIM_QK, QK_FORM),
    V_BYTES = FP8_MATRIX_BYTES(BLOCK_N, DIM_V),
    SLAB_BYTES = 32 * DIM_V, /* 32 keys of V, transposed: rows of 32 bytes, swizzled */
    STRETCH_BLOCKS = (FP8_STRETCH_KEYS + BLOCK_N - 1) / BLOCK_N,
    RUN_BLOCKS = RUN_KEYS(BLOCK_N) / FP8_STRETCH_KEYS * STRETCH_BLOCKS,
    EARLY_KEYS = 32, /* of a block; their part of P is free before P V ends */
    /* Keys whose P is made while P V still runs: all of them, if that takes long and there are registers to spare. */
    AHEAD_KEYS = DIM_V == 64 || (WIDENS && CONSUMERS == 3) ? EARLY_KEYS : BLOCK_N,
    PRODUCER_REGISTERS = CONSUMERS == 3 ? 32 : 40,
    CONSUMER_REGISTERS = CONSUMERS == 3 ? 160 : 232
};

typedef struct {
    char q[CONSUMERS][Q_STAGES][Q_BYTES];
    char k[STAGES][K_BYTES];
    char v[STAGES][V_BYTES];
    char vt[STAGES][BLOCK_N / 32][SLAB_BYTES];
#if FP8_CARRY_IS_SHARED(DIM_V)
    NearCarry carries[4 * CONSUMERS];
#endif
    TileQueue queue;
    Slot q_slots[CONSUMERS * Q_STAGES], k_slots[STAGES], v_slots[STAGES], vt_slots[STAGES];
    Slot narrow_k_slots[STAGES]; /* with WIDENS, TMA fills these, and then the producer warps k_slots */
    float unread[2];             /* see next_block */
} Shared;

STATIC_ASSERT(sizeof(Shared) <= FP8_SHARED(DIM_QK, DIM_V, CONSUMERS, BLOCK_N, QK_FORM), "the spec's size is too small");

INLINE Shared *shared_of(void) { return (Shared *)shared_memory(); }

/* ---- Producers ---- */

INLINE void describe_extras(Tile *tile, const TileWork *w, const Work *work) {
    const Fp8ForwardParams *p = (const Fp8ForwardParams *)w;
    const Call *call = &w->call;
    TileExtras *extras = &tile->extras;
    extras->o_row = view_row(&call->o, work->sequence, work->q.start, work->head);
    extras->lse_row = call->lse.data ? view_row(&call->lse, work->sequence, work->q.start, work->head) : 0;
    extras->scales = fp8_scales(call, &p->fp8, work->sequence, tile->k.head);
    if (!call->sinks) return;
    UNROLL for (int i = 0; i < 1 << MOST_GQA_SHIFT; i++) {
        extras->sinks[i] = call->sinks[work->head + (i & ((1 << w->gqa_shift) - 1))];
    }
}

INLINE void load_queries(const void *params, const Tile *tile, int row, int group, u32 stage, u32 barrier) {
    mbarrier_arrive_expect(barrier, FP8_MATRIX_BYTES(64, DIM_QK));
    matrix_load(shared_address(shared_of()->q[group][stage]), 64, DIM_QK / 2, &((const Fp8ForwardParams *)params)->q,
                tile->q, row, barrier, evict_normal());
}

INLINE void load_block(u32 to, int dim, const TensorMap *map, Origin origin, int key, u32 barrier) {
    mbarrier_arrive_expect(barrier, FP8_MATRIX_BYTES(BLOCK_N, dim));
    matrix_load(to, BLOCK_N, dim / 2, map, origin, key, barrier, evict_normal());
}

/* The producers' rings all move together, so each keeps one, and finds the others from it. */
INLINE Ring ring_beside(Ring ring, const Slot *slots) {
    ring.slots = shared_address(slots);
    return ring;
}

INLINE void feed_block(const Fp8ForwardParams *p, Shared *shared, const Tile *tile, int key, Ring keys) {
    Ring landing = ring_beside(keys, WIDENS ? shared->narrow_k_slots : shared->k_slots);
    Ring values = ring_beside(keys, shared->v_slots);
    ring_wait_empty(&keys);
    load_block(shared_address(shared->k) + keys.stage * K_BYTES, DIM_QK, &p->k, tile->k, key, ring_full(&landing));
    ring_wait_empty(&values);
    load_block(shared_address(shared->v) + keys.stage * V_BYTES, DIM_V, &p->v, tile->v, key, ring_full(&values));
}

/* Q comes after the first block, because its buffer is the last to become free. */
INLINE void feed(const Fp8ForwardParams *p, Shared *shared) {
    Ring keys = ring_make(shared->k_slots, STAGES);
    u32 loads[CONSUMERS] = {0};
    for (u32 n = 0;; n++) {
        const Tile *tile = await_tile(&shared->queue, n);
        int blocks = tile->blocks;
        if (blocks == 0) return;
        NO_UNROLL for (int i = 0; i < blocks; i++) {
            if (i == max_int(blocks - DRAW_AHEAD, 0)) mbarrier_arrive(full_of(&shared->queue.asked));
            feed_block(p, shared, tile, tile->key + i * BLOCK_N, keys);
            ring_advance(&keys);
            if (i == 0) feed_tile_queries(tile, shared->q_slots, Q_STAGES, loads, p, p->work.gqa_shift);
        }
        mbarrier_arrive(tile_release_barrier(&shared->queue, n));
    }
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
    NO_UNROLL for (int slab = 0; slab < BLOCK_N / 32; slab++, from += 32 * ROW_BYTES, to += SLAB_BYTES) {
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

INLINE void convert_blocks(Shared *shared, u32 warp) {
    Ring from = ring_make(shared->v_slots, STAGES);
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

/* ---- Consumers ---- */

/* Lives in registers: every function is inlined, and every index is a constant. */
typedef struct {
    u32 q[DIM_QK / 8];
    float s[BLOCK_N / 2];
    u32 p[BLOCK_N / 8];
    float o[DIM_V / 2];
    Rows rows;
    float scale;
    float least;     /* that a thread's sums should be by now */
    u32 tiles;       /* before the current one */
    int key, blocks; /* the current block's first key, and the blocks left with it that this warpgroup sees */
    int stop;        /* the value of `blocks` at which the stretch ends */
    Range plain;     /* blocks that start here need neither a mask nor the scale's sign */
    Ring q_ring, k_ring, v_ring;
    int group, warp, lane;
    Shared *shared;
} Consumer;

INLINE const Tile *own_tile(const Consumer *c) { return &c->shared->queue.tiles[c->tiles % TILES]; }

/* The token of the warp's first row. */
INLINE int warp_row(const Consumer *c, const Fp8ForwardParams *p, const Tile *tile) {
    return tile->row + (16 * c->warp >> p->work.gqa_shift);
}

INLINE u32 query_matrix(const Consumer *c) {
    return shared_address(c->shared->q[c->group]) + c->q_ring.stage * Q_BYTES;
}

INLINE NearCarry *own_carry(const Consumer *c, const Fp8ForwardParams *p) {
#if FP8_CARRY_IS_SHARED(DIM_V)
    (void)p;
    return &c->shared->carries[c->warp];
#else
    return (NearCarry *)p->carries + cta_index() * 4 * CONSUMERS + c->warp;
#endif
}

INLINE void take_queries(Consumer *c, const Fp8ForwardParams *p) {
    const Tile *tile = own_tile(c);
    c->key = warp_uniform(tile->key);
    c->scale = tile->extras.scales.scale;
    Range plain = unmasked_keys(tile->band, warp_row(c, p, tile), p->work.gqa_shift);
    c->plain.begin = warp_uniform(plain.begin);
    c->plain.end = warp_uniform(tile->extras.scales.sign == 1 ? plain.end : 0);
    ring_wait_full(&c->q_ring);
    if (HOLDS_Q) fragments_load(c->q, DIM_QK / 2, query_matrix(c), c->warp % 4);
    if (!WIDENS) return;
    widen_strip(query_matrix(c), 64, c->warp % 4);
    fence_async_shared();
    barrier_sync(1 + c->group, 128);
}

INLINE void start_qk(Consumer *c) {
    u32 k = operand_of(shared_address(c->shared->k) + c->k_ring.stage * K_BYTES, BLOCK_N);
    if (HOLDS_Q) pin_words(c->q, DIM_QK / 8);
    ring_wait_full(&c->k_ring);
#if !HOLDS_Q
    u32 q = fresh_operand(query_matrix(c), 64);
#endif
    wgmma_fence();
    UNROLL for (int i = 0; i < DIM_QK / (WIDENS ? 16 : 32); i++) {
#if WIDENS
        WGMMA_SS(BLOCK_N, c->s, i > 0, k_major(q, 64, i), K_MAJOR, k_major(k, BLOCK_N, i), K_MAJOR);
#elif HOLDS_Q
        WGMMA_FP8_RS(BLOCK_N, c->s, i > 0, &c->q[4 * i], k_major(k, BLOCK_N, i));
#else
        WGMMA_FP8_SS(BLOCK_N, c->s, i > 0, k_major(q, 64, i), k_major(k, BLOCK_N, i));
#endif
    }
    wgmma_commit();
}

INLINE void finish_qk(Consumer *c, const Fp8ForwardParams *p, int is_first) {
    pin_floats(c->s, BLOCK_N / 2);
    ring_release(&c->k_ring);
    if (HOLDS_Q ? is_first : c->blocks == 1) ring_release(&c->q_ring);
    if (c->key >= c->plain.begin && c->key < c->plain.end) return;
    const Tile *tile = own_tile(c);
    float sign = tile->extras.scales.sign;
    if (warp_any(sign != 1)) {
        UNROLL for (int i = 0; i < BLOCK_N / 2; i++) c->s[i] *= sign;
    }
    int row = warp_row(c, p, tile), shift = p->work.gqa_shift;
    mask_keys_of_heads(c->s, BLOCK_N < 128 ? BLOCK_N : 128, tile->band, row, shift, c->key, c->lane, MINUS_INFINITY);
#if BLOCK_N > 128
    mask_keys_of_heads(&c->s[64], BLOCK_N - 128, tile->band, row, shift, c->key + 128, c->lane, MINUS_INFINITY);
#endif
}

/* The high word says: 256 bytes between groups of 8 rows, and 32-byte swizzle. */
INLINE u64 slab_descriptor(u32 operand, int slab) {
    return (u64)(256 >> 4 | 3u << 30) << 32 | (operand + slab * (SLAB_BYTES >> 4));
}

/* The first early_keys keys are committed apart, so that their part of P is free before the rest. */
INLINE void start_pv(Consumer *c, int early_keys) {
    u32 v = operand_of(shared_address(c->shared->vt) + c->v_ring.stage * BLOCK_N * DIM_V, 1);
    ring_wait_full(&c->v_ring);
    wgmma_fence();
    UNROLL for (int i = 0; i < BLOCK_N / 32; i++) {
        WGMMA_FP8_RS(DIM_V, c->o, 1, &c->p[4 * i], slab_descriptor(v, i));
        if (32 * (i + 1) == early_keys) wgmma_commit();
    }
    wgmma_commit();
}

INLINE void pin_pv(Consumer *c) {
    pin_words(c->p, BLOCK_N / 8);
    pin_floats(c->o, DIM_V / 2);
}

INLINE void finish_pv(Consumer *c) {
    WGMMA_WAIT(0);
    pin_pv(c);
    ring_release(&c->v_ring);
}

INLINE char *own_row(const Consumer *c, const Fp8ForwardParams *p, const Tile *tile, const View *view, char *first,
                     int r) {
    return tile_row(tile, view, first, warp_row(c, p, tile), p->work.gqa_shift, r);
}

INLINE void store_output(Consumer *c, const Fp8ForwardParams *p) {
    const Tile *tile = own_tile(c);
    const Call *call = &p->work.call;
    float lse[2], factor[2];
    rows_finish(lse, factor, &c->rows, call->sinks ? tile->extras.sinks[c->lane / 4] : MINUS_INFINITY);

    /* Lanes 0 and 1 of a quad write the lse of its two rows. */
    char *to = own_row(c, p, tile, &call->lse, tile->extras.lse_row, c->lane % 2);
    if (WIDENS) global_store_word_if((to != 0) & (c->lane % 4 < 2), to, bits_of_float(c->lane % 2 ? lse[1] : lse[0]));

    char *o[2];
    UNROLL for (int r = 0; r < 2; r++) o[r] = own_row(c, p, tile, &call->o, tile->extras.o_row, r);
    store_fp8_output(&p->fp8, tile->extras.scales, o, call->dim_v, c->o, DIM_V, factor);
}

/* Of a run, which may be the tile's first. */
INLINE void first_block(Consumer *c, const Fp8ForwardParams *p, int is_first) {
    start_qk(c);
    WGMMA_WAIT(0);
    finish_qk(c, p, is_first);
    rows_begin(&c->rows, c->s, BLOCK_N, c->scale);
    exponentiate_block(c->p, c->rows.sum, &c->rows, c->s, BLOCK_N, c->scale);
    accumulator_clear(c->o, DIM_V);
    c->least = least_block_sum(BLOCK_N);
}

/* Any other block: the hot loop. */
INLINE void next_block(Consumer *c, const Fp8ForwardParams *p) {
    float sums[2] = {0, 0};
    u32 ahead[BLOCK_N / 8];
    c->key += BLOCK_N;
    pin_pv(c);
    start_qk(c);
    start_pv(c, EARLY_KEYS);
    WGMMA_WAIT(1);
    finish_qk(c, p, 0);
    int saturates = exponentiate_fp8(c->p, sums, &c->rows, c->s, 0, EARLY_KEYS, c->scale, 1);
    saturates |= exponentiate_fp8(ahead, sums, &c->rows, c->s, EARLY_KEYS, AHEAD_KEYS, c->scale, 1);
    /* ptxas lifts a wgmma wait above arithmetic, but not above a store that needs its result. */
    shared_store_volatile(shared_address(c->shared->unread), sums[0], sums[1]);
    finish_pv(c);
    /* The key's sign is 0. ptxas would fold a plain copy into the making of P, and then serialise the products. */
    UNROLL for (int i = EARLY_KEYS / 8; i < AHEAD_KEYS / 8; i++) c->p[i] = ahead[i] | (u32)c->key >> 31;
    saturates |= exponentiate_fp8(c->p, sums, &c->rows, c->s, AHEAD_KEYS, BLOCK_N, c->scale, 1);
    float totals[2] = {c->rows.sum[0] + sums[0], c->rows.sum[1] + sums[1]};
    c->least += least_block_sum(BLOCK_N);
    if (warp_any(saturates | rows_are_large(&c->rows) | (totals[0] < c->least) | (totals[1] < c->least))) {
        float lowest[2];
        /* A heavy key must also leave the accumulator, or it would cut the light ones short. */
        if (warp_any(find_lowest(lowest, &c->rows, totals, c->least))) c->stop = c->blocks;
        rows_move(&c->rows, lowest, c->o, DIM_V, c->s, BLOCK_N, c->scale);
        sums[0] = sums[1] = 0;
        exponentiate_fp8(c->p, sums, &c->rows, c->s, 0, BLOCK_N, c->scale, 0);
    }
    UNROLL for (int r = 0; r < 2; r++) c->rows.sum[r] += sums[r];
}

/* A run's blocks after its first, down to c->blocks == last, and its last P V. The tensor cores add up one stretch. */
INLINE void later_blocks(Consumer *c, const Fp8ForwardParams *p, int last) {
    int has_carry = 0;
    while (c->blocks > last) {
        c->stop = max_int((int)((u32)(c->blocks - 1) / STRETCH_BLOCKS * STRETCH_BLOCKS), last);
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
INLINE void run_tile(Consumer *c, const Fp8ForwardParams *p) {
    Carried carry[ROWS_CARRY_PIECES(DIM_V / 2, CARRY_STAGED)];
    take_queries(c, p);
    for (int is_first = 1;; is_first = 0, c->blocks--, c->key += BLOCK_N) {
        first_block(c, p, is_first);
        later_blocks(c, p, (int)((u32)(c->blocks - 1) / RUN_BLOCKS * RUN_BLOCKS) + 1);
        if (USUALLY(is_first && c->blocks == 1)) break;
        rows_carry_add(carry, CARRY_STAGED, c->rows.top, c->rows.sum, 2, c->o, DIM_V / 2, is_first, c->blocks == 1);
        if (c->blocks == 1) break;
    }
    store_output(c, p);
}

INLINE void consume(const Fp8ForwardParams *p, Shared *shared, int warp) {
    Consumer consumer, *c = &consumer;
    c->shared = shared;
    c->warp = warp;
    c->group = warp / 4;
    c->lane = (int)(thread_index() % 32);
    c->q_ring = ring_make(&shared->q_slots[c->group * Q_STAGES], Q_STAGES);
    c->k_ring = ring_make(shared->k_slots, STAGES);
    c->v_ring = ring_make(shared->vt_slots, STAGES);

    for (c->tiles = 0;; c->tiles++) {
        const Tile *tile = await_tile(&shared->queue, c->tiles);
        int blocks = warp_uniform(tile->blocks), seen = warp_uniform(tile->seen[c->group]);
        if (blocks == 0) return;
        c->blocks = seen;
        if (seen > 0) run_tile(c, p);
        sync_warp(); /* or else ptxas takes this loop for divergent, and gives up the uniform registers */
        mbarrier_arrive_warp(tile_release_barrier(&shared->queue, c->tiles));
        NO_UNROLL for (int i = seen; i < blocks; i++) {
            skip_block(&c->k_ring);
            skip_block(&c->v_ring);
        }
    }
}

KERNEL(regard_hopper_forward_fp8, TILES_THREADS(CONSUMERS), 1, Fp8ForwardParams) {
    Shared *shared = shared_of();
    int warp = warp_uniform((int)(thread_index() / 32));
    if (warp == 0 && elect_one()) {
        queue_init(&shared->queue);
        slots_init(shared->q_slots, CONSUMERS * Q_STAGES, 1, 4);
        slots_init(shared->k_slots, STAGES, WIDENS ? 2 : 1, 4 * CONSUMERS);
        if (WIDENS) slots_init(shared->narrow_k_slots, STAGES, 1, 1);
        slots_init(shared->v_slots, STAGES, 1, 2);
        slots_init(shared->vt_slots, STAGES, 2, 4 * CONSUMERS);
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
            convert_blocks(shared, (u32)warp - 2);
        else if (warp == 0 && elect_one())
            draw_tiles(&params.work, &shared->queue);
        else if (warp == 1 && elect_one())
            feed(&params, shared);
    } else {
        REGISTERS_GROW_TO(CONSUMER_REGISTERS);
        consume(&params, shared, warp - 4);
    }
}
