/* The backward in fp32, on the products of tf32.h. It runs after ograd_dot_o, in two launches.
 *
 * A CTA owns a tile of one side's tokens, 16 for each warp, and walks over the other side's, DEPTH at a time:
 *
 *     with MAKES_DQ it owns queries:   S = Q K^T,  dP = dO V^T,  dQ += dS K
 *     otherwise it owns keys:          S = K Q^T,  dP = V dO^T,  dK += dS Q,  dV += P dO,  for each head of the group
 *
 * So every gradient is complete when it leaves the registers, and its bits never vary. The registers cannot hold both
 * dK and dV of a wide head, so each then has a walk of its own. */
#include "mma/spec.h"
#include "mma/tf32.h"
#include "score/gradient.h"
#include "score/row_stats.h"
#include "sum/runs.h"
#if MASKED
#include "score/cell_mask.h"
#include "work/mask_walk.h"
#endif

STATIC_ASSERT(DIM % 32 == 0 && (DIM <= 128 || DIM == 256), "unsupported head dim");
STATIC_ASSERT(STAGES == 1 || STAGES == 2, "there are one or two stages");
STATIC_ASSERT(GRADIENTS_F32_SHARED(DIM, STAGES) <= MMA_SHARED_LIMIT, "too much shared memory");

enum {
    TILE = GRADIENTS_F32_TILE,
    THREADS = GRADIENTS_F32_THREADS,
    SHARES_TILE = MMA_SHARES_TILE(IN_DTYPE, DIM),
    EACH = DEPTH / 2, /* scores of a thread */
    WALKS = !MAKES_DQ && DIM > 128 ? 2 : 1,
    MAKES_BOTH = !MAKES_DQ && WALKS == 1, /* dK and dV */
    DV = MAKES_BOTH * DIM / 2,            /* where it begins among the gradients */
    GRADIENTS = DV + DIM / 2
};

enum { FOR_S, FOR_DP }; /* the two matrices of a side: Q and dO, or K and V */

typedef struct {
    int token, head; /* the first of the other side's; a query head */
} Step;

/* Lives in registers: every function is inlined, and every index is a constant. */
typedef struct {
    float gradients[GRADIENTS];
    Work work;
    Band band;
    Dropout dropout;
    int first, token;   /* the warp's first, in the tile and in the sequence */
    int only_dv;        /* the second of two walks */
    Range others, seen; /* the other side's tokens that the tile meets, and that the warp does */
} Warp;

INLINE Matrix owned(int which) {
    return matrix_at(shared_address(shared_memory()) + (u32)which * SHARES_TILE * 4 * TILE * DIM, TILE, 2 * DIM);
}

INLINE Matrix walked(u32 n, int which) {
    return matrix_at(owned(2).address + (n % STAGES * 2 + (u32)which) * 4 * DEPTH * DIM, DEPTH, 2 * DIM);
}

/* ---- Loads. `head` is one of that side's. ---- */

INLINE GlobalRows side_rows(const Warp *w, const Call *call, int of_queries, int which, int token, int head) {
    const View *view = which == FOR_S ? (of_queries ? &call->q : &call->k) : (of_queries ? &call->d_o : &call->v);
    return global_rows(view, w->work.sequence, of_queries ? w->work.q : w->work.kv, token, head,
                       2 * (which == FOR_S ? call->dim_qk : call->dim_v));
}

INLINE void load_side(Matrix for_s, Matrix for_dp, const Warp *w, const Call *call, int of_queries, int token,
                      int head) {
    matrix_load(for_s, side_rows(w, call, of_queries, FOR_S, token, head), THREADS);
    matrix_load(for_dp, side_rows(w, call, of_queries, FOR_DP, token, head), THREADS);
}

INLINE void load_step(const Warp *w, const Call *call, Step step, u32 n) {
    load_side(walked(n, FOR_S), walked(n, FOR_DP), w, call, !MAKES_DQ, step.token,
              MAKES_DQ ? kv_head_of(call, step.head) : step.head);
}

/* ---- Steps ---- */

/* Empty for tokens past the sequence's end. */
INLINE Range others_of(const Warp *w, int token, int tokens) {
    Range none = {0, 0},
          met = MAKES_DQ ? band_keys(w->band, token, token + tokens) : band_rows(w->band, token, token + tokens);
    return token < (MAKES_DQ ? w->band.rows : w->band.keys) && met.begin < met.end ? met : none;
}

