/* The format of a built mask.
 *
 * A plane is the cells of one batch entry and head. A cell is hidden, full or partial, by its pairs within the mask's
 * sizes alone: a call lays its own band and lengths over that. A line is one row of a plane's cells.
 *
 * The memory holds the head, the arrays of BuiltMask in their order, and the source's arrays. All but the size of those
 * follows from the MaskShape. It holds no address, so it can be copied. */
#ifndef MASK_CELLS_H
#define MASK_CELLS_H

#include "mask/source.h"

enum { MASK_BY_BATCH = 1, MASK_BY_HEAD = 2 }; /* the values of regard_mask_flag */
enum { RECORD_CELLS = 32, MASK_HEAD_BYTES = 8192 };

/* Marks memory that a build has filled. A change of the format needs a new value. */
#define MASK_SEAL 0x31304B53414D4752ull

typedef struct {
    int kind, flags;
    int batch, heads, seq_q, seq_kv;
    int slots; /* the bitmaps that it has room for */
    int reserved;
} MaskShape;

typedef struct {
    u64 seal;
    i64 bytes; /* in use */
    MaskShape shape;
    MaskSource source;
} MaskHead;

STATIC_ASSERT(sizeof(MaskHead) <= MASK_HEAD_BYTES, "the head fits");

/* RECORD_CELLS cells of a line, the first in bit 0. */
typedef struct {
    u32 seen;    /* the cells that are not hidden */
    u32 partial; /* those of them that are not full */
    u32 slot;    /* of the first partial one's bitmap; the others follow it */
} MaskRecord;

/* A bitmap has a word for each query of its cell, with the keys in the order of to_quarters. Tokens past the mask's
 * sizes are 0. Slots are dealt out in the order of planes, lines and cells. A partial cell whose slot is not below
 * shape.slots has spilled: it has no bitmap, and the source is evaluated in its place. */
typedef struct {
    MaskShape shape;
    int rows, columns; /* of a plane's cells */
    int record_count;  /* of a line */
    MaskHead *head;
    u64 *bitmaps;        /* [slot][CELL] */
    MaskRecord *records; /* [plane][row][record] */
    u32 *line_slots;     /* [plane][row]: the slot of the line's first partial cell */
    u32 *column_cells;   /* [plane][column]: how many of them are not hidden */
} BuiltMask;

INLINE int plane_heads(const MaskShape *shape) { return shape->flags & MASK_BY_HEAD ? shape->heads : 1; }

INLINE i64 plane_count(const MaskShape *shape) {
    return (i64)(shape->flags & MASK_BY_BATCH ? shape->batch : 1) * plane_heads(shape);
}

INLINE i64 plane_of(const MaskShape *shape, int batch, int head) {
    return (shape->flags & MASK_BY_BATCH ? (i64)batch * plane_heads(shape) : 0) +
           (shape->flags & MASK_BY_HEAD ? head : 0);
}

/* Of all that comes before the source's arrays, which start at a multiple of 8. */
INLINE i64 cells_bytes(const MaskShape *shape) {
    i64 line_bytes = divide_up(shape->seq_kv, CELL * RECORD_CELLS) * (i64)sizeof(MaskRecord) + (i64)sizeof(u32);
    i64 plane_bytes = divide_up(shape->seq_q, CELL) * line_bytes + divide_up(shape->seq_kv, CELL) * (i64)sizeof(u32);
    return MASK_HEAD_BYTES + shape->slots * (i64)sizeof(u64[CELL]) + (plane_count(shape) * plane_bytes + 7) / 8 * 8;
}

/* Lines are numbered through all planes. */
INLINE i64 line_count(const BuiltMask *mask) { return plane_count(&mask->shape) * mask->rows; }

/* Reads no memory, so a host can do it for a GPU. */
INLINE BuiltMask mask_at(void *memory, MaskShape shape) {
    BuiltMask mask = {.shape = shape,
                      .rows = divide_up(shape.seq_q, CELL),
                      .columns = divide_up(shape.seq_kv, CELL),
                      .record_count = divide_up(shape.seq_kv, CELL * RECORD_CELLS),
                      .head = (MaskHead *)memory,
                      .bitmaps = (u64 *)((char *)memory + MASK_HEAD_BYTES)};
    mask.records = (MaskRecord *)(mask.bitmaps + (i64)shape.slots * CELL);
    mask.line_slots = (u32 *)(mask.records + line_count(&mask) * mask.record_count);
    mask.column_cells = mask.line_slots + line_count(&mask);
    return mask;
}

/* ---- Reading ---- */

INLINE MaskRecord *record_of(const BuiltMask *mask, i64 plane, int row, int column) {
    return mask->records + (plane * mask->rows + row) * mask->record_count + column / RECORD_CELLS;
}

/* In its record's words. */
INLINE u32 cell_bit(int cell) { return 1u << cell % RECORD_CELLS; }

/* Of a partial cell. */
INLINE u32 cell_slot(const MaskRecord *record, int cell) {
    return record->slot + (u32)count_bits(record->partial & (cell_bit(cell) - 1));
}

/* The tokens of some cells, on an axis of this size. */
INLINE Range cell_tokens(int first, int count, int size) {
    Range tokens = {first * CELL, min_int((first + count) * CELL, size)};
    return tokens;
}

INLINE MaskBox cell_box(const MaskShape *shape, i64 plane, int row, int column) {
    MaskBox box = {(int)(plane / plane_heads(shape)), (int)(plane % plane_heads(shape)),
                   cell_tokens(row, 1, shape->seq_q), cell_tokens(column, 1, shape->seq_kv)};
    return box;
}

#endif
