/* The backward on mma.sync. It runs between ograd_dot_o and convert_dq.
 *
 * Work. An item is KEYS keys of one KV head, and persistent CTAs draw items by ticket. An item's steps walk down the
 * query tiles that see it, for all query heads of the group, so dK and dV are complete when they leave the registers.
 * They do so while the next item's K and V arrive. Where that gives too few items, each takes only some of the group's
 * heads.
 *
 * Products. Scores are transposed, with keys for rows, and a pair of warps shares PAIR_KEYS of them:
 *
 *     the dV warp holds K:   S = K Q^T,    P = exp(S - lse),       dV += P dO
 *     the dK warp holds V:   dP = V dO^T,  dS = P (dP - delta),    dK += dS Q
 *
 * With one gradient each, a warp has room for twice the keys, so each fragment of Q and dO that it loads serves twice
 * the products. Shared memory's bandwidth is what limits mma.sync. P passes from one warp to the other through shared
 * memory, and dS takes its place there. During the next step the warps share out dQ = dS^T K, and add it to the sums.
 *
 * Determinism. A counter for each tile of sums lets the key blocks add in ascending order. An item waits only for
 * tickets drawn before its own. */
#include "mma/matrix.h"
#include "mma/spec.h"
#include "mma/sums.h"
#include "score/gradient.h"
#include "sum/runs.h"
#include "work/walk.h"
#if MASKED
#include "score/cell_mask.h"
#include "work/mask_walk.h"
#endif

STATIC_ASSERT(DIM_QK % 32 == 0 && DIM_QK <= 256 && DIM_V % 32 == 0 && DIM_V <= DIM_QK, "unsupported head dim");
STATIC_ASSERT(STAGES == 1 || STAGES == 2, "there are one or two stages");
STATIC_ASSERT(PAIR_KEYS % 16 == 0 && PAIR_KEYS * DIM_QK <= 4096, "a warp's rows of dK must fit in its registers");
STATIC_ASSERT(DQDKDV_SHARED(DIM_QK, DIM_V, (DQDKDV_PAIRS * PAIR_KEYS), QUERIES, STAGES) <= MMA_SHARED_LIMIT,
              "too much shared memory");
STATIC_ASSERT(QUERIES == 32 || QUERIES == 64, "a step has 32 or 64 queries");

enum { MAKES_DV, MAKES_DK }; /* a warp's role */

enum {
    PAIRS = DQDKDV_PAIRS,
    WARPS = 2 * PAIRS,
    THREADS = 32 * WARPS,
    KEYS = PAIRS * PAIR_KEYS,
    STRIPS = PAIR_KEYS / 16,
    FILLS_REGISTERS = PAIR_KEYS * DIM_QK == 4096, /* in registers */

    /* Columns. A warp loads the rest again each time: from K's matrix or V's, or from where it has put them aside. */
    HELD_OF_K = FILLS_REGISTERS ? DIM_QK / 2 - 16 : DIM_QK,
    ASIDE = DQDKDV_ASIDE_COLUMNS(DIM_QK, KEYS, STAGES),
    HELD_OF_V = STAGES == 1 ? (TARGET < 90 ? 96 : 128) : DIM_V - ASIDE,

    /* A step's scores are made SLICE queries at a time. Before sm_90, addresses take more of a thread's registers. */
    SLICE = FILLS_REGISTERS && (SCORES || MASKED || TARGET < 90) ? 16 : 32,
    SLICES = QUERIES / SLICE,

    /* dQ's fragments are shared out in a grid, among the last DQ_WARPS warps. */
    DQ_GRID_COLUMNS = DIM_QK % 128 == 0  ? 8
                      : DIM_QK % 64 == 0 ? 4
                                         : 2,
    DQ_GRID_ROWS = WARPS / DQ_GRID_COLUMNS < QUERIES / 16 ? WARPS / DQ_GRID_COLUMNS : QUERIES / 16,
    DQ_WARPS = DQ_GRID_ROWS * DQ_GRID_COLUMNS,
    DQ_STRIPS = QUERIES / 16 / DQ_GRID_ROWS,
    DQ_COLUMNS = DIM_QK / DQ_GRID_COLUMNS,
    DQ_VALUES = DQ_STRIPS * DQ_COLUMNS / 2,

    STAGE_BYTES = DQDKDV_STAGE_BYTES(DIM_QK, DIM_V, QUERIES),
    FRAGMENT_BYTES = 512,
    TICKET_AT = STAGES * DQDKDV_STATS_BYTES,
    NOTES_AT = TICKET_AT + 16,
    K_AT = DQDKDV_CONTROL_BYTES(STAGES),
    STAGES_AT = K_AT + 2 * KEYS * DIM_QK,
    DS_AT = STAGES_AT + STAGES * STAGE_BYTES,
    ASIDE_AT = DQDKDV_SHARED(DIM_QK, DIM_V, KEYS, QUERIES, STAGES) - 2 * KEYS * ASIDE,
    BOXES_AT = STAGES == 1 ? STAGES_AT : K_AT - WARPS * MMA_BOX_BYTES,

