/* dQ for sm_90 above head dim 128, where sending its parts through memory would cost more than computing S and dP
 * again. Each of two consumer warpgroups owns 64 rows of a query tile, and walks its keys.
 *
 * Its CTAs start as those of key_gradients.cu end. It needs nothing of theirs, only the stats from before them. */
#include "hopper/kv_source.h"
#include "hopper/splits.h"
#include "hopper/tiles.h"
#include "score/gradient.h"
#include "sum/runs.h"

STATIC_ASSERT(DIM_QK % 16 == 0 && BACKWARD_IS_WIDE(DIM_QK) && DIM_QK <= 256 && DIM_V % 16 == 0 && DIM_V <= 256,
              "unsupported head dim");
STATIC_ASSERT(!MASKED || BLOCK_N == 64, "under a mask a block is one cell");
STATIC_ASSERT(BLOCK_N % 16 == 0 && BLOCK_N <= 128, "a row's mask must fit in one word");
STATIC_ASSERT(QUERY_GRADIENTS_SHARED(DIM_QK, DIM_V, BLOCK_N) <= HOPPER_SHARED_LIMIT, "too much shared memory");

enum {
    K_STAGES = 2,
    V_STAGES = QUERY_GRADIENTS_V_STAGES(DIM_V),
    STATS_ROWS = BACKWARD_STATS_ROWS(DIM_QK),
    MOST_KEYS = 128 /* of a block */
};

typedef struct {
    char q[CONSUMERS][MATRIX_BYTES(64, DIM_QK)];
    char d_o[CONSUMERS][MATRIX_BYTES(64, DIM_V)];
    char k[K_STAGES][MATRIX_BYTES(BLOCK_N, DIM_QK)];
    char v[V_STAGES][MATRIX_BYTES(BLOCK_N, DIM_V)];
    TileQueue queue;
    WITH_MASK(BlockNote notes[K_STAGES][CONSUMERS];)
    Slot q_slots[CONSUMERS], k_slots[K_STAGES], v_slots[V_STAGES];
} Shared;

STATIC_ASSERT(sizeof(Shared) <= QUERY_GRADIENTS_SHARED(DIM_QK, DIM_V, BLOCK_N), "the spec's size is too small");

/* ---- Producers, one thread each, but see leads_loader ---- */

/* A warpgroup's slot serves only the tiles of which it sees a block. */
INLINE void load_queries(const QueryGradientsParams *p, TileQueue *queue, const Slot *slots) {
    const Shared *shared = (const Shared *)shared_memory();
    u32 loads[CONSUMERS] = {0};
    for (u32 n = 0;; n++) {
        const Tile *tile = await_tile(queue, n);
        if (tile->blocks == 0) return;
        UNROLL for (int group = 0; group < CONSUMERS; group++) {
            if (tile->seen[group] == 0) continue;
            await(empty_of(&slots[group]), loads[group] - 1);
            int row = token_at(tile, 64 * group, 0);
            loads[group]++;
            u32 full = full_of(&slots[group]);
            mbarrier_arrive_expect(full, MATRIX_BYTES(64, DIM_QK) + MATRIX_BYTES(64, DIM_V));
            matrix_load(shared_address(shared->d_o[group]), 64, DIM_V, &p->d_o, tile->extras.d_o, row, full,
                        evict_normal());
            matrix_load(shared_address(shared->q[group]), 64, DIM_QK, &p->q, tile->q, row, full, evict_normal());
        }
        mbarrier_arrive(tile_release_barrier(queue, n));
    }
}

