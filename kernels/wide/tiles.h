/* The items of a wide kernel that takes tickets: a tile of one head's queries or keys, and its walk. splits.h has the
 * same names for a cache. */
#ifndef WIDE_TILES_H
#define WIDE_TILES_H

#include "score/hook.h"
#include "score/softmax.h"
#include "wide/shape.h"
#if MASKED
#include "score/cell_mask.h"
#include "work/mask_walk.h"
#endif

typedef WideParams Params;
typedef u32 Cursor; /* the next ticket, unless the kernel draws another */

typedef struct {
    Work work;
    Band band;
    int token;       /* the first that it owns */
    int first, last; /* the tokens of its lowest and highest steps; it has none if `last` is lower */
    int stride;      /* STEP or -STEP */
    Range heads;     /* of q */
} Item;

typedef struct {
    int token; /* negative after the last */
    int head;  /* of q */
} Step;

INLINE const Call *call_of(const Params *p) { return &p->stats.call; }

/* ---- Items ---- */

/* The whole CTA calls this. False if it has nothing to do. */
INLINE int begin_work(const Params *p, Cursor *cursor) {
    if (p->leads) wait_for_previous_kernel();
    let_next_kernel_start();
    *cursor = cta_index() >> PAIRED;
    return 1;
}

/* Only a cache has any: see kept_blocks_of. */
INLINE int kept_blocks_at(const Params *p, const Cursor *start) {
    (void)p, (void)start;
    return 0;
}

/* So that a kernel's end stands for that of the one before it too. A waiting CTA keeps its SM, so only the last waits.
 */
INLINE void end_work(void) {
    if (cta_index() + 1 == cta_count()) wait_for_previous_kernel();
}

/* Walks go down, from the diagonal. But the shorter half of a head's key tiles start one by one as the longer half end,
 * and by going up they meet at the same queries, which L2 then serves to all. */
INLINE int next_item(const Params *p, Cursor *cursor, Item *item) {
    if (*cursor >= work_tickets(&p->list)) return 0;
    const Call *call = call_of(p);
    Work work = work_of_ticket(call, &p->list, *cursor);
    Band band = band_of_work(call, &work);
    int token = TILE * tile_of_work(&work, p->ascends), heads = OWNS_KEYS ? call->group : 1;
    Range met = OWNS_KEYS ? band_rows(band, token, token + TILE) : band_keys(band, token, token + TILE);
    Item made = {work,
                 band,
                 token + (PAIRED ? (int)cta_index() % 2 * ROWS : 0),
                 met.begin & -STEP,
                 met.begin < met.end ? (met.end - 1) & -STEP : -STEP,
                 OWNS_KEYS && !MASKED && 2 * work.rank >= work.tiles ? STEP : -STEP,
                 {work.head * heads, (work.head + 1) * heads}};
    *item = made;
    *cursor += cta_count();
    return 1;
}

/* NULL past the sequence's end. */
INLINE char *row_of_item(const View *view, const Item *item, int row) {
    Span span = OWNS_KEYS ? item->work.kv : item->work.q;
    int token = item->token + row;
    return token < span.length ? view_row(view, item->work.sequence, span.start + token, item->work.head) : 0;
}

INLINE const char *owned_row(const Params *p, const Item *item, int which, int row) {
    return row_of_item(view_of_side(call_of(p), OWNS_KEYS, which), item, row);
}

/* ---- The walk ---- */

INLINE Span walked_span(const Item *item) { return OWNS_KEYS ? item->work.q : item->work.kv; }
INLINE int walked_head(const Call *call, Step step) { return OWNS_KEYS ? step.head : kv_head_of(call, step.head); }

/* Tokens from the start of the walk's range. */
INLINE int distance_of(const Item *item, Step step) { return step.token - item->first; }

#if MASKED
INLINE i64 plane_of_step(const Params *p, const Item *item, Step step) {
    return plane_of(&p->stats.mask.shape, item->work.sequence, step.head);
}

/* It goes down the cells that are not hidden, for one head after the other. */
INLINE Step step_below(const Params *p, const Item *item, Step step) {
    NO_UNROLL for (; step.head < item->heads.end; step.head++, step.token = item->last + STEP) {
        if (step.token <= item->first) continue;
        i64 plane = plane_of_step(p, item, step);
        Lines lines = OWNS_KEYS ? lines_of_keys(&p->stats.mask, plane, item->band, item->token, ROWS)
                                : lines_of_queries(&p->stats.mask, plane, item->band, item->token, ROWS);
        int cell = last_seen(&lines, divide_up(step.token, CELL));
        step.token = min_int((cell + 1) * CELL, step.token) - STEP;
        if (cell >= 0) return step;
    }
    step.token = -1;
    return step;
}

INLINE Step first_step(const Params *p, const Item *item) {
    Step above = {item->last + STEP, item->heads.begin};
    return step_below(p, item, above);
}

INLINE Step step_after(const Params *p, const Item *item, Step step) {
    Step in_cell = {step.token - STEP, step.head};
    return STEP < CELL && step.token % CELL && step.token > item->first ? in_cell : step_below(p, item, step);
}
#else
INLINE Step first_step(const Params *p, const Item *item) {
    (void)p;
    Step step = {item->stride < 0 || item->last < 0 ? item->last : item->first, item->heads.begin};
    return step;
}

