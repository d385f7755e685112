/* What the two passes over short sequences share: a CTA's items, their buffers, and their logits.
 *
 * A CTA keeps to one head where it can. A bias that the batch shares is then read once, and stays in registers. */
#ifndef SHORT_ITEMS_H
#define SHORT_ITEMS_H

#include "mma/matrix.h"
#include "score/hook.h"
#include "short/spec.h"

STATIC_ASSERT(TOKENS == 16 || TOKENS == 32 || TOKENS == 64, "a row's scores must fit in registers");
STATIC_ASSERT(DIM % 32 == 0 && DIM <= 128, "unsupported head dim");
STATIC_ASSERT(STAGES == 1 || STAGES == 2, "there are one or two stages");
STATIC_ASSERT(!(SCORES & ~(SCORE_BIAS | SCORE_DROPOUT)), "only a bias is held from one item to the next");

enum { THREADS = SHORT_THREADS(TOKENS), SCORES_EACH = TOKENS / 2 };
enum { INPUT_Q, INPUT_K, INPUT_V, INPUT_O, INPUT_D_O };

/* ---- Items ---- */

typedef struct {
    int sequence, head;
} Item;

INLINE Item first_item(const ShortParams *p) {
    u32 heads = (u32)p->call.heads_q;
    Item of_head = {(int)(cta_index() / heads), (int)(cta_index() % heads)}, of_sequence = {(int)cta_index(), 0};
    return p->parts.teams ? of_head : of_sequence;
}

INLINE Item item_after(const ShortParams *p, Item item) {
    Item next = {item.sequence + p->parts.teams, item.head + !p->parts.teams};
    return next;
}

INLINE int item_exists(const Call *call, Item item) { return item.sequence < call->batch && item.head < call->heads_q; }

/* Whether a CTA's items have different parts of the tensor. */
INLINE int differs_by_item(const ShortParams *p, const View *view) {
    return (p->parts.teams ? view->batch : view->head) != 0;
}

INLINE int warp_row(void) { return 16 * warp_uniform((int)(thread_index() / 32)); }

/* ---- Buffers ---- */

/* `inputs` is the pass's number of them. */
INLINE u32 stage_address(int inputs, u32 stage) {
    return shared_address(shared_memory()) + stage * (u32)SHORT_STAGE_BYTES(inputs, TOKENS, DIM);
}

INLINE Matrix input(u32 stage, int which) { return matrix_at(stage + (u32)which * 2 * TOKENS * DIM, TOKENS, DIM); }

INLINE GlobalRows item_rows(const View *view, Item item, int tokens, int row, int columns) {
    Span span = {0, tokens};
    return global_rows(view, item.sequence, span, row, item.head, columns);
}

INLINE void load_inputs(const Call *call, Item item, u32 stage, int inputs) {
    int rows = call->queries.tokens, keys = call->keys.tokens;
    matrix_load(input(stage, INPUT_Q), item_rows(&call->q, item, rows, 0, call->dim_qk), THREADS);
    matrix_load(input(stage, INPUT_K), item_rows(&call->k, item, keys, 0, call->dim_qk), THREADS);
    matrix_load(input(stage, INPUT_V), item_rows(&call->v, item, keys, 0, call->dim_v), THREADS);
    if (inputs <= INPUT_O) return;
    matrix_load(input(stage, INPUT_O), item_rows(&call->o, item, rows, 0, call->dim_v), THREADS);
    matrix_load(input(stage, INPUT_D_O), item_rows(&call->d_o, item, rows, 0, call->dim_v), THREADS);
}

/* Waits for the inputs of the CTA's n-th item, and returns their stage. With two stages the next item's then start to
 * arrive. With one, the SM's other CTAs keep the memory busy. Every warp has left the item before. */
INLINE u32 await_inputs(const ShortParams *p, Item item, u32 n, int inputs) {
    u32 stage = stage_address(inputs, n % STAGES);
    if (STAGES == 1) barrier_sync(CTA_BARRIER, THREADS);
    if (STAGES == 1 || n == 0) load_inputs(&p->call, item, stage, inputs);
    finish_loads(THREADS);
    Item next = item_after(p, item);
    if (STAGES == 2 && item_exists(&p->call, next))
        load_inputs(&p->call, next, stage_address(inputs, (n + 1) % STAGES), inputs);
    return stage;
}

/* Results leave through the warp's own rows of an input that no other warp reads. */
INLINE void write_rows(GlobalRows to, Matrix spent, const float *values, const float *factors) {
    accumulator_write(to, chunk_address(spent, 0, (u32)warp_row(), 0), values, DIM, factors);
}

/* ---- Scores ---- */

INLINE ScorePlace own_place(void) { return place_of(QUAD_ROWS, warp_row(), 0, TOKENS, (int)own_lane()); }

INLINE ScoreHead head_of_item(const Call *call, Item item) {
    return score_head(call, item.sequence, item.head, call->queries.tokens, call->keys.tokens);
}

/* Leaves the bias of the CTA's n-th item in `bias`. */
INLINE void hold_bias(float *bias, const ShortParams *p, Item item, u32 n) {
    if (!(SCORES & SCORE_BIAS) || (n > 0 && !differs_by_item(p, &p->call.bias))) return;
    ScoreHead head = head_of_item(&p->call, item);
    floats_clear(bias, SCORES_EACH);
    add_bias(bias, &p->call, &head, place_of(QUAD_ROWS, warp_row(), 0, TOKENS, (int)(thread_index_anew() % 32)));
    sync_warp();
}

/* out = the warp's rows of a, times b^T. */
INLINE void multiply_rows(float *out, Matrix a, Matrix b) {
    floats_clear(out, SCORES_EACH);
    UNROLL for (int k = 0; k < DIM / 16; k++) {
        u32 fragment[4];
        fragment_load(fragment, a, warp_row(), k);
        multiply_across(out, TOKENS, fragment, 1, b, 0, k, 0);
    }
}

/* out = a b, where a is the warp's rows of scores, packed. */
INLINE void multiply_scores(float *out, const u32 *a, Matrix b) {
    floats_clear(out, DIM / 2);
    UNROLL for (int k = 0; k < TOKENS / 16; k++) multiply_down(out, DIM, &a[4 * k], 1, b, 16 * k, 0);
}

/* Masked, and rounded in the steps of score/hook.h. */
INLINE void item_logits(float *s, const Call *call, u32 stage, const float *bias) {
    Band band = band_make(call->window, call->queries.tokens, call->keys.tokens);
    multiply_rows(s, input(stage, INPUT_Q), input(stage, INPUT_K));
    UNROLL for (int i = 0; i < SCORES_EACH; i++) {
        s[i] = multiply_rounded(s[i], call->scale);
        if (SCORES & SCORE_BIAS) s[i] += bias[i];
    }
    mask_scores(s, band, own_place(), MINUS_INFINITY);
}

#endif
