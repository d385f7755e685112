/* The wide kernel on mma.sync, within the shared memory of any chip. spec.h says what it makes.
 *
 *     two scorers   each hold 16 owned rows of Q or K in registers, and make S and the weights
 *     two helpers   load the steps. With HAS_DP they also hold those rows of dO or V, and make dP.
 *     four adders   each hold a piece of the result's columns, and are a step behind
 *
 * The scorers and helpers each find the items and their walks for themselves, and meet once in a step. */
#include "mma/matrix.h"
#include "mma/spec.h"
#include "wide/strip.h"
#if CACHED
#include "wide/pages.h"
#endif

STATIC_ASSERT(WIDE_MMA_SHARED(DIM_QK, DIM_V, RESULT, LATENT) <= MMA_SHARED_LIMIT, "too much shared memory");

enum {
    STRIPS = ROWS / 16,
    AHEAD = WIDE_MMA_AHEAD(LATENT),
    S_STAGES = WIDE_MMA_S_STAGES(RESULT, LATENT),
    DP_STAGES = LATENT ? 1 : WIDE_MMA_DP_STAGES(RESULT, LATENT), /* a latent's is never used */
    HELPER_THREADS = 32 * STRIPS,

    /* Warps i and i + 4 share a tensor core. Without dP, the adders keep off the scorers'. */
    FIRST_HELPER = HAS_DP ? 2 : 4,

    STEP_LANDED = OTHER_BARRIERS,
    DP_MADE,
    MEETING_THREADS = 2 * HELPER_THREADS
};

/* ---- Shared memory. `n` counts a CTA's steps. ---- */

INLINE Matrix walked(int which, u32 n) {
    u32 columns = which == FOR_S ? n % S_STAGES * DIM_QK : S_STAGES * DIM_QK + n % DP_STAGES * DIM_V;
    return matrix_at(shared_at(MATRICES_OFFSET + 2 * STEP * columns), STEP, width_of(which));
}

/* A thread's 16 bytes, which the same lane of another warp reads: of a strip's weights, and then of each half of dP. */
INLINE u32 passed_at(int first, int part) {
    return shared_at(WEIGHTS_OFFSET + (u32)(96 * first + 512 * part)) + 16 * own_lane();
}

INLINE int *own_mark(void) { return (int *)shared_memory() + MARKS_OFFSET / 4; }

INLINE void multiply_held(float *out, const u32 *held, Matrix m) {
    floats_clear(out, EACH);
    UNROLL for (int k = 0; k < m.dim / 16; k++) multiply_across(out, STEP, &held[4 * k], 1, m, 0, k, 0);
}

/* ---- Scorers ---- */

/* The hot loop. */
INLINE void score_step(Strip *strip, const u32 *held, const Params *p, const Item *item, Step step, u32 n) {
    float s[EACH], dp[EACH], packed[4];
    u32 weights[4];

    /* S, once the step has landed, and the helper's dP */
    ask_for_step(strip, p, item, step);
    Sight sight = look_at(p, item, step, strip->first);
    barrier_sync(STEP_LANDED, MEETING_THREADS);
    multiply_held(s, held, walked(FOR_S, n));
    if (HAS_DP) barrier_sync(DP_MADE, MEETING_THREADS);
    UNROLL for (int i = 0; HAS_DP && i < 2; i++) shared_load_floats(&dp[4 * i], passed_at(strip->first, 1 + i));

    /* The weights go to the adders */
    Order order = make_weights(weights, s, dp, strip, p, item, step, sight);
    UNROLL for (int i = 0; i < 4; i++) packed[i] = float_of_bits(weights[i]);
    await_adders();
    shared_store_floats(passed_at(strip->first, 0), packed);
    give_order(&order, strip->first);
}

INLINE void run_scorer(const Params *p, Cursor cursor, Carried *carry, int first) {
    Strip strip = {first, call_dropout(call_of(p))};
    Item item = {0};
    u32 held[DIM_QK / 4], n = 0;
    NO_UNROLL while (next_item(p, &cursor, &item)) {
        barrier_sync(STEP_LANDED, MEETING_THREADS); /* the last item's mark has been read */
        hold_rows(held, DIM_QK, p, &item, FOR_S, first);
        begin_strip(&strip, held, p, &item);
        Step step = first_step(p, &item);
        u32 before = n;
        NO_UNROLL for (int is_first = 1; step.token >= 0; is_first = 0) {
            u32 run = run_of(&item, step, n - before);
            NO_UNROLL
            do {
                score_step(&strip, held, p, &item, step, n++);
                step = step_after(p, &item, step);
            } while (step.token >= 0 && run_of(&item, step, n - before) == run);
            if (USUALLY(is_first && step.token < 0)) break;
            Order order = close_run(&strip, carry, is_first, step.token < 0);
            pass_order(&order, first);
        }
        Order order = end_strip(&strip, p, &item, own_mark());
        pass_order(&order, first);
    }
    dismiss_adders(first);
}

/* ---- Helpers ---- */

#if CACHED
INLINE void load_step(Source *source, const Params *p, const Item *item, Step step, Step next, u32 n) {
    go_to_step(source, p, item, step, next, own_mark());
    UNROLL for (int which = FOR_S; which <= (LATENT ? FOR_S : FOR_DP); which++) {
        u32 to[MOST_PIECES];
        UNROLL for (u32 i = 0; i < MOST_PIECES; i++) to[i] = walked(which, n).address + i * PIECE_BYTES;
        copy_pieces(to, ~0u, own_row_of(source, p, item, which), source, p, which);
    }
}

