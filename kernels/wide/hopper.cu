/* The wide kernel on wgmma. spec.h says what it makes. A piece is 128 columns of a step's 64 tokens.
 *
 *     warpgroup 0   the scorers make S, dP and the weights, and hold the result's first piece
 *     warpgroup 1   the adders hold its other three
 *     warpgroup 2   two warps fill the near ring, which the scorers empty, and two the far ring, which the adders do
 *
 * The adders get a step's weights only when the next S is nearly done. So their products keep the tensor cores busy
 * while the scorers make the next weights:
 *
 *     scorers   S 1 ......  weights 1   add 1   S 2 ......  weights 2   add 2
 *     adders                add 0 ....                      add 1 ....
 *
 * A stage of either ring is one piece, and the pieces come in the order of their use. A latent stays until it has been
 * added: the far ring's stage is then the adders' three pieces, and the near ring's all other columns.
 *
 * A CTA's 64 rows get only 64 operations out of each byte from L2. So with PAIRED two CTAs take the same steps, and
 * each loads one panel of every piece into both. A stage is then free when both have released it. */
#include "hopper/matrix.h"
#include "io/ring.h"
#include "wide/strip.h"
#if CACHED
#include "wide/pages.h"
#else
#include "work/counter.h"
#endif

enum {
    FAR_PIECES = DIM_V / PIECE - 1,
    S_PIECES =
        LATENT ? DIM_V / PIECE : (DIM_QK + PIECE - 1) / PIECE, /* a latent's last columns go with its last piece */
    SCORED_PIECES = S_PIECES + HAS_DP * DIM_V / PIECE,

    /* In panels. With dP the near ring is short of room, and the adders can wait for their last piece. */
    OWNED_PANELS = PANELS(DIM_QK) - 2 * HELD + HAS_DP * PANELS(DIM_V),
    FAR_PANELS = LATENT ? 2 * FAR_PIECES : 2,
    NEAR_PANELS = LATENT ? PANELS(DIM_QK) - FAR_PANELS : 2,
    FAR_STAGES = HAS_DP ? 2 : 3,
    NEAR_STAGES = (WIDE_HOPPER_PANELS - OWNED_PANELS - FAR_STAGES * FAR_PANELS) / NEAR_PANELS,

    FAR_OFFSET = MATRICES_OFFSET + OWNED_PANELS * PANEL_BYTES,
    NEAR_OFFSET = FAR_OFFSET + FAR_STAGES * FAR_PANELS * PANEL_BYTES,

    ITEMS = 2,
    LOADERS = CACHED ? 64 : 1, /* threads of each ring */
    SCORERS_MEET = OTHER_BARRIERS
};

STATIC_ASSERT(NEAR_STAGES >= (LATENT ? 2 : CACHED ? S_PIECES + 1 : 3), "too much shared memory");
STATIC_ASSERT(!KV_DTYPE && !(CACHED && MASKED), "its loaders neither widen a cache nor walk its mask");

/* The near ring's first loader finds each item, once it has asked for the last one's steps. */
typedef struct {
    Item item;
    int exists;
    int mark; /* see go_to_step */
} Posted;

typedef struct {
    Slot item_slots[ITEMS], near_slots[NEAR_STAGES], far_slots[FAR_STAGES];
    Posted posted[ITEMS];
    Cursor cursor;
    u64 mail; /* an mbarrier, for what the pair's other CTA sends */
    u32 letter;
} Control;

STATIC_ASSERT(RINGS_OFFSET + sizeof(Control) <= WIDE_CONTROL_BYTES, "the spec's size is too small");

INLINE Control *control(void) { return (Control *)((char *)shared_memory() + RINGS_OFFSET); }

/* ---- Rings ---- */

INLINE Ring near_ring(void) { return ring_make(control()->near_slots, NEAR_STAGES); }
INLINE Ring far_ring(void) { return ring_make(control()->far_slots, FAR_STAGES); }
INLINE u32 near_stage(const Ring *ring) { return shared_at(NEAR_OFFSET + ring->stage * NEAR_PANELS * PANEL_BYTES); }
INLINE u32 far_stage(const Ring *ring) { return shared_at(FAR_OFFSET + ring->stage * FAR_PANELS * PANEL_BYTES); }

