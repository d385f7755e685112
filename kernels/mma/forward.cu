/* The forward on mma.sync, in 16 bits, in fp32 or, from sm_89 on, in FP8.
 *
 * A CTA takes one query tile of one head, and walks its keys BLOCK_N at a time. Each warp owns
 * WARP_ROWS of the rows, and sits out the blocks of keys that those do not see. With two stages the next K and V load
 * during this block's products. With one, V loads during Q K^T, and the next K during P V.
 *
 * In 16 bits, softmax keeps its reference until a logit exceeds it by HEADROOM, so most blocks need no shuffle and no
 * rescaling. FP8 has no range for that, and moves it in every block. */
#include "io/fp8.h"
#include "mma/matrix.h"
#include "mma/spec.h"
#include "sum/rows_carry.h"
#if IN_IS_FP8
#include "io/fp8_output.h"
#include "score/softmax_fp8.h"
#endif
#if IN_IS_F32
#include "mma/tf32.h"
#endif
#if MASKED
#include "score/cell_mask.h"
#include "work/mask_walk.h"
#endif
#if PAGED
#include "io/paged_rows.h"
#endif

enum { QK_COLUMNS = COLUMNS_OF(DIM_QK), V_COLUMNS = COLUMNS_OF(DIM_V) };

STATIC_ASSERT(QK_COLUMNS % 32 == 0 && DIM_QK <= 256 && V_COLUMNS % 32 == 0 && DIM_V <= DIM_QK, "unsupported head dim");
STATIC_ASSERT(!IN_IS_FP8 || WARP_ROWS == 16, "in FP8 a warp has one strip");
STATIC_ASSERT(!IN_IS_F32 || (WARP_ROWS == 16 && BLOCK_N == 32),
              "in fp32 a warp has one strip, and a block one sum of tf32.h");
STATIC_ASSERT(!MASKED || BLOCK_N == 64 || IN_IS_F32, "under a mask a block is one cell, or in fp32 half of one");
STATIC_ASSERT(!PAGED || (BLOCK_N == 4 * PAGED_KEYS && (DIM_QK | DIM_V) % 64 == 0),
              "with pages each warp copies whole panels of a quarter of a block");
STATIC_ASSERT(STAGES == 1 || STAGES == 2, "there are one or two stages");
STATIC_ASSERT((WARP_ROWS == 16 || WARP_ROWS == 32) && WARP_ROWS * DIM_V <= 4096,
              "a warp's rows of o must fit in its registers");
STATIC_ASSERT(BLOCK_N % 32 == 0 && BLOCK_N <= 128, "a row's mask must fit in one word");
STATIC_ASSERT(MMA_FORWARD_SHARED(IN_DTYPE, DIM_QK, DIM_V, WARP_ROWS, BLOCK_N, STAGES) <= MMA_SHARED_LIMIT,
              "too much shared memory");

#define HEADROOM 11.0f /* in powers of two */

enum {
    THREADS = 32 * MMA_FORWARD_WARPS(IN_DTYPE),
    BLOCK_M = MMA_FORWARD_WARPS(IN_DTYPE) * WARP_ROWS,
    STRIPS = WARP_ROWS / 16,
    SHARES_Q = MMA_SHARES_TILE(IN_DTYPE, DIM_QK),
    Q_BYTES = SHARES_Q * 2 * BLOCK_M * QK_COLUMNS,
    K_BYTES = 2 * BLOCK_N * QK_COLUMNS,
    STAGE_BYTES = 2 * BLOCK_N * (QK_COLUMNS + V_COLUMNS),
    CARRY_WAY = SHARES_Q ? CARRY_IN_PLACE : CARRY_STAGED, /* in each case the other makes the main loop spill */
    CARRY = ROWS_CARRY_PIECES(DIM_V / 2, CARRY_WAY),      /* of a strip */
    SUMS = STRIPS * (DIM_V + BLOCK_N) / 2,                /* registers for o and S */
    WITH_Q = SUMS + STRIPS * DIM_QK / 4,
    HOLDS_Q = !IN_IS_FP8 && !IN_IS_F32 && WITH_Q <= (SCORES || MASKED ? 160 : 184),