    PAIR_BARRIERS = CTA_BARRIER + 1
};

STATIC_ASSERT(PAIR_BARRIERS + PAIRS * SLICES <= 16, "too many barriers");

typedef struct {
    int row, head; /* `head` counts within the item's */
    u32 tile;      /* of stats */
} Step;

/* What a round needs of its item at most once. It waits in shared memory, since registers are short. */
typedef struct ALIGNED(16) {
    Range outer; /* see outer_tiles */
    u64 shift;   /* a whole tile's entry_of_tile, less QUERIES times the index of its stats */
} Notes;

/* Lives in registers: every function is inlined, and every index is a constant. */
typedef struct {
    u32 held[DIM_QK / 16][4 * STRIPS];   /* the pair's rows of K or V */
    float gradient[STRIPS * DIM_QK / 2]; /* and of dV or dK */
    Work work;
    Band band;
    Dropout dropout;
    int warp, pair;
    int key;         /* the item's first */
    int head, heads; /* its first query head, and how many it has */
    int steps;
    Step step;
    u32 tile_before;   /* of the step before */
    u32 large;         /* the step's tile has large logits */
    Range seen, clear; /* the first rows of the steps that see some, and all, of the pair's keys */
#if MASKED
    const BuiltMask *mask;
    Step before;
    u32 cell; /* of the step and the pair's keys */
#endif
} Warp;

/* ---- Shared memory. `n` is the number of a step, and of its round. ---- */

INLINE u32 shared_at(u32 offset) { return shared_address(shared_memory()) + offset; }
INLINE u32 stats_of(u32 n) { return shared_at(n % STAGES * DQDKDV_STATS_BYTES); }

INLINE Notes *notes(void) { return (Notes *)((char *)shared_memory() + NOTES_AT); }
INLINE Matrix keys(void) { return matrix_at(shared_at(K_AT), KEYS, DIM_QK); }
INLINE Matrix queries(u32 n) { return matrix_at(shared_at(STAGES_AT + n % STAGES * STAGE_BYTES), QUERIES, DIM_QK); }
INLINE Matrix ograds(u32 n) { return matrix_at(queries(n).address + 2 * QUERIES * DIM_QK, QUERIES, DIM_V); }

/* With two stages, in use only before the first step. With one, dS takes the place of its first panel alone. */
INLINE Matrix values(void) { return matrix_at(shared_at(STAGES_AT + STAGE_BYTES), KEYS, DIM_V); }

/* A fragment of P or dS is kept as four 8 x 8 matrices of 128 bytes. */
INLINE u32 weights_of(u32 n, int key_strip, int query_strip) {
    return shared_at(DS_AT + n % 2 * 2 * KEYS * QUERIES +
                     (u32)(key_strip * (QUERIES / 16) + query_strip) * FRAGMENT_BYTES);
}

INLINE void weights_store(u32 address, const u32 *four) {
#if TARGET >= 90
    store_matrices(address + 16 * own_lane(), four);
#else
    UNROLL for (u32 i = 0; i < 4; i++) shared_store_word(address + 128 * i + 4 * own_lane(), four[i]);
#endif
}

INLINE void weights_load_transposed(u32 *four, u32 address) {
    u32 lane = thread_index_anew() % 32;
    load_matrices_transposed(four, address + 16 * (lane % 8 + lane / 16 * 8 + (lane & 8) * 2));
}

/* ---- Steps ---- */

/* The first rows of the item's lowest and highest tiles. */
INLINE Range outer_tiles(const Warp *w) {
    Range rows = band_rows(w->band, w->key, w->key + KEYS), outer = {rows.begin & -QUERIES, (rows.end - 1) & -QUERIES};
    return outer;
}

/* For each chip, the way that leaves the main loop without spills. */
INLINE int bottom_row(const Warp *w) { return TARGET < 90 ? notes()->outer.begin : outer_tiles(w).begin; }
INLINE int top_row(const Warp *w) { return TARGET < 90 ? notes()->outer.end : outer_tiles(w).end; }

#if MASKED
INLINE i64 plane_of_step(const Warp *w, Step step) {
    return plane_of(&w->mask->shape, w->work.sequence, w->head + step.head);
}