/* For a wgmma. What cp.async has written needs the fence. */
INLINE void await_stage(const Ring *ring) {
    ring_wait_full(ring);
    if (CACHED) fence_async_shared();
}

/* By a whole warp, whose products are done with the stage. */
INLINE void release_stage(u32 empty) {
    if (PAIRED)
        mbarrier_arrive_at_both(empty);
    else
        mbarrier_arrive_warp(empty);
}

/* Of a matrix of 64 rows. */
INLINE u32 operand_at(u32 matrix) { return operand_of(address_within_cta(matrix), 64); }
INLINE u32 fresh_operand_at(u32 offset) { return fresh_operand(address_within_cta(shared_at(offset)), 64); }

/* ---- Items. `n` counts a CTA's. ---- */

#if CACHED
INLINE int find_item(const Params *p, Item *item, u32 n) {
    const Item none = {0};
    *item = n > 0 ? control()->posted[(n - 1) % ITEMS].item : none;
    return next_item(p, &control()->cursor, item);
}
#else
INLINE u32 await_letter(u32 n) {
    mbarrier_wait_for_word(shared_address(&control()->mail), (n - 1) % 2);
    return shared_load_word(shared_address(&control()->letter));
}

INLINE void send_letter(u32 word) {
    send_to_peer(shared_address(&control()->letter), word, shared_address(&control()->mail));
}

/* The ticket of a later item. A pair's leader draws it, when the other has asked and so has read the last one. */
INLINE u32 draw_ticket(const Params *p, u32 n) {
    if (PAIRED && pair_rank()) {
        send_letter(0);
        return await_letter(n);
    }
    if (n == 1 && cta_index() > 0) open_counter(p->counter);
    u32 ticket = (cta_count() >> PAIRED) + draw_from(p->counter, work_tickets(&p->list));
    if (PAIRED) await_letter(n);
    if (PAIRED) send_letter(ticket);
    return ticket;
}

INLINE int find_item(const Params *p, Item *item, u32 n) {
    Cursor ticket = n > 0 ? draw_ticket(p, n) : control()->cursor;
    return next_item(p, &ticket, item);
}
#endif

/* It works in shared memory, since a loader has few registers. */
INLINE void post_item(const Params *p, u32 n) {
    Posted *posted = &control()->posted[n % ITEMS];
    await(empty_of(&control()->item_slots[n % ITEMS]), n / ITEMS - 1);
    posted->exists = find_item(p, &posted->item, n);
    posted->mark = -1;
    mbarrier_arrive(full_of(&control()->item_slots[n % ITEMS]));
}

INLINE Posted *await_item(u32 n) {
    await(full_of(&control()->item_slots[n % ITEMS]), n / ITEMS);
    return &control()->posted[n % ITEMS];
}

INLINE u32 item_release_barrier(u32 n) { return empty_of(&control()->item_slots[n % ITEMS]); }

/* ---- Loaders ---- */

typedef struct {
    Ring ring;
    u32 stages, stage_bytes;
    const Item *item;
#if CACHED
    Source source;
#else
    Step step;
#endif
} Loader;

INLINE u32 stage_of(const Loader *l, const Ring *ring) { return l->stages + ring->stage * l->stage_bytes; }

#if CACHED
/* Piece i goes to to[i], if bit i of the constant `wanted` is set. The pieces share the ring's next stage, or else each
 * has its own. It waits for them all, so that DRAM is asked for whole rows. */
INLINE void fill_stages(Loader *l, const Params *p, int which, const u32 *to, u32 wanted) {
    Ring ring = l->ring;
    u32 barriers[MOST_PIECES];
    UNROLL for (int i = 0; i < MOST_PIECES; i++) {
        barriers[i] = ring_full(&ring);
        if (!LATENT && wanted >> i & 1 && wanted >> i > 1) ring_advance(&ring);
    }
    int in_boxes = has_boxes(&l->source, p);
    ring_wait_empty(&ring);
    if (in_boxes)
        load_boxes(to, barriers, wanted, &l->source, p, l->item, which);
    else
        copy_pieces(to, wanted, own_row_of(&l->source, p, l->item, which), &l->source, p, which);
    UNROLL for (int i = 0; i < (LATENT ? 1 : MOST_PIECES); i++) {
        if (!LATENT && !(wanted >> i & 1)) continue;
        mbarrier_arrive_after_copies(ring_full(&l->ring));
        ring_advance(&l->ring);
    }
}
#endif

