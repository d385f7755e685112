#include "gpu/mask/build.h"

#include <string.h>

#include "gpu/faults.h"
#include "gpu/mask/program.h"
#include "gpu/plan.h"
#include "mask/spec.h"
#include "problem/built_mask.h"
#include "problem/error.h"
#include "problem/integers.h"

/* Cells differ in cost, and warps in how many they find. With more CTAs than fit at once, the GPU evens that out. */
enum { SETTLING_WAVES = 2 };

const rg_family rg_build_mask_family = {.engine = "gpu",
                                        .name = "build_mask",
                                        .source = "mask/build_mask.cu",
                                        .entry = "regard_build_mask_step",
                                        .cta = {32, BUILD_SHARED}};

typedef struct {
    const rg_recipe *recipe;
    rg_gpu_plan plan;
    BuildParams params;
    bool has_launched;
} builder;

/* An SM divides its memory between L1 and shared memory only when it is idle. So a step that needs more of the latter
 * than the one before does not overlap it, and nor does the first. */
static regard_status launch_ctas(builder *build, int step, int64_t ctas, int shared_bytes) {
    rg_stage *stage = &build->plan.stages[0];
    bool overlaps = build->has_launched && shared_bytes <= stage->cta.shared_bytes;
    stage->cta.shared_bytes = shared_bytes;
    build->params.step = step;
    build->has_launched = true;
    return rg_launch_stage(&build->plan, stage, (uint32_t)ctas, overlaps, build->recipe->args.run.stream,
                           &build->params);
}

/* How many CTAs fit at once. The driver keeps 1 KiB for each. */
static int wave_of(const builder *build, int shared_bytes) {
    const rg_device *device = &build->plan.device;
    return device->multiprocessors *
           clamp_int((device->shared_bytes + 1024) / (shared_bytes + 1024), 1, BUILD_CTAS_AN_SM);
}

/* For a step that has at most so many items. */
static regard_status launch(builder *build, int step, int64_t items, int shared_bytes) {
    build->params.items = items;
    return launch_ctas(build, step, rg_min(items, wave_of(build, shared_bytes)), shared_bytes);
}

static regard_status send_head(builder *build) {
    BuildParams *p = &build->params;
    for (size_t sent = 0; sent < sizeof(MaskHead); sent += sizeof p->with.piece) {
        int64_t bytes = rg_min((int64_t)(sizeof(MaskHead) - sent), sizeof p->with.piece);
        memcpy(p->with.piece, (const char *)&build->recipe->head + sent, (size_t)bytes);
        p->which = (int)(sent / sizeof p->with.piece);
        p->items = bytes / (int64_t)sizeof(u64);
        RG_TRY(launch_ctas(build, STEP_HEAD, rg_divide_up(p->items, 32), 0));
    }
    return REGARD_OK;
}

static regard_status take_source(builder *build) {
    const MaskSource *source = &build->recipe->head.source;
    BuildParams *p = &build->params;
    for (int i = 0; i < source->function.array_count; i++) {
        p->given = build->recipe->given[i];
        p->array = source->function.arrays[i];
        if (source->kind == MASK_DENSE)
            return launch(build, STEP_PACK, rg_divide_up(p->array.count, (int64_t)32 * PACKED_AT_ONCE), 0);
        RG_TRY(launch(build, STEP_COPY, rg_divide_up(p->array.count, (int64_t)32 * RUN), 0));
    }
    int length = distinct_size(&p->array, 3);
    if (source->kind != MASK_BLOCKS || length < 2) return REGARD_OK;
    return launch(build, STEP_SORT, rg_divide_up(distinct_rows(&p->array), lists_at_once(length)),
                  SORTED_IN_SHARED * (int)sizeof(int));
}

static bool is_prime(int number) {
    for (int divisor = 2; divisor * divisor <= number; divisor++)
        if (number % divisor == 0) return false;
    return true;
}

static regard_status classify(builder *build, int cell_bytes) {
    const MaskSource *source = &build->recipe->head.source;
    BuildParams *p = &build->params;
    int lane_bytes = LANE_BOUNDS_BYTES(source->function.node_count);
    for (p->bounding_lanes = 32; p->bounding_lanes * lane_bytes > BUILD_SHARED;) p->bounding_lanes /= 2;
    int64_t patches = patch_count(&p->mask);
    RG_TRY(launch(build, STEP_GUESS_PATCHES, patch_column_warps(&p->mask) * p->mask.by_key.record_count,
                  p->bounding_lanes * lane_bytes));
    RG_TRY(launch(build, STEP_GUESS_CELLS, patches * RECORD_CELLS, p->bounding_lanes * lane_bytes));
    if (source->kind == MASK_DENSE) return REGARD_OK; /* its guesses are exact */

    /* A prime number of warps, so that a stripe of cells falls to all of them. */
    int64_t cells = all_lines(&p->mask, &p->mask.by_query) * p->mask.by_key.line_count;
    int ctas = (int)rg_min(cells, (int64_t)SETTLING_WAVES * wave_of(build, cell_bytes));
    while (!is_prime(ctas)) ctas--;
    return launch_ctas(build, STEP_SETTLE, ctas, cell_bytes);
}

static regard_status launch_steps(builder *build) {
    const MaskSource *source = &build->recipe->head.source;
    const BuiltMask *mask = &build->params.mask;
    RG_TRY(send_head(build));
    RG_TRY(take_source(build));
    int cell_bytes = source->kind == MASK_FUNCTION ? rg_arrange_function(&source->function, &build->params.with.program)
                                                   : PROGRAM_SHARED(0, CELL);
    RG_TRY(classify(build, cell_bytes));
    RG_TRY(launch(build, STEP_PLACE, all_lines(mask, &mask->by_query) + all_lines(mask, &mask->by_key), 0));
    RG_TRY(launch(build, STEP_PLACE_LEADERS, plane_count(&mask->shape) * mask->by_key.record_count, 0));
    return launch(build, STEP_FILL, 2 * (int64_t)mask->shape.slots, cell_bytes);
}

regard_status rg_build_mask_on_gpu(const rg_recipe *recipe) {
    int device = recipe->args.device_index;
    builder build = {.recipe = recipe,
                     .plan = {.stage_count = 1, .stages[0].variant.family = &rg_build_mask_family},
                     .params.mask = rg_built_mask(&recipe->args.mask)};
    RG_TRY(rg_gpu_take_fault(device));
    RG_TRY(rg_cuda_describe_device(device, &build.plan.device));
    RG_TRY(rg_load_stages(&build.plan, device));

    void *previous;
    RG_TRY(rg_cuda_enter(device, &previous));
    regard_status status = launch_steps(&build);
    rg_cuda_leave(previous);
    return status;
}