/* The walk goes down the tiles that are not hidden, for one head after the other. After the last, `head` is `heads`. */
INLINE Step step_below(const Warp *w, const DqdkdvParams *p, Range outer, Step step) {
    NO_UNROLL for (; step.head < w->heads; step.head++, step.row = outer.end + QUERIES) {
        Lines lines = lines_of_keys(w->mask, plane_of_step(w, step), w->band, w->key, KEYS);
        int cell = step.row > outer.begin ? last_seen(&lines, divide_up(step.row, CELL)) : -1;
        step.row = min_int((cell + 1) * CELL, step.row) - QUERIES;
        if (cell >= 0) break;
    }
    step.tile =
        (w->work.first_query_tile + (u32)(step.row / QUERIES)) * (u32)p->call.heads_q + (u32)(w->head + step.head);
    return step;
}

INLINE Step step_after(const Warp *w, const DqdkdvParams *p) { return step_below(w, p, notes()->outer, w->step); }

INLINE Step step_before(const Warp *w, const DqdkdvParams *p) {
    (void)p;
    return w->before;
}

/* The walk tells that an item ends only when it gets there. A pair sits out its hidden cells. */
INLINE void enter_step(Warp *w, Step next, u32 n) {
    if (next.head == w->heads) w->steps = (int)n + 1;
    w->cell = cell_at(w->mask, &w->mask->by_key, plane_of_step(w, w->step), w->key + w->pair * PAIR_KEYS, w->step.row);
    w->seen.begin = 0;
    w->seen.end = w->cell == CELL_HIDDEN ? 0 : WALK_NEVER;
}
#else
INLINE Step step_after(const Warp *w, const DqdkdvParams *p) {
    Step step = w->step;
    int wraps = p->by_head ? step.row == bottom_row(w) : step.head + 1 == w->heads, rows, heads;
    if (p->by_head) {
        rows = wraps ? top_row(w) - step.row : -QUERIES;
        heads = wraps;
    } else {
        rows = wraps ? -QUERIES : 0;
        heads = wraps ? -step.head : 1;
    }
    Step next = {step.row + rows, step.head + heads, step.tile + (u32)(rows / QUERIES * p->call.heads_q + heads)};
    return next;
}

INLINE Step step_before(const Warp *w, const DqdkdvParams *p) {
    Step step = w->step;
    int wrapped = p->by_head ? step.row == top_row(w) : step.head == 0;
    Step lower = {wrapped ? bottom_row(w) : step.row + QUERIES, step.head - wrapped, w->tile_before};
    Step beside = {step.row + (wrapped ? QUERIES : 0), (wrapped ? w->heads : step.head) - 1, w->tile_before};
    return p->by_head ? lower : beside;
}
#endif

INLINE const char *global_stats(const DqdkdvParams *p, Step step) {
    return p->stats + (u64)step.tile * STATS_BYTES(QUERIES);
}
INLINE u32 is_large(const DqdkdvParams *p, Step step) {
    return (u32)large_rows_of(global_stats(p, step), QUERIES)->count;
}

/* By the dK warps. It has no branch, so that it can be scheduled among their products. */
INLINE void load_step(const Warp *w, const DqdkdvParams *p, Step step, u32 n) {
    const Call *call = &p->call;
    int sequence = w->work.sequence, head = w->head + step.head;
    matrix_load(queries(n), global_rows(&call->q, sequence, w->work.q, step.row, head, call->dim_qk), THREADS / 2);
    matrix_load(ograds(n), global_rows(&call->d_o, sequence, w->work.q, step.row, head, call->dim_v), THREADS / 2);
    u32 offset = 16 * (thread_index_anew() % (THREADS / 2));
    copy_async(stats_of(n) + offset, global_stats(p, step) + offset, offset < STATS_BYTES(QUERIES));
}

/* ---- dV and dK ---- */

INLINE void hold(Warp *w, Matrix m, int k) {
    UNROLL for (int t = 0; t < STRIPS; t++) fragment_load(&w->held[k][4 * t], m, w->pair * PAIR_KEYS + 16 * t, k);
}

INLINE u32 aside_of(const Warp *w, int t) { return shared_at(ASIDE_AT + (u32)(w->pair * STRIPS + t) * FRAGMENT_BYTES); }

INLINE void multiply_held(float *s, Warp *w, int role, Matrix m, int slice) {
    floats_clear(s, STRIPS * SLICE / 2);
    UNROLL for (int k = 0; k < m.dim / 16; k++) {
        if (role == MAKES_DV && 16 * k >= HELD_OF_K) hold(w, keys(), k);
        if (role == MAKES_DK && !ASIDE && 16 * k >= HELD_OF_V) hold(w, values(), k);
        UNROLL for (int t = 0; role == MAKES_DK && ASIDE && 16 * k >= HELD_OF_V && t < STRIPS; t++) {
            load_matrices(&w->held[k][4 * t], aside_of(w, t) + thread_index_anew() % 32 * 16);
        }
        multiply_across(s, SLICE, w->held[k], STRIPS, m, slice * SLICE, k, 0);
    }
}