INLINE int heads_of_item(const Call *call) { return MAKES_DQ ? 1 : call->group; }
INLINE int end_of_heads(const Warp *w, const Call *call) { return (w->work.head + 1) * heads_of_item(call); }

#if MASKED
STATIC_ASSERT(GRADIENTS_F32_TILE == CELL, "a tile is one line of a mask");

INLINE const MaskSide *own_side(const OgradParams *p) { return MAKES_DQ ? &p->mask.by_query : &p->mask.by_key; }

/* For each head in turn, the walk goes down the cells that are not hidden. */
INLINE Step step_after(const Warp *w, const OgradParams *p, Step step) {
    Range own = {w->token, w->token + 1};
    NO_UNROLL for (; step.head < end_of_heads(w, &p->call); step.head++, step.token = WALK_NEVER) {
        Lines lines = lines_of(own_side(p), plane_of(&p->mask.shape, w->work.sequence, step.head), own, w->others);
        step.token = seen_block_below(&lines, step.token, w->others.end, DEPTH);
        if (step.token >= 0) break;
    }
    return step;
}
#else
INLINE Step step_after(const Warp *w, const OgradParams *p, Step step) {
    (void)p;
    int wraps = step.token + DEPTH >= w->others.end;
    Step next = {wraps ? w->others.begin : step.token + DEPTH, step.head + wraps};
    return next;
}
#endif

INLINE Step first_step(const Warp *w, const OgradParams *p) {
    Step step = {w->others.begin, w->work.head * heads_of_item(&p->call)};
    WITH_MASK(step.token = WALK_NEVER; step = step_after(w, p, step);)
    return step;
}

/* Each lane has loaded the stats of one query. This gives one of their values for each of the thread's scores. */
INLINE void spread(float *of_scores, float own) {
    ScorePlace at = place_of(MAKES_DQ ? QUAD_ROWS : QUAD_COLUMNS, 0, 0, DEPTH, (int)(thread_index_anew() % 32));
    UNROLL for (int i = 0; i < EACH; i++) {
        int first = MAKES_DQ ? i & 2 : i & ~2; /* of the same query */
        of_scores[i] =
            first < i ? of_scores[first] : float_of_bits(warp_read(bits_of_float(own), query_of_score(at, i)));
    }
}

/* S or dP. */
INLINE void multiply_sides(float *out, const Warp *w, const Call *call, u32 n, int which) {
    floats_clear(out, EACH);
    if (SHARES_TILE)
        multiply_floats_across(out, owned(which), w->first, walked(n, which), !MAKES_DQ);
    else
        multiply_global_across(out, side_rows(w, call, MAKES_DQ, which, w->token, w->work.head), walked(n, which),
                               !MAKES_DQ);
}

INLINE void add_step(Warp *w, const OgradParams *p, Step step, u32 n) {
    const Call *call = &p->call;
    ScoreHead head = score_head(call, w->work.sequence, step.head, w->band.rows, w->band.keys);
    ScorePlace at = MAKES_DQ ? place_of(QUAD_ROWS, w->token, step.token, DEPTH, (int)(thread_index_anew() % 32))
                             : place_of(QUAD_COLUMNS, step.token, w->token, DEPTH, (int)(thread_index_anew() % 32));
    int row = at.query + at.lane;
    RowStats stats = load_row_stats(p, head.sequence, head.head, min_int(row, head.rows - 1));
    float s[EACH], weights[EACH], ds[EACH], references[EACH], excesses[EACH], deltas[EACH];

    /* S, and from it P. A query past the end has none. */
    multiply_sides(s, w, call, n, FOR_S);
    make_logits(weights, s, call, &head, at);
    RowWeight own = weight_of_stats(stats);
    if (row >= head.rows) own.reference = -MINUS_INFINITY;
    spread(references, own.reference);
    spread(excesses, own.excess);
    UNROLL for (int i = 0; i < EACH; i++) {
        RowWeight query = {references[i], excesses[i]};
        weights[i] = weight_in_row(query, multiply_rounded(weights[i], logit_scale(call)));
    }
    mask_scores(weights, w->band, at, 0);
#if MASKED
    i64 plane = plane_of(&p->mask.shape, head.sequence, head.head);
    mask_by_cell(weights, &p->mask, cell_at(&p->mask, own_side(p), plane, w->token, step.token), at, 0);
#endif

    /* dV += P dO in a walk of its own. Otherwise dP, and dS = P (dP - delta) */
    u64 kept = kept_scores(call, w->dropout, &head, at);
    if (w->only_dv) {
        drop_weights(weights, EACH, kept);
        multiply_floats_down(w->gradients, weights, walked(n, FOR_DP), call->dim_v);
        return;
    }
    multiply_sides(ds, w, call, n, FOR_DP);
    spread(deltas, stats.delta);
    UNROLL for (int i = 0; i < EACH; i++) {
        ds[i] = times_slope(call, score_gradient(call, weights[i], ds[i], deltas[i], kept, i), s[i]);
    }

    /* dQ += dS K, or dK += dS Q and dV += P dO */
    multiply_floats_down(w->gradients, ds, walked(n, FOR_S), call->dim_qk);
    if (!MAKES_BOTH) return;
    drop_weights(weights, EACH, kept);
    multiply_floats_down(&w->gradients[DV], weights, walked(n, FOR_DP), call->dim_v);
}

