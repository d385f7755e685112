/* The format of a built mask.
 *
 * A plane is the cells of one batch entry and head. A cell is hidden, full or partial, by its pairs within the mask's
 * sizes alone: a call lays its own band and lengths over that. Each plane is held twice, by rows of cells for walks
 * over keys, and by columns for walks over queries. Either is a line.
 *
 * The memory holds the head, then the records, lines and bitmaps by query, the same by key, and the source's arrays.
 * All but the arrays' size follows from the MaskShape. It holds no address, so it can be copied. */
#ifndef MASK_CELLS_H
#define MASK_CELLS_H

#include "mask/source.h"

enum { MASK_BY_BATCH = 1, MASK_BY_HEAD = 2 }; /* the values of regard_mask_flag */
enum { RECORD_CELLS = 32, MASK_HEAD_BYTES = 8192 };

/* Marks memory that a build has filled. A change of the format needs a new value. */
#define MASK_SEAL 0x32304B53414D4752ull

typedef struct {
    int kind, flags;
    int batch, heads, seq_q, seq_kv;
    int slots; /* the bitmaps that each side has room for */
    int reserved;
} MaskShape;

typedef struct {
    u64 seal;
    i64 bytes; /* in use */
    MaskShape shape;
    u32 partial_cells[2]; /* as each side has counted them; beyond 2^32 they are only a hint */
    int has_spilled, reserved;
    MaskSource source;
} MaskHead;

STATIC_ASSERT(sizeof(MaskHead) <= MASK_HEAD_BYTES, "the head fits");

/* RECORD_CELLS cells of a line, the first in bit 0. */
typedef struct ALIGNED(16) {
    u32 seen;         /* the cells that are not hidden */
    u32 partial;      /* those of them that are not full */
    u32 slot;         /* of the first partial one's bitmap; the others follow it */
    u32 pairs_before; /* in the line: the seen pairs of cells 2 i and 2 i + 1, which are 128 tokens each */
} MaskRecord;

typedef struct ALIGNED(16) {
    u32 seen; /* how many of its cells are not hidden */
    u32 slot; /* of its first partial cell; until it has that, how many those are */
    u64 busy; /* bit i is set if one of the 2^grain records from i 2^grain on may have a seen cell */
} MaskLine;

/* A bitmap has a word for each token of its line, with the other side's tokens in the order of to_quarters. Tokens past
 * the mask's sizes are 0. A line's partial cells have adjacent slots. One whose slot is not below shape.slots has
 * spilled, and has no bitmap on that side. The CPU then evaluates the source, and a GPU fails the call. */
typedef struct {
    MaskRecord *records; /* [plane][line][record] */
    MaskLine *lines;     /* [plane][line] */
    u64 *bitmaps;        /* [slot][CELL] */
    int line_count;      /* of a plane */
    int record_count;    /* of a line */
    int grain;           /* see MaskLine */
} MaskSide;

typedef struct {
    MaskShape shape;
    MaskHead *head;
    MaskSide by_query, by_key;
} BuiltMask;

INLINE int plane_heads(const MaskShape *shape) { return shape->flags & MASK_BY_HEAD ? shape->heads : 1; }

INLINE i64 plane_count(const MaskShape *shape) {
    return (i64)(shape->flags & MASK_BY_BATCH ? shape->batch : 1) * plane_heads(shape);
}

INLINE i64 plane_of(const MaskShape *shape, int batch, int head) {
    return (shape->flags & MASK_BY_BATCH ? (i64)batch * plane_heads(shape) : 0) +
           (shape->flags & MASK_BY_HEAD ? head : 0);
}

INLINE i64 side_bytes(const MaskShape *shape, int own_tokens, int other_tokens) {
    i64 line_bytes = divide_up(other_tokens, CELL * RECORD_CELLS) * (i64)sizeof(MaskRecord) + (i64)sizeof(MaskLine);
    return plane_count(shape) * divide_up(own_tokens, CELL) * line_bytes + shape->slots * (i64)sizeof(u64[CELL]);
}

/* Of all that comes before the source's arrays. */
INLINE i64 cells_bytes(const MaskShape *shape) {
    return MASK_HEAD_BYTES + side_bytes(shape, shape->seq_q, shape->seq_kv) +
           side_bytes(shape, shape->seq_kv, shape->seq_q);
}

INLINE MaskSide side_at(char *memory, const MaskShape *shape, int own_tokens, int other_tokens) {
    MaskSide side = {
        (MaskRecord *)memory, 0, 0, divide_up(own_tokens, CELL), divide_up(other_tokens, CELL * RECORD_CELLS), 0};
    while (side.record_count > 64 << side.grain) side.grain++;
    i64 lines = plane_count(shape) * side.line_count;
    side.lines = (MaskLine *)(side.records + lines * side.record_count);
    side.bitmaps = (u64 *)(side.lines + lines);
    return side;
}

/* Reads no memory, so a host can do it for a GPU. */
INLINE BuiltMask mask_at(void *memory, MaskShape shape) {
    char *by_query = (char *)memory + MASK_HEAD_BYTES;
    char *by_key = by_query + side_bytes(&shape, shape.seq_q, shape.seq_kv);
    BuiltMask mask = {shape, (MaskHead *)memory, side_at(by_query, &shape, shape.seq_q, shape.seq_kv),
                      side_at(by_key, &shape, shape.seq_kv, shape.seq_q)};
    return mask;
}

/* ---- Reading ---- */

INLINE MaskLine *line_of(const MaskSide *side, i64 plane, int line) {
    return side->lines + plane * side->line_count + line;
}

INLINE MaskRecord *record_of(const MaskSide *side, i64 plane, int line, int cell) {
    return side->records + (plane * side->line_count + line) * side->record_count + cell / RECORD_CELLS;
}

/* In its record's words. */
INLINE u32 cell_bit(int cell) { return 1u << cell % RECORD_CELLS; }

/* Of the pairs of cells 2 i and 2 i + 1, those that have one of these. */
INLINE u32 count_pairs(u32 cells) { return (u32)count_bits((cells | cells >> 1) & 0x55555555u); }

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