    /* From sm_90 to sm_11x mma_fp8 is no instruction: ptxas widens its operands, in more registers, and adds in fp32 */
    HAS_FP8_MMA = TARGET < 90 || TARGET >= 120,

    /* A third CTA leaves a thread 168 registers. From sm_100 on, even the plain loop needs more beside WITH_Q. */
    FITS_THREE = IN_IS_F32 ? DIM_QK <= 64 : WITH_Q <= (SCORES || MASKED || TARGET >= 100 ? 88 : 120),
    CTAS = IN_IS_FP8 ? 1 + (HAS_FP8_MMA && DIM_QK == 64) : 2 + FITS_THREE
};

STATIC_ASSERT((BLOCK_N & (BLOCK_N - 1)) == 0, "attend_until finds the end of a run by a mask");

/* Lives in registers: every function is inlined, and every index is a constant. */
typedef struct {
    u32 q[QK_COLUMNS / 16][4 * STRIPS];
    float s[STRIPS * BLOCK_N / 2];
    float o[STRIPS * DIM_V / 2];
    float sums[2 * STRIPS];
    float top[2];                   /* references: see rows_of */
    float gain, shifts[2 * STRIPS]; /* P = 2^(score * gain + shift) */
    int large;                      /* some row's reference is too large for that, or there is none yet */
    float least;                    /* in FP8, what a thread's sums should be by now */
    Fp8Scales scales;
    Work work;
    Band band;
    ScoreHead head;
    Dropout dropout;
    GlobalRows k, v; /* from the next block to load on: see load_block */
    int first, row;  /* the warp's first row, in the tile and in the sequence */
    int key, end;    /* of the current block, and of the tile's keys */
    u32 stage;
#if MASKED
    const Call *call;
    int next; /* the first key of the block after the current one */
    u32 cell; /* of the warp's rows and the current block */
#endif
#if PAGED
    const MmaForwardParams *params;
    PagedKeys paged;
    int page; /* of this lane's key in the next block to load */
#endif
} Warp;

INLINE Matrix queries(void) { return matrix_at(shared_address(shared_memory()), BLOCK_M, QK_COLUMNS); }
INLINE Matrix keys(u32 stage) {
    return matrix_at(queries().address + Q_BYTES + stage * STAGE_BYTES, BLOCK_N, QK_COLUMNS);
}
INLINE Matrix values(u32 stage) { return matrix_at(keys(stage).address + K_BYTES, BLOCK_N, V_COLUMNS); }

/* ---- Loads ----
 *
 * Every warp calls await_keys and await_values for every block, whether it sees the block or not. */

#if PAGED
#if MASKED
#define NEXT_KEY(w) ((w)->next)
#else
#define NEXT_KEY(w) ((w)->key + BLOCK_N)
#endif

/* A block is looked up a product ahead of its loads, where a register is left to keep that in. */
#define LOOKS_AHEAD (!MASKED && DIM_V <= 128)

/* The first of the block's rows that this warp copies. */
INLINE int copied_row(const Warp *w) { return w->first / (WARP_ROWS / PAGED_KEYS); }

INLINE void look_up_block(Warp *w, int key) {
    w->page = page_of_key(&w->params->pages, w->paged, key_of_lane(key + copied_row(w)));
}

/* K or V of the block at `key`, which was the last to be looked up. */
INLINE void load_block(const Warp *w, int of_keys, u32 stage, int key) {
    const Call *call = &w->params->call;
    Matrix to = of_keys ? keys(stage) : values(stage);
    const char *own = row_on_page(&w->params->pages, of_keys ? &call->k : &call->v, w->paged.head, w->page,
                                  key_of_lane(key + copied_row(w)));
    copy_paged_rows(chunk_address(to, 0, (u32)copied_row(w), 0), BLOCK_N, to.dim / 64, own,
                    2 * (of_keys ? call->dim_qk : call->dim_v));
}

