/* The steps of a build, in order. Each is done for a number of items that the declared shapes give. The items of one
 * step write different memory, so any threads may take them. The head must be in place before the first.
 *
 * src/mask/build.c deals them out to the CPU's threads, and build_mask.cu to a GPU's. */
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

/* Dense bools are packed instead: here the cells [first, end) of a row. */
INLINE void pack_cells(MaskHead *head, const GivenArray *given, i64 row, int first, int end) {
    const Array *array = &head->source.function.arrays[0];
    int indices[ARRAY_RANK];
    indices_of(array, row * array->sizes[3], indices);
    const u8 *bytes = (const u8 *)given->data + given_element(given, indices);
    u64 *words = (u64 *)((char *)&head->source + array->data) + row * array->sizes[3];
    for (int cell = first; cell < end; cell++) {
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

/* ---- 3. Classify each patch, a square of RECORD_CELLS cells a side, which holds whole records of both sides ---- */

INLINE i64 patch_count(const BuiltMask *mask) {
    return plane_count(&mask->shape) * mask->by_key.record_count * mask->by_query.record_count;
}

typedef struct {
    i64 plane;
    Range rows, columns; /* of cells */
    MaskBox box;
} Patch;

INLINE Patch patch_at(const BuiltMask *mask, i64 index) {
    int across = mask->by_query.record_count, down = mask->by_key.record_count;
    int column = (int)(index % across) * RECORD_CELLS, row = (int)(index / across % down) * RECORD_CELLS;
    Patch patch = {index / across / down,
                   {row, min_int(row + RECORD_CELLS, mask->by_query.line_count)},
                   {column, min_int(column + RECORD_CELLS, mask->by_key.line_count)},
                   cell_box(&mask->shape, index / across / down, row, column)};
    patch.box.rows = cell_tokens(row, RECORD_CELLS, mask->shape.seq_q);
    patch.box.keys = cell_tokens(column, RECORD_CELLS, mask->shape.seq_kv);
    return patch;
}

/* For each of the patch's rows. An undecided patch's cells all pass for partial. */
INLINE MaskRecord record_of_guess(const Patch *patch, int guess) {
    u32 all = (u32)bits_below(patch->columns.end - patch->columns.begin);
    CellBits bits = {guess & SOME_SEEN ? all : 0, guess & SOME_HIDDEN ? all : 0};
    return record_of_bits(bits);
}

/* The seen bits of the patch's i-th row, then its partial bits. The transpose of these words gives the side by key. */
INLINE u64 patch_word(const BuiltMask *mask, const Patch *patch, int i) {
    if (patch->rows.begin + i >= patch->rows.end) return 0;
    const MaskRecord *record = record_of(&mask->by_query, patch->plane, patch->rows.begin + i, patch->columns.begin);
    return record->seen | (u64)record->partial << RECORD_CELLS;
}

INLINE void store_patch_column(const BuiltMask *mask, const Patch *patch, const u64 transposed[64], int i) {
    if (patch->columns.begin + i >= patch->columns.end) return;
    MaskRecord record = {(u32)transposed[i], (u32)transposed[RECORD_CELLS + i], 0, 0};
    *record_of(&mask->by_key, patch->plane, patch->columns.begin + i, patch->rows.begin) = record;
}

/* ---- 4. Count each line of each side. Here lines are numbered through all planes. ---- */

INLINE i64 all_lines(const BuiltMask *mask, const MaskSide *side) {
    return plane_count(&mask->shape) * side->line_count;
}

INLINE void count_line(const MaskSide *side, i64 line) {
    MaskRecord *records = side->records + line * side->record_count;
    MaskLine total = {0, 0, 0};
    u32 pairs = 0;
    for (int i = 0; i < side->record_count; i++) {
        u32 seen = records[i].seen;
        records[i].pairs_before = pairs;
        if (!seen) continue;
        total.seen += (u32)count_bits(seen);
        total.slot += (u32)count_bits(records[i].partial);
        total.busy |= 1ull << (i >> side->grain);
        pairs += count_pairs(seen);
    }
    side->lines[line] = total;
}

/* ---- 5. Give each line its first slot, and then each of its records. Slots stop rising where they end. ---- */

INLINE u32 slot_after(const MaskShape *shape, u32 slot, u32 partial) {
    return (u32)min_i64((i64)slot + partial, shape->slots);
}

INLINE void place_records(const BuiltMask *mask, const MaskSide *side, i64 line) {
    MaskRecord *records = side->records + line * side->record_count;
    u32 slot = side->lines[line].slot;
    for (int i = 0; i < side->record_count; i++) {
        records[i].slot = slot;
        if (records[i].partial) slot = slot_after(&mask->shape, slot, (u32)count_bits(records[i].partial));
    }
}

/* ---- 6. Evaluate each partial cell, and fill its bitmap on both sides ---- */

INLINE void store_word(const BuiltMask *mask, const MaskSide *side, u32 slot, const u64 words[CELL], int token) {
    if (slot < (u32)mask->shape.slots) side->bitmaps[(i64)slot * CELL + token] = to_quarters(words[token]);
}

#endif
