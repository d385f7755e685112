/* Deals the steps of kernels/mask/build.h out to the CPU's threads. */
#include <fenv.h>
#include <stdatomic.h>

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
    copy_group(&build->mask.head->source, build->array, &build->recipe->given[build->array], group);
}

static void pack(const builder *build, int64_t row, MaskScratch scratch) {
    (void)scratch;
    pack_cells(build->mask.head, &build->recipe->given[0], row, 0, build->mask.by_key.line_count);
}

static void sort(const builder *build, int64_t row, MaskScratch scratch) {
    (void)scratch;
    sort_blocks(&build->mask.head->source, row);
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
    int guess = guess_box(&mask->head->source, &box, scratch);
    u64 words[64] = {0};
    for (int row = patch.rows.begin; row < patch.rows.end; row++) {
        box.rows = cell_tokens(row, 1, mask->shape.seq_q);
        *record_of(&mask->by_query, patch.plane, row, patch.columns.begin) =
            guess == SOME_OF_EACH ? classify_record(&mask->head->source, &box, scratch)
                                  : record_of_guess(&patch, guess);
        words[row - patch.rows.begin] = patch_word(mask, &patch, row - patch.rows.begin);
    }
    if (guess != SOME_HIDDEN) transpose(words);
    for (int i = 0; i < RECORD_CELLS; i++) store_patch_column(mask, &patch, words, i);
}

static void count(const builder *build, int64_t line, MaskScratch scratch) {
    (void)scratch;
    count_line(build->side, line);
}

static void place(const builder *build, int64_t line, MaskScratch scratch) {
    (void)scratch;
    place_records(&build->mask, build->side, line);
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