INLINE void load_first_block(Warp *w, const MmaForwardParams *p) {
    PagedKeys paged = {w->work.sequence, kv_head_of(&p->call, w->work.head), {max_int(w->band.first, 0), w->end}};
    w->params = p;
    w->paged = paged;
    look_up_block(w, w->key);
    load_block(w, 1, 0, w->key);
    if (STAGES == 2) load_block(w, 0, 0, w->key);
    if (STAGES == 2 && LOOKS_AHEAD) look_up_block(w, w->key + BLOCK_N);
}

INLINE void await_keys(Warp *w) {
    if (!LOOKS_AHEAD) look_up_block(w, STAGES == 1 ? w->key : NEXT_KEY(w));
    finish_loads(THREADS);
    if (STAGES == 1) {
        load_block(w, 0, 0, w->key);
        if (LOOKS_AHEAD) look_up_block(w, NEXT_KEY(w));
    } else {
        UNROLL for (int of_keys = 1; of_keys >= 0; of_keys--) load_block(w, of_keys, w->stage ^ 1, NEXT_KEY(w));
        if (LOOKS_AHEAD) look_up_block(w, NEXT_KEY(w) + BLOCK_N);
    }
}

INLINE void await_values(Warp *w) {
    if (STAGES == 2) return;
    if (!LOOKS_AHEAD) look_up_block(w, NEXT_KEY(w));
    finish_loads(THREADS);
    load_block(w, 1, 0, NEXT_KEY(w));
}
#else
/* `next` is this thread's part. FP8 has no registers for that, so there it is the whole block. */
INLINE void load_block(Matrix to, GlobalRows *next) {
    if (IN_IS_FP8) {
        matrix_load(to, *next, THREADS);
        *next = rows_from(*next, BLOCK_N, 0);
    } else {
        matrix_load_next(to, next, THREADS);
    }
}

/* K or V from `key` on, for load_block. Under a mask blocks do not follow each other, so each load asks anew. */
INLINE GlobalRows rows_of_block(const Warp *w, const Call *call, int of_keys, int key) {
    Span kv = {w->work.kv.start, w->end};
    GlobalRows rows = global_rows(of_keys ? &call->k : &call->v, w->work.sequence, kv, key,
                                  kv_head_of(call, w->work.head), COLUMNS_OF(of_keys ? call->dim_qk : call->dim_v));
    return IN_IS_FP8 ? rows : own_part(of_keys ? keys(0) : values(0), rows, THREADS);
}

INLINE void load_first_block(Warp *w, const MmaForwardParams *p) {
    w->k = rows_of_block(w, &p->call, 1, w->key);
    w->v = rows_of_block(w, &p->call, 0, w->key);
    load_block(keys(0), &w->k);
    if (STAGES == 2) load_block(values(0), &w->v);
}

/* After the last block these two load zeros, which spares the 16-bit loop a register. The FP8 loop would spill without
 * the branch. */
INLINE void await_keys(Warp *w) {
    finish_loads(THREADS);
    WITH_MASK(w->k = rows_of_block(w, w->call, 1, w->next);
              w->v = rows_of_block(w, w->call, 0, STAGES == 1 ? w->key : w->next);)
    if (STAGES == 1) {
        load_block(values(0), &w->v);
    } else if (!IN_IS_FP8 || w->key + BLOCK_N < w->end) {
        load_block(keys(w->stage ^ 1), &w->k);
        load_block(values(w->stage ^ 1), &w->v);
    }
}

INLINE void await_values(Warp *w) {
    if (STAGES == 2) return;
    finish_loads(THREADS);
    WITH_MASK(w->k = rows_of_block(w, w->call, 1, w->next);)
    load_block(keys(0), &w->k);
}
#endif

INLINE void advance(Warp *w) {
    w->key += BLOCK_N;
    w->stage ^= STAGES - 1;
}

INLINE void skip_blocks(Warp *w, int until) {
    NO_UNROLL for (; w->key < until; advance(w)) {
        await_keys(w);
        await_values(w);
    }
}

/* Softmax needs a positive scale, so in 16 bits its sign goes into Q. */
INLINE void multiply_queries(const Warp *w, float factor) {
    NO_UNROLL for (int i = 0; i < STRIPS * QK_COLUMNS / 16; i++) {
        u32 q[4];
        fragment_load(q, queries(), w->first + i % STRIPS * 16, i / STRIPS);
        UNROLL for (int j = 0; j < 4; j++) {
            q[j] = IN_IS_F32 ? bits_of_float(float_of_bits(q[j]) * factor)
                             : pack_pair(pair_low(q[j]) * factor, pair_high(q[j]) * factor);
        }
        fragment_store(queries(), w->first + i % STRIPS * 16, i / STRIPS, q);
    }
    sync_warp();
}

