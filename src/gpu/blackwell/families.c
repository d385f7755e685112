#include "gpu/blackwell/blackwell.h"
#include "gpu/fp8.h"

/* A variant's values, in the order of its family's axes. */
enum { IN_DTYPE, OUT_DTYPE, PRODUCT_K, K_DIM, KV_STAGES, AXES };

static const rg_choice out_dtypes[] = {
    {DTYPE_BF16, "to_bf16"}, {DTYPE_F16, "to_f16"}, {DTYPE_E4M3, "to_e4m3"}, {DTYPE_E5M2, "to_e5m2"}, {0, NULL}};
static const rg_choice stage_counts[] = {{4, "ring4"}, {8, "ring8"}, {9, "ring9"}, {0, NULL}};

static int stages_for(int out_dtype, int most) { return min_int(BLACKWELL_STAGES_THAT_FIT(out_dtype), most); }

static bool describe_block(const int *values, int most_stages, rg_block *block) {
    *block = (rg_block){BLACKWELL_THREADS, BLACKWELL_SHARED(values[OUT_DTYPE], values[KV_STAGES])};
    return values[KV_STAGES] == stages_for(values[OUT_DTYPE], most_stages);
}

#define AS_FAMILY(first, last, k, k_dim, most_stages)                                                                  \
    static bool block_##first(const int *values, rg_block *block) {                                                    \
        return describe_block(values, most_stages, block);                                                             \
    }                                                                                                                  \
    static const rg_axis axes_##first[AXES] = {{"IN_DTYPE", rg_fp8_dtype_choices},                                     \
                                               {"OUT_DTYPE", out_dtypes},                                              \
                                               {"PRODUCT_K", RG_CHOICES({k, "k" #k})},                                 \
                                               {"K_DIM", RG_CHOICES({k_dim, ""})},                                     \
                                               {"KV_STAGES", stage_counts}};                                           \
    const rg_family rg_blackwell_##first##_family = {                                                                  \
        "blackwell",  "forward", "blackwell/forward.cu", "regard_blackwell_forward", first, last,                      \
        axes_##first, AXES,      block_##first};
BLACKWELL_CHIPS(AS_FAMILY)

#define AS_CHIP(first, last, k, k_dim, most_stages) {&rg_blackwell_##first##_family, k, k_dim, most_stages},

rg_variant rg_blackwell_variant(const rg_facts *facts, int target) {
    static const struct {
        const rg_family *family;
        int k, k_dim, most_stages;
    } chips[] = {BLACKWELL_CHIPS(AS_CHIP)};
    for (int i = 0; i < RG_COUNT(chips); i++) {
        const rg_family *family = chips[i].family;
        int stages = stages_for(facts->o_dtype, chips[i].most_stages);
        if (target >= family->min_target && target <= family->max_target)
            return (rg_variant){family, {facts->q_dtype, facts->o_dtype, chips[i].k, chips[i].k_dim, stages}};
    }
    return (rg_variant){0};
}
