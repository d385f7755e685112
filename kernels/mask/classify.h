/* Which cells are hidden, full or partial. A source is first judged over whole boxes, and only the cells that this
 * leaves undecided are evaluated pair by pair. The answer is exact either way. */
#ifndef MASK_CLASSIFY_H
#define MASK_CLASSIFY_H

#include "mask/bounds.h"
#include "mask/cells.h"

/* What may be found among some pairs. Both bits mean partial, or of a guess, undecided. */
enum { SOME_SEEN = 1, SOME_HIDDEN = 2, SOME_OF_EACH = SOME_SEEN | SOME_HIDDEN };

/* A thread's memory for the source's function. */
typedef struct {
    Strips strips;
    Bounds *bounds; /* one for each node */
} MaskScratch;

/* Bits for the cells of one record, as in SOME_SEEN and SOME_HIDDEN. */
typedef struct {
    u32 some_seen, some_hidden;
} CellBits;

INLINE int guess_function(const Function *function, const MaskBox *box, int changed, Bounds *scratch) {
    Bounds seen = function_bounds(function, box, changed, scratch);
    return (seen.high.integer ? SOME_SEEN : 0) | (seen.low.integer ? 0 : SOME_HIDDEN);
}

INLINE int guess_intervals(const MaskSource *source, const MaskBox *box) {
    const Array *arrays = source->function.arrays;
    if (arrays[0].sizes[3] == 0) return SOME_HIDDEN;
    const Bounds indices[ARRAY_RANK] = {integer_bounds(box->batch, box->batch), integer_bounds(box->head, box->head),
                                        range_bounds(box->rows), integer_bounds(0, arrays[0].sizes[3] - 1)};
    const u8 in_order[ARRAY_RANK] = {0, 1, 2, 3};
    Bounds begin = array_bounds((const char *)source, &arrays[0], indices, in_order);
    Bounds end = array_bounds((const char *)source, &arrays[1], indices, in_order);
    if (begin.low.integer >= box->keys.end || end.high.integer <= box->keys.begin) return SOME_HIDDEN;
    return begin.high.integer <= box->keys.begin && end.low.integer >= box->keys.end ? SOME_SEEN : SOME_OF_EACH;
}

/* For a box of many cells. `changed` is as for function_run. */
INLINE int guess_box(const MaskSource *source, const MaskBox *box, int changed, Bounds *scratch) {
    if (source->kind == MASK_FUNCTION) return guess_function(&source->function, box, changed, scratch);
    return source->kind == MASK_INTERVALS ? guess_intervals(source, box) : SOME_OF_EACH;
}

/* Of one query. `all` has a bit for each key. */
INLINE int found_in_word(u64 word, u64 all) { return (word ? SOME_SEEN : 0) | (word != all ? SOME_HIDDEN : 0); }

/* ---- The box of one record ---- */

INLINE int cells_of_box(const MaskBox *box) { return divide_up(box->keys.end - box->keys.begin, CELL); }

INLINE MaskBox cell_of_box(const MaskBox *box, int cell) {
    MaskBox part = *box;
    part.keys = cell_tokens(box->keys.begin / CELL + cell, 1, box->keys.end);
    return part;
}

INLINE CellBits with_cell(CellBits bits, int cell, int found) {
    bits.some_seen = (bits.some_seen & ~cell_bit(cell)) | (found & SOME_SEEN ? cell_bit(cell) : 0);
    bits.some_hidden = (bits.some_hidden & ~cell_bit(cell)) | (found & SOME_HIDDEN ? cell_bit(cell) : 0);
    return bits;
}

/* A cell that each list covers with one entry is full. One that several entries cover between them stays undecided. */
INLINE CellBits guess_lists(const MaskSource *source, const MaskBox *box) {
    int keys = box->keys.end - box->keys.begin, step = source->block_rows;
    CellBits bits = {0, 0};
    for (int query = box->rows.begin; query < box->rows.end; query = (query / step + 1) * step) {
        KeyList list = source_list(source, box, query);
        Range entries = list_entries(source, list, box->keys);
        u64 covered = 0;
        for (int entry = entries.begin; entry < entries.end; entry++) {
            Range range = list_range(source, list, entry, box->keys);
            if (range.end <= range.begin) continue;
            bits.some_seen |= (u32)bits_between(range.begin / CELL, divide_up(range.end, CELL));
            covered |= bits_between(divide_up(range.begin, CELL), range.end == keys ? RECORD_CELLS : range.end / CELL);
        }
        bits.some_hidden |= (u32)~covered;
    }
    return bits;
}

INLINE CellBits guess_cells(const MaskSource *source, const MaskBox *box, MaskScratch scratch) {
    if (source->kind == MASK_INTERVALS || source->kind == MASK_BLOCKS) return guess_lists(source, box);
    CellBits bits = {0, 0};
    for (int cell = 0; cell < cells_of_box(box); cell++) {
        MaskBox part = cell_of_box(box, cell);
        int found = source->kind == MASK_DENSE
                        ? SOME_OF_EACH
                        : guess_function(&source->function, &part, cell ? READS_KEY : 0, scratch.bounds);
        bits = with_cell(bits, cell, found);
    }
    return bits;
}

/* Evaluates one cell. Most partial ones show it in their first row. */
INLINE int classify_cell(const MaskSource *source, const MaskBox *cell, Strips strips) {
    u64 all = bits_below(cell->keys.end - cell->keys.begin), words[CELL];
    MaskBox part = *cell;
    int found = 0;
    for (int rows = 1; part.rows.begin < cell->rows.end && found != SOME_OF_EACH; rows *= 8) {
        part.rows.end = min_int(part.rows.begin + rows, cell->rows.end);
        source_words(source, &part, strips, words);
        for (int row = 0; row < part.rows.end - part.rows.begin; row++) found |= found_in_word(words[row], all);
        part.rows.begin = part.rows.end;
    }
    return found;
}

/* Leaves the record's slot and count to a later step. */
INLINE MaskRecord record_of_bits(CellBits bits) {
    MaskRecord record = {bits.some_seen, bits.some_seen & bits.some_hidden, 0, 0};
    return record;
}

INLINE MaskRecord classify_record(const MaskSource *source, const MaskBox *box, MaskScratch scratch) {
    CellBits bits = guess_cells(source, box, scratch);
    for (u32 undecided = bits.some_seen & bits.some_hidden; undecided; undecided &= undecided - 1) {
        MaskBox cell = cell_of_box(box, first_bit(undecided));
        bits = with_cell(bits, first_bit(undecided), classify_cell(source, &cell, scratch.strips));
    }
    return record_of_bits(bits);
}

#endif