INLINE void take_queries(Warp *w, int k) {
    UNROLL for (int t = 0; t < STRIPS; t++) fragment_load(&w->q[k][4 * t], queries(), w->first + 16 * t, k);
}

/* ---- One block of keys ---- */

INLINE float *scores_of(Warp *w, int t) { return &w->s[t * BLOCK_N / 2]; }

INLINE ScorePlace strip_place(const Warp *w, int t, int lane) {
    return place_of(QUAD_ROWS, w->row + 16 * t, w->key, BLOCK_N, lane);
}

INLINE GlobalRows query_rows(const Warp *w, const Call *call, int row) {
    return global_rows(&call->q, w->work.sequence, w->work.q, row, w->work.head, COLUMNS_OF(call->dim_qk));
}

/* `widens` is a constant: see io/fp8.h. */
INLINE void multiply_keys(Warp *w, const MmaForwardParams *p, int widens) {
    (void)p;
    floats_clear(w->s, STRIPS * BLOCK_N / 2);
#if IN_IS_F32
    if (SHARES_Q)
        multiply_floats_across(w->s, queries(), w->first, keys(w->stage), 0);
    else
        multiply_global_across(w->s, query_rows(w, &p->call, w->row), keys(w->stage), 0);
    UNROLL for (int i = 0; !SHARES_Q && !MAKES_LOGITS && i < BLOCK_N / 2; i++) w->s[i] *= p->q_factor;
#endif
    UNROLL for (int k = 0; !IN_IS_F32 && k < QK_COLUMNS / 16; k++) {
        u32 wide[8];
        if (!HOLDS_Q) take_queries(w, k);
#if IN_IS_FP8
        if (widens) widen_fragment(wide, w->q[k]);
#endif
        multiply_across(w->s, BLOCK_N, widens ? wide : w->q[k], STRIPS, keys(w->stage), 0, k, widens);
    }
}

INLINE void make_scores(Warp *w, const MmaForwardParams *p) {
    const Call *call = &p->call;
    if (IN_IS_FP8 && (call->lse.data || !HAS_FP8_MMA))
        multiply_keys(w, p, 1);
    else
        multiply_keys(w, p, 0);
    UNROLL for (int t = 0; t < STRIPS; t++) {
        make_logits(scores_of(w, t), scores_of(w, t), call, &w->head, strip_place(w, t, (int)own_lane()));
    }
    float sign = IN_IS_FP8 && !MAKES_LOGITS ? w->scales.factor : 1;
    if (sign == 1 && band_covers(w->band, w->row, WARP_ROWS, w->key, BLOCK_N)) return;
    UNROLL for (int i = 0; IN_IS_FP8 && i < BLOCK_N / 2; i++) w->s[i] *= sign;
    int lane = (int)(thread_index_anew() % 32);
    UNROLL for (int t = 0; t < STRIPS; t++) {
        mask_scores(scores_of(w, t), w->band, strip_place(w, t, lane), MINUS_INFINITY);
    }
}

/* In 16 bits the references are rarely needed, so a quad keeps one in each lane. */
INLINE Rows rows_of(const Warp *w, int t) {
    Rows rows;
    UNROLL for (int r = 0; r < 2; r++) {
        rows.top[r] =
            IN_IS_FP8 ? w->top[r]
                      : float_of_bits(warp_read(bits_of_float(w->top[0]), (int)(thread_index_anew() & 28) + 2 * t + r));
        rows.sum[r] = w->sums[2 * t + r];
    }
    return rows;
}

INLINE void keep_rows(Warp *w, int t, const Rows *rows) {
    UNROLL for (int r = 0; r < 2; r++) {
        if (IN_IS_FP8 || thread_index_anew() % 4 == (u32)(2 * t + r)) w->top[IN_IS_FP8 ? r : 0] = rows->top[r];
        w->sums[2 * t + r] = rows->sum[r];
    }
}