INLINE void load_blocks(TileQueue *queue, KvSource source, int of_keys WITH_MASK(, const BuiltMask *mask)) {
    for (u32 n = 0;; n++) {
        const Tile *tile = await_tile(queue, n);
        int blocks = tile->blocks, asks_at = min_int(blocks, DRAW_AHEAD);
        if (blocks == 0) return;
        Origin origin = of_keys ? tile->k : tile->v;
        NO_UNROLL for (BlockKey key = tile->key; blocks > 0; blocks--, key = next_key(tile, key)) {
            if (of_keys && blocks == asks_at && leads_loader()) ask_for_tile(queue);
            WITH_MASK(if (of_keys) note_block(((Shared *)shared_memory())->notes, &source, mask, tile, 0, key);)
            kv_feed(&source, origin, key);
        }
        if (leads_loader()) mbarrier_arrive(tile_release_barrier(queue, n));
    }
}

INLINE void produce(const QueryGradientsParams *p, Shared *shared, int warp) {
    KvSource k = kv_source(shared->k_slots, K_STAGES, shared->k, sizeof shared->k[0], BLOCK_N, DIM_QK, &p->k);
    KvSource v = kv_source(shared->v_slots, V_STAGES, shared->v, sizeof shared->v[0], BLOCK_N, DIM_V, &p->v);
    if (warp == 0)
        run_scheduler(&p->work, &shared->queue WITH_MASK(, &p->mask));
    else if (warp == 1)
        load_queries(p, &shared->queue, shared->q_slots);
    else if (warp == 2)
        load_blocks(&shared->queue, k, 1 WITH_MASK(, &p->mask));
    else
        load_blocks(&shared->queue, v, 0 WITH_MASK(, &p->mask));
}

/* ---- Consumers ---- */

/* Lives in registers: every function is inlined, and every index is a constant. */
typedef struct {
    float dq[DIM_QK / 2];
    float lse[2], delta[2];
    float inner, outer; /* P = 2^((logit * inner - lse) * outer), but for a large row's excess */
    Dropout dropout;
    const Tile *tile;
    int row, key; /* the warp's first, and the block's */
    Range unmasked;
    Ring q_ring, k_ring, v_ring;
    int group, warp, lane;
    Shared *shared;
} Consumer;

INLINE const char *stats_of(const Consumer *c, const QueryGradientsParams *p) {
    u32 tile = c->tile->extras.stats_tile + (u32)c->row / STATS_ROWS * (u32)p->work.call.heads_q;
    return p->stats + (u64)tile * STATS_BYTES(STATS_ROWS);
}

INLINE void read_stats(Consumer *c, const QueryGradientsParams *p) {
    const float *stats = (const float *)stats_of(c, p);
    UNROLL for (int r = 0; r < 2; r++) {
        int slot = stats_slot(c->row % STATS_ROWS + c->lane / 4 + 8 * r);
        c->lse[r] = stats[slot];
        c->delta[r] = stats[STATS_ROWS + slot];
    }
    int large = large_rows_of(stats_of(c, p), STATS_ROWS)->count != 0;
    c->inner = logit_scale(&p->work.call) * (large ? 1 : LOG2_E);
    c->outer = large ? LOG2_E : 1;
}

/* out (queries x keys) = left (queries x dims) right^T */
INLINE void start_scores(float *out, int dim, const char *left, const char *right) {
    u32 a = fresh_operand(shared_address(left), 64), b = fresh_operand(shared_address(right), BLOCK_N);
    wgmma_fence();
    UNROLL for (int k = 0; k < dim / 16; k++) {
        WGMMA_SS(BLOCK_N, out, k > 0, k_major(a, 64, k), K_MAJOR, k_major(b, BLOCK_N, k), K_MAJOR);
    }
    wgmma_commit();
}

