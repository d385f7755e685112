/* A consumer warpgroup of the forward, in 16 bits or FP8: its registers, its two products, and the step from S to
 * masked logits. forward.cu and forward_fp8.cu put these in order. */
#ifndef HOPPER_CONSUMER_H
#define HOPPER_CONSUMER_H

#include "math/variant.h"
#include "score/ramp.h"
#include "score/softmax.h"
#include "score/staged_bias.h"
#if IN_IS_FP8
#include "hopper/operands_fp8.h"
#else
#include "hopper/operands_16.h"
#endif

/* Where the exponentials take longer than the products, a warp leaves out each 16 keys that none of its rows sees. */
#define SKIPS_SLICES (MASKED && DIM_V <= 64)

#define TAKES_RAMP (HAS_RAMP && !SKIPS_SLICES)
#define ASKED_KEYS (CONSUMERS == 2 ? 32 : 8) /* of a function's tables, as the registers allow */
#define READS_TILE_EARLY (SCORES & SCORE_FUNCTION)

enum { Q_WORDS = 4 * DIM_QK / PRODUCT_K, P_WORDS = 4 * BLOCK_N / PRODUCT_K };

/* Lives in registers: every function is inlined, every index is a constant, and an unused field costs nothing. */
typedef struct {
    u32 q[Q_WORDS];
    float s[BLOCK_N / 2];
    u32 p[P_WORDS];
    float o[DIM_V / 2];
    u32 bias[BLOCK_N / 4]; /* with STAGED_BIAS, the current block's */
    Rows rows;
    int wary; /* for so many more blocks: see forward.cu */
    u64 kept; /* by dropout, of the current block */
    Dropout dropout;
    u32 tiles;          /* before the current one */
    int key, blocks;    /* the current block's first key, and the blocks left with it that this warpgroup sees */
    int hidden;         /* the tile's other blocks, which come after those unless HIDDEN_COME_FIRST */
    Range unmasked;     /* blocks that start here need no mask, and in FP8 no sign */
    u32 k_skew, v_skew; /* bytes; V's is that of the block before */
    Ring q_ring, k_ring, v_ring, o_ring;
    int group, warp, lane;
    Shared *shared;

#if READS_TILE_EARLY
    ScoreHead head; /* these two are read from the tile before the wait for S */
    int row;
#endif
#if TAKES_RAMP
    Ramp ramp;
#endif
#if IN_IS_FP8
    float scale;     /* the tile's */
    float least;     /* what the thread's sums should be by now */
    int stop;        /* the value of `blocks` at which the stretch ends */
    int heavy_until; /* and at which one must end, to take a heavy key along */
#endif
#if MASKED
    const Params *params;
    int token;                    /* of the thread's first row */
    int keys[BLOCK_CELLS];        /* the first of each of the current block's cells */
    u32 quarters[BLOCK_CELLS][2]; /* what those show of the thread's two rows */
    int is_masked;                /* either cell, by the mask or by the band; otherwise `quarters` is not set */
#endif
} Consumer;

INLINE void consumer_init(Consumer *c, Shared *shared, int warp) {
    c->shared = shared;
    c->warp = warp;
    c->group = warp / 4;
    c->lane = (int)(thread_index() % 32);
}

/* 0 is the current tile, and 1 the one before. */
INLINE const Tile *tile_back(const Consumer *c, u32 back) { return &c->shared->queue.tiles[(c->tiles - back) % TILES]; }

/* The token of the warp's first row. */
INLINE int warp_row(const Consumer *c, const Params *p, const Tile *tile) {
    return tile->row + (16 * c->warp >> p->work.gqa_shift);
}

INLINE Range own_unmasked_keys(const Consumer *c, const Params *p, const Tile *tile) {
    return unmasked_keys(tile->band, warp_row(c, p, tile), 15 >> p->work.gqa_shift, MASKED ? 64 : BLOCK_N);
}

INLINE float own_sink(const Consumer *c, const Params *p, const Tile *tile) {
    return p->work.call.sinks ? tile->extras.sinks[c->lane / 4] : MINUS_INFINITY;
}

/* ---- Ping-pong: the warpgroups take turns to start their products, so one's softmax meets another's products ---- */

INLINE void ping_pong_wait(int group) { barrier_sync(1 + group, 256); }
INLINE void ping_pong_pass(int group) { barrier_arrive(group == CONSUMERS - 1 ? 1 : 2 + group, 256); }

/* ---- S = Q K^T ---- */

INLINE u32 query_matrix(const Consumer *c) {
    return shared_address(c->shared->q[c->group]) + c->q_ring.stage * Q_BYTES;
}