#if CACHED && !LATENT
/* The pieces [first, end) of a matrix. */
INLINE void load_pieces(Loader *l, const Params *p, int which, int first, int end) {
    Ring ring = l->ring;
    u32 to[MOST_PIECES] = {0};
    UNROLL for (int i = first; i < end; i++, ring_advance(&ring)) to[i] = stage_of(l, &ring);
    fill_stages(l, p, which, to, (1u << end) - (1u << first));
}
#elif !CACHED
INLINE void load_pieces(Loader *l, const Params *p, int which, int first, int end) {
    const Call *call = call_of(p);
    Origin origin = origin_of(view_of_side(call, !OWNS_KEYS, which), l->item->work.sequence, walked_span(l->item),
                              walked_head(call, l->step));
    NO_UNROLL for (int i = first; i < end; i++) {
        ring_wait_empty(&l->ring);
        mbarrier_arrive_expect(ring_full(&l->ring), PIECE_BYTES);
        UNROLL for (u32 each = 0; each < (PAIRED ? 1 : 2); each++) {
            u32 half = PAIRED ? pair_rank() : each, to = stage_of(l, &l->ring) + half * PANEL_BYTES;
            int at[5] = {i * PIECE + 64 * (int)half, origin.head, origin.row + l->step.token, origin.low, origin.high};
            if (PAIRED)
                tma_load_to_both(to, &p->walked[which], at, ring_full(&l->ring));
            else
                tma_load(to, &p->walked[which], at, ring_full(&l->ring), evict_normal());
        }
        ring_advance(&l->ring);
    }
}
#endif

#if LATENT
INLINE void load_step(Loader *l, const Params *p, int is_near) {
    const u32 far_pieces = ((1u << FAR_PIECES) - 1) << 1, at = stage_of(l, &l->ring);
    const u32 to[MOST_PIECES] = {at, at, at + PIECE_BYTES, at + 2 * PIECE_BYTES, at + PIECE_BYTES};
    fill_stages(l, p, FOR_S, to, is_near ? ~far_pieces : far_pieces);
}
#else
INLINE void load_step(Loader *l, const Params *p, int is_near) {
    if (is_near) load_pieces(l, p, FOR_S, 0, S_PIECES);
    if (is_near && HAS_DP) load_pieces(l, p, FOR_DP, 0, DIM_V / PIECE);
    load_pieces(l, p, ADDED, is_near ? 0 : 1, is_near ? 1 : 1 + FAR_PIECES);
}
#endif

/* `is_near` is a constant. */
INLINE void run_loader(const Params *p, int is_near, int kept_blocks) {
    (void)kept_blocks;
    Loader loader = {is_near ? near_ring() : far_ring(), shared_at(is_near ? NEAR_OFFSET : FAR_OFFSET),
                     (u32)(is_near ? NEAR_PANELS : FAR_PANELS) * PANEL_BYTES};
    Loader *l = &loader;
#if CACHED
    l->source.kept_blocks = kept_blocks;
#endif
    NO_UNROLL for (u32 n = 0;; n++) {
        if (is_near && (!CACHED || thread_index_anew() % LOADERS == 0)) post_item(p, n);
        if (CACHED) sync_warp();
        Posted *posted = await_item(n);
        if (!posted->exists) break;
        l->item = &posted->item;
        Step step = first_step(p, l->item);
#if CACHED
        ask_for_page(&l->source, p, l->item, step);
#endif
        NO_UNROLL while (step.token >= 0) {
#if CACHED
            go_to_step(&l->source, p, l->item, step, step_after(p, l->item, step), &posted->mark);
#else
            l->step = step;
#endif
            load_step(l, p, is_near);
            step = step_after(p, l->item, step);
        }
        mbarrier_arrive(item_release_barrier(n));
    }
    copy_commit();
    COPY_WAIT(0);
}

