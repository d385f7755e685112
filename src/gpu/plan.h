/* The state of a GPU engine's plan: a list of stages, each of which is a kernel that a run may launch. */
#ifndef RG_GPU_PLAN_H
#define RG_GPU_PLAN_H

#include "gpu/variant.h"

enum { RG_MOST_STAGES = 14 };

typedef struct {
    rg_variant variant;
    rg_cta cta; /* this and the function: once the plan is loaded */
    void *function;
} rg_stage;

/* How the main kernels cut a call. All zeros if they do that for themselves. */
typedef struct {
    int query_rows; /* of a query tile */
    int key_rows;   /* of a key block of the backward */
    int gqa_shift;  /* pack GQA: a query tile of the forward has 2^gqa_shift query heads */
    int decoded;    /* over a paged cache, they leave the sequences with up to so many queries to the decode kernels */
} rg_tiling;

typedef struct rg_gpu_plan {
    rg_device device;
    rg_tiling tiling;
    const rg_path *masked_path;  /* in a plan that packs a bias, the path that runs once that is done */
    const rg_path *biased_path;  /* in a plan for a float bias that may be a mask: the path that adds it, */
    struct rg_gpu_plan *packing; /* and a plan of its own that packs it */
    const rg_path *prefills;     /* in a plan of the prefill path, the engine's general one */
    rg_printed function;         /* all zeros if the call has no score function */
    bool sums_slopes;            /* it makes the gradient of ALiBi's slopes */
    bool has_margin;             /* sm_margin keeps some SMs free */
    int stage_count;
    rg_stage stages[RG_MOST_STAGES];
} rg_gpu_plan;

bool rg_has_variant(const rg_family *family, const rg_facts *facts);

/* Adds the family's variant for these facts and the plan's tiling, and its second one if it has that. */
regard_status rg_add_stages(rg_gpu_plan *plan, const rg_family *family, const rg_facts *facts);

/* The same for a family with a variant for each result. */
regard_status rg_add_stages_for(rg_gpu_plan *plan, const rg_family *family, const rg_facts *facts, int result);

regard_status rg_load_stages(rg_gpu_plan *plan, int device_index);

/* NULL if the plan has no such stage. rg_stage_of finds the one that is not `second`. */
const rg_stage *rg_find_stage(const rg_gpu_plan *plan, const rg_family *family, bool second);
const rg_stage *rg_stage_of(const rg_gpu_plan *plan, const rg_family *family);

/* For a kernel whose threads share out so many elements. */
uint32_t rg_spread_ctas(const rg_gpu_plan *plan, int64_t elements, int threads);

/* Launches nothing for no CTAs. `pdl` is as in rg_launch, on the chips that have it. A plan with a margin ignores it,
 * since a kernel that started early would wait on the very SMs that are to stay free. */
regard_status rg_launch_stage(const rg_gpu_plan *plan, const rg_stage *stage, uint32_t ctas, bool pdl, void *stream,
                              const void *parameters);

/* The same on the call's stream, for a stage that may have been compiled with its score function. */
regard_status rg_launch_for_call(const rg_gpu_plan *plan, const rg_call *call, const rg_stage *stage, uint32_t ctas,
                                 bool pdl, const void *parameters);

/* For a family with one variant, and a call with no plan. It loads the kernel even for no CTAs. */
regard_status rg_launch_alone(const rg_family *family, int device_index, uint32_t ctas, void *stream,
                              const void *parameters);

/* The fields of rg_capabilities that the paths for a 16-bit q have in common. */
#define RG_HALF_Q .q_dtypes = RG_HALF_DTYPES, .dim_qk = {8, 256}, .dim_v = {8, 256}

/* The fields of rg_engine that every GPU engine has. */
#define RG_GPU_ENGINE                                                                                                  \
    .device_type = REGARD_CUDA, .state_bytes = sizeof(rg_gpu_plan), .name_variants = rg_gpu_name_variants,             \
    .prepare = rg_gpu_prepare, .release = rg_gpu_release, .load = rg_gpu_load

regard_status rg_gpu_prepare(const rg_call *call, const rg_facts *facts, void *state);
void rg_gpu_release(void *state);
void rg_gpu_name_variants(const void *state, char *names, size_t capacity);
regard_status rg_gpu_load(const rg_facts *facts, const rg_device *device, void *state);

#endif