/* Turns dP into dS, 16 keys at a time. */
INLINE void differentiate(const Consumer *c, const Call *call, float *s, float *dp) {
    const Tile *tile = c->tile;
    ScoreHead head = head_of_tile(tile, c->lane);
    UNROLL for (int first = 0; first < BLOCK_N / 2; first += 8) {
        ScorePlace at = place_of(QUAD_ROWS, c->row, c->key + 2 * first, 16, c->lane);
        float logits[8];
        make_logits(logits, &s[first], call, &head, at);
        u64 kept = kept_scores(call, c->dropout, &head, at);
        UNROLL for (int i = 0; i < 8; i++) {
            float weight = fast_exp2((multiply_rounded(logits[i], c->inner) - c->lse[i / 2 % 2]) * c->outer);
            dp[first + i] = times_slope(call, score_gradient(call, weight, dp[first + i], c->delta[i / 2 % 2], kept, i),
                                        s[first + i]);
        }
    }
    if (c->key < c->unmasked.begin || c->key >= c->unmasked.end)
        mask_scores(dp, tile->band, place_of(QUAD_ROWS, c->row, c->key, BLOCK_N, c->lane), 0);
}

/* The hot loop. */
INLINE void run_block(Consumer *c, const QueryGradientsParams *p, int is_last) {
    Shared *shared = c->shared;
    float s[BLOCK_N / 2], dp[BLOCK_N / 2];
    u32 ds[BLOCK_N / 4];

    /* dP = dO V^T and S = Q K^T. dP goes first, since V may have only one stage. */
    ring_wait_full(&c->v_ring);
    start_scores(dp, DIM_V, shared->d_o[c->group], shared->v[c->v_ring.stage]);
    ring_wait_full(&c->k_ring);
    start_scores(s, DIM_QK, shared->q[c->group], shared->k[c->k_ring.stage]);
#if MASKED
    BlockNote note = shared->notes[c->k_ring.stage][c->group];
    u32 quarters[2];
    c->key = note.keys[0];
    UNROLL for (int r = 0; r < 2; r++) {
        quarters[r] = cell_quarter(&p->mask.by_query, note.cells[0], c->row + c->lane / 4 + 8 * r, c->lane);
    }
#endif
    WGMMA_WAIT(1);
    pin_floats(dp, BLOCK_N / 2);
    ring_release(&c->v_ring);
    WGMMA_WAIT(0);
    pin_floats(s, BLOCK_N / 2);
    if (is_last) ring_release(&c->q_ring);

    /* dS = P (dP - delta) */
    differentiate(c, &p->work.call, s, dp);
#if MASKED
    UNROLL for (int r = 0; r < 2; r++) keep_scores(dp, CELL, r, quarters[r], 0);
#endif
    UNROLL for (int i = 0; i < BLOCK_N / 4; i++) ds[i] = pack_pair(dp[2 * i], dp[2 * i + 1]);

    /* dQ += dS K */
    u32 k = operand_of(shared_address(shared->k[c->k_ring.stage]), BLOCK_N);
    pin_words(ds, BLOCK_N / 4);
    wgmma_fence();
    UNROLL for (int i = 0; i < BLOCK_N / 16; i++) WGMMA_RS(DIM_QK, c->dq, 1, &ds[4 * i], mn_major(k, i), MN_MAJOR);
    wgmma_commit();
    WGMMA_WAIT(0);
    pin_words(ds, BLOCK_N / 4);
    ring_release(&c->k_ring);
}

/* A row's excess is a factor of all its weights, so it can wait until the end. */
INLINE void remove_excess(Consumer *c, const QueryGradientsParams *p) {
    const LargeRows *large = large_rows_of(stats_of(c, p), STATS_ROWS);
    float factor[2];
    UNROLL for (int r = 0; r < 2; r++) {
        factor[r] = fast_exp2(-excess_of(large, c->row % STATS_ROWS + c->lane / 4 + 8 * r));
    }
    UNROLL for (int i = 0; i < DIM_QK / 2; i++) c->dq[i] *= factor[i / 2 % 2];
}

