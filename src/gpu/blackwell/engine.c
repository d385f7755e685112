/* The blackwell engine: its kernels, and its one path. */
#include "cuda/nvrtc.h"
#include "gpu/blackwell/blackwell.h"
#include "gpu/fp8.h"
#include "problem/error.h"

/* ---- Families ---- */

static const rg_axis out_dtype_axis =
    RG_NAMED_AXIS(OUT_DTYPE, out_dtype, {DTYPE_BF16, "to_bf16"}, {DTYPE_F16, "to_f16"}, {DTYPE_E4M3, "to_e4m3"},
                  {DTYPE_E5M2, "to_e5m2"});

/* Beside a whole row of scores there are no registers for a tanh that is precise enough for lse. */
enum { FEATURES = (RG_FP8_FEATURES & ~RG_SOFTCAP) | RG_BATCH_INVARIANT };
static const rg_axis scores_axis = RG_NAMED_AXIS(SCORES, scores, {0, ""}, {SCORE_ALIBI, "alibi"});

static const rg_axis product_k_axis = RG_NUMBER_AXIS(PRODUCT_K, product_k, "k", 1);
static const rg_axis k_dim_axis = RG_NUMBER_AXIS(K_DIM, k_dim, NULL, 1);
static const rg_axis stages_axis = RG_NUMBER_AXIS(KV_STAGES, stages, "ring", 1);

static rg_cta cta_of(const rg_variant *v) {
    return (rg_cta){BLACKWELL_THREADS, BLACKWELL_SHARED(v->out_dtype, v->stages)};
}

/* An FP8 o leaves room for a longer ring. */
#define STAGES(out_dtype, most)                                                                                        \
    (BLACKWELL_STAGES_THAT_FIT(out_dtype) < (most) ? BLACKWELL_STAGES_THAT_FIT(out_dtype) : (most))
#define AS_FAMILY(first, last, k, k_bit, most)                                                                         \
    static const rg_variant shapes_##first[] = {                                                                       \
        {.product_k = (k), .k_dim = (k_bit), .stages = STAGES(DTYPE_BF16, most), .out_dtypes = RG_HALF_DTYPES},        \
        {.product_k = (k), .k_dim = (k_bit), .stages = STAGES(DTYPE_E4M3, most), .out_dtypes = RG_FP8_DTYPES},         \
    };                                                                                                                 \
    const rg_family rg_blackwell_##first##_family = {                                                                  \
        RG_ENGINE_KERNEL(blackwell, forward),                                                                          \
        .min_target = (first),                                                                                         \
        .max_target = (last),                                                                                          \
        .axes = {&rg_fp8_axis, &out_dtype_axis, &product_k_axis, &k_dim_axis, &stages_axis, &scores_axis},             \
        RG_SHAPES(shapes_##first),                                                                                     \
        .cta_of = cta_of,                                                                                              \
        .cluster = 2,                                                                                                  \
    };
BLACKWELL_CHIPS(AS_FAMILY)

#define RETURN_IF_ITS_CHIP(first, last, ...)                                                                           \
    if (target >= (first) && target <= (last)) return &rg_blackwell_##first##_family;

/* NULL if no chip has the target. */
static const rg_family *family_for(int target) {
    BLACKWELL_CHIPS(RETURN_IF_ITS_CHIP)
    return NULL;
}

/* ---- The path ---- */

/* With no NVRTC at all, making the plan says how to install one. */
static bool nvrtc_is_older_than(int version) {
    int found = 0;
    return rg_nvrtc_version(&found) == REGARD_OK && found < version;
}

static const char *declines(const rg_facts *facts, const rg_device *device) {
    if (!family_for(device->target)) return "it knows only sm_100, sm_103 and sm_107";
    if (facts->kv_dtype != facts->q_dtype) return "it takes q, k and v of one dtype";
    if (device->target == 107 && nvrtc_is_older_than(13040))
        return "sm_107 needs NVRTC 13.4 or later, and this one is older: pip install --upgrade nvidia-cuda-nvrtc";
    return NULL;
}

static regard_status choose(const rg_facts *facts, const rg_device *device, void *plan) {
    RG_TRY(rg_add_stages(plan, family_for(device->target), facts));
    return rg_add_prologue(plan, facts, (rg_tiling){.query_rows = BLACKWELL_TILE_ROWS});
}

static size_t workspace_size(const void *plan, const rg_call *call) {
    return rg_arena_bytes(rg_start_run(plan, call).arena);
}

/* The driver sets bit 85 of a map whose sizes come to 128 KiB, and these chips then answer a load that is out of bounds
 * by reading anywhere in the 128 KiB from the base. A ragged map is always that large, but its tensor need not be. */
static regard_status make_map(const View *view, int heads, int bytes, int width, int rows, TensorMap *map) {
    RG_TRY(rg_ragged_map(view, heads, bytes, 1, width, rows, 0, map));
    map->opaque[85 / 64] &= ~(1ULL << 85 % 64);
    return REGARD_OK;
}

/* With no keys the kernel loads nothing, but it still prefetches their maps, so those borrow the address of q. */
static regard_status make_maps(BlackwellParams *p) {
    const Call *c = &p->call;
    int o_bytes = BLACKWELL_DIM * DTYPE_BYTES(p->fp8.out_dtype);
    const View *k = c->k.data ? &c->k : &c->q, *v = c->v.data ? &c->v : &c->q;
    RG_TRY(make_map(&c->q, c->heads_q, BLACKWELL_DIM, 128, BLACKWELL_GROUP_ROWS, &p->q));
    RG_TRY(make_map(k, c->heads_kv, BLACKWELL_DIM, 128, BLACKWELL_KEYS / 2, &p->k));
    RG_TRY(make_map(v, c->heads_kv, BLACKWELL_DIM, 64, BLACKWELL_KEYS, &p->v));
    return make_map(&c->o, c->heads_q, o_bytes, 128, 32, &p->o);
}

static regard_status launch(const void *state, const rg_call *call) {
    const rg_gpu_plan *plan = state;
    rg_run run = rg_start_run(plan, call);
    BlackwellParams p = {.fp8 = rg_fp8_call(call),
                         .list = rg_query_sections(&run, 3, 1),
                         .first_rows_first = rg_first_rows_first(&call->problem, BAND_UNBOUNDED)};
    rg_gpu_call(call, &p.call);

    /* A pair of CTAs takes each query tile, even where sm_margin leaves only one SM. */
    uint32_t ctas = rg_persistent_ctas(&run, 2 * rg_count_items(&p.list)), pairs = ctas == 1 ? 1 : ctas / 2;
    if (pairs) RG_TRY(make_maps(&p));
    RG_TRY(rg_run_prologue(&run, &p.call));
    return rg_run_stage(&run, &plan->stages[0], 2 * pairs, false, &p);
}

/* A row's result depends on no other sequence, so every call is batch invariant. */
static const rg_path fp8 = {
    .name = "FP8",
    .capabilities[RG_FORWARD] = {RG_FP8_INPUTS, .features = FEATURES, .dim_qk = {BLACKWELL_DIM, BLACKWELL_DIM},
                                 .dim_v = {BLACKWELL_DIM, BLACKWELL_DIM}},
    .declines = declines,
    .choose = choose,
    .workspace_size = workspace_size,
    .run = launch,
};

const rg_engine rg_blackwell_engine = {
    .name = "blackwell",
    .min_target = 100,
    .max_target = 107,
    .only_when_pinned = true,
    .caveat = "it has not run on hardware",
    .paths = RG_PATHS(&fp8),
    RG_GPU_ENGINE,
};