/* ---- Scorers ---- */

/* Lives in registers: every function is inlined, and every index is a constant. */
typedef struct {
    u32 held[HELD * PIECE / 4 + 1];
    float sums[PIECE / 2];
    u32 weights[EACH / 2];
    Order order;
    int owes;   /* the adders lack the last step's weights and order, and its own piece is being added */
    u32 in_use; /* the barrier that releases the stage of the last product */
    Strip strip;
    Ring near, far;
} Scorer;

/* The strip's part of the owned matrices that is not held. */
INLINE void load_owned(const Params *p, const Item *item, int first) {
    UNROLL for (int which = FOR_S; which <= (HAS_DP ? FOR_DP : FOR_S); which++) {
        int begin = which == FOR_S ? HELD * PIECE : 0, panel = which == FOR_S ? 0 : PANELS(DIM_QK) - 2 * HELD;
        NO_UNROLL for (int r = 0; r < 2; r++) {
            int row = row_in_strip(first, r), own = (int)(thread_index_anew() % 4);
            const char *from = owned_row(p, item, which, row);
            int dim = from ? dim_of(call_of(p), which) : 0;
            UNROLL for (int i = 0; i < (width_of(which) - begin) / 8; i += 4) {
                int column = begin + 8 * (i + own);
                u32 to = (u32)((panel + i / 8) * PANEL_BYTES + row * ROW_BYTES + ((i % 8 + own) ^ row % 8) * 16);
                copy_async(shared_at(MATRICES_OFFSET + to), dim ? from + 2L * column : call_of(p)->q.data,
                           column < dim);
            }
        }
    }
    copy_commit();
}

/* out += so many panels of an owned matrix, from `panel` on, times the transpose of those at `walked`. */
INLINE void start_scores(float *out, Scorer *c, int which, int panel, int panels, u32 walked) {
    int is_held = which == FOR_S && panel < 2 * HELD, owned = panel - 2 * HELD + (which == FOR_S ? 0 : PANELS(DIM_QK));
    u32 b = operand_at(walked);
    u32 a = is_held ? 0 : fresh_operand_at(MATRICES_OFFSET + (u32)owned * PANEL_BYTES);
    UNROLL for (int k = 0; k < 4 * panels; k++) {
        if (is_held) {
            WGMMA_RS(64, out, panel + k > 0, &c->held[16 * panel + 4 * k], k_major(b, STEP, k), K_MAJOR);
        } else {
            WGMMA_SS(64, out, panel + k > 0, k_major(a, ROWS, k), K_MAJOR, k_major(b, STEP, k), K_MAJOR);
        }
    }
}

/* Starts the i-th piece of S and then of dP, and releases the stage of the product before it. */
INLINE void score_piece(float *s, float *dp, Scorer *c, int i) {
    int which = i < S_PIECES ? FOR_S : FOR_DP, panel = 2 * (i % S_PIECES), is_far = LATENT && i > 0;
    if (LATENT && i == 0) ring_wait_full(&c->far);
    if (!is_far) await_stage(&c->near);
    if (panel == 0) wgmma_fence();
    start_scores(which == FOR_S ? s : dp, c, which, panel, min_int(PANELS(width_of(which)) - panel, 2),
                 is_far ? far_stage(&c->far) + (u32)(i - 1) * PIECE_BYTES : near_stage(&c->near));
    if (LATENT && i == S_PIECES - 1 && DIM_QK > DIM_V)
        start_scores(s, c, FOR_S, PANELS(DIM_V), PANELS(DIM_QK - DIM_V), near_stage(&c->near) + PIECE_BYTES);
    wgmma_commit();
    WGMMA_WAIT(1);
    if (i == 0 ? c->owes : !LATENT) release_stage(c->in_use);
    if (LATENT) return;
    c->in_use = ring_empty(&c->near);
    ring_advance(&c->near);
}

/* Once the scorers' own piece has been added. */
INLINE void hand_over_weights(Scorer *c) {
    pin_words(c->weights, EACH / 2);
    await_adders();
    UNROLL for (int i = 0; i < STEP / 16; i++) {
        store_matrices(fragment_address(shared_at(WEIGHTS_OFFSET), c->strip.first / 16, i), &c->weights[4 * i]);
    }
    give_order(&c->order, c->strip.first);
}