INLINE void add_gradient(Warp *w, u32 weights[][4 * STRIPS], Matrix m, int slice) {
    UNROLL for (int k = 0; k < SLICE / 16; k++) {
        multiply_down(w->gradient, m.dim, weights[k], STRIPS, m, slice * SLICE + 16 * k, 0);
    }
}

/* Rounds logits, less their scale, into P. */
INLINE void exponentiate(float *s, float scale, u32 stats, int slice, int large) {
    float lse[SLICE / 4];
    load_columns(lse, stats, SLICE * slice, SLICE);
    if (large) {
        take_references(s, STRIPS * SLICE / 2, SLICE, scale, lse);
        const LargeRows *rows = shared_large_rows(stats, QUERIES);
        load_excess(lse, SLICE, rows, SLICE * slice + 2 * (int)(thread_index_anew() % 4));
        scale = 1;
    }
    UNROLL for (int i = 0; i < STRIPS * SLICE / 2; i++) {
        /* NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): make_logits has set them all. */
        s[i] = weight_of(s[i], scale * LOG2_E, lse[column_of(i % (SLICE / 2))]);
    }
}

/* What the dK warp gives to sent_gradient. */
INLINE void send_weights(u32 address, const float *weights, const float *s, const Call *call, u64 kept) {
    u32 four[4];
    UNROLL for (int i = 0; i < 4; i++) {
        four[i] =
            pack_pair(times_slope(call, weights[2 * i], s[2 * i]), times_slope(call, weights[2 * i + 1], s[2 * i + 1]));
        if (SENDS_DROPOUT_IN_SIGN) four[i] |= (kept >> 2 * i & 1 ? 0 : 0x8000u) | (kept >> 2 * i & 2 ? 0 : 0x80000000u);
    }
    weights_store(address, four);
}

INLINE void add_to_dv(Warp *w, const Call *call, u32 n, int slice, int steady) {
    Step step = w->step;
    int key = w->key + w->pair * PAIR_KEYS, row = step.row + slice * SLICE, lane = (int)(thread_index_anew() % 32);
    ScoreHead head = score_head(call, w->work.sequence, w->head + step.head, w->band.rows, w->band.keys);
    float s[STRIPS * SLICE / 2], p[STRIPS * SLICE / 2];
    u32 packed[SLICE / 16][4 * STRIPS];

    /* S = K Q^T, and from it P */
    multiply_held(s, w, MAKES_DV, queries(n), slice);
    UNROLL for (int t = 0; t < STRIPS; t++) {
        ScorePlace place = place_of(QUAD_COLUMNS, row, key + 16 * t, SLICE, lane);
        make_logits(&p[t * SLICE / 2], &s[t * SLICE / 2], call, &head, place);
    }
    exponentiate(p, logit_scale(call), stats_of(n), slice, !steady && w->large);
    int passes_end = SCORES & SCORE_NEEDS_ROW_MASK && row + SLICE > w->band.rows;
    if (!steady && (passes_end || !band_covers(w->band, row, SLICE, key, PAIR_KEYS))) {
        UNROLL for (int t = 0; t < STRIPS; t++) {
            mask_scores(&p[t * SLICE / 2], w->band, place_of(QUAD_COLUMNS, row, key + 16 * t, SLICE, lane), 0);
        }
    }
#if MASKED
    UNROLL for (int t = 0; t < STRIPS; t++) {
        mask_by_cell(&p[t * SLICE / 2], w->mask, w->cell, place_of(QUAD_COLUMNS, row, key + 16 * t, SLICE, lane), 0);
    }
#endif

    /* The weights go to the dK warp, and P is packed */
    UNROLL for (int t = 0; t < STRIPS; t++) {
        ScorePlace place = place_of(QUAD_COLUMNS, row, key + 16 * t, SLICE, lane);
        u64 kept = kept_scores(call, w->dropout, &head, place);
        UNROLL for (int k = 0; k < SLICE / 16; k++) {
            int first = t * SLICE / 2 + 8 * k;
            send_weights(weights_of(n, w->pair * STRIPS + t, slice * SLICE / 16 + k), &p[first], &s[first], call,
                         kept >> 8 * k);
            UNROLL for (int i = 0; i < 4; i++) packed[k][4 * t + i] = pack_pair(p[first + 2 * i], p[first + 2 * i + 1]);
            drop_pairs(&packed[k][4 * t], 0, 16, kept >> 8 * k);
        }
    }
    barrier_arrive(PAIR_BARRIERS + w->pair * SLICES + slice, 64);

    /* dV += P dO */
    add_gradient(w, packed, ograds(n), slice);
}

