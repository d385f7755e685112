/* A mask's meaning: its source, asked about one pair. The cells that a build makes of it are never read. */
#include "mask/cells.h"
#include "reference/reference.h"

static int64_t element(const MaskSource *source, int which, const rg_ref_row *row, int64_t list, int64_t entry) {
    const Array *array = &source->function.arrays[which];
    const i64 *strides = array->strides;
    int64_t at = row->sequence->index * strides[0] + row->head * strides[1] + list * strides[2] + entry * strides[3];
    return load_value((const char *)source + array->data, array->type, at).integer;
}

static bool function_shows(const Function *function, const rg_ref_row *row, int64_t key) {
    Value values[MOST_NODES] = {0};
    const int at[INDICES] = {(int)row->sequence->index, (int)row->head, (int)row->index, (int)key};
    return function_run(function, at, 0, (Strips){values, 1})->integer;
}

static bool entry_shows(const MaskSource *source, const rg_ref_row *row, int64_t entry, int64_t key) {
    if (source->kind == MASK_BLOCKS)
        return element(source, 0, row, row->index / source->block_rows, entry) == key / source->block_keys;
    return element(source, 0, row, row->index, entry) <= key && key < element(source, 1, row, row->index, entry);
}

bool rg_ref_mask_shows(const regard_mask *mask, const rg_ref_row *row, int64_t key) {
    const MaskSource *source = &((const MaskHead *)mask->data)->source;
    if (source->kind == MASK_FUNCTION) return function_shows(&source->function, row, key);
    if (source->kind == MASK_DENSE) return (uint64_t)element(source, 0, row, row->index, key / 64) >> key % 64 & 1;
    for (int64_t entry = 0; entry < source->function.arrays[0].sizes[3]; entry++)
        if (entry_shows(source, row, entry, key)) return true;
    return false;
}
