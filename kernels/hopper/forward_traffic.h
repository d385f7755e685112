/* The forward's shared memory, and the roles that move its data: a loader and two storers. See forward.cu. */
#ifndef HOPPER_FORWARD_TRAFFIC_H
#define HOPPER_FORWARD_TRAFFIC_H

#include "hopper/spec.h"
#include "io/ragged.h"

typedef struct {
    float sinks[1 << MOST_GQA_SHIFT];
    float slope;
} TileExtras;

#include "hopper/tiles.h"

STATIC_ASSERT(DIM_QK % 16 == 0 && DIM_QK <= 256 && DIM_V % 16 == 0 && DIM_V <= 256, "unsupported head dim");
STATIC_ASSERT(CONSUMERS == 2 || CONSUMERS == 3, "registers are shared out among two or three consumers");
STATIC_ASSERT(BLOCK_N % 16 == 0 && BLOCK_N <= 128, "a row's mask must fit in one word");
STATIC_ASSERT(FORWARD_KV_ROWS(CONSUMERS, BLOCK_N, SKEW, 0) <= 256, "a TMA box has at most 256 rows");
STATIC_ASSERT(!SKEW || !SCORES, "skew serves no score feature");
STATIC_ASSERT(FORWARD_SHARED(DIM_QK, DIM_V, CONSUMERS, BLOCK_N, SKEW) <= HOPPER_SHARED_LIMIT, "too much shared memory");

enum {
    KV_ROWS = FORWARD_KV_ROWS(CONSUMERS, BLOCK_N, SKEW, 0),
    Q_STAGES = FORWARD_Q_STAGES(DIM_QK, CONSUMERS, SKEW),
    KV_STAGES = FORWARD_KV_STAGES(DIM_QK, SKEW),
    Q_BYTES = MATRIX_BYTES(64, DIM_QK),
    K_BYTES = MATRIX_BYTES(KV_ROWS, DIM_QK),
    V_BYTES = MATRIX_BYTES(KV_ROWS, DIM_V),
    EARLY_KEYS = CONSUMERS == 2 ? 32 : 0
    /* keys of a block whose P is made while P V still runs */
};

#define ROOMY FORWARD_IS_ROOMY(DIM_V)

/* A bias needs them for its addresses, and each of three consumers has 132 registers for wgmma's operands. */
#define Q_IN_REGISTERS                                                                                                 \
    (ROOMY && SCORES != SCORE_BIAS && (CONSUMERS == 2 || DIM_QK / 4 + 3 * BLOCK_N / 4 + DIM_V / 2 <= 132))

typedef struct {
    char q[CONSUMERS][Q_STAGES][Q_BYTES];
#if ROOMY
    char o[CONSUMERS][MATRIX_BYTES(64, DIM_V)];
#endif
    char k[KV_STAGES][K_BYTES];
    char v[KV_STAGES][V_BYTES];
    float lse[BLOCK_M];
    TileQueue queue;
    Slot q_slots[CONSUMERS][Q_STAGES]; /* each tile passes through these, with or without rows */
    Slot k_slots[KV_STAGES], v_slots[KV_STAGES];
    Slot o_slots[CONSUMERS]; /* for o and lse */
    float unread[2];         /* see next_block */
} Shared;

STATIC_ASSERT(sizeof(Shared) <= FORWARD_SHARED(DIM_QK, DIM_V, CONSUMERS, BLOCK_N, SKEW),
              "the spec's size is too small");

INLINE void describe_extras(Tile *tile, const TileWork *w, const Work *work) {
    const Call *call = &w->call;
    if (SCORES == SCORE_ALIBI) tile->extras.slope = score_head(call, work->sequence, work->head, 0, 0).slope;
    if (!call->sinks) return;
    float sinks[1 << MOST_GQA_SHIFT];
    UNROLL for (int i = 0; i < 1 << MOST_GQA_SHIFT; i++) {
        sinks[i] = call->sinks[work->head + (i & ((1 << w->gqa_shift) - 1))];
    }
    UNROLL for (int i = 0; i < 1 << MOST_GQA_SHIFT; i++) tile->extras.sinks[i] = sinks[i];
}

/* Whether a tile's last P V may wait for the next tile's first Q K^T. Without room, the next Q comes too late.
 * With a bias, a third copy of its loads would take too long to compile. */
INLINE int runs_on(const ForwardParams *p) { return ROOMY && SCORES != SCORE_BIAS && p->work.splits == 1; }