/* The first piece of the result += the last step's weights times that piece of its matrix. */
INLINE void start_own_piece(Scorer *c) {
    if (!LATENT) await_stage(&c->near);
    u32 b = operand_at(near_stage(&c->near));
    pin_words(c->weights, EACH / 2);
    wgmma_fence();
    UNROLL for (int k = 0; k < STEP / 16; k++) WGMMA_RS(128, c->sums, 1, &c->weights[4 * k], mn_major(b, k), MN_MAJOR);
    wgmma_commit();
    c->in_use = ring_empty(&c->near);
    ring_advance(&c->near);
}

/* The hot loop. Returns the next step. */
INLINE Step score_step(Scorer *c, const Params *p, const Item *item, Step step) {
    float s[EACH], dp[EACH];

    /* Add the step before */
    if (c->owes) start_own_piece(c);

    /* S, and with HAS_DP dP, a piece at a time. Behind the last piece the adders start on the step before. */
    ask_for_step(&c->strip, p, item, step);
    UNROLL for (int i = 0; i < SCORED_PIECES; i++) score_piece(s, dp, c, i);
    if (c->owes) hand_over_weights(c);
    Sight sight = look_at(p, item, step, c->strip.first);
    Step next = step_after(p, item, step);
    next.token = warp_uniform(next.token);
    WGMMA_WAIT(0);
    pin_floats(s, EACH);
    if (HAS_DP) pin_floats(dp, EACH);
    if (LATENT)
        ring_advance(&c->far);
    else
        release_stage(c->in_use);

    /* The weights */
    c->order = make_weights(c->weights, s, dp, &c->strip, p, item, step, sight);
    rescale(c->sums, PIECE, &c->order);
    c->owes = 1;
    return next;
}

/* Where no step follows at once. */
INLINE void finish_step(Scorer *c) {
    start_own_piece(c);
    WGMMA_WAIT(0);
    release_stage(c->in_use);
    hand_over_weights(c);
}

INLINE void score_item(Scorer *c, const Params *p, Posted *posted, Carried *carry) {
    const Item *item = &posted->item;
    load_owned(p, item, c->strip.first);
    hold_rows(c->held, HELD * PIECE, p, item, FOR_S, c->strip.first);
    begin_strip(&c->strip, c->held, p, item);
    Step step = first_step(p, item);
    step.token = warp_uniform(step.token);
    COPY_WAIT(0);
    fence_async_shared();
    barrier_sync(SCORERS_MEET, 128);
    pin_words(c->held, HELD * PIECE / 4);

    u32 steps = 0;
    floats_clear(c->sums, PIECE / 2);
    settle(c->sums, PIECE);
    NO_UNROLL for (int is_first = 1; step.token >= 0; is_first = 0) {
        u32 run = run_of(item, step, steps);
        c->owes = 0;
        NO_UNROLL
        do {
            step = score_step(c, p, item, step);
        } while (step.token >= 0 && warp_uniform(run_of(item, step, ++steps) == run));
        finish_step(c);
        if (USUALLY(is_first && step.token < 0)) break;
        Order order = close_run(&c->strip, carry, is_first, step.token < 0);
        pass_order(&order, c->strip.first);
        close_sums(c->sums, PIECE, &order, carry + STRIP_CARRY, carry + STRIP_CARRY + CARRY_STAGE);
    }
    Order order = end_strip(&c->strip, p, item, &posted->mark);
    pass_order(&order, c->strip.first);
    store_sums(c->sums, 0, PIECE, &order, call_of(p));
}

INLINE void run_scorer(const Params *p, Carried *carry, int warp) {
    Scorer scorer, *c = &scorer;
    c->strip.first = 16 * warp;
    c->strip.dropout = call_dropout(call_of(p));
    c->near = near_ring();
    c->far = far_ring();
    c->in_use = 0;
    NO_UNROLL for (u32 n = 0;; n++) {
        Posted *posted = await_item(n);
        if (!warp_uniform(posted->exists)) break;
        score_item(c, p, posted, carry);
        hand_over(item_release_barrier(n));
        sync_warp();
    }
    dismiss_adders(c->strip.first);
}

