/* The steps of a build, in order. Each is done for a number of items that the declared shapes give. The items of one
 * step write different memory, so any threads may take them. The head must be in place before the first. */
#ifndef MASK_BUILD_H
#define MASK_BUILD_H

#include "mask/classify.h"

/* ---- 1. Copy the caller's arrays ---- */

typedef struct {
    const char *data;
    i64 strides[ARRAY_RANK];
    int type;
} GivenArray;

INLINE int distinct_size(const Array *array, int axis) { return array->strides[axis] ? array->sizes[axis] : 1; }

/* The indices of an element of a copy, whose last axis is its innermost. */
INLINE void indices_of(const Array *array, i64 element, int indices[ARRAY_RANK]) {
    for (int axis = ARRAY_RANK - 1; axis >= 0; axis--) {
        indices[axis] = (int)(element % distinct_size(array, axis));
        element /= distinct_size(array, axis);
    }
}

INLINE i64 given_element(const GivenArray *given, const int indices[ARRAY_RANK]) {
    i64 element = 0;
    for (int axis = 0; axis < ARRAY_RANK; axis++) element += indices[axis] * given->strides[axis];
    return element;
}

INLINE i64 group_count(const Array *array) { return (array->count + GROUP - 1) / GROUP; }

/* Also finds the group's bounds. */
INLINE void copy_group(MaskSource *source, int which, const GivenArray *given, i64 group) {
    const Array *array = &source->function.arrays[which];
    char *data = (char *)source + array->data;
    int indices[ARRAY_RANK];
    indices_of(array, group * GROUP, indices);
    Bounds bounds = no_bounds(array->type);
    for (i64 element = group * GROUP; element < min_i64((group + 1) * GROUP, array->count); element++) {
        store_value(data, array->type, element, load_value(given->data, given->type, given_element(given, indices)));
        Bounds own = element_bounds(data, array->type, element);
        bounds = element % GROUP ? join_bounds(bounds, own, array->type) : own;
        for (int axis = ARRAY_RANK - 1; axis >= 0 && ++indices[axis] == distinct_size(array, axis); axis--)
            indices[axis] = 0;
    }
    ((Bounds *)((char *)source + array->bounds))[group] = bounds;
}

/* A bit for each of eight bytes that is not 0. */
INLINE u64 pack_eight(const u8 *bytes) {
    const u64 low_seven = 0x7F7F7F7F7F7F7F7Full;
    u64 word = 0;
    UNROLL for (int i = 0; i < 8; i++) { word |= (u64)bytes[i] << 8 * i; }
    u64 tops = (word | ((word & low_seven) + low_seven)) & ~low_seven;
    return (tops >> 7) * 0x0102040810204080ull >> 56;
}

/* Dense bools are packed instead. An item is a row. */
INLINE void pack_row(MaskHead *head, const GivenArray *given, i64 row) {
    const Array *array = &head->source.function.arrays[0];
    int indices[ARRAY_RANK];
    indices_of(array, row * array->sizes[3], indices);
    const u8 *bytes = (const u8 *)given->data + given_element(given, indices);
    u64 *words = (u64 *)((char *)&head->source + array->data) + row * array->sizes[3];
    for (int cell = 0; cell < array->sizes[3]; cell++) {
        Range keys = cell_tokens(cell, 1, head->shape.seq_kv);
        int key = keys.begin;
        u64 word = 0;
        for (; given->strides[3] == 1 && key + 8 <= keys.end; key += 8) word |= pack_eight(bytes + key) << key % CELL;
        for (; key < keys.end; key++) word |= (u64)(bytes[key * given->strides[3]] != 0) << key % CELL;
        words[cell] = word;
    }
}

/* The rows of a dense source, or the lists of blocks. */
INLINE i64 distinct_rows(const Array *array) { return array->count ? array->count / distinct_size(array, 3) : 0; }

/* ---- 2. Sort each list of blocks, by Shell's method, which needs no memory ---- */

INLINE void sort_blocks(MaskSource *source, i64 row) {
    const Array *array = &source->function.arrays[0];
    int length = distinct_size(array, 3), gap = 1;
    int *blocks = (int *)((char *)source + array->data) + row * length;
    while (gap < length / 3) gap = 3 * gap + 1;
    for (; gap > 0; gap /= 3) {
        for (int i = gap; i < length; i++) {
            int block = blocks[i], place = i;
            for (; place >= gap && blocks[place - gap] > block; place -= gap) blocks[place] = blocks[place - gap];
            blocks[place] = block;
        }
    }
}

