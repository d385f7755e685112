/* A further pass over a call's scores, on mma.sync, for every engine. A CTA takes 64 queries of one head and walks
 * their keys. Each warp holds 16 of the queries in registers, or in fp32 reads them for each tile. */
#ifndef SCORE_PASS_H
#define SCORE_PASS_H

#include "math/fault.h"
#include "mma/tf32.h"
#include "score/hook.h"
#include "score/pass_spec.h"
#include "score/row_stats.h"
#if MASKED
#include "mask/fault.h"
#include "score/cell_mask.h"
#endif

STATIC_ASSERT(DIM % 32 == 0 && DIM <= 256, "unsupported head dim");
STATIC_ASSERT(MAKES_LOGITS &&SCORES != SCORE_SOFTCAP, "the hook must leave whole logits");

enum { OWN_SCORES = PASS_TILE / 2, PASS_MATRIX_BYTES = 2 * PASS_TILE * COLUMNS_OF(DIM) };

typedef struct {
    Place at;
    Band band;
    int end;  /* of the keys */
    u32 cell; /* under a mask, that of the tile */
} PassWalk;

INLINE int warp_row(void) { return (int)(thread_index() / 32 * 16); }

INLINE Matrix pass_matrix(u32 index) {
    return matrix_at(shared_address(shared_memory()) + index * PASS_MATRIX_BYTES, PASS_TILE, COLUMNS_OF(DIM));
}

/* How far the call's faults reach, as in math/sequence.h. A mask's spoil all. All lanes must call it. */
INLINE int call_spoils(const OgradParams *p) {
    const Call *call = &p->call;
    int spoils = SPOILS_NOTHING;
    WITH_MASK(if (p->mask.head->has_spilled) spoils = SPOILS_CALL;)
    NO_UNROLL for (int b = (int)own_lane(); b < call->batch; b += 32) {
        spoils |= sequence_extent(&call->queries, b).spoils | sequence_extent(&call->keys, b).spoils;
        WITH_MASK(if (mask_size_fault(&p->mask.shape, &call->queries, &call->keys, b).argument) spoils = SPOILS_CALL;)
    }
    return (int)warp_or((u32)spoils);
}

/* The list's tiles are the main kernel's. An item takes those of this pass that start within it. */
INLINE Range rows_of_item(const WorkList *list, const Work *work) {
    int first = tile_of_work(work, 0) * list->tile_size;
    Range rows = {divide_up(first, PASS_TILE) * PASS_TILE, min_int(first + list->tile_size, work->q.length)};
    return rows;
}

/* Goes to the first tile from `key` on that is not hidden, or beyond the end. */
INLINE void walk_to(PassWalk *walk, const OgradParams *p, int key) {
    (void)p;
#if MASKED
    i64 plane = plane_of(&p->mask.shape, walk->at.sequence, walk->at.head);
    NO_UNROLL for (; key < walk->end; key += PASS_TILE) {
        walk->cell = cell_at(&p->mask, &p->mask.by_query, plane, walk->at.row, key);
        if (walk->cell != CELL_HIDDEN) break;
    }
#endif
    walk->at.key = key;
}

INLINE PassWalk begin_pass_walk(const OgradParams *p, const Work *work, int head, int row) {
    Band band = band_of_work(&p->call, work);
    Range keys = band_keys(band, row, row + PASS_TILE);
    PassWalk walk = {{work->sequence, head, row, 0, work->q, work->kv}, band, keys.end, 0};
    walk_to(&walk, p, keys.begin & -PASS_TILE);
    return walk;
}

INLINE int has_tile(const PassWalk *walk) { return walk->at.key < walk->end; }

#if IN_IS_F32
typedef GlobalRows HeldRows[1];

INLINE void hold_rows(HeldRows rows, u32 index, const View *view, const Place *at, int dim) {
    (void)index;
    *rows = global_rows(view, at->sequence, at->q, at->row + warp_row(), at->head, COLUMNS_OF(dim));
}

INLINE void multiply_by_tile(float *out, HeldRows rows, u32 index) {
    floats_clear(out, OWN_SCORES);
    multiply_global_across(out, *rows, pass_matrix(index), 0);
}
#else
typedef u32 HeldRows[DIM / 4];

/* The warp's rows of Q or dO, by way of matrix `index`. */
INLINE void hold_rows(HeldRows fragments, u32 index, const View *view, const Place *at, int dim) {
    matrix_load(pass_matrix(index), global_rows(view, at->sequence, at->q, at->row, at->head, dim), PASS_THREADS);
    finish_loads(PASS_THREADS);
    UNROLL for (int k = 0; k < DIM / 16; k++) fragment_load(&fragments[4 * k], pass_matrix(index), warp_row(), k);
    sync_cta();
}

INLINE void multiply_by_tile(float *out, HeldRows fragments, u32 index) {
    floats_clear(out, OWN_SCORES);
    UNROLL for (int k = 0; k < DIM / 16; k++)
        multiply_across(out, PASS_TILE, &fragments[4 * k], 1, pass_matrix(index), 0, k, 0);
}
#endif

/* Starts to load the tile's rows of K or V, if there is a tile. */
INLINE void ask_for_keys(u32 index, const Call *call, const View *view, const PassWalk *walk, int dim) {
    const Place *at = &walk->at;
    if (!has_tile(walk)) return;
    matrix_load(pass_matrix(index),
                global_rows(view, at->sequence, at->kv, at->key, kv_head_of(call, at->head), COLUMNS_OF(dim)),
                PASS_THREADS);
}

INLINE ScorePlace warp_place(const PassWalk *walk) {
    return place_of(QUAD_ROWS, walk->at.row + warp_row(), walk->at.key, PASS_TILE, (int)own_lane());
}

/* A slice at a time if a feature loads for each score, since the addresses of all would not fit in the registers. */
INLINE void make_tile_logits(float *logits, float *s, const Call *call, const ScoreHead *head, ScorePlace at) {
    int columns = SCORES & SCORE_READS_MEMORY && !(SCORES & SCORE_IS_LONG) ? 16 : PASS_TILE;
    UNROLL for (int first = 0; first < PASS_TILE; first += columns) {
        ScorePlace slice = place_of(QUAD_ROWS, at.query, at.key + first, columns, (int)thread_index_anew() % 32);
        make_logits(&logits[first / 2], &s[first / 2], call, head, slice);
    }
}

/* By the band, the mask and the ends of both axes. */
INLINE void hide_scores(float *s, const OgradParams *p, const PassWalk *walk, float hidden) {
    (void)p;
    ScorePlace at = warp_place(walk);
    WITH_MASK(mask_by_cell(s, &p->mask, walk->cell, at, hidden);)
    if (band_covers(walk->band, at.query, 16, at.key, PASS_TILE) && at.query + 16 <= walk->band.rows) return;
    UNROLL for (int r = 0; r < 2; r++) {
        int query = query_of_score(at, 2 * r);
        keep_scores(s, PASS_TILE, r, query < walk->band.rows ? visible_keys(walk->band, query, at.key, at.lane) : 0,
                    hidden);
    }
}

#endif