/* ---- Adders ---- */

/* The hot loop: the other pieces of the result += weights times those of the step's matrix. */
INLINE void add_step(float *sums, Ring *far) {
    u32 a = fresh_operand_at(WEIGHTS_OFFSET), in_use = 0;
    fence_async_shared();
    wgmma_fence();
    UNROLL for (int i = 0; i < FAR_PIECES; i++) {
        if (!LATENT) await_stage(far);
        u32 b = operand_at(far_stage(far) + (u32)(LATENT * i) * PIECE_BYTES);
        UNROLL for (int k = 0; k < STEP / 16; k++) {
            WGMMA_SS(128, &sums[i * PIECE / 2], 1, k_major(a, ROWS, k), K_MAJOR, mn_major(b, k), MN_MAJOR);
        }
        wgmma_commit();
        if (!LATENT && i > 0) {
            WGMMA_WAIT(1);
            release_stage(in_use);
        }
        in_use = ring_empty(far);
        if (!LATENT || i == FAR_PIECES - 1) ring_advance(far);
    }
    WGMMA_WAIT(0);
    release_stage(in_use);
    sync_warp();
}

INLINE void run_adder(const Params *p, Carried *carry, int warp) {
    enum { COLUMNS = FAR_PIECES * PIECE };
    float sums[COLUMNS / 2];
    Ring far = far_ring();
    NO_UNROLL for (;;) {
        Order order;
        floats_clear(sums, COLUMNS / 2);
        NO_UNROLL for (;;) {
            await_order();
            order = read_order(16 * warp);
            if (order.kind == ADDS) {
                rescale(sums, COLUMNS, &order);
                add_step(sums, &far);
            } else if ((order.kind & KIND) == CLOSES_RUN) {
                close_sums(sums, COLUMNS, &order, carry, carry + CARRY_STAGE);
            } else {
                break;
            }
        }
        if (order.kind == ENDS) return;
        store_sums(sums, PIECE, COLUMNS, &order, call_of(p));
    }
}

KERNEL(regard_hopper_wide, THREADS, 1, Params) {
    Carried carry[CARRY_PIECES(FAR_PIECES * PIECE / 2, CARRY_STAGE)];
    Cursor cursor;
    int warp = warp_uniform((int)(thread_index() / 32));
    if (warp == 0 && elect_one()) {
        slots_init(control()->item_slots, ITEMS, 1, 4 + 2 * LOADERS);
        slots_init(control()->near_slots, NEAR_STAGES, LOADERS, 4 << PAIRED);
        slots_init(control()->far_slots, FAR_STAGES, LOADERS, 4 << PAIRED);
        mbarrier_init(shared_address(&control()->mail), 1);
        mbarrier_init_fence();
    }
#if !CACHED
    if (warp == 1 && thread_index() % 32 < 2) tma_prefetch_map(&params.walked[thread_index() % 2]);
#endif
    sync_warp();
    if (!begin_work(&params, &cursor)) return;
    if (thread_index() == 0) control()->cursor = cursor;
#if !CACHED
    if (cta_index() == 0 && thread_index() == 32 && work_tickets(&params.list) > 0) open_counter(params.counter);
#endif
    sync_warp();
    if (PAIRED)
        sync_pair();
    else
        sync_cta();

    if (warp >= 8) {
        int kept_blocks = kept_blocks_at(&params, &cursor), loads = CACHED || (warp % 2 == 0 && elect_one());
        REGISTERS_SHRINK_TO(40);
        if (loads && warp < 10) run_loader(&params, 1, kept_blocks);
        if (loads && warp >= 10) run_loader(&params, 0, kept_blocks);
        sync_warp();
    } else if (warp < 4) {
        REGISTERS_GROW_TO(240);
        run_scorer(&params, carry, warp);
        end_work();
    } else {
        REGISTERS_GROW_TO(224);
        run_adder(&params, carry, warp - 4);
    }
    if (PAIRED) sync_pair(); /* the other CTA may still arrive at this one's mbarriers */
}
