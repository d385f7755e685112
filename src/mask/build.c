/* Deals the steps of kernels/mask/build.h out to the CPU's threads. */
#include <fenv.h>
#include <stdatomic.h>
#include <string.h>

#include "cpu/pool.h"
#include "mask/read.h"
#include "mask/recipe.h"
#include "problem/built_mask.h"
#include "problem/integers.h"

/* How many items of each step are worth waking a thread for. */
enum { GROUPS_AT_A_TIME = 1024, ROWS_AT_A_TIME = 256, LINES_TO_COUNT = 1024, LINES_TO_FILL = 8 };

typedef struct {
    const rg_recipe *recipe;
    BuiltMask mask;
    int threads;
    int array;            /* that is being copied */
    const MaskSide *side; /* that is being counted */
} builder;

typedef void (*step)(const builder *build, int64_t item, MaskScratch scratch);

typedef struct {
    const builder *build;
    step work;
    int64_t items, share;
    _Atomic int64_t next;
} queue;

/* A function's real values must not depend on the floating-point mode that the host left in a thread. */
static void drain(void *context, int64_t begin, int64_t end) {
    queue *shared = context;
    if (begin >= end) return;
    Value values[MOST_NODES * RG_STRIP];
    Bounds bounds[MOST_NODES];
    fenv_t host;
    fegetenv(&host);
    fesetenv(FE_DFL_ENV);
    for (int64_t first; (first = atomic_fetch_add(&shared->next, shared->share)) < shared->items;)
        for (int64_t item = first; item < rg_min(first + shared->share, shared->items); item++)
            shared->work(shared->build, item, (MaskScratch){{values, RG_STRIP}, bounds});
    fesetenv(&host);
}

static void for_each(const builder *build, int64_t items, int64_t share, step work) {
    queue shared = {build, work, items, share, 0};
    rg_run_tasks(&build->recipe->args.run, rg_min(build->threads, rg_divide_up(items, share)), drain, &shared);
}

static void copy(const builder *build, int64_t group, MaskScratch scratch) {
    (void)scratch;
    MaskSource *source = &build->mask.head->source;
    const Array array = source->function.arrays[build->array];
    int indices[ARRAY_RANK];
    indices_of(&array, group * GROUP, indices);
    Bounds bounds = no_bounds(array.type);
    for (int64_t first = group * GROUP; first < rg_min((group + 1) * GROUP, array.count); first += RUN) {
        Bounds own = copy_run((char *)source, &array, &build->recipe->given[build->array], first, indices);
        bounds = first % GROUP ? join_bounds(bounds, own, array.type) : own;
    }
    *group_bounds(source, &array, group) = bounds;
}

static u64 pack_adjacent(const u8 *bytes) {
    u64 word = 0;
    for (int key = 0; key < CELL; key += 8) {
        u64 eight;
        memcpy(&eight, bytes + key, sizeof eight);
        word |= (u64)pack_eight(eight) << key;
    }
    return word;
}

static void pack(const builder *build, int64_t row, MaskScratch scratch) {
    (void)scratch;
    MaskSource *source = &build->mask.head->source;
    const Array *array = &source->function.arrays[0];
    const GivenArray *given = &build->recipe->given[0];
    int indices[ARRAY_RANK], cells = array->sizes[3];
    indices_of(array, row * cells, indices);
    const u8 *bytes = (const u8 *)given->data + given_element(given, indices);
    u64 *words = (u64 *)((char *)source + array->data) + row * cells;
    for (int cell = 0; cell < cells; cell++) {
        Range keys = cell_tokens(cell, 1, build->mask.shape.seq_kv);
        bool is_adjacent = given->strides[3] == 1 && keys.end - keys.begin == CELL;
        words[cell] = is_adjacent ? pack_adjacent(bytes + keys.begin) : pack_singly(bytes, given->strides[3], keys);
    }
}

/* By Shell's method, which needs no memory. */
static void sort(const builder *build, int64_t row, MaskScratch scratch) {
    (void)scratch;
    MaskSource *source = &build->mask.head->source;
    int length = distinct_size(&source->function.arrays[0], 3), gap = 1, *blocks = blocks_of(source, row);
    while (gap < length / 3) gap = 3 * gap + 1;
    for (; gap > 0; gap /= 3) {
        for (int i = gap; i < length; i++) {
            int block = blocks[i], place = i;
            for (; place >= gap && blocks[place - gap] > block; place -= gap) blocks[place] = blocks[place - gap];
            blocks[place] = block;
        }
    }
}

typedef struct {
    i64 plane;
    Range rows, columns; /* of cells */
    MaskBox box;
} Patch;

static Patch patch_at(const BuiltMask *mask, i64 index) {
    int across = mask->by_query.record_count, down = mask->by_key.record_count;
    int column = (int)(index % across) * RECORD_CELLS, row = (int)(index / across % down) * RECORD_CELLS;
    Patch patch = {index / across / down,
                   {row, min_int(row + RECORD_CELLS, mask->by_query.line_count)},
                   {column, min_int(column + RECORD_CELLS, mask->by_key.line_count)},
                   box_of_cells(&mask->shape, index / across / down, row, RECORD_CELLS, column, RECORD_CELLS)};
    return patch;
}

/* The seen bits of the patch's i-th row, then its partial bits. The transpose of these words gives the side by key. */
static u64 patch_word(const BuiltMask *mask, const Patch *patch, int i) {
    if (patch->rows.begin + i >= patch->rows.end) return 0;
    const MaskRecord *record = record_of(&mask->by_query, patch->plane, patch->rows.begin + i, patch->columns.begin);
    return record->seen | (u64)record->partial << RECORD_CELLS;
}