/* Q's stage is released only once a wgmma has used the registers. Releasing it straight after ldmatrix is a race: TMA
 * then overwrites rows that are not yet read. */
INLINE void load_query_fragments(Consumer *c) {
    if (Q_IN_REGISTERS) fragments_load(c->q, 4 * Q_WORDS, query_matrix(c), c->warp % 4);
}

#if MASKED
/* Taking it before the products gives a bitmap time to arrive. But two consumers have no time to spare there. */
#define TAKES_NOTE_EARLY (CONSUMERS == 3)

INLINE void take_note(Consumer *c) {
    const Params *p = c->params;
    BlockNote note = c->shared->notes[c->k_ring.stage][c->group];
    c->is_masked = 0;
    UNROLL for (int i = 0; i < BLOCK_CELLS; i++) {
        c->keys[i] = note.keys[i];
        c->is_masked |= (note.cells[i] != CELL_FULL) | !in_range(c->unmasked, note.keys[i]);
    }
    if (!c->is_masked) return;
    UNROLL for (int i = 0; i < 2 * BLOCK_CELLS; i++) {
        int token = c->token + (i % 2 * 8 >> p->work.gqa_shift);
        c->quarters[i / 2][i % 2] = cell_quarter(&p->mask.by_query, note.cells[i / 2], token, c->lane);
    }
}
#endif

INLINE void start_qk(Consumer *c) {
    u32 k = operand_of(shared_address(c->shared->k) + c->k_ring.stage * K_BYTES + c->k_skew, KV_ROWS);
    if (Q_IN_REGISTERS) pin_words(c->q, Q_WORDS);
    ring_wait_full(&c->k_ring);
    WITH_MASK(if (TAKES_NOTE_EARLY) take_note(c);)
    if (PING_PONG) ping_pong_wait(c->group);
    u32 q = Q_IN_REGISTERS ? 0 : fresh_operand(query_matrix(c), 64);
    wgmma_fence();
    UNROLL for (int i = 0; i < QK_PRODUCTS; i++) multiply_qk(c->s, c->q, q, k, i);
    wgmma_commit();
}

INLINE void release_qk(Consumer *c, int is_first) {
    pin_floats(c->s, BLOCK_N / 2);
    ring_release(&c->k_ring);
    if (Q_IN_REGISTERS ? is_first : c->blocks == 1) ring_release(&c->q_ring);
    c->v_skew = c->k_skew;
}

/* ---- From S to masked logits ---- */

/* Of `columns` keys from `key` on. */
INLINE ScorePlace own_place(const Consumer *c, const Params *p, int key, int columns) {
    int shift = SCORES & SCORE_NEEDS_ONE_HEAD || STAGED_BIAS ? 0 : p->work.gqa_shift;
#if READS_TILE_EARLY
    int row = c->row;
#else
    int row = warp_row(c, p, tile_back(c, 0));
#endif
    ScorePlace at = {QUAD_ROWS, row, key, columns, c->lane, shift, 0, c->bias};
    return at;
}

INLINE u32 bias_buffer(const Consumer *c) {
    return shared_address(c->shared) + FORWARD_SHARED(DIM_QK, DIM_V, CONSUMERS, BLOCK_N, SKEW) +
           (u32)c->warp * STAGED_BIAS_BYTES(16, BLOCK_N);
}

/* With STAGED_BIAS, for the current tile's block at `key`. */
INLINE void request_block_bias(const Consumer *c, const Params *p, int key) {
    ScoreHead head = head_of_tile(tile_back(c, 0), c->lane);
    request_bias(bias_buffer(c), &p->work.call, &head, own_place(c, p, key, BLOCK_N));
}

/* Comes just before the wait for S, which hides its loads. */
INLINE void prepare_features(Consumer *c, const Params *p) {
    if (STAGED_BIAS) take_bias(c->bias, bias_buffer(c), own_place(c, p, c->key, BLOCK_N));
    if (STAGED_BIAS && c->blocks > 1) request_block_bias(c, p, c->key + BLOCK_N);
#if READS_TILE_EARLY
    c->head = head_of_tile(tile_back(c, 0), c->lane);
    c->row = warp_row(c, p, tile_back(c, 0));
#endif
#if SCORES & SCORE_FUNCTION && MASKED
    ask_for_tables(&p->work.call, &c->head, own_place(c, p, c->keys[0], CELL), 16);
#elif SCORES & SCORE_FUNCTION
    ask_for_tables(&p->work.call, &c->head, own_place(c, p, c->key, BLOCK_N), ASKED_KEYS);
#endif
}

