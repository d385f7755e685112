#include "gpu/mask/build.h"

#include <string.h>

#include "gpu/faults.h"
#include "gpu/plan.h"
#include "mask/spec.h"
#include "problem/built_mask.h"
#include "problem/error.h"
#include "problem/integers.h"

enum {
    MOST_CTAS = 4095, /* odd, so that a stripe of records falls to all of them */
    WIDEST_STRIP = 8,
    USUAL_SHARED = 25 * 1024
};

const rg_family rg_build_mask_family = {.engine = "gpu",
                                        .name = "build_mask",
                                        .source = "mask/build_mask.cu",
                                        .entry = "regard_build_mask_step",
                                        .cta = {32, BUILD_SHARED(MOST_NODES, 1)}};

typedef struct {
    const rg_recipe *recipe;
    rg_gpu_plan plan;
    BuildParams params;
} builder;

/* `each` is how many items a CTA takes at a time. */
static regard_status launch(builder *build, int step, int64_t items, int each) {
    build->params.step = step;
    build->params.items = items;
    uint32_t ctas = (uint32_t)rg_min(rg_divide_up(items, each), MOST_CTAS);
    return rg_launch_stage(&build->plan, &build->plan.stages[0], ctas, false, build->recipe->args.run.stream,
                           &build->params);
}

static regard_status send_head(builder *build) {
    BuildParams *p = &build->params;
    for (size_t sent = 0; sent < sizeof(MaskHead); sent += sizeof p->piece) {
        int64_t bytes = rg_min((int64_t)(sizeof(MaskHead) - sent), sizeof p->piece);
        memcpy(p->piece, (const char *)&build->recipe->head + sent, (size_t)bytes);
        p->which = (int)(sent / sizeof p->piece);
        RG_TRY(launch(build, STEP_HEAD, bytes / (int64_t)sizeof(u64), 32));
    }
    return REGARD_OK;
}

static regard_status take_source(builder *build) {
    const MaskSource *source = &build->recipe->head.source;
    const Array *arrays = source->function.arrays;
    BuildParams *p = &build->params;
    for (p->which = 0; p->which < source->function.array_count; p->which++) {
        p->given = build->recipe->given[p->which];
        if (source->kind == MASK_DENSE) return launch(build, STEP_PACK, arrays[0].count, 32);
        RG_TRY(launch(build, STEP_COPY, group_count(&arrays[p->which]), 32));
    }
    return source->kind == MASK_BLOCKS ? launch(build, STEP_SORT, distinct_rows(&arrays[0]), 32) : REGARD_OK;
}

static regard_status launch_steps(builder *build) {
    const BuiltMask *mask = &build->params.mask;
    int64_t lines = all_lines(mask, &mask->by_query), records = lines * mask->by_query.record_count;
    RG_TRY(send_head(build));
    RG_TRY(take_source(build));
    RG_TRY(launch(build, STEP_GUESS, patch_count(mask), 32));
    RG_TRY(launch(build, STEP_CLASSIFY, records, 1));
    RG_TRY(launch(build, STEP_TRANSPOSE, patch_count(mask), 1));
    RG_TRY(launch(build, STEP_PLACE, lines + all_lines(mask, &mask->by_key), 32));
    return launch(build, STEP_FILL, records, 1);
}

regard_status rg_build_mask_on_gpu(const rg_recipe *recipe) {
    int device = recipe->args.device_index, nodes = recipe->head.source.function.node_count, width = WIDEST_STRIP;
    while (width > 1 && BUILD_SHARED(nodes, width) > USUAL_SHARED) width /= 2;
    builder build = {.recipe = recipe,
                     .plan = {.stage_count = 1, .stages[0].variant.family = &rg_build_mask_family},
                     .params = {.mask = rg_built_mask(&recipe->args.mask), .nodes = nodes, .width = width}};
    RG_TRY(rg_gpu_take_fault(device));
    RG_TRY(rg_load_stages(&build.plan, device));
    build.plan.stages[0].cta.shared_bytes = BUILD_SHARED(nodes, width);

    void *previous;
    RG_TRY(rg_cuda_enter(device, &previous));
    regard_status status = launch_steps(&build);
    rg_cuda_leave(previous);
    return status;
}