static void store_patch_column(const BuiltMask *mask, const Patch *patch, const u64 transposed[64], int i) {
    if (patch->columns.begin + i >= patch->columns.end) return;
    MaskRecord record = {(u32)transposed[i], (u32)transposed[RECORD_CELLS + i], 0, 0};
    *record_of(&mask->by_key, patch->plane, patch->columns.begin + i, patch->rows.begin) = record;
}

static void transpose(u64 words[64]) {
#pragma GCC unroll 6
    for (int digit = 0; digit < 6; digit++)
        for (int pair = 0; pair < 32; pair++) transpose_pair(words, digit, pair);
}

static void classify(const builder *build, int64_t index, MaskScratch scratch) {
    const BuiltMask *mask = &build->mask;
    Patch patch = patch_at(mask, index);
    MaskBox box = patch.box;
    int guess = guess_box(&mask->head->source, &box, 0, scratch.bounds);
    u64 words[64] = {0};
    for (int row = patch.rows.begin; row < patch.rows.end; row++) {
        box.rows = cell_tokens(row, 1, mask->shape.seq_q);
        *record_of(&mask->by_query, patch.plane, row, patch.columns.begin) =
            guess == SOME_OF_EACH ? classify_record(&mask->head->source, &box, scratch)
                                  : record_of_guess(patch.columns.end - patch.columns.begin, guess);
        words[row - patch.rows.begin] = patch_word(mask, &patch, row - patch.rows.begin);
    }
    if (guess != SOME_HIDDEN) transpose(words);
    for (int i = 0; i < RECORD_CELLS; i++) store_patch_column(mask, &patch, words, i);
}

static void count(const builder *build, int64_t line, MaskScratch scratch) {
    (void)scratch;
    const MaskSide *side = build->side;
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

static void place(const builder *build, int64_t line, MaskScratch scratch) {
    (void)scratch;
    const MaskSide *side = build->side;
    MaskRecord *records = side->records + line * side->record_count;
    u32 slot = side->lines[line].slot;
    for (int i = 0; i < side->record_count; i++) {
        records[i].slot = slot;
        if (records[i].partial) slot = slot_after(&build->mask.shape, slot, (u32)count_bits(records[i].partial));
    }
}

static void fill_cell(const BuiltMask *mask, int64_t plane, int row, int column, Strips strips) {
    u32 by_query = cell_slot(record_of(&mask->by_query, plane, row, column), column);
    u32 by_key = cell_slot(record_of(&mask->by_key, plane, column, row), row);
    if (rg_min(by_query, by_key) >= mask->shape.slots) return;
    MaskBox box = cell_box(&mask->shape, plane, row, column);
    u64 words[CELL] = {0};
    source_words(&mask->head->source, &box, strips, words);
    for (int query = 0; query < CELL; query++) store_word(mask, &mask->by_query, by_query, words, query);
    transpose(words);
    for (int key = 0; key < CELL; key++) store_word(mask, &mask->by_key, by_key, words, key);
}

static void fill(const builder *build, int64_t line, MaskScratch scratch) {
    const MaskSide *side = &build->mask.by_query;
    const MaskRecord *records = side->records + line * side->record_count;
    for (int i = 0; i < side->record_count; i++)
        for (u32 partial = records[i].partial; partial; partial &= partial - 1)
            fill_cell(&build->mask, line / side->line_count, (int)(line % side->line_count),
                      i * RECORD_CELLS + first_bit(partial), scratch.strips);
}

static void take_source(builder *build) {
    const MaskSource *source = &build->recipe->head.source;
    const Array *arrays = source->function.arrays;
    if (source->kind == MASK_DENSE) {
        for_each(build, distinct_rows(&arrays[0]), ROWS_AT_A_TIME, pack);
        return;
    }
    for (build->array = 0; build->array < source->function.array_count; build->array++)
        for_each(build, group_count(&arrays[build->array]), GROUPS_AT_A_TIME, copy);
    if (source->kind == MASK_BLOCKS) for_each(build, distinct_rows(&arrays[0]), ROWS_AT_A_TIME, sort);
}

/* In the order of planes and lines. */
static void place_lines(const BuiltMask *mask, const MaskSide *side) {
    int64_t before = 0;
    for (int64_t line = 0; line < all_lines(mask, side); line++) {
        u32 count = side->lines[line].slot;
        side->lines[line].slot = (u32)rg_min(before, mask->shape.slots);
        before += count;
    }
    mask->head->partial_cells[side == &mask->by_key] = (u32)rg_min(before, UINT32_MAX);
    mask->head->has_spilled = before > mask->shape.slots;
}

static void deal_slots(builder *build, const MaskSide *side) {
    build->side = side;
    for_each(build, all_lines(&build->mask, side), LINES_TO_COUNT, count);
    place_lines(&build->mask, side);
    for_each(build, all_lines(&build->mask, side), LINES_TO_COUNT, place);
}

void rg_build_mask_on_host(const rg_recipe *recipe) {
    int threads = recipe->args.run.threads;
    builder build = {recipe, rg_built_mask(&recipe->args.mask), threads ? threads : rg_available_cores(), 0, NULL};
    *build.mask.head = recipe->head;
    take_source(&build);
    for_each(&build, patch_count(&build.mask), 1, classify);
    deal_slots(&build, &build.mask.by_query);
    deal_slots(&build, &build.mask.by_key);
    for_each(&build, all_lines(&build.mask, &build.mask.by_query), LINES_TO_FILL, fill);
}
