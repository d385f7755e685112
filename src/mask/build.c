/* Deals the steps of kernels/mask/build.h out to the CPU's threads. */
#include <fenv.h>
#include <stdatomic.h>

#include "cpu/pool.h"
#include "mask/read.h"
#include "mask/recipe.h"
#include "problem/built_mask.h"
#include "problem/integers.h"

/* How many items of each step are worth waking a thread for. */
enum { GROUPS_AT_A_TIME = 1024, ROWS_AT_A_TIME = 256, STRIPES_TO_COUNT = 32, LINES_TO_COUNT = 1024, LINES_TO_FILL = 8 };

typedef struct {
    const rg_recipe *recipe;
    BuiltMask mask;
    int threads;
    int array; /* that is being copied */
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
    pack_row(build->mask.head, &build->recipe->given[0], row);
}

static void sort(const builder *build, int64_t row, MaskScratch scratch) {
    (void)scratch;
    sort_blocks(&build->mask.head->source, row);
}

static void classify(const builder *build, int64_t patch, MaskScratch scratch) {
    classify_patch(&build->mask, patch, scratch);
}

static void count_seen(const builder *build, int64_t stripe, MaskScratch scratch) {
    (void)scratch;
    count_stripe(&build->mask, stripe);
}

static void count_partial(const builder *build, int64_t line, MaskScratch scratch) {
    (void)scratch;
    count_line(&build->mask, line);
}

static void fill(const builder *build, int64_t line, MaskScratch scratch) {
    fill_line(&build->mask, line, scratch.strips);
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

void rg_build_mask_on_host(const rg_recipe *recipe) {
    int threads = recipe->args.run.threads;
    builder build = {recipe, rg_built_mask(&recipe->args.mask), threads ? threads : rg_available_cores(), 0};
    *build.mask.head = recipe->head;
    take_source(&build);
    for_each(&build, patch_count(&build.mask), 1, classify);
    for_each(&build, stripe_count(&build.mask), STRIPES_TO_COUNT, count_seen);
    for_each(&build, line_count(&build.mask), LINES_TO_COUNT, count_partial);
    place_lines(&build.mask);
    for_each(&build, line_count(&build.mask), LINES_TO_FILL, fill);
}
