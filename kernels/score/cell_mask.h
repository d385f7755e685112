/* The element mask of a built mask: which of a thread's scores one cell shows. The band is mask.h's. */
#ifndef SCORE_CELL_MASK_H
#define SCORE_CELL_MASK_H

#include "mask/cells.h"
#include "score/mask.h"

/* A cell is one of these, or else the slot of its bitmap. */
#define CELL_FULL 0xfffffffeu
#define CELL_HIDDEN 0xffffffffu

/* Outside the mask's sizes, one of hidden cells. */
INLINE MaskRecord record_or_none(const MaskSide *side, i64 plane, int line, int cell) {
    MaskRecord record = {0, 0, 0, 0};
    if (line < side->line_count && cell < side->record_count * RECORD_CELLS)
        record = *record_of(side, plane, line, cell);
    return record;
}

/* One that has spilled passes for full, and mask/guard.cu then spoils the call. */
INLINE u32 cell_in_record(const BuiltMask *mask, MaskRecord record, int cell) {
    u32 slot = cell_slot(&record, cell);
    u32 whole = record.seen & cell_bit(cell) ? CELL_FULL : CELL_HIDDEN;
    return record.partial & cell_bit(cell) && slot < (u32)mask->shape.slots ? slot : whole;
}

/* The cell that holds a token of this side and one of the other. */
INLINE u32 cell_at(const BuiltMask *mask, const MaskSide *side, i64 plane, int own, int other) {
    int line = (int)((u32)own / CELL), cell = (int)((u32)other / CELL);
    return cell_in_record(mask, record_or_none(side, plane, line, cell), cell);
}

/* The bits of a thread's 16 scores in the row of this token, as keep_scores takes them. */
INLINE u32 cell_quarter(const MaskSide *side, u32 cell, int token, int lane) {
    u32 quarter = cell == CELL_FULL ? 0xffff : 0;
    if (cell < CELL_FULL) quarter = ((const u16 *)(side->bitmaps + (u64)cell * CELL))[(u32)token % CELL * 4 + lane % 4];
    return quarter;
}

/* The side whose tokens are the rows of the scores. */
INLINE const MaskSide *side_of_place(const BuiltMask *mask, ScorePlace at) {
    return at.layout == QUAD_COLUMNS ? &mask->by_key : &mask->by_query;
}

/* As mask_scores, for scores in a layout of quads that lie within this one cell. */
INLINE void mask_by_cell(float *s, const BuiltMask *mask, u32 cell, ScorePlace at, float hidden) {
    if (cell == CELL_FULL) return;
    int is_transposed = at.layout == QUAD_COLUMNS;
    u32 first_column = (u32)(is_transposed ? at.query : at.key) % CELL;
    UNROLL for (int r = 0; r < 2; r++) {
        int token = is_transposed ? key_of_score(at, 2 * r) : query_of_score(at, 2 * r);
        u32 quarter = cell_quarter(side_of_place(mask, at), cell, token, at.lane);
        keep_scores(s, at.columns, r, quarter >> first_column / 4, hidden);
    }
}

#endif
