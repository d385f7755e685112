/* The backward for sm_90 up to head dim 128, in one pass. It runs after ograd_dot_o, and items.h feeds it.
 *
 * Each of two consumer warpgroups holds dK and dV for 64 of an item's keys. The two never meet at a barrier, and each
 * skips the steps that cannot see its keys. A third computes dQ from both halves of dS in shared memory, and dq_chain.h
 * sums that over the key blocks. */
#include "hopper/dq_chain.h"
#include "hopper/key_math.h"
#include "score/staged_bias.h"

/* There are registers for K and V, and to compute dP beside S. */
#define KV_IN_REGISTERS (DIM_QK <= 64 && !(SCORES & SCORE_HAS_SLOPE) && !LOADS_FOR_EACH_SCORE)

/* There are no registers to load the deltas ahead of their use. */
#define LOADS_DELTAS_LATE (DIM_QK > 96 && SCORES)

enum { DS_STAGES = 2, DS_BYTES = MATRIX_BYTES(64, 64), DV = DIM_QK / 2, GRADIENTS = DV + DIM_V / 2 };

/* Indices of 2 are the halves of an item's keys. */
typedef struct {
    ItemMatrices matrices;
    char ds[2][DS_STAGES][DS_BYTES]; /* keys by queries */
    Boxes boxes;
    ItemControl control;
    ChainControl chain;
    Slot ds_slots[2][DS_STAGES];
} Shared;

STATIC_ASSERT(sizeof(Shared) <= BACKWARD_SHARED(DIM_QK, DIM_V), "the spec's size is too small");
STATIC_ASSERT(!STAGED_BIAS || BACKWARD_SHARED(DIM_QK, DIM_V) + BACKWARD_BIAS_BYTES <= HOPPER_SHARED_LIMIT,
              "too much shared memory");
STATIC_ASSERT(!STAGED_BIAS || !MASKED, "a staged bias is asked for a step ahead, which a mask does not tell");

INLINE u32 held_of(const Shared *shared, u32 n, int half, int is_keys) {
    return shared_address(shared->matrices.held[n % HELD_SETS][held_index(half, is_keys)]);
}

/* ---- dK and dV ---- */

/* Lives in registers: every function is inlined, and every index is a constant. */
typedef struct {
    float gradients[GRADIENTS]; /* dK, then dV from DV on */
    u32 k[DIM_QK / 4], v[DIM_V / 4];
    u32 items, sent; /* so far; the second counts dS */
    Ring stages;
    ScoreState scores;
    Range unmasked;
    int half, warp;
    WITH_MASK(u32 notes;) /* read so far */
    WITH_MASK(int left;)  /* of the item's steps, with the one that `scores` is at */
    Shared *shared;
} Consumer;

INLINE const Slot *ds_slot(const Shared *shared, int half, u32 n) { return &shared->ds_slots[half][n % DS_STAGES]; }

/* The held K or V, times `right` transposed. */
INLINE void start_product(const Consumer *c, float *out, int is_keys, u32 right) {
    const u32 *registers = is_keys ? c->k : c->v;
    wgmma_fence();
    start_scores(out, DIM_QK, held_of(c->shared, c->items, c->half, is_keys), KV_IN_REGISTERS ? registers : 0, right);
}

#if MASKED
/* The note of the step after the current one, whose stage must be full. It needs no wait and no release: see
 * run_loader. */
INLINE Step look_ahead(Consumer *c) {
    const Step *note = &c->shared->control.notes.steps[c->notes % NOTES];
    Step next = {note->row, note->head, {note->cells[c->half], 0}};
    if (--c->left == 0)
        next.cells[0] = CELL_HIDDEN;
    else
        c->notes++;
    return next;
}
#endif

INLINE u32 bias_buffer(const Consumer *c) {
    return shared_address(c->shared) + BACKWARD_SHARED(DIM_QK, DIM_V) +
           (u32)(4 * c->half + c->warp) * STAGED_BIAS_BYTES(64, 16);
}

/* Does nothing without STAGED_BIAS. After a pass's last step it asks for one that nobody takes. */
INLINE void request_step_bias(const Consumer *c, const BackwardParams *p, int is_next) {
    if (!STAGED_BIAS) return;
    ScoreState state = c->scores;
    if (is_next) advance(&state, p);
    ScoreHead head = step_head(&state);
    request_bias(bias_buffer(c), &p->call, &head, step_place(&state, 0, 64));
}

/* The hot loop. Any access to shared memory queues behind the products for a hundred clocks or more, so each comes well
 * before its use, or where the warp waits for a product anyway. */