#if IN_IS_FP8
/* To the maximum, or down behind a heavy key. */
INLINE void move_reference(Warp *w, float scale) {
    Rows rows = rows_of(w, 0);
    float lowest[2] = {rows.top[0], rows.top[1]};
    if (warp_any(rows.sum[0] < w->least || rows.sum[1] < w->least)) find_lowest(lowest, &rows, rows.sum, w->least);
    w->least += least_block_sum(BLOCK_N);
    rows_move(&rows, lowest, w->o, DIM_V, w->s, BLOCK_N, scale);
    keep_rows(w, 0, &rows);
}

/* The FP8 tensor cores may keep as few as 13 bits, so they add up only one block. Blocks are added in fp32. */
INLINE void add_values(Warp *w, const Call *call, const u64 *kept) {
    (void)call, (void)kept;
    Rows rows = rows_of(w, 0);
    Matrix v = values(w->stage);
    u32 p[BLOCK_N / 8];
    float sums[2] = {0, 0};
    exponentiate_block(p, sums, &rows, w->s, BLOCK_N, w->scales.scale);
    UNROLL for (int r = 0; r < 2; r++) w->sums[r] += sums[r];
    UNROLL for (int i = 0; i < DIM_V / 16; i++) {
        float own[8] = {0};
        UNROLL for (int k = 0; k < BLOCK_N / 32; k++) {
            u32 loaded[4], b[4];
            load_matrices_transposed(loaded, chunk_address(v, chunk_offset(v, own_lane(), 0), 32 * k, i));
            transpose_values(b, loaded);
            multiply_fragment(own, 16, 0, &p[4 * k], 1, b, 0);
        }
        UNROLL for (int j = 0; j < 8; j++) w->o[8 * i + j] += own[j];
    }
}
#else
INLINE int outgrows_reference(Warp *w) {
    int outgrows = w->large;
    UNROLL for (int i = 0; i < 2 * STRIPS; i++) {
        outgrows |= multiply_add(largest_own_score(scores_of(w, i / 2), BLOCK_N, i % 2), w->gain, w->shifts[i]) >
                    HEADROOM - P_SHIFT;
    }
    return warp_any(outgrows);
}

/* If a reference is large, it is taken from this block's scores at once, which is exact. */
INLINE void raise_reference(Warp *w, float scale) {
    Rows rows[STRIPS];
    int large = 0;
    UNROLL for (int t = 0; t < STRIPS; t++) {
        rows[t] = rows_of(w, t);
        rows_raise(&rows[t], &w->o[t * DIM_V / 2], DIM_V, scores_of(w, t), BLOCK_N, scale);
        large |= rows_are_large(&rows[t]);
    }
    w->large = warp_any(large);
    w->gain = w->large ? LOG2_E : scale * LOG2_E;
    UNROLL for (int t = 0; t < STRIPS; t++) keep_rows(w, t, &rows[t]);
    UNROLL for (int i = 0; i < 2 * STRIPS; i++) {
        w->shifts[i] = multiply_add(w->large ? 0 : rows[i / 2].top[i % 2], -LOG2_E, -P_SHIFT);
    }
    if (!w->large) return;
    UNROLL for (int i = 0; i < STRIPS * BLOCK_N / 2; i++) {
        w->s[i] = multiply_rounded(w->s[i], scale) - rows[i / (BLOCK_N / 2)].top[i / 2 % 2];
    }
}

INLINE void move_reference(Warp *w, float scale) {
    if (outgrows_reference(w)) raise_reference(w, scale);
}