/* What dropout keeps of 16 keys by 16 queries, where the weights that are sent do not tell. */
INLINE u64 kept_again(const Warp *w, const Call *call, int strip, int first) {
    if (!(SCORES & SCORE_DROPOUT) || SENDS_DROPOUT_IN_SIGN) return 0;
    ScoreHead head = score_head(call, w->work.sequence, w->head + w->step.head, w->band.rows, w->band.keys);
    int key = w->key + w->pair * PAIR_KEYS + 16 * strip;
    return kept_scores(call, w->dropout, &head, place_of(QUAD_COLUMNS, w->step.row + first, key, 16, (int)own_lane()));
}

INLINE void add_to_dk(Warp *w, const Call *call, u32 n, int slice) {
    float dp[STRIPS * SLICE / 2], delta[SLICE / 4];
    u32 ds[SLICE / 16][4 * STRIPS];

    /* dP = V dO^T */
    multiply_held(dp, w, MAKES_DK, ograds(n), slice);
    load_columns(delta, stats_of(n) + STATS_DELTA_AT(QUERIES), SLICE * slice, SLICE);

    /* Wait for the weights. dS = P (dP - delta) */
    barrier_sync(PAIR_BARRIERS + w->pair * SLICES + slice, 64);
    UNROLL for (int f = 0; f < STRIPS * SLICE / 16; f++) {
        load_matrices(&ds[f / STRIPS][f % STRIPS * 4],
                      weights_of(n, w->pair * STRIPS + f % STRIPS, slice * SLICE / 16 + f / STRIPS) + 16 * own_lane());
    }
    UNROLL for (int f = 0; f < STRIPS * SLICE / 16; f++) {
        int t = f % STRIPS, k = f / STRIPS;
        u32 *four = &ds[k][4 * t];
        u64 kept = kept_again(w, call, t, slice * SLICE + 16 * k);
        UNROLL for (int i = 0; i < 4; i++) {
            const float *own = &dp[t * SLICE / 2 + 8 * k + 2 * i], *deltas = &delta[column_of(8 * k + 2 * i)];
            four[i] = pack_pair(sent_gradient(call, pair_low(four[i]), own[0], deltas[0], kept, 2 * i),
                                sent_gradient(call, pair_high(four[i]), own[1], deltas[1], kept, 2 * i + 1));
        }
    }

    /* dK += dS Q, and dS takes the weights' place, for dQ */
    add_gradient(w, ds, queries(n), slice);
    UNROLL for (int f = 0; f < STRIPS * SLICE / 16; f++) {
        weights_store(weights_of(n, w->pair * STRIPS + f % STRIPS, slice * SLICE / 16 + f / STRIPS),
                      &ds[f / STRIPS][f % STRIPS * 4]);
    }
}

/* For a step that does not see the pair's keys. */
INLINE void clear_weights(const Warp *w, u32 n) {
    float zeros[4] = {0, 0, 0, 0};
    UNROLL for (u32 i = 0; i < STRIPS * QUERIES / 16; i++) {
        shared_store_floats(weights_of(n, w->pair * STRIPS, 0) + i * FRAGMENT_BYTES + 16 * own_lane(), zeros);
    }
}

/* ---- dQ, of the step before `n` ---- */

INLINE u32 dq_share(const Warp *w) { return (u32)(w->warp - (WARPS - DQ_WARPS)); }
INLINE int dq_strip(const Warp *w) { return DQ_GRID_ROWS > 1 ? (int)(dq_share(w) / DQ_GRID_COLUMNS) * DQ_STRIPS : 0; }
INLINE int dq_column(const Warp *w) { return (int)(dq_share(w) % DQ_GRID_COLUMNS) * DQ_COLUMNS; }

INLINE Range keys_seen_before(const Warp *w, const DqdkdvParams *p) {
    int row = step_before(w, p).row;
    return band_keys(w->band, row, row + QUERIES);
}

INLINE void make_dq(float *dq, const Warp *w, const DqdkdvParams *p, u32 n, int steady) {
    Range seen = keys_seen_before(w, p);
    floats_clear(dq, DQ_VALUES);
    UNROLL for (int half = 0; half < 2; half++) {
        if (!steady && (half ? seen.end <= w->key + KEYS / 2 : seen.begin >= w->key + KEYS / 2)) continue;
        UNROLL for (int k = half * KEYS / 32; k < (half + 1) * KEYS / 32; k++) {
            u32 ds[4 * DQ_STRIPS];
            UNROLL for (int t = 0; t < DQ_STRIPS; t++) {
                weights_load_transposed(&ds[4 * t], weights_of(n - 1, k, dq_strip(w) + t));
            }
            multiply_down(dq, DQ_COLUMNS, ds, DQ_STRIPS, keys(), 16 * k, dq_column(w) / 16);
        }
    }
}