/* ---- 3. Classify each patch, a square of RECORD_CELLS cells a side ---- */

INLINE i64 patch_count(const BuiltMask *mask) {
    return plane_count(&mask->shape) * divide_up(mask->rows, RECORD_CELLS) * mask->record_count;
}

INLINE void classify_patch(const BuiltMask *mask, i64 patch, MaskScratch scratch) {
    const MaskShape *shape = &mask->shape;
    int across = mask->record_count, down = divide_up(mask->rows, RECORD_CELLS);
    int first_column = (int)(patch % across) * RECORD_CELLS, first_row = (int)(patch / across % down) * RECORD_CELLS;
    int rows = min_int(mask->rows - first_row, RECORD_CELLS);
    int columns = min_int(mask->columns - first_column, RECORD_CELLS);
    i64 plane = patch / across / down;
    MaskBox box = cell_box(shape, plane, first_row, first_column);
    box.rows = cell_tokens(first_row, rows, shape->seq_q);
    box.keys = cell_tokens(first_column, columns, shape->seq_kv);
    int guess = guess_box(&mask->head->source, &box, scratch);
    for (int row = first_row; row < first_row + rows; row++) {
        MaskRecord record = {guess == SOME_SEEN ? (u32)bits_below(columns) : 0, 0, 0};
        box.rows = cell_tokens(row, 1, shape->seq_q);
        if (guess == SOME_OF_EACH) record = classify_record(&mask->head->source, &box, scratch);
        *record_of(mask, plane, row, first_column) = record;
    }
}

/* ---- 4. Count the seen cells of each column. An item is the columns of one record, in one plane. ---- */

INLINE i64 stripe_count(const BuiltMask *mask) { return plane_count(&mask->shape) * mask->record_count; }

INLINE void count_stripe(const BuiltMask *mask, i64 stripe) {
    i64 plane = stripe / mask->record_count;
    int first = (int)(stripe % mask->record_count) * RECORD_CELLS;
    u32 *counts = mask->column_cells + plane * mask->columns + first;
    for (int i = 0; i < min_int(mask->columns - first, RECORD_CELLS); i++) counts[i] = 0;
    for (int row = 0; row < mask->rows; row++)
        for (u32 seen = record_of(mask, plane, row, first)->seen; seen; seen &= seen - 1) counts[first_bit(seen)]++;
}

/* ---- 5. Count the partial cells of each line, in the place of its slot ---- */

INLINE void count_line(const BuiltMask *mask, i64 line) {
    const MaskRecord *records = mask->records + line * mask->record_count;
    u32 count = 0;
    for (int i = 0; i < mask->record_count; i++)
        if (records[i].partial) count += (u32)count_bits(records[i].partial);
    mask->line_slots[line] = count;
}

/* ---- 6. Give each line its first slot: a running sum, which stops growing where the slots end ---- */

INLINE void place_lines(const BuiltMask *mask) {
    u32 slot = 0;
    for (i64 line = 0; line < line_count(mask); line++) {
        u32 count = mask->line_slots[line];
        mask->line_slots[line] = slot;
        slot = (u32)min_i64((i64)slot + count, mask->shape.slots);
    }
}

/* ---- 7. Give each record of a line its slot, and fill the bitmaps ---- */

INLINE void fill_cell(const BuiltMask *mask, i64 line, int column, u32 slot, Strips strips) {
    MaskBox box = cell_box(&mask->shape, line / mask->rows, (int)(line % mask->rows), column);
    u64 words[CELL] = {0};
    source_words(&mask->head->source, &box, strips, words);
    for (int query = 0; query < CELL; query++) mask->bitmaps[(i64)slot * CELL + query] = to_quarters(words[query]);
}

INLINE void fill_line(const BuiltMask *mask, i64 line, Strips strips) {
    MaskRecord *records = mask->records + line * mask->record_count;
    u32 slot = mask->line_slots[line];
    for (int i = 0; i < mask->record_count; i++) {
        records[i].slot = slot;
        for (u32 partial = records[i].partial; partial && slot < (u32)mask->shape.slots; partial &= partial - 1)
            fill_cell(mask, line, i * RECORD_CELLS + first_bit(partial), slot++, strips);
    }
}

#endif