INLINE void widen_step(u32 n) {
    UNROLL for (int which = FOR_S; which <= (LATENT ? FOR_S : FOR_DP); which++) {
        widen_columns(walked(which, n).address, width_of(which));
    }
}
#else
INLINE void load_step(const Params *p, const Item *item, Step step, u32 n) {
    const Call *call = call_of(p);
    UNROLL for (int which = FOR_S; which <= FOR_DP; which++) {
        matrix_load(walked(which, n),
                    global_rows(view_of_side(call, !OWNS_KEYS, which), item->work.sequence, walked_span(item),
                                step.token, walked_head(call, step), dim_of(call, which)),
                    HELPER_THREADS);
    }
}
#endif

INLINE void pass_dp(const u32 *held, int first, u32 n) {
    float dp[EACH];
    multiply_held(dp, held, walked(FOR_DP, n));
    UNROLL for (int i = 0; i < 2; i++) shared_store_floats(passed_at(first, 1 + i), &dp[4 * i]);
    barrier_arrive(DP_MADE, MEETING_THREADS);
}

/* When the scorers come to a step, the adders are done with the one two before it. Its stages are then free. */
INLINE void run_helper(const Params *p, Cursor cursor, int first) {
    Item item = {0};
    u32 held[DIM_V / 4], n = 0;
#if CACHED
    Source source = {0, 0, 0, 0, kept_blocks_at(p, &cursor)};
#endif
    NO_UNROLL while (next_item(p, &cursor, &item)) {
        Step step = first_step(p, &item);
#if CACHED
        ask_for_page(&source, p, &item, step);
#endif
        barrier_sync(STEP_LANDED, MEETING_THREADS);
        if (HAS_DP) hold_rows(held, DIM_V, p, &item, FOR_DP, first);

        /* The first rounds only load. */
        int loaded = 0;
        NO_UNROLL for (int round = -AHEAD; round < loaded; round++) {
            /* The round's step has landed */
            if (round >= 0) {
                COPY_WAIT(AHEAD - 1);
#if CACHED
                widen_step(n + (u32)round);
#endif
                barrier_sync(STEP_LANDED, MEETING_THREADS);
            }

            /* Ask for a later one */
            if (step.token >= 0) {
                Step next = step_after(p, &item, step);
#if CACHED
                load_step(&source, p, &item, step, next, n + (u32)loaded++);
#else
                load_step(p, &item, step, n + (u32)loaded++);
#endif
                step = next;
            }
            copy_commit();
            if (HAS_DP && round >= 0) pass_dp(held, first, n + (u32)round);
        }
        n += (u32)loaded;
    }
}

/* ---- Adders ---- */

/* Returns their kind, which is the same for all strips. */
INLINE u32 take_orders(Order *orders) {
    await_order();
    UNROLL for (int t = 0; t < STRIPS; t++) orders[t] = read_order(16 * t);
    return orders[0].kind;
}

/* The hot loop: result += weights times the piece of the step's matrix. */
INLINE void add_step(float *sums, const Order *orders, int piece, u32 n) {
    u32 weights[4 * STRIPS];
    UNROLL for (int t = 0; t < STRIPS; t++) {
        float packed[4];
        shared_load_floats(packed, passed_at(16 * t, 0));
        UNROLL for (int i = 0; i < 4; i++) weights[4 * t + i] = bits_of_float(packed[i]);
        rescale(&sums[t * PIECE / 2], PIECE, &orders[t]);
    }
    Matrix own = matrix_at(walked(ADDED, n).address + (u32)piece * PIECE_BYTES, STEP, PIECE);
    multiply_down(sums, PIECE, weights, STRIPS, own, 0, 0);
}

/* With any other nesting of these loops, ptxas copies the sums in each step. */
INLINE void run_adder(const Params *p, Carried *carry, int piece) {
    float sums[STRIPS * PIECE / 2];
    Order orders[STRIPS];
    NO_UNROLL for (u32 n = 0, kind; (kind = take_orders(orders)) != ENDS;) {
        floats_clear(sums, STRIPS * PIECE / 2);
        NO_UNROLL while (kind == ADDS) {
            NO_UNROLL
            do {
                add_step(sums, orders, piece, n++);
                kind = take_orders(orders);
            } while (kind == ADDS);
            if (USUALLY((kind & KIND) == STORES)) break;
            UNROLL for (int t = 0; t < STRIPS; t++) {
                close_sums(&sums[t * PIECE / 2], PIECE, &orders[t], carry, carry + CARRY_STAGE + t * PIECE / 8);
            }
            kind = take_orders(orders);
        }
        UNROLL for (int t = 0; t < STRIPS; t++) {
            store_sums(&sums[t * PIECE / 2], piece * PIECE, PIECE, &orders[t], call_of(p));
        }
    }
}

KERNEL(regard_mma_wide, THREADS, 1, Params) {
    Carried carry[CARRY_PIECES(STRIPS * PIECE / 2, CARRY_STAGE)];
    Cursor cursor;
    if (!begin_work(&params, &cursor)) return;
    *own_mark() = -1;
    sync_cta();

    int warp = warp_uniform((int)(thread_index() / 32));
    if (warp < STRIPS)
        run_scorer(&params, cursor, carry, 16 * warp);
    else if (warp / 2 == FIRST_HELPER / 2)
        run_helper(&params, cursor, 16 * (warp % 2));
    else
        run_adder(&params, carry, warp % 2 + (warp >= 6 ? 2 : 0));
    end_work();
}