INLINE void send_dq(const float *dq, const Warp *w, const DqdkdvParams *p, int steady) {
    Step step = step_before(w, p);
    int rows = steady ? QUERIES : min_int(w->band.rows - step.row, QUERIES);
    u64 entry = notes()->shift + (u64)step.tile * QUERIES - (u64)(u32)(w->head + step.head) * (u32)(QUERIES - rows);
    UNROLL for (int t = 0; t < DQ_STRIPS; t++) {
        int row = 16 * (dq_strip(w) + t);
        float *first_row = p->sums + (entry + (u32)row) * DIM_QK;
        const float *own = &dq[t * DQ_COLUMNS / 2];
        if (steady || row + 16 <= rows) {
            UNROLL for (int i = 0; i < DQ_COLUMNS / 8; i++) {
                patch_add(first_row + (u32)(16 * dq_column(w) + i * PATCH_FLOATS), &own[4 * i]);
            }
        } else if (row < rows) {
            UNROLL for (int i = 0; i < DQ_COLUMNS / 8; i++) {
                last_rows_add(first_row, rows - row, dq_column(w) + 8 * i, &own[4 * i]);
            }
            sync_warp();
        }
    }
}

INLINE void add_to_dq(const Warp *w, const DqdkdvParams *p, u32 n, int steady) {
    float dq[DQ_VALUES];
    make_dq(dq, w, p, n, steady);
    send_dq(dq, w, p, steady);
}

/* A barrier must follow this, and one must come before pass_turn. */
INLINE void await_turn(const Warp *w, const DqdkdvParams *p) {
#if MASKED
    u32 earlier =
        blocks_before_key(w->mask, plane_of_step(w, w->before), w->band, w->before.row, QUERIES, KEYS, w->key);
#else
    u32 earlier = dq_turn((u32)w->key / KEYS, KEYS, w->band, step_before(w, p).row);
#endif
    if (earlier && thread_index() == THREADS - 32)
        while (load_acquire(&p->turns[w->tile_before]) < earlier) {
        }
    sync_warp();
}

INLINE void pass_turn(const DqdkdvParams *p, u32 tile) {
    if (thread_index() == THREADS - 64) {
        fence_gpu();
        atomic_add(&p->turns[tile], 1);
    }
    sync_warp();
}

/* ---- Rounds: a step, and dQ of the step before ----
 *
 * `role` and `steady` are constants. A steady round is not an item's first or last, needs no mask and adds to a whole
 * tile, so it has no branch. The roles add to dQ at opposite ends of a round: the dK warp has to wait for P anyway. */

INLINE int shares_dq(int role) { return role == MAKES_DK || DQ_WARPS > PAIRS; }

INLINE void dv_round(Warp *w, const DqdkdvParams *p, u32 n, int steady) {
    int adds = shares_dq(MAKES_DV) && (steady || n > 0);
    if (STAGES == 1 && adds) add_to_dq(w, p, n, steady);
    if (STAGES == 1) barrier_sync(CTA_BARRIER, THREADS);
    if (steady) {
        UNROLL for (int slice = 0; slice < SLICES; slice++) add_to_dv(w, &p->call, n, slice, 1);
    } else if (in_range(w->seen, w->step.row)) {
        NO_UNROLL for (int slice = 0; slice < SLICES; slice++) add_to_dv(w, &p->call, n, slice, 0);
    }
    if (STAGES == 2 && adds) add_to_dq(w, p, n, steady);
}

INLINE void dk_round(Warp *w, const DqdkdvParams *p, u32 n, Step next, int steady) {
    enum { LOADS_FIRST = STAGES == 1 || QUERIES == 32 }; /* whichever is faster */
    float dq[DQ_VALUES];
    int loads = steady || (int)n + STAGES - 1 < w->steps, adds = steady || n > 0;
    if (LOADS_FIRST && loads) load_step(w, p, STAGES == 1 ? w->step : next, n + 1);
    if (adds) make_dq(dq, w, p, n, steady);
    if (!LOADS_FIRST && loads) load_step(w, p, next, n + 1);
    if (adds) send_dq(dq, w, p, steady);
    if (STAGES == 1) finish_loads(THREADS);
    if (steady || in_range(w->seen, w->step.row)) {
        UNROLL for (int slice = 0; slice < SLICES; slice++) add_to_dk(w, &p->call, n, slice);
    } else {
        clear_weights(w, n);
    }
}