INLINE void run_step(Consumer *c, const BackwardParams *p) {
    Shared *shared = c->shared;
    u32 q = shared_address(shared->matrices.q[c->stages.stage]),
        d_o = shared_address(shared->matrices.d_o[c->stages.stage]);
    u32 stats = shared_address(shared->control.stats[c->stages.stage]), probabilities[16], weights[16], ds[16];
    const Slot *slot = ds_slot(shared, c->half, c->sent);
    float s[32], dp[32], lse[16], deltas[16];

    /* S = K Q^T, and from it P */
    draw_dropout(&c->scores);
    ring_wait_full(&c->stages);
    u32 large = stats_are_large(stats);
    load_columns(lse, stats, 0, 64);
    start_product(c, s, 1, q);
    if (KV_IN_REGISTERS) start_product(c, dp, 0, d_o);
    if (STAGED_BIAS) take_bias(c->scores.bias, bias_buffer(c), step_place(&c->scores, 0, 64));
    prepare_features(&c->scores, lse, c->unmasked, (int)large);
    WGMMA_WAIT(KV_IN_REGISTERS);
    pin_floats(s, 32);
    weigh(probabilities, s, lse, &c->scores, c->unmasked, stats, (int)large);

    /* dP = V dO^T, dV += P dO, and dS = P (dP - delta) */
    if (!LOADS_DELTAS_LATE) load_columns(deltas, stats + STATS_DELTA_AT(64), 0, 64);
    if (!KV_IN_REGISTERS) {
        pack_weights(weights, probabilities, s);
        start_product(c, dp, 0, d_o);
    }
    start_key_gradient(&c->gradients[DV], 0, probabilities, d_o);
    WGMMA_WAIT(1);
    pin_floats(dp, 32);
    UNROLL for (int i = 0; i < 4; i++) {
        if (LOADS_DELTAS_LATE) load_columns(&deltas[4 * i], stats + STATS_DELTA_AT(64), 16 * i, 16);
        if (!KV_IN_REGISTERS) unpack_slice(s, &weights[4 * i], i);
        differentiate_slice(ds, s, dp, deltas, &c->scores, i);
    }

    /* dK += dS Q, and dS goes to the third warpgroup */
    (void)p;
    WITH_MASK(Step next = look_ahead(c);)
    start_key_gradient(c->gradients, 1, ds, q);
    await(empty_of(slot), c->sent / DS_STAGES - 1);
    u32 matrix = shared_address(shared->ds[c->half][c->sent++ % DS_STAGES]);
    UNROLL for (int i = 0; i < 4; i++) store_matrices(fragment_address(matrix, c->warp, i), &ds[4 * i]);
    hand_over(full_of(slot));
    send_key_sums(&c->scores);
    WITH_MASK(go_to_step(&c->scores, p, next);)
    request_step_bias(c, p, 1);
    WGMMA_WAIT(0);
    pin_words(probabilities, 16);
    pin_words(ds, 16);
    ring_release(&c->stages);
}

INLINE void skip_steps(Consumer *c, const BackwardParams *p, int count) {
    NO_UNROLL for (; count > 0; count--, advance(&c->scores, p)) skip_block(&c->stages);
}

INLINE void take_keys(Consumer *c) {
    UNROLL for (int is_keys = 0; is_keys < 2; is_keys++) {
        await(full_of(&c->shared->control.held_slots[c->items % HELD_SETS][held_index(c->half, is_keys)]),
              c->items / HELD_SETS);
    }
    if (KV_IN_REGISTERS) {
        fragments_load(c->k, DIM_QK, held_of(c->shared, c->items, c->half, 1), c->warp);
        fragments_load(c->v, DIM_V, held_of(c->shared, c->items, c->half, 0), c->warp);
    }
}

/* dK takes K's place once the last dS has been multiplied by it. */
INLINE void send_gradients(Consumer *c, const BackwardParams *p) {
    Shared *shared = c->shared;
    send_gradient(p, &shared->matrices, &shared->control, c->items, held_index(c->half, 0), 0, c->warp,
                  &c->gradients[DV], keep_scale(&p->call));
    await(empty_of(ds_slot(shared, c->half, c->sent - 1)), (c->sent - 1) / DS_STAGES);
    send_gradient(p, &shared->matrices, &shared->control, c->items, held_index(c->half, 1), 1, c->warp, c->gradients,
                  p->call.scale);
}

#if MASKED
/* Passes the steps whose cell of these keys is hidden. True if it has come to one that is not. */
INLINE int find_step(Consumer *c, const BackwardParams *p) {
    NO_UNROLL while (c->left > 0 && c->scores.cell == CELL_HIDDEN) {
        ring_wait_full(&c->stages);
        go_to_step(&c->scores, p, look_ahead(c));
        ring_release(&c->stages);
    }
    return c->left > 0;
}