#if IN_IS_F32
INLINE void add_values(Warp *w, const Call *call, const u64 *kept) {
    float sums[2] = {0, 0};
    UNROLL for (int i = 0; i < BLOCK_N / 2; i++) {
        w->s[i] = fast_exp2(multiply_add(w->s[i], w->gain, w->shifts[i / 2 % 2]));
        sums[i / 2 % 2] += w->s[i];
    }
    UNROLL for (int r = 0; r < 2; r++) w->sums[r] += sums[r];
    drop_weights(w->s, BLOCK_N / 2, kept[0]);
    multiply_floats_down(w->o, w->s, values(w->stage), call->dim_v);
}
#else
/* P of the k-th 16 keys of strip t. sums[2] are the block's own, since the rows' would drift over so many terms. */
INLINE void make_weights(u32 *four, float *sums, Warp *w, int t, int k) {
    UNROLL for (int i = 0; i < 4; i++) {
        const float *s = scores_of(w, t) + 8 * k + 2 * i;
        float shift = w->shifts[2 * t + i % 2];
        float x = fast_exp2(multiply_add(s[0], w->gain, shift)), y = fast_exp2(multiply_add(s[1], w->gain, shift));
        sums[i % 2] = k == 0 && i < 2 ? x + y : sums[i % 2] + (x + y);
        four[i] = pack_pair(x, y);
    }
}

/* 16 keys at a time. */
INLINE void add_values(Warp *w, const Call *call, const u64 *kept) {
    (void)call;
    float sums[2 * STRIPS];
    UNROLL for (int k = 0; k < BLOCK_N / 16; k++) {
        u32 weights[4 * STRIPS];
        UNROLL for (int t = 0; t < STRIPS; t++) {
            make_weights(&weights[4 * t], &sums[2 * t], w, t, k);
            drop_pairs(&weights[4 * t], 0, 16, kept[t] >> 8 * k);
        }
        multiply_down(w->o, DIM_V, weights, STRIPS, values(w->stage), 16 * k, 0);
    }
    UNROLL for (int i = 0; i < 2 * STRIPS; i++) w->sums[i] += sums[i];
}
#endif
#endif

#if MASKED
/* What the mask holds past a sequence's end must not touch the rounding of its rows, or those would not be batch
 * invariant. So a row past the end sees nothing, under a reference of 0, and a warp sits out a block that shows it
 * nothing within the sequence. */
INLINE u32 own_quarter(const Warp *w, const MmaForwardParams *p, int row) {
    u32 quarter = cell_quarter(&p->mask.by_query, row < w->band.rows ? w->cell : CELL_HIDDEN, row, (int)own_lane());
    return BLOCK_N == CELL ? quarter : quarter >> (u32)w->key % CELL / 4 & low_bits(BLOCK_N / 4);
}

INLINE int sees_block(const Warp *w, const MmaForwardParams *p) {
    u32 seen = 0;
    UNROLL for (int i = 0; i < 2 * STRIPS; i++) seen |= own_quarter(w, p, w->row + (int)own_lane() / 4 + 8 * i);
    return warp_any((seen & scores_before(w->band.keys - w->key, (int)own_lane())) != 0);
}
#endif

/* The hot loop. */
INLINE void attend(Warp *w, const MmaForwardParams *p) {
    const Call *call = &p->call;
    u64 kept[STRIPS];

    /* S = Q K^T, and from it masked logits */
    await_keys(w);
    make_scores(w, p);
#if MASKED
    UNROLL for (int t = 0; t < STRIPS; t++) {
        ScorePlace at = strip_place(w, t, (int)(thread_index_anew() % 32));
        if (w->cell == CELL_FULL && at.query + 16 <= w->band.rows) continue;
        UNROLL for (int r = 0; r < 2; r++) {
            keep_scores(scores_of(w, t), BLOCK_N, r, own_quarter(w, p, query_of_score(at, 2 * r)), MINUS_INFINITY);
        }
    }
#endif

    /* If need be, move the reference and rescale o */
    move_reference(w, IN_IS_FP8 ? w->scales.scale : MAKES_LOGITS ? logit_scale(call) : p->scale);
    UNROLL for (int t = 0; t < STRIPS; t++) {
        kept[t] = kept_scores(call, w->dropout, &w->head, strip_place(w, t, (int)own_lane()));
    }

    /* P, and o += P V */
    await_values(w);
    add_values(w, call, kept);
}

/* ---- The tile ---- */

INLINE void clear_rows(Warp *w) {
    floats_clear(w->o, STRIPS * DIM_V / 2);
    floats_clear(w->sums, 2 * STRIPS);
    w->top[0] = w->top[1] = LOWEST_FLOAT;
    w->least = 0;
}

