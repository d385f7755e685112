/* What a mask was built from. The mask's memory holds a copy, so nothing outside it is read after the build. */
#ifndef MASK_SOURCE_H
#define MASK_SOURCE_H

#include "mask/bits.h"
#include "mask/function.h"
#include "math/band.h"

/* The values of regard_mask_kind. */
enum { MASK_FUNCTION = 1, MASK_DENSE, MASK_INTERVALS, MASK_BLOCKS };

/* A cell is this many queries by this many keys, counted from its sequence's start. */
enum { CELL = 64 };

/* The other kinds have no nodes, and use the function's arrays:
 *
 *   dense       0: [batch, head, query, cell], of words with a bit for each key
 *   intervals   0 and 1: begin and end, [batch, head, query, n]
 *   blocks      0: [batch, head, query block, n], each list in rising order
 *
 * Intervals and blocks are both lists of key ranges, each list for `block_rows` queries. */
typedef struct {
    Function function;
    int kind;
    int block_rows, block_keys; /* 1 for every kind but blocks */
    int reserved;
} MaskSource;

/* Some queries and keys of one batch entry and head, within the mask's sizes. */
typedef struct {
    int batch, head;
    Range rows, keys;
} MaskBox;

/* Where a row of array `which` starts. */
INLINE const char *source_row(const MaskSource *source, int which, const MaskBox *box, int row) {
    const Array *array = &source->function.arrays[which];
    i64 element = box->batch * array->strides[0] + box->head * array->strides[1] + row * array->strides[2];
    return (const char *)source + array->data + element * type_bytes(array->type);
}

/* ---- Lists ---- */

typedef struct {
    const int *first, *second; /* the chosen blocks, or the begins and the ends */
    i64 first_stride, second_stride;
    int length;
} KeyList;

INLINE KeyList source_list(const MaskSource *source, const MaskBox *box, int query) {
    const Array *arrays = source->function.arrays;
    int second = source->kind == MASK_INTERVALS, row = query / source->block_rows;
    KeyList list = {(const int *)source_row(source, 0, box, row), (const int *)source_row(source, second, box, row),
                    arrays[0].strides[3], arrays[second].strides[3], arrays[0].sizes[3]};
    return list;
}

/* How many of the sorted blocks come before this one. */
INLINE int blocks_before(KeyList list, int block) {
    int low = 0, high = list.length;
    while (low < high) {
        int middle = (low + high) / 2;
        if (list.first[middle * list.first_stride] < block)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* The entries that may reach the keys. */
INLINE Range list_entries(const MaskSource *source, KeyList list, Range keys) {
    Range entries = {0, list.length};
    if (source->kind == MASK_INTERVALS) return entries;
    entries.begin = blocks_before(list, keys.begin / source->block_keys);
    entries.end = blocks_before(list, (keys.end - 1) / source->block_keys + 1);
    return entries;
}

/* The part of `keys` that one of those entries shows, counted from their first. */
INLINE Range list_range(const MaskSource *source, KeyList list, int entry, Range keys) {
    int begin = list.first[entry * list.first_stride], end = list.second[entry * list.second_stride];
    if (source->kind == MASK_BLOCKS) {
        begin *= source->block_keys;
        end = begin + source->block_keys;
    }
    Range range = {clamp_int(begin, keys.begin, keys.end) - keys.begin,
                   clamp_int(end, keys.begin, keys.end) - keys.begin};
    return range;
}

INLINE u64 list_bits(const MaskSource *source, const MaskBox *box, int query) {
    KeyList list = source_list(source, box, query);
    Range entries = list_entries(source, list, box->keys);
    u64 bits = 0;
    for (int entry = entries.begin; entry < entries.end; entry++) {
        Range range = list_range(source, list, entry, box->keys);
        bits |= bits_between(range.begin, range.end);
    }
    return bits;
}

/* ---- Evaluation ---- */

/* Of a source that is not a function. */
INLINE u64 table_word(const MaskSource *source, const MaskBox *box, int query) {
    if (source->kind != MASK_DENSE) return list_bits(source, box, query);
    return ((const u64 *)source_row(source, 0, box, query))[box->keys.begin / CELL];
}

INLINE void function_words(const Function *function, const MaskBox *box, Strips strips, u64 *words) {
    int rows = box->rows.end - box->rows.begin, keys = box->keys.end - box->keys.begin;
    for (int row = 0; row < rows; row++) words[row] = 0;
    for (int key = 0; key < keys; key += strips.width) {
        for (int row = 0; row < rows; row++) {
            const int at[INDICES] = {box->batch, box->head, box->rows.begin + row, box->keys.begin + key};
            const Value *seen = function_run(function, at, row ? READS_QUERY : 0, strips);
            u64 bits = 0;
            for (int lane = 0; lane < strips.width; lane++) bits |= (u64)seen[lane].integer << lane;
            words[row] |= (bits << key) & bits_below(keys);
        }
    }
}

/* A word for each row of the box, with a bit for each key. The keys start a cell and lie within it. The strips' width
 * divides CELL. */
INLINE void source_words(const MaskSource *source, const MaskBox *box, Strips strips, u64 *words) {
    if (source->kind == MASK_FUNCTION) {
        function_words(&source->function, box, strips, words);
        return;
    }
    for (int row = 0; row < box->rows.end - box->rows.begin; row++) {
        int query = box->rows.begin + row;
        int repeats = source->kind == MASK_BLOCKS && row && query % source->block_rows;
        words[row] = repeats ? words[row - 1] : table_word(source, box, query);
    }
}

#endif