INLINE void run_item(Consumer *c, const BackwardParams *p, const Item *item) {
    Carried carry[CARRY_PIECES(GRADIENTS, CARRY_STAGED)];
    c->unmasked = uniform_unmasked_rows(item->band, item->key + 64 * c->half);
    begin_item(&c->scores, item);
    floats_clear(c->gradients, GRADIENTS);
    u32 first = c->sent;
    c->left = warp_uniform(item->steps) + 1;
    if (c->left > 1) ring_wait_full(&c->stages);
    go_to_step(&c->scores, p, look_ahead(c));
    int has_step = find_step(c, p);
    take_keys(c);
    NO_UNROLL
    do {
        NO_UNROLL for (int room = RUN_TERMS / 64; has_step && room > 0; room--) {
            run_step(c, p);
            has_step = find_step(c, p);
        }
        end_steps(carry, c->gradients, GRADIENTS, c->sent - first, 64, !has_step);
    } while (has_step);
    pin_floats(c->gradients, GRADIENTS);
    send_gradients(c, p);
}
#else
INLINE int steps_after(const Consumer *c, const Item *item) {
    return warp_uniform(item->steps - item->active[c->half].end);
}

/* Returns the number of steps that see these keys. */
INLINE int start_pass(Consumer *c, const BackwardParams *p, const Item *item, int pass) {
    Range active = uniform_range(item->active[c->half]);
    begin_pass(&c->scores, item, pass);
    skip_steps(c, p, active.begin);
    if (STAGED_BIAS) COPY_WAIT(0);
    if (active.begin < active.end) request_step_bias(c, p, 0);
    take_keys(c);
    return active.end - active.begin;
}

/* The steps that follow the last one to see these keys are passed only once the gradients are on their way. */
INLINE void run_item(Consumer *c, const BackwardParams *p, const Item *item) {
    Carried carry[CARRY_PIECES(GRADIENTS, CARRY_STAGED)];
    c->unmasked = uniform_unmasked_rows(item->band, item->key + 64 * c->half);
    floats_clear(c->gradients, GRADIENTS);
    u32 first = c->sent;
    NO_UNROLL for (int pass = 0, left = 0;;) {
        if (left == 0) left = start_pass(c, p, item, pass++);
        int steps = steps_in_run(c->sent - first, left, 64);
        NO_UNROLL for (left -= steps; steps > 0; steps--, advance(&c->scores, p)) run_step(c, p);
        int is_last = left == 0 && pass == warp_uniform(item->passes);
        end_steps(carry, c->gradients, GRADIENTS, c->sent - first, 64, is_last);
        if (is_last) break;
        if (left == 0) skip_steps(c, p, steps_after(c, item));
    }
    pin_floats(c->gradients, GRADIENTS);
    send_gradients(c, p);
    skip_steps(c, p, steps_after(c, item));
}
#endif

INLINE void consume(const BackwardParams *p, Shared *shared, int warp) {
    Consumer consumer, *c = &consumer;
    c->shared = shared;
    c->half = warp / 4;
    c->warp = warp % 4;
    c->sent = 0;
    WITH_MASK(c->notes = 0;)
    c->stages = ring_make(shared->control.q_slots, STAGES);
    c->scores = score_state_make(&p->call, 16 * warp);
    for (c->items = 0;; c->items++) {
        const Item *item = await_item(&shared->control, c->items);
        if (warp_uniform(item->steps) < 0) break;
        run_item(c, p, item);
        hand_over(item_release_barrier(&shared->control, c->items));
    }
    if (STAGED_BIAS) COPY_WAIT(0);
}

/* ---- dQ ---- */

#if DIM_QK == 80
#define LAST_PANEL 16
#elif DIM_QK == 32 || DIM_QK == 96
#define LAST_PANEL 32
#elif DIM_QK == 48
#define LAST_PANEL 48
#else
#define LAST_PANEL 64
#endif

/* One panel of dQ (queries x dims) = or += dS^T (queries x one half's keys) K */
INLINE void start_query_gradient(float *dq, int add, u32 ds, u32 keys, int panel) {
    u32 a = operand_of(ds, 64), b = operand_of(keys + panel * DS_BYTES, 64);
    UNROLL for (int k = 0; k < 4; k++) {
        if (panel < DQ_PANELS - 1)
            WGMMA_SS(64, dq, add || k > 0, mn_major(a, k), MN_MAJOR, mn_major(b, k), MN_MAJOR);
        else
            WGMMA_SS(LAST_PANEL, dq, add || k > 0, mn_major(a, k), MN_MAJOR, mn_major(b, k), MN_MAJOR);
    }
}