/* ---- The loader ---- */

INLINE void load_queries(const void *params, const Tile *tile, int row, int group, u32 stage, u32 barrier) {
    const Shared *shared = (const Shared *)shared_memory();
    mbarrier_arrive_expect(barrier, Q_BYTES);
    matrix_load(shared_address(shared->q[group][stage]), 64, DIM_QK, &((const ForwardParams *)params)->q, tile->q, row,
                barrier, evict_normal());
}

INLINE void pass_tile(const ForwardParams *p, Shared *shared, const Tile *tile, u32 n) {
    NO_UNROLL for (int group = 0; group < CONSUMERS; group++) {
        const Slot *slot = &shared->q_slots[group][n % Q_STAGES];
        await(empty_of(slot), n / Q_STAGES - 1);
        if (tile->seen[group] > 0)
            load_queries(p, tile, tile->row + (64 * group >> p->work.gqa_shift), group, n % Q_STAGES, full_of(slot));
        else
            mbarrier_arrive(full_of(slot));
    }
}

/* One thread loads all in the order of use, which is also the order in which memory serves it. V runs a block behind.
 */
INLINE void run_loader(const ForwardParams *p, Shared *shared) {
    int rows = FORWARD_KV_ROWS(CONSUMERS, BLOCK_N, SKEW, p->work.gqa_shift), v_key = -1;
    Feed keys = {ring_make(shared->k_slots, KV_STAGES), shared_address(shared->k), KV_ROWS, rows, DIM_QK, &p->k};
    Feed values = {ring_make(shared->v_slots, KV_STAGES), shared_address(shared->v), KV_ROWS, rows, DIM_V, &p->v};
    Origin v = {0, 0, 0, 0};
    for (u32 n = 0;; n++) {
        const Tile *tile = await_tile(&shared->queue, n);
        int blocks = tile->blocks, asks_at = min_int(blocks, DRAW_AHEAD), key = tile->key;
        if (ROOMY || blocks == 0) pass_tile(p, shared, tile, n);
        if (blocks == 0) break;
        NO_UNROLL for (; blocks > 0; blocks--, key = next_key(tile, key)) {
            if (blocks == asks_at) mbarrier_arrive(full_of(&shared->queue.asked));
            feed_next(&keys, tile->k, key);
            if (!ROOMY && key == tile->key) pass_tile(p, shared, tile, n); /* Q's buffer is the last to be free */
            if (v_key >= 0) feed_next(&values, v, v_key);
            v = tile->v;
            v_key = key;
        }
        mbarrier_arrive(tile_release_barrier(&shared->queue, n));
        if (ROOMY) continue;
        feed_next(&values, v, v_key);
        v_key = -1;
    }
    if (v_key >= 0) feed_next(&values, v, v_key);
}

/* ---- The storers: each is a whole warp, and serves every other warpgroup ---- */

/* Works out its addresses before it waits, since the last store of all ends the kernel. */
INLINE void store_rows(const ForwardParams *p, const Shared *shared, const Tile *tile, int group, u32 phase) {
    const Call *call = &p->work.call;
    int shift = p->work.gqa_shift, first = tile->row + (64 * group >> shift), lane = (int)thread_index() % 32;
    int token = first + (lane >> shift), head = tile->q.head + (lane & ((1 << shift) - 1));
    int rows_left = call->lse.data ? tile->band.rows - token : 0;
    u64 lse = (u64)call->lse.data +
              (u64)(tile->sequence * call->lse.batch + (tile->start + token) * call->lse.token + head * call->lse.head);
#if ROOMY
    Span span = {tile->start, tile->band.rows};
    Origin origin = origin_of(&call->o, tile->sequence, span, tile->q.head);
#endif

    await(full_of(&shared->o_slots[group]), phase);
#if ROOMY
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

INLINE void run_storer(const ForwardParams *p, Shared *shared, int first_group) {
    u32 parities = 0;
    for (u32 n = 0;; n++) {
        const Tile *tile = await_tile(&shared->queue, n);
        if (tile->blocks == 0) return;
        NO_UNROLL for (int group = first_group; group < CONSUMERS && p->work.splits == 1; group += 2) {
            if (tile->seen[group] == 0) continue;
            store_rows(p, shared, tile, group, parities >> group);
            parities ^= 1u << group;
        }
        hand_over(tile_release_barrier(&shared->queue, n));
    }
}

#endif