/* `added` is the tile that the round before added to. */
INLINE void begin_round(const Warp *w, const DqdkdvParams *p, int role, u32 n, u32 added) {
    int orders = role == MAKES_DK && p->deterministic;
    if (orders && n > 0) await_turn(w, p);
    if (role == MAKES_DK)
        finish_loads(THREADS);
    else
        barrier_sync(CTA_BARRIER, THREADS);
    if (orders && n > 1) pass_turn(p, added);
}

INLINE void run_round(Warp *w, const DqdkdvParams *p, int role, u32 n) {
    Step next = step_after(w, p);
    WITH_MASK(enter_step(w, next, n);)
    int is_last = (int)n + 1 == w->steps,
        may_be_steady = !(SCORES || MASKED) && n > 0 && w->step.row + 2 * QUERIES <= w->band.rows;
    u32 large = role == MAKES_DV && !is_last ? is_large(p, next) : 0;
    if (role == MAKES_DK && may_be_steady && !is_last && in_range(w->seen, w->step.row))
        dk_round(w, p, n, next, 1);
    else if (role == MAKES_DK)
        dk_round(w, p, n, next, 0);
    else if (may_be_steady && !w->large && in_range(w->clear, w->step.row))
        dv_round(w, p, n, 1);
    else
        dv_round(w, p, n, 0);
    w->tile_before = w->step.tile;
    WITH_MASK(w->before = w->step;)
    w->step = next;
    w->large = large;
}

/* ---- Items ---- */

/* The first thread's is the one that counts. */
INLINE u32 draw_ticket(const DqdkdvParams *p) { return thread_index() == 0 ? atomic_add(p->ticket, 1) : 0; }

INLINE u32 share_ticket(u32 drawn) {
    if (thread_index() == 0) shared_store_word(shared_at(TICKET_AT), drawn);
    barrier_sync(CTA_BARRIER, THREADS);
    return (u32)warp_uniform((int)shared_load_word(shared_at(TICKET_AT)));
}

INLINE void describe_steps(Warp *w, const Call *call) {
    Range rows = band_rows(w->band, w->key, w->key + KEYS);
    int top = (rows.end - 1) / QUERIES, key = w->key + w->pair * PAIR_KEYS;
    Step first = {top * QUERIES, 0, (w->work.first_query_tile + (u32)top) * (u32)call->heads_q + (u32)w->head};
    w->steps = rows.begin < rows.end ? (top - rows.begin / QUERIES + 1) * w->heads : 0;
    w->step = first;
    w->tile_before = 0;
    Notes made = {outer_tiles(w), entry_of_tile(call, &w->work, 0, 0, 0) -
                                      (u64)w->work.first_query_tile * (u32)call->heads_q * QUERIES};
    if (thread_index() == 0) *notes() = made;
    sync_warp();

    rows = band_rows(w->band, key, key + PAIR_KEYS);
    w->seen.begin = rows.begin - (QUERIES - 1);
    w->seen.end = key < w->band.keys && rows.begin < rows.end ? rows.end : 0;
    w->clear.begin = first_unmasked_row(w->band, key + PAIR_KEYS);
    w->clear.end = key + PAIR_KEYS <= w->band.keys ? end_of_unmasked_rows(w->band, key, QUERIES) : 0;
}

/* Starts the item's loads. False if the ticket is past the last. */
INLINE int take_item(Warp *w, const DqdkdvParams *p, int role, u32 ticket) {
    const Call *call = &p->call;
    const Work *work = &w->work;
    u32 block = ticket / p->splits, split = ticket % p->splits;
    if (block >= work_tickets(&p->list)) return 0;
    w->work = uniform_work(work_of_ticket(call, &p->list, block));
    w->band = band_of_work(call, work);
    w->key = KEYS * (p->last_keys_first ? work->tiles - 1 - work->rank : work->rank);
    matrix_load(keys(), global_rows(&call->k, work->sequence, work->kv, w->key, work->head, call->dim_qk), THREADS);
    matrix_load(values(), global_rows(&call->v, work->sequence, work->kv, w->key, work->head, call->dim_v), THREADS);
    u32 each = (u32)call->group / p->splits,
        larger = (u32)call->group % p->splits; /* so many splits have one head more */
    w->head = warp_uniform(work->head * call->group + (int)(split * each) + min_int((int)split, (int)larger));
    w->heads = warp_uniform((int)each + (split < larger));
    describe_steps(w, call);
#if MASKED
    w->step.row += QUERIES;
    w->step = step_below(w, p, outer_tiles(w), w->step);
    w->steps = w->step.head < w->heads ? MANY_CELLS : 0;
#endif
    if (role == MAKES_DK && STAGES == 2 && w->steps > 0) load_step(w, p, w->step, 0);
    w->large = role == MAKES_DV && w->steps > 0 ? is_large(p, w->step) : 0;
    return 1;
}

