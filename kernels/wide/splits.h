/* The items of a wide kernel over a cache: the splits of decode/shares.h, with a CTA for a worker. tiles.h has the same
 * names, and says what they are for. */
#ifndef WIDE_SPLITS_H
#define WIDE_SPLITS_H

#include "decode/logits.h"
#include "decode/results.h"
#include "decode/start.h"
#if MASKED
#include "decode/masked.h"
#endif

typedef DecodeParams Params;
typedef Split Item;

typedef Share Cursor;

typedef struct {
    int token;
    WITH_MASK(int cell;) /* see block_below */
} Step;

INLINE const Call *call_of(const Params *p) { return &p->call; }
INLINE int kv_head_of_item(const Params *p, const Item *item) { return quotient(item->item, p->division.head_tiles); }

/* ---- Items ---- */

INLINE int begin_work(const Params *p, Cursor *cursor) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    ask_for_inputs(p, own_sector());
    *cursor = find_share(p, (int)cta_index());
    int spoils = judge_lengths(p, own_sector());
    if (__builtin_expect(spoils, 0) && p->answers_for_lengths) answer_for_lengths(p, spoils);
    *mark_of(1) = spoils; /* for spoils_later */
    return spoils != SPOILS_CALL;
}

INLINE int kept_blocks_at(const Params *p, const Cursor *start) { return kept_blocks_of(&p->division, start); }
INLINE void end_work(void) {}

/* `item` is the last one, or at first all zeros. */
INLINE int next_item(const Params *p, Cursor *cursor, Item *item) { return next_split(p, cursor, item); }

INLINE const char *owned_row(const Params *p, const Item *item, int which, int index) {
    (void)which;
    Row row = row_of(p, item, index);
    return row.is_real ? view_row(&p->call.q, item->sequence.index, item->sequence.q.start + row.token, row.head) : 0;
}

/* ---- The walk ---- */

INLINE int distance_of(const Item *item, Step step) { return step.token - item->keys.begin; }

#if MASKED
INLINE Step step_after(const Params *p, const Item *item, Step step) {
    int key = block_below(p, item, step.token, &step.cell);
    step.token = key == NO_KEY ? -1 : key;
    return step;
}

INLINE Step first_step(const Params *p, const Item *item) {
    Step above = {item->keys.end, MANY_CELLS};
    return step_after(p, item, above);
}
#else
INLINE Step step_after(const Params *p, const Item *item, Step step) {
    (void)p;
    step.token = step.token + STEP < item->keys.end ? step.token + STEP : -1;
    return step;
}

INLINE Step first_step(const Params *p, const Item *item) {
    Step below = {item->keys.begin - STEP};
    return step_after(p, item, below);
}
#endif

/* ---- A strip's scores at one step ---- */

typedef u32 Sight; /* under a mask, the visible scores */

INLINE Sight look_at(const Params *p, const Item *item, Step step, int first) {
    (void)p, (void)item, (void)step, (void)first;
#if MASKED
    return visible_scores(p, item, first, step.token);
#else
    return 0;
#endif
}

INLINE u64 kept_in_step(const Params *p, const Item *item, Step step, int first, Dropout dropout) {
    (void)p, (void)item, (void)step, (void)first, (void)dropout;
    return ~0ull;
}

/* ---- The rows ---- */

INLINE void begin_rows(float *scales, u32 *held, const Params *p, const Item *item, int first) {
    float notes[4];
    UNROLL for (int r = 0; r < 2; r++) {
        Row row = row_of(p, item, row_in_strip(first, r));
        notes[r] = row.is_real ? head_feature_value(&p->call, item->sequence.index, row.head) : 0;
        notes[2 + r] = float_of_bits((u32)row.token);
        scales[r] = MAKES_LOGITS ? 1 : p->call.scale;
        if (KV_DTYPE) scales[r] *= scale_of_keys(p, &item->sequence, kv_head_of_item(p, item));
        if (MMA_DTYPE != IN_DTYPE) scales[r] *= convert_row(held, DIM_QK, r);
    }
    sync_warp();
    shared_store_floats(row_notes(), notes);
}

INLINE void make_masked_logits(float *s, const Params *p, const Item *item, Step step, int first, Sight sight,
                               const float *scales) {
    (void)first;
    make_row_logits(s, p, item, scales, step.token, (int)(thread_index_anew() % 32));
    UNROLL for (int r = 0; MASKED && r < 2; r++) keep_scores(s, STEP, r, sight >> 16 * r, MINUS_INFINITY);
}

/* `mark` becomes the sequence's index at a bad page. */
INLINE int end_rows(RowEnd *ends, Rows *rows, const Params *p, const Item *item, int first, int *mark) {
    const Call *call = &p->call;
    int lane = (int)(thread_index_anew() % 32), sequence = item->sequence.index, is_whole = item->count == 1;
    WITH_MASK(mark_bad_pages(&p->pages, item, mark, lane); sync_warp();)
    int is_marked = warp_any(*mark == sequence);
    if (is_marked) rows->sum[0] = rows->sum[1] = float_of_bits(SPOILT_BITS);
    float v_scale = KV_DTYPE ? scale_of_values(p, &item->sequence, kv_head_of_item(p, item)) : 1;
    UNROLL for (int r = 0; r < 2; r++) {
        Row row = row_of(p, item, row_in_strip(first, r));
        RowResult result = result_of_row(call, rows, r, row, is_whole, v_scale);
        int token = item->sequence.q.start + row.token;
        ends[r].factor = result.factor;
        ends[r].to = 0;
        if (row.is_real && is_whole) {
            ends[r].to = view_row(&call->o, sequence, token, row.head);
            if (lane % 4 == 0 && call->lse.data) *(float *)view_row(&call->lse, sequence, token, row.head) = result.lse;
        } else if (row.is_real) {
            ends[r].to = (char *)(p->partials.o + (u64)row.partial * DIM_V);
            if (lane % 4 == 0) p->partials.weights[row.partial] = result.weight;
        }
        if (row.is_real) list_partials(p, item, row, token, lane);
        sync_warp();
    }
    if (__builtin_expect(is_marked, 0) && first == 0) answer_for_pages(p, item);
    sync_warp();
    return !is_whole;
}

#endif