/* `taken` counts each half's dS. */
INLINE void multiply_panel(float *dq, Shared *shared, const Chain *chain, const u32 *taken, const int *active,
                           int panel) {
    u32 ds[2], keys[2];
    UNROLL for (int half = 0; half < 2; half++) {
        ds[half] = shared_address(shared->ds[half][taken[half] % DS_STAGES]);
        keys[half] = held_of(shared, chain->items, half, 1);
    }
    if (active[0] && active[1]) {
        wgmma_fence();
        UNROLL for (int half = 0; half < 2; half++) start_query_gradient(dq, half, ds[half], keys[half], panel);
        wgmma_commit();
        WGMMA_WAIT(0);
    } else {
        wgmma_fence();
        start_query_gradient(dq, 0, active[0] ? ds[0] : ds[1], active[0] ? keys[0] : keys[1], panel);
        wgmma_commit();
        WGMMA_WAIT(0);
    }
    pin_floats(dq, panel_width(panel) / 2);
}

INLINE void run_query_pass(const BackwardParams *p, Shared *shared, Chain *chain, u32 *taken, const Item *item) {
#if MASKED
    NO_UNROLL for (int left = warp_uniform(item->steps); left > 0; left--, chain_advance(chain, p)) {
        chain->step = take_step(&shared->control.notes, chain->steps);
#else
    Range ranges[2] = {uniform_range(item->active[0]), uniform_range(item->active[1])};
    NO_UNROLL for (int i = 0; i < max_int(ranges[0].end, ranges[1].end); i++, chain_advance(chain, p)) {
#endif
        /* Wait for dS from the halves that see this step. */
        int active[2];
        UNROLL for (int half = 0; half < 2; half++) {
#if MASKED
            active[half] = warp_uniform(chain->step.cells[half] != CELL_HIDDEN);
#else
            active[half] = i >= ranges[half].begin && i < ranges[half].end;
#endif
            if (active[half]) await(full_of(ds_slot(shared, half, taken[half])), taken[half] / DS_STAGES);
        }
        fence_async_shared();

        /* dQ = dS^T K, a panel at a time. Each goes to the writers, and dS is free before the last has gone. */
        float first[32], dq[LAST_PANEL / 2];
        if (DQ_PANELS == 2) {
            multiply_panel(first, shared, chain, taken, active, 0);
            send_panel(p, shared->boxes, &shared->chain, chain, 0, first);
        }
        multiply_panel(dq, shared, chain, taken, active, DQ_PANELS - 1);
        UNROLL for (int half = 0; half < 2; half++) {
            if (active[half]) mbarrier_arrive_warp(empty_of(ds_slot(shared, half, taken[half]++)));
        }
        send_panel(p, shared->boxes, &shared->chain, chain, DQ_PANELS - 1, dq);
    }
}

INLINE void run_query_gradients(const BackwardParams *p, Shared *shared) {
    u32 taken[2] = {0, 0};
    Chain chain = {0};
    for (;; chain.items++) {
        const Item *item = await_item(&shared->control, chain.items);
        if (warp_uniform(item->steps) < 0) return;
        NO_UNROLL for (int pass = warp_uniform(item->passes); pass > 0; pass--) {
            chain_begin_pass(&chain, item);
            run_query_pass(p, shared, &chain, taken, item);
        }
        hand_over(item_release_barrier(&shared->control, chain.items));
    }
}

KERNEL(regard_hopper_backward, BACKWARD_THREADS(DIM_QK), 1, BackwardParams) {
    Shared *shared = (Shared *)shared_memory();
    int warp = warp_uniform((int)(thread_index() / 32));
    if (warp == 0 && elect_one()) {
        items_init(&shared->control, 12 + 2);
        chain_init(&shared->chain);
        UNROLL for (int half = 0; half < 2; half++) slots_init(shared->ds_slots[half], DS_STAGES, 4, 4);
        mbarrier_init_fence();
    }
    if (warp == 1 && elect_one()) items_prefetch_maps(&params);
    sync_cta();

    /* Where the shapes give the items, the first is drawn and its K and V are loaded while the stats are made. */
    if (MASKED || params.list.entries) wait_for_previous_kernel();
    if (params.splits > 1) let_next_kernel_start();

    /* ptxas lays the last branch out first, where the launch has begun to fetch. */
    if (warp >= 8) {
        REGISTERS_GROW_TO(208);
        consume(&params, shared, warp - 8);
        return;
    }
    if (warp >= 4) {
        REGISTERS_SHRINK_TO(64);
        run_query_gradients(&params, shared);
        return;
    }
    REGISTERS_SHRINK_TO(32);
    if (!elect_one()) return;
    if (warp >= 2)
        run_dq_writer(&params, shared->boxes, &shared->chain, &shared->control, (u32)warp - 2);
    else if (warp == 1)
        run_kv_mover(&params, &shared->matrices, &shared->control);
    else
        run_loader(&params, &shared->matrices, &shared->control);
}