/* The item's ticket is still in shared memory. */
INLINE void write_record(const Warp *w, const DqdkdvParams *p, int role) {
    int dim = role == MAKES_DV ? DIM_V : DIM_QK;
    u64 half = 2 * (u64)shared_load_word(shared_at(TICKET_AT)) + (role == MAKES_DV);
    float *own = p->records + (half * KEYS + (u32)(w->pair * PAIR_KEYS)) * DIM_QK;
    UNROLL for (int i = 0; i < STRIPS * dim / 8; i++) {
        patch_store(own + (u32)((i / (dim / 8) * (DIM_QK / 8) + i % (dim / 8)) * PATCH_FLOATS), &w->gradient[4 * i]);
    }
}

/* Returns the next ticket. */
INLINE u32 run_item(Warp *w, const DqdkdvParams *p, Carried *carry, int role) {
    int count = STRIPS * (role == MAKES_DV ? DIM_V : DIM_QK) / 2;
    floats_clear(w->gradient, STRIPS * DIM_QK / 2);
    finish_loads(THREADS);
    UNROLL for (int k = 0; k < (role == MAKES_DV ? HELD_OF_K : HELD_OF_V + ASIDE) / 16; k++) {
        hold(w, role == MAKES_DV ? keys() : values(), k);
    }
    UNROLL for (int t = 0; role == MAKES_DK && ASIDE && t < STRIPS; t++) {
        weights_store(aside_of(w, t), &w->held[DIM_V / 16 - 1][4 * t]);
    }

    u32 n = 0, added = 0;
    NO_UNROLL while (n < (u32)w->steps) {
        NO_UNROLL
        do {
            begin_round(w, p, role, n, added);
            added = w->tile_before;
            run_round(w, p, role, n);
        } while (++n < (u32)w->steps && n % (RUN_TERMS / QUERIES));
        end_steps(carry, w->gradient, count, n, QUERIES, n == (u32)w->steps);
    }
    if (p->splits > 1) write_record(w, p, role);
    u32 drawn = role == MAKES_DV ? draw_ticket(p) : 0;
    begin_round(w, p, role, n, added);
    if (shares_dq(role) && n > 0) add_to_dq(w, p, n, 0);
    u32 ticket = share_ticket(drawn);
    if (role == MAKES_DK && p->deterministic && n > 0) pass_turn(p, w->tile_before);
    return ticket;
}

INLINE void run_role(Warp *w, const DqdkdvParams *p, Carried *carry, int role, u32 ticket) {
    const Call *call = &p->call;
    int dim = role == MAKES_DV ? DIM_V : DIM_QK;
    float factor = role == MAKES_DV ? keep_scale(call) : call->scale, factors[2] = {factor, factor};
    NO_UNROLL for (int more = take_item(w, p, role, ticket); more;) {
        ticket = run_item(w, p, carry, role);
        GlobalRows out =
            global_rows(role == MAKES_DV ? &call->dv : &call->dk, w->work.sequence, w->work.kv,
                        w->key + w->pair * PAIR_KEYS, w->work.head, role == MAKES_DV ? call->dim_v : call->dim_qk);
        more = take_item(w, p, role, ticket);
        if (p->splits > 1) continue;
        UNROLL for (int t = 0; t < STRIPS; t++) {
            accumulator_write(rows_from(out, 16 * t, 0), shared_at(BOXES_AT + (u32)w->warp * MMA_BOX_BYTES),
                              &w->gradient[t * dim / 2], dim, factors);
        }
    }
}

KERNEL(regard_mma_dqdkdv, THREADS, 1, DqdkdvParams) {
    Warp warp, *w = &warp;
    Carried carry[CARRY_PIECES(STRIPS * DIM_QK / 2, CARRY_STAGED)];
    wait_for_previous_kernel();
    let_next_kernel_start();
    u32 ticket = share_ticket(draw_ticket(&params));

    /* Warps i and i + 4 share a tensor core. They get distant keys, so that at a mask's edge it serves just one. */
    WITH_MASK(w->mask = &params.mask;)
    w->warp = warp_uniform((int)(thread_index() / 32));
    if (w->warp < PAIRS) {
        w->pair = w->warp;
        w->dropout = call_dropout(&params.call);
        run_role(w, &params, carry, MAKES_DV, ticket);
    } else {
        w->pair = (w->warp + PAIRS / 2) % PAIRS;
        if (SCORES & SCORE_SLOPE_IS_SIGNED) w->dropout = call_dropout(&params.call);
        run_role(w, &params, carry, MAKES_DK, ticket);
    }
}