INLINE void run_blocks(Consumer *c, const QueryGradientsParams *p, int blocks) {
    Carried carry[CARRY_PIECES(DIM_QK / 2, CARRY_STAGED)];
    read_stats(c, p);
    ring_wait_full(&c->q_ring);
#if !MASKED
    c->key = c->tile->key;
#endif
    NO_UNROLL for (int done = 0; done < blocks;) {
        NO_UNROLL for (int steps = steps_in_run((u32)done, blocks - done, MOST_KEYS); steps > 0; steps--) {
            run_block(c, p, ++done == blocks);
#if !MASKED
            c->key = next_key(c->tile, c->key);
#endif
        }
        end_steps(carry, c->dq, DIM_QK / 2, (u32)done, MOST_KEYS, done == blocks);
    }
    pin_floats(c->dq, DIM_QK / 2);
    if (warp_any(c->outer != 1)) remove_excess(c, p);
}

INLINE void store_dq(Consumer *c, const QueryGradientsParams *p) {
    const Call *call = &p->work.call;
    SplitRows rows = {{0, 0}, {0, 0}, {{0}}, 0, call->scale, call->dim_qk};
    UNROLL for (int r = 0; r < 2; r++) rows.row[r] = tile_row(c->tile, &call->dq, c->tile->extras.dq_row, c->row, 0, r);
    if (p->work.splits > 1) {
        split_store(split_record(p->records, c->tile->ticket, 4 * CONSUMERS, c->warp, DIM_QK), rows, c->dq, DIM_QK);
        return;
    }
    UNROLL for (int r = 0; r < 2; r++) row_store(rows.row[r], rows.columns, c->dq, DIM_QK, r, rows.factor);
}

INLINE void consume(const QueryGradientsParams *p, Shared *shared, int warp) {
    Consumer consumer, *c = &consumer;
    c->shared = shared;
    c->warp = warp;
    c->group = warp / 4;
    c->lane = (int)(thread_index() % 32);
    c->dropout = call_dropout(&p->work.call);
    c->q_ring = ring_make(&shared->q_slots[c->group], 1);
    c->k_ring = ring_make(shared->k_slots, K_STAGES);
    c->v_ring = ring_make(shared->v_slots, V_STAGES);

    for (u32 n = 0;; n++) {
        const Tile *tile = c->tile = await_tile(&shared->queue, n);
        int blocks = warp_uniform(tile->seen[c->group]), hidden = warp_uniform(tile->blocks) - blocks;
        if (blocks + hidden == 0) return;
        c->row = tile->row + 16 * warp;
        c->unmasked = unmasked_keys(tile->band, c->row, 15, BLOCK_N);
        floats_clear(c->dq, DIM_QK / 2);
        if (blocks > 0) run_blocks(c, p, blocks);
        NO_UNROLL for (; hidden > 0; hidden--) {
            skip_block(&c->v_ring);
            skip_block(&c->k_ring);
        }
        store_dq(c, p);
        hand_over(tile_release_barrier(&shared->queue, n));
    }
}

KERNEL(regard_hopper_query_gradients, TILES_THREADS(CONSUMERS), 1, QueryGradientsParams) {
    Shared *shared = (Shared *)shared_memory();
    int warp = warp_uniform((int)(thread_index() / 32));
    if (warp == 0 && elect_one()) {
        queue_init(&shared->queue);
        slots_init(shared->q_slots, CONSUMERS, 1, 4);
        slots_init(shared->k_slots, K_STAGES, 1, 4 * CONSUMERS);
        slots_init(shared->v_slots, V_STAGES, 1, 4 * CONSUMERS);
        mbarrier_init_fence();
    }
    sync_cta();
    if (params.work.splits > 1) let_next_kernel_start();

    if (warp < 4) {
        REGISTERS_SHRINK_TO(MASKED ? 40 : 24);
        if ((MASKED && warp >= 2) || elect_one()) produce(&params, shared, warp);
    } else {
        REGISTERS_GROW_TO(MASKED ? 232 : 240);
        consume(&params, shared, warp - 4);
        wait_for_previous_kernel(); /* so that this kernel's end stands for both */
    }
}