/* It takes all heads of a group at each step's tokens. */
INLINE Step step_after(const Params *p, const Item *item, Step step) {
    (void)p;
    if (OWNS_KEYS && ++step.head < item->heads.end) return step;
    if (OWNS_KEYS) step.head = item->heads.begin;
    step.token += OWNS_KEYS ? item->stride : -STEP;
    if (step.token < item->first || (OWNS_KEYS && step.token > item->last)) step.token = -1;
    return step;
}
#endif

/* ---- A strip's scores at one step. `first` is the strip's first row. ---- */

/* What hides some of them. */
typedef struct {
    int is_covered; /* the band does not */
    WITH_MASK(u32 cell;)
} Sight;

/* Of so many columns, from the step's column `column` on. */
INLINE ScorePlace place_in_step(const Item *item, Step step, int first, int column, int columns) {
    int lane = (int)(thread_index_anew() % 32), own = item->token + first, other = step.token + column;
    return OWNS_KEYS ? place_of(QUAD_COLUMNS, other, own, columns, lane)
                     : place_of(QUAD_ROWS, own, other, columns, lane);
}

INLINE ScoreHead head_of_step(const Params *p, const Item *item, Step step) {
    return score_head(call_of(p), item->work.sequence, step.head, item->band.rows, item->band.keys);
}

INLINE Sight look_at(const Params *p, const Item *item, Step step, int first) {
    (void)p;
    int own = item->token + first;
    int passes_end = SCORES & SCORE_NEEDS_ROW_MASK && step.token + STEP > item->band.rows;
    Sight sight = {OWNS_KEYS ? !passes_end && band_covers(item->band, step.token, STEP, own, 16)
                             : band_covers(item->band, own, 16, step.token, STEP)};
#if MASKED
    const BuiltMask *mask = &p->stats.mask;
    sight.cell =
        cell_at(mask, OWNS_KEYS ? &mask->by_key : &mask->by_query, plane_of_step(p, item, step), own, step.token);
#endif
    return sight;
}

INLINE void hide_scores(float *s, const Params *p, const Item *item, Step step, int first, Sight sight, float hidden) {
    (void)p;
    if (warp_any(!sight.is_covered)) mask_scores(s, item->band, place_in_step(item, step, first, 0, STEP), hidden);
    WITH_MASK(mask_by_cell(s, &p->stats.mask, sight.cell, place_in_step(item, step, first, 0, STEP), hidden);)
}

/* A slice at a time if a feature loads for each score, since the addresses of all would not fit in the registers. */
enum { HOOK_COLUMNS = SCORES & SCORE_READS_MEMORY && !(SCORES & SCORE_IS_LONG) ? 16 : STEP };

/* As make_logits, but these have their scale. */
INLINE void hook_scores(float *logits, float *s, const Params *p, const Item *item, Step step, int first) {
    ScoreHead head = head_of_step(p, item, step);
    UNROLL for (int column = 0; column < STEP; column += HOOK_COLUMNS) {
        make_logits(&logits[column / 2], &s[column / 2], call_of(p), &head,
                    place_in_step(item, step, first, column, HOOK_COLUMNS));
    }
    UNROLL for (int i = 0; i < EACH; i++) logits[i] = multiply_rounded(logits[i], logit_scale(call_of(p)));
}

INLINE u64 kept_in_step(const Params *p, const Item *item, Step step, int first, Dropout dropout) {
    ScoreHead head = head_of_step(p, item, step);
    return kept_scores(call_of(p), dropout, &head, place_in_step(item, step, first, 0, STEP));
}

/* ---- The rows of a forward ---- */

/* `held` is the strip's Q. Only a cache has a use for it, and for `scales`. */
INLINE void begin_rows(float *scales, u32 *held, const Params *p, const Item *item, int first) {
    (void)held, (void)p, (void)item, (void)first;
    scales[0] = scales[1] = 1;
}

INLINE void make_masked_logits(float *s, const Params *p, const Item *item, Step step, int first, Sight sight,
                               const float *scales) {
    (void)scales;
    hook_scores(s, s, p, item, step, first);
    hide_scores(s, p, item, step, first, sight, MINUS_INFINITY);
}

/* Writes the two rows' lse. Returns whether their o is in floats. Only a cache has marks. */
INLINE int end_rows(RowEnd *ends, Rows *rows, const Params *p, const Item *item, int first, const int *mark) {
    (void)mark;
    const Call *call = call_of(p);
    float sink = call->sinks ? call->sinks[item->work.head] : MINUS_INFINITY;
    UNROLL for (int r = 0; r < 2; r++) {
        float lse;
        ends[r].factor = row_finish(&lse, rows, r, sink) * keep_scale(call);
        ends[r].to = row_of_item(&call->o, item, row_in_strip(first, r));
        global_store_word_if(ends[r].to && call->lse.data && thread_index() % 4 == 0,
                             row_of_item(&call->lse, item, row_in_strip(first, r)), bits_of_float(lse));
    }
    return 0;
}

#endif
