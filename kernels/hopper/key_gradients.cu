/* dK and dV for sm_90 above head dim 128. It runs after ograd_dot_o, and items.h feeds it.
 *
 * A warpgroup has the registers for only one of the two. So the first computes S, P and dV, and hands P's weights
 * through shared memory to the second, which computes dP, dS and dK. query_gradients.cu does dQ. */
#include "hopper/key_math.h"

#define KV_IN_REGISTERS (DIM_QK <= 192) /* there are registers for K and V */

STATIC_ASSERT(!(SCORES & SCORE_DROPOUT) || SENDS_DROPOUT_IN_SIGN, "the second warpgroup does not draw dropout's bits");

enum { WEIGHT_STAGES = 2 };

typedef struct {
    ItemMatrices matrices;
    char weights[WEIGHT_STAGES][MATRIX_BYTES(64, 64)]; /* packed, in the order of the registers */
    ItemControl control;
    Slot weight_slots[WEIGHT_STAGES];
} Shared;

STATIC_ASSERT(sizeof(Shared) <= BACKWARD_SHARED(DIM_QK, DIM_V), "the spec's size is too small");

/* Lives in registers: every function is inlined, and every index is a constant. */
typedef struct {
    float sum[DIM_QK / 2]; /* dV or dK */
    u32 held[DIM_QK / 4];  /* K or V */
    u32 held_matrix;
    Ring q, d_o, weights;
    ScoreState scores;
    Range unmasked;
    Shared *shared;
} Consumer;

INLINE u32 queries_of(const Consumer *c) { return shared_address(c->shared->matrices.q[c->q.stage]); }
INLINE u32 d_o_of(const Consumer *c) { return shared_address(c->shared->matrices.d_o[c->d_o.stage]); }
INLINE u32 stats_of(const Consumer *c) { return shared_address(c->shared->control.stats[c->q.stage]); }

INLINE u32 weights_address(const Consumer *c, int slice) {
    return shared_address(c->shared->weights[c->weights.stage]) + 2048 * slice + thread_index() % 128 * 16;
}

INLINE void release_after_reading(Ring *ring) {
    hand_over(ring_empty(ring));
    ring_advance(ring);
}

/* The first warpgroup's hot loop. */
INLINE void value_step(Consumer *c) {
    float s[32], lse[16];
    u32 p[16], weights[16];

    /* S = K Q^T, and from it P */
    draw_dropout(&c->scores);
    ring_wait_full(&c->q);
    u32 large = stats_are_large(stats_of(c));
    load_columns(lse, stats_of(c), 0, 64);
    wgmma_fence();
    start_scores(s, DIM_QK, c->held_matrix, KV_IN_REGISTERS ? c->held : 0, queries_of(c));
    prepare_features(&c->scores, lse, c->unmasked, warp_any((int)large));
    WGMMA_WAIT(0);
    pin_floats(s, 32);
    weigh(p, s, lse, &c->scores, c->unmasked, stats_of(c), warp_any((int)large));
    release_after_reading(&c->q);

    /* The weights go to the second warpgroup */
    pack_weights(weights, p, s);
    ring_wait_empty(&c->weights);
    UNROLL for (int i = 0; i < 4; i++) {
        float four[4];
        UNROLL for (int j = 0; j < 4; j++) four[j] = float_of_bits(weights[4 * i + j]);
        shared_store_floats(weights_address(c, i), four);
    }
    hand_over(ring_full(&c->weights));
    ring_advance(&c->weights);

    /* dV += P dO */
    ring_wait_full(&c->d_o);
    start_key_gradient(c->sum, 0, p, d_o_of(c));
    WGMMA_WAIT(0);
    pin_words(p, 16);
    ring_release(&c->d_o);
}