/* With one stage, the SM's other CTA computes while this one loads. */
INLINE void walk(Warp *w, const OgradParams *p) {
    const Call *call = &p->call;
    Carried carry[CARRY_PIECES(GRADIENTS, CARRY_STAGED)];
    int end = end_of_heads(w, call);
    Step step = first_step(w, p);
    if (MASKED && step.head == end) return;
    if (SHARES_TILE) load_side(owned(FOR_S), owned(FOR_DP), w, call, MAKES_DQ, w->token - w->first, w->work.head);
    if (STAGES == 2) load_step(w, call, step, 0);
    NO_UNROLL for (u32 n = 0; step.head < end;) {
        NO_UNROLL
        do {
            Step next = step_after(w, p, step);
            if (STAGES == 1) barrier_sync(CTA_BARRIER, THREADS);
            if (STAGES == 1) load_step(w, call, step, n);
            finish_loads(THREADS);
            if (STAGES == 2 && next.head < end) load_step(w, call, next, n + 1);
            if (step.token < w->seen.end && step.token + DEPTH > w->seen.begin) add_step(w, p, step, n);
            step = next;
        } while (++n % (RUN_TERMS / DEPTH) && step.head < end);
        end_steps(carry, w->gradients, GRADIENTS, n, DEPTH, step.head == end);
    }
}

/* ---- The tile ---- */

INLINE void write_gradient(const Warp *w, const View *view, int dim, const float *values, float factor) {
    float factors[2] = {factor, factor};
    GlobalRows rows =
        global_rows(view, w->work.sequence, MAKES_DQ ? w->work.q : w->work.kv, w->token, w->work.head, 2 * dim);
    floats_write(rows, values, DIM, factors);
}

INLINE void make_gradients(Warp *w, const OgradParams *p) {
    const Call *call = &p->call;
    floats_clear(w->gradients, GRADIENTS);
    if (w->others.end > 0) walk(w, p);
    if (!w->only_dv) write_gradient(w, MAKES_DQ ? &call->dq : &call->dk, call->dim_qk, w->gradients, call->scale);
    if (MAKES_BOTH || w->only_dv) write_gradient(w, &call->dv, call->dim_v, &w->gradients[DV], keep_scale(call));
    sync_cta();
}

KERNEL(regard_mma_gradients_f32, THREADS, 2, GradientsF32Params) {
    const Call *call = &params.stats.call;
    Warp warp, *w = &warp;
    wait_for_previous_kernel();
    w->dropout = call_dropout(call);
    w->first = 16 * warp_uniform((int)(thread_index() / 32));
    NO_UNROLL for (u32 ticket = cta_index(); ticket < work_tickets(&params.list); ticket += cta_count()) {
        w->work = uniform_work(work_of_ticket(call, &params.list, ticket));
        w->band = band_of_work(call, &w->work);
        w->token = TILE * tile_of_work(&w->work, params.ascends) + w->first;
        w->others = others_of(w, w->token - w->first, TILE);
        w->others.begin &= -16; /* as dropout needs it */
        w->seen = others_of(w, w->token, 16);
        NO_UNROLL for (int i = 0; i < WALKS; i++) {
            w->only_dv = WALKS == 2 && i == 1;
            make_gradients(w, &params.stats);
        }
    }
}