/* Turns the scores at `s` into logits, and returns which of them dropout keeps. */
INLINE u64 apply_features(const Consumer *c, const Params *p, float *s, ScorePlace at) {
#if READS_TILE_EARLY
    ScoreHead head = c->head;
#else
    ScoreHead head = head_of_tile(tile_back(c, 0), c->lane);
#endif
    u64 kept = kept_scores(&p->work.call, c->dropout, &head, at);

    /* The addresses of a whole block's loads would not fit in the registers. */
    int first =
        LOADS_FOR_EACH_SCORE && !(SCORES & SCORE_IS_LONG) && at.columns > 64 ? at.columns / 32 * 16 : at.columns;
    if (s != c->s) forget_columns(&head);
    make_logits(s, s, &p->work.call, &head, own_place(c, p, at.key, first));
    forget_columns(&head);
    if (first < at.columns)
        make_logits(s + first / 2, s + first / 2, &p->work.call, &head,
                    own_place(c, p, at.key + first, at.columns - first));
    return kept;
}

#if MASKED
/* In a masked block, the scores that the mask and the band show of the thread's row r, as keep_scores takes them. */
INLINE u32 shown_scores(const Consumer *c, const Params *p, int r) {
    u32 shown = 0;
    UNROLL for (int i = 0; i < BLOCK_CELLS; i++) {
        u32 quarter = c->quarters[i][r];
        if (!in_range(c->unmasked, c->keys[i]))
            quarter &=
                visible_keys(tile_back(c, 0)->band, c->token + (8 * r >> p->work.gqa_shift), c->keys[i], c->lane);
        shown |= quarter << 16 * i;
    }
    return shown;
}

INLINE void mask_block(Consumer *c, const Params *p) {
    if (!c->is_masked) return;
    UNROLL for (int r = 0; r < 2; r++) keep_scores(c->s, BLOCK_N, r, shown_scores(c, p, r), MINUS_INFINITY);
}

INLINE void make_block_logits(Consumer *c, const Params *p) {
    c->kept = 0;
    UNROLL for (int i = 0; i < BLOCK_CELLS; i++) {
        u32 kept = (u32)apply_features(c, p, &c->s[i * CELL / 2], own_place(c, p, c->keys[i], CELL));
        c->kept |= (u64)kept << i * CELL / 2;
    }
}
#else
/* With an FP8 q and no feature, the sign of the scale comes with the mask. */
INLINE void mask_block(Consumer *c, const Params *p) {
    if (in_range(c->unmasked, c->key)) return;
    const Tile *tile = tile_back(c, 0);
    float sign = head_of_tile(tile, c->lane).descale;
    if (IN_IS_FP8 && !MAKES_LOGITS && warp_any(sign != 1)) {
        UNROLL for (int i = 0; i < BLOCK_N / 2; i++) c->s[i] *= sign;
    }
    mask_scores(c->s, tile->band, own_place(c, p, c->key, BLOCK_N), MINUS_INFINITY);
}

INLINE void make_block_logits(Consumer *c, const Params *p) {
    c->kept = apply_features(c, p, c->s, own_place(c, p, c->key, BLOCK_N));
}
#endif

/* Follows the wait for S. */
INLINE void finish_qk(Consumer *c, const Params *p, int is_first) {
    release_qk(c, is_first);
    make_block_logits(c, p);
    if (is_first || !SKIPS_SLICES) mask_block(c, p);
}

/* ---- o += P V ---- */

/* The first early_keys keys are committed apart, so that their part of P is free before the rest. */
INLINE void start_pv(Consumer *c, int early_keys) {
    u32 v = values_operand(c->shared, c->v_ring.stage, c->v_skew);
    ring_wait_full(&c->v_ring);
    wgmma_fence();
    UNROLL for (int i = 0; i < BLOCK_N / PRODUCT_K; i++) {
        multiply_pv(c->o, c->p, v, i);
        if (PRODUCT_K * (i + 1) == early_keys) wgmma_commit();
    }
    wgmma_commit();
}

INLINE void pin_pv(Consumer *c) {
    pin_words(c->p, P_WORDS);
    pin_floats(c->o, DIM_V / 2);
}

/* ptxas lifts a wgmma wait above arithmetic, but not above a store that needs its result. */
INLINE void keep_ahead_of_wait(const Consumer *c, const float *sums) {
    shared_store_volatile(shared_address(c->shared->unread), sums[0], sums[1]);
}

INLINE void finish_pv(Consumer *c) {
    WGMMA_WAIT(0);
    pin_pv(c);
    ring_release(&c->v_ring);
}

#endif
