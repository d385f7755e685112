/* The steps of a build, in order. Each is done for a number of items that the declared shapes give. The items of one
 * step write different memory, so any threads may take them. The head must be in place before the first.
 *
 * Here is what the CPU and a GPU have in common. src/mask/build.c gives an item to a thread, and build_mask.cu to a
 * warp. */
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
    UNROLL for (int axis = ARRAY_RANK - 1; axis >= 0; axis--) {
        int size = distinct_size(array, axis);
        i64 outer = size == 1 ? element : element < size ? 0 : floor_divide(element, size);
        indices[axis] = (int)(element - outer * size);
        element = outer;
    }
}

INLINE void advance_indices(const Array *array, int indices[ARRAY_RANK]) {
    UNROLL for (int axis = ARRAY_RANK - 1; axis >= 0; axis--) {
        if (++indices[axis] < distinct_size(array, axis)) return;
        indices[axis] = 0;
    }
}

INLINE i64 given_element(const GivenArray *given, const int indices[ARRAY_RANK]) {
    i64 element = 0;
    UNROLL for (int axis = 0; axis < ARRAY_RANK; axis++) element += indices[axis] * given->strides[axis];
    return element;
}

INLINE i64 group_count(const Array *array) { return (array->count + GROUP - 1) / GROUP; }

enum { RUN = 8 }; /* elements that are read before any is written, so that a GPU waits for them together */

/* Copies the run that starts at element `first`, moves its indices on, and returns its bounds. Past the array's end it
 * writes nothing. */
INLINE Bounds copy_run(char *base, const Array *array, const GivenArray *given, i64 first, int indices[ARRAY_RANK]) {
    int count = (int)min_i64(RUN, array->count - first), type = array->type;
    char *data = base + array->data;
    i64 from[RUN];
    Value values[RUN];
    UNROLL for (int i = 0; i < RUN; i++) {
        from[i] = given_element(given, indices);
        advance_indices(array, indices);
    }
    load_values(given->data, given->type, from, RUN, values);
    Bounds bounds = no_bounds(type);
    UNROLL for (int i = 0; i < RUN; i++) {
        if (i >= count) break;
        if (type == TYPE_I32) values[i].integer = clamp_i64(values[i].integer, -LARGEST_I32 - 1, LARGEST_I32);
        store_value(data, type, first + i, values[i]);
        bounds = i ? join_bounds(bounds, value_bounds(values[i]), type) : value_bounds(values[i]);
    }
    return bounds;
}

INLINE Bounds *group_bounds(MaskSource *source, const Array *array, i64 group) {
    return (Bounds *)((char *)source + array->bounds) + group;
}

/* Dense bools are packed instead. This gives a bit for each of a word's bytes that is not 0. */
INLINE u32 pack_eight(u64 word) {
    const u64 low_seven = 0x7F7F7F7F7F7F7F7Full;
    u64 tops = (word | ((word & low_seven) + low_seven)) & ~low_seven;
    return (u32)(tops * 0x0002040810204081ull >> 56);
}

/* For up to a cell's keys, from bit 0 on. */
INLINE u64 pack_singly(const u8 *bytes, i64 stride, Range keys) {
    u64 word = 0;
    for (int key = keys.begin; key < keys.end; key++) word |= (u64)(bytes[key * stride] != 0) << (key - keys.begin);
    return word;
}

/* The rows of a dense source, or the lists of blocks. */
INLINE i64 distinct_rows(const Array *array) { return array->count ? array->count / distinct_size(array, 3) : 0; }

/* ---- 2. Sort each list of blocks ---- */

INLINE int *blocks_of(MaskSource *source, i64 row) {
    const Array *array = &source->function.arrays[0];
    return (int *)((char *)source + array->data) + row * distinct_size(array, 3);
}

/* ---- 3. Classify each patch, a square of RECORD_CELLS cells a side, which holds whole records of both sides ---- */

INLINE i64 patch_count(const BuiltMask *mask) {
    return plane_count(&mask->shape) * mask->by_key.record_count * mask->by_query.record_count;
}

/* For each line of a patch that has this many cells along it. */
INLINE MaskRecord record_of_guess(int cells, int guess) {
    u32 all = (u32)bits_below(cells);
    CellBits bits = {guess & SOME_SEEN ? all : 0, guess & SOME_HIDDEN ? all : 0};
    return record_of_bits(bits);
}

/* From the cell at this row and column. */
INLINE MaskBox box_of_cells(const MaskShape *shape, i64 plane, int row, int rows, int column, int columns) {
    i64 batch = floor_divide(plane, plane_heads(shape));
    MaskBox box = {(int)batch, (int)(plane - batch * plane_heads(shape)), cell_tokens(row, rows, shape->seq_q),
                   cell_tokens(column, columns, shape->seq_kv)};
    return box;
}

/* ---- 4. Count each line of each side. Here lines are numbered through all planes. ---- */

INLINE i64 all_lines(const BuiltMask *mask, const MaskSide *side) {
    return plane_count(&mask->shape) * side->line_count;
}

/* ---- 5. Give each line its first slot, and then each of its records. Slots stop rising where they end. ---- */

INLINE u32 slot_after(const MaskShape *shape, u32 slot, u32 partial) {
    return (u32)min_i64((i64)slot + partial, shape->slots);
}

/* ---- 6. Evaluate each partial cell, and fill its bitmap on both sides ---- */

INLINE void store_word(const BuiltMask *mask, const MaskSide *side, u32 slot, const u64 words[CELL], int token) {
    if (slot < (u32)mask->shape.slots) side->bitmaps[(i64)slot * CELL + token] = to_quarters(words[token]);
}

#endif