INLINE void end_run(Warp *w, Carried *carry, int is_first, int is_last) {
    UNROLL for (int t = 0; t < STRIPS; t++) {
        Rows rows = rows_of(w, t);
        rows_carry_add(&carry[t * CARRY], CARRY_WAY, rows.top, rows.sum, 2, &w->o[t * DIM_V / 2], DIM_V / 2, is_first,
                       is_last);
        keep_rows(w, t, &rows);
    }
    w->large = 1;
}

#if MASKED
INLINE i64 own_plane(const Warp *w, const MmaForwardParams *p) {
    return plane_of(&p->mask.shape, w->work.sequence, w->work.head);
}

/* The walk goes down the cells that some row of the tile sees. After the last it gives the end of the tile's keys. */
INLINE int block_below(const Warp *w, const MmaForwardParams *p, int key) {
    Lines lines = lines_of_queries(&p->mask, own_plane(w, p), w->band, w->row - w->first, BLOCK_M);
    int below = BLOCK_N == CELL ? last_seen(&lines, key / CELL) : seen_block_below(&lines, key, w->end, BLOCK_N);
    return below < 0 ? w->end : BLOCK_N == CELL ? below * CELL : below;
}

INLINE void attend_to_cells(Warp *w, const MmaForwardParams *p) {
    enum { RUN = RUN_KEYS(BLOCK_N) / BLOCK_N };
    Carried carry[STRIPS * CARRY];
    int attended = 0;
    w->call = &p->call;
    NO_UNROLL for (; w->key < w->end; w->key = w->next, w->stage ^= STAGES - 1) {
        w->next = block_below(w, p, w->key);
        w->cell = cell_at(&p->mask, &p->mask.by_query, own_plane(w, p), w->row, w->key);
        if (!sees_block(w, p)) {
            await_keys(w);
            await_values(w);
            continue;
        }
        if (!USUALLY(attended == 0 || attended % RUN != 0)) end_run(w, carry, attended == RUN, 0);
        attend(w, p);
        attended++;
    }
    if (!USUALLY(attended <= RUN)) end_run(w, carry, 0, 1);
}
#endif

/* The blocks that start before `end`. In 16 bits, runs are counted from there, and the loop spills unless the last one
 * ends in code of its own. The FP8 loop spills if it does. */
INLINE void attend_until(Warp *w, const MmaForwardParams *p, int end) {
    Carried carry[STRIPS * CARRY];
    for (int is_first = 1;; is_first = 0) {
        int stop = min_int(w->key + RUN_KEYS(BLOCK_N), end);
        NO_UNROLL
        do {
            attend(w, p);
            advance(w);
        } while (IN_IS_FP8 ? w->key < stop : (w->key - end) & (RUN_KEYS(BLOCK_N) - BLOCK_N));
        if (USUALLY(w->key >= end && (is_first || !IN_IS_FP8))) {
            if (!is_first) end_run(w, carry, 0, 1);
            return;
        }
        int is_last = IN_IS_FP8 && w->key >= end;
        end_run(w, carry, is_first, is_last);
        if (is_last) return;
        if (IN_IS_FP8) clear_rows(w);
    }
}

/* The epilogue asks again, which spares the hot loop two registers. */
INLINE Fp8Scales scales_of(const Warp *w, const MmaForwardParams *p) {
    return fp8_scales(&p->call, &p->fp8, w->work.sequence, kv_head_of(&p->call, w->work.head));
}