/* The second warpgroup's. */
INLINE void key_step(Consumer *c) {
    float dp[32], deltas[16], weights[32];
    u32 ds[16];

    /* dP = V dO^T */
    ring_wait_full(&c->d_o);
    wgmma_fence();
    start_scores(dp, DIM_V, c->held_matrix, KV_IN_REGISTERS ? c->held : 0, d_o_of(c));
    ring_wait_full(&c->q);
    load_columns(deltas, stats_of(c) + STATS_DELTA_AT(64), 0, 64);
    WGMMA_WAIT(0);
    pin_floats(dp, 32);
    ring_release(&c->d_o);

    /* dS = P (dP - delta) */
    ring_wait_full(&c->weights);
    UNROLL for (int i = 0; i < 4; i++) {
        float four[4];
        shared_load_floats(four, weights_address(c, i));
        u32 packed[4] = {bits_of_float(four[0]), bits_of_float(four[1]), bits_of_float(four[2]),
                         bits_of_float(four[3])};
        unpack_slice(weights, packed, i);
        differentiate_slice(ds, weights, dp, deltas, &c->scores, i);
    }

    /* dK += dS Q */
    start_key_gradient(c->sum, 1, ds, queries_of(c));
    release_after_reading(&c->weights);
    WGMMA_WAIT(0);
    pin_words(ds, 16);
    ring_release(&c->q);
}

/* `is_keys` is a constant: this warpgroup holds V and makes dK, or else holds K and makes dV. */
INLINE void consume(const BackwardParams *p, Shared *shared, Carried *carry, int is_keys, int warp) {
    Consumer consumer, *c = &consumer;
    ItemControl *control = &shared->control;
    int index = held_index(0, !is_keys), dim = is_keys ? DIM_QK : DIM_V;
    c->shared = shared;
    c->held_matrix = shared_address(shared->matrices.held[0][index]);
    c->q = ring_make(control->q_slots, STAGES);
    c->d_o = ring_make(control->d_o_slots, STAGES);
    c->weights = ring_make(shared->weight_slots, WEIGHT_STAGES);
    c->scores = score_state_make(&p->call, 16 * warp);
    WITH_MASK(u32 taken = 0;)

    for (u32 n = 0;; n++) {
        const Item *item = await_item(control, n);
        if (warp_uniform(item->steps) < 0) return;
        c->unmasked = uniform_unmasked_rows(item->band, item->key);
        floats_clear(c->sum, dim / 2);
        await(full_of(&control->held_slots[0][index]), n);
        if (KV_IN_REGISTERS) fragments_load(c->held, is_keys ? DIM_V : DIM_QK, c->held_matrix, warp);

        u32 done = 0;
        NO_UNROLL for (int pass = 0, left = 0, is_last = 0; !is_last;) {
            if (left == 0) {
                begin_pass(&c->scores, item, pass++);
                left = warp_uniform(item->steps);
            }
            int steps = steps_in_run(done, left, 64);
            done += (u32)steps;
            NO_UNROLL for (left -= steps; steps > 0; steps--, advance(&c->scores, p)) {
                WITH_MASK(if (!is_keys) go_to_step(&c->scores, p, take_step(&control->notes, taken++));)
                if (is_keys)
                    key_step(c);
                else
                    value_step(c);
            }
            is_last = left == 0 && pass == warp_uniform(item->passes);
            end_steps(carry, c->sum, dim / 2, done, 64, is_last);
        }
        pin_floats(c->sum, dim / 2);
        send_gradient(p, &shared->matrices, control, n, index, is_keys, warp, c->sum,
                      is_keys ? p->call.scale : keep_scale(&p->call));
        mbarrier_arrive_warp(item_release_barrier(control, n));
    }
}

KERNEL(regard_hopper_key_gradients, BACKWARD_THREADS(DIM_QK), 1, BackwardParams) {
    Shared *shared = (Shared *)shared_memory();
    int warp = warp_uniform((int)(thread_index() / 32));
    if (warp == 0 && elect_one()) {
        items_init(&shared->control, 8);
        slots_init(shared->weight_slots, WEIGHT_STAGES, 4, 4);
        mbarrier_init_fence();
    }
    if (warp == 1 && elect_one()) items_prefetch_maps(&params);
    sync_cta();
    wait_for_previous_kernel();
    let_next_kernel_start(); /* query_gradients needs only what came before this kernel */

    if (warp < 4) {
        REGISTERS_SHRINK_TO(40);
        if (!elect_one()) return;
        if (warp == 0) run_loader(&params, &shared->matrices, &shared->control);
        if (warp == 1) run_kv_mover(&params, &shared->matrices, &shared->control);
    } else {
        REGISTERS_GROW_TO(232);
        Carried carry[CARRY_PIECES(DIM_QK / 2, CARRY_STAGED)];
        if (warp < 8)
            consume(&params, shared, carry, 0, warp - 4);
        else
            consume(&params, shared, carry, 1, warp - 8);
    }
}