/* After a 16-bit q, o leaves through the warp's own rows of Q. */
INLINE void store_output(Warp *w, const MmaForwardParams *p) {
    const Call *call = &p->call;
    const Work *work = &w->work;
    int lane = (int)own_lane();
    GlobalRows o = global_rows(&call->o, work->sequence, work->q, w->row, work->head,
                               IN_IS_FP8 ? call->dim_v : COLUMNS_OF(call->dim_v));
    float sink = call->sinks ? call->sinks[work->head] : MINUS_INFINITY;
    UNROLL for (int t = 0; t < STRIPS; t++) {
        float lse[2], factor[2];
        Rows rows = rows_of(w, t);
        rows_finish(lse, factor, &rows, sink);
#if IN_IS_FP8
        char *to[2];
        UNROLL for (int r = 0; r < 2; r++) to[r] = lane / 4 + 8 * r < o.rows ? global_chunk(o, lane / 4 + 8 * r, 0) : 0;
        store_fp8_output(&p->fp8, scales_of(w, p), to, call->dim_v, w->o, DIM_V, factor);
#else
        UNROLL for (int r = 0; r < 2; r++) factor[r] *= keep_scale(call);
#if IN_IS_F32
        floats_write(o, w->o, DIM_V, factor);
#else
        accumulator_write(rows_from(o, 16 * t, 0), chunk_address(queries(), 0, (u32)w->first, 0), &w->o[t * DIM_V / 2],
                          DIM_V, factor);
#endif
#endif
        int row = w->row + 16 * t + lane / 4 + 8 * (lane % 2); /* lanes 0 and 1 of a quad write its two rows */
        if (call->lse.data && lane % 4 < 2 && row < work->q.length)
            *(float *)view_row(&call->lse, work->sequence, work->q.start + row, work->head) =
                lane % 2 ? lse[1] : lse[0];
    }
}

INLINE void run_tile(Warp *w, const MmaForwardParams *p) {
    const Call *call = &p->call;
    const Work *work = &w->work;
    if (SHARES_Q) matrix_load(queries(), query_rows(w, call, w->row - w->first), THREADS);
    load_first_block(w, p);
    w->head = score_head(call, work->sequence, work->head, work->q.length, work->kv.length);
    if (IN_IS_FP8) w->head.descale = w->scales.factor;
    w->dropout = call_dropout(call);
    finish_loads(THREADS);
    if (SHARES_Q && !IN_IS_FP8 && !MAKES_LOGITS && p->q_factor != 1) multiply_queries(w, p->q_factor);
    UNROLL for (int k = 0; HOLDS_Q && k < QK_COLUMNS / 16; k++) take_queries(w, k);

#if MASKED
    attend_to_cells(w, p);
#else
    Range own = band_keys(w->band, w->row, w->row + WARP_ROWS);
    if (w->row < w->band.rows && own.begin < own.end) {
        skip_blocks(w, own.begin - BLOCK_N + 1);
        attend_until(w, p, own.end);
    }
    skip_blocks(w, w->end);
#endif
    copy_commit();
    COPY_WAIT(0);
}

INLINE void take_ticket(const MmaForwardParams *p, u32 ticket) {
    const Call *call = &p->call;
    Warp warp, *w = &warp;
    w->work = work_of_ticket(call, &p->list, ticket);
    w->band = band_of_work(call, &w->work);
    if (IN_IS_FP8) w->scales = scales_of(w, p);
    int row = BLOCK_M * tile_of_work(&w->work, p->first_rows_first);
    w->first = WARP_ROWS * warp_uniform((int)(thread_index() / 32));
    w->row = row + w->first;

    Range seen = band_keys(w->band, row, row + BLOCK_M);
    w->key = IN_IS_FP8 ? seen.begin : seen.begin / 16 * 16; /* as dropout needs it */
    w->end = seen.end;
    WITH_MASK(seen.begin = w->key = block_below(w, p, WALK_NEVER);)
    w->stage = 0;
    clear_rows(w);
    floats_clear(w->shifts, 2 * STRIPS);
    WITH_MASK(if (w->row + (int)(own_lane() / 4 + own_lane() % 4 * 8) >= w->band.rows) w->top[0] = 0;)
    w->gain = 0;
    w->large = 1;
    if (seen.begin < seen.end) run_tile(w, p);
    store_output(w, p);
}

KERNEL(regard_mma_forward, THREADS, CTAS, MmaForwardParams) {
    wait_for_previous_kernel();
    if (PAGED) let_next_kernel_start(); /* the decodes of a mixed batch fill its last wave */
    u32 ticket = cta_index();
    if (ticket >= work_tickets(&params.list)) return;
    for (;;) {
        take_ticket(&params, ticket);
        ticket += cta_count();
        if (USUALLY(ticket >= work_tickets(&params.list))) return;
        sync_cta();
    }
}
