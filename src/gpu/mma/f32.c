/* The path for fp32: its shapes, and its backward. Its forward is launched as any other. */
#include "gpu/dbias.h"
#include "gpu/mask/guard.h"
#include "gpu/mma/mma.h"
#include "gpu/score_pass.h"
#include "gpu/scores.h"
#include "problem/error.h"

static const rg_axis scores_axis = RG_NAMED_AXIS(SCORES, scores, {0, ""}, {SCORE_BIAS, "bias"}, {SCORE_ANY, "any"});
static const rg_axis warp_rows_axis = RG_NUMBER_AXIS(WARP_ROWS, warp_rows, NULL, 1);
static const rg_axis stages_axis = RG_NUMBER_AXIS(STAGES, stages, "s", 1);
static const rg_axis dim_axis = RG_NUMBER_AXIS(DIM, dim_qk, "d", 1);
static const rg_axis makes_dq_axis = RG_NUMBER_AXIS(MAKES_DQ, makes_dq, "dq", 0);

static const rg_variant forward_shapes[] = {
    {RG_DIMS(32, 32), .warp_rows = 16, .block_n = 32, .stages = 2},
    {RG_DIMS(64, 64), .warp_rows = 16, .block_n = 32, .stages = 2},
    {RG_DIMS(96, 96), .warp_rows = 16, .block_n = 32, .stages = 2},
    {RG_DIMS(128, 128), .warp_rows = 16, .block_n = 32, .stages = 2},
    {RG_DIMS(256, 256), .warp_rows = 16, .block_n = 32, .stages = 1},
};

const rg_family rg_mma_f32_forward_family = {
    RG_KERNEL(mma, forward_f32, "mma/forward.cu", "regard_mma_forward"),
    .axes = {&rg_f32_axis, &rg_dim_qk_axis, &rg_dim_v_axis, &warp_rows_axis, &rg_block_n_axis, &stages_axis,
             &scores_axis, &rg_mask_axis, &rg_tf32_axis},
    RG_TAKES_FUNCTION(MmaForwardParams, call),
    RG_SHAPES(forward_shapes),
    .cta_of = rg_mma_forward_cta,
};

/* Each first shape makes dK and dV, and its second dQ. */
static const rg_variant backward_shapes[] = {
    {RG_DIMS(32, 32), .stages = 2},   {RG_DIMS(32, 32), .stages = 2, .makes_dq = 1, .second = true},
    {RG_DIMS(64, 64), .stages = 2},   {RG_DIMS(64, 64), .stages = 2, .makes_dq = 1, .second = true},
    {RG_DIMS(96, 96), .stages = 2},   {RG_DIMS(96, 96), .stages = 2, .makes_dq = 1, .second = true},
    {RG_DIMS(128, 128), .stages = 1}, {RG_DIMS(128, 128), .stages = 1, .makes_dq = 1, .second = true},
    {RG_DIMS(256, 256), .stages = 1}, {RG_DIMS(256, 256), .stages = 1, .makes_dq = 1, .second = true},
};

static rg_cta backward_cta(const rg_variant *v) {
    return (rg_cta){GRADIENTS_F32_THREADS, GRADIENTS_F32_SHARED(v->dim_qk, v->stages)};
}

const rg_family rg_mma_f32_backward_family = {
    RG_ENGINE_KERNEL(mma, gradients_f32),
    .axes = {&rg_f32_axis, &dim_axis, &stages_axis, &makes_dq_axis, &scores_axis, &rg_mask_axis, &rg_tf32_axis},
    RG_TAKES_FUNCTION(GradientsF32Params, stats.call),
    RG_SHAPES(backward_shapes),
    .cta_of = backward_cta,
};

static bool is_for(const rg_facts *facts) { return facts->q_dtype == REGARD_F32; }

static const char *declines(const rg_facts *facts, const rg_device *device) {
    (void)device;
    bool sums_gradients = facts->wanted_arrays || facts->features & RG_D_ALIBI_SLOPES;
    if (!sums_gradients || (facts->dim_qk <= 128 && facts->dim_v <= 128)) return NULL;
    return "in f32 above head dim 128, it has no gradient for alibi_slopes or a score function's arrays";
}

static regard_status choose(const rg_facts *facts, const rg_device *device, void *plan) {
    if (facts->pass == RG_FORWARD) return rg_mma_choose(facts, device, plan);
    RG_TRY(rg_add_stages(plan, &rg_mma_f32_backward_family, facts));
    RG_TRY(rg_add_dbias(plan, facts));
    return rg_add_prologue(plan, facts, (rg_tiling){.query_rows = GRADIENTS_F32_TILE, .key_rows = GRADIENTS_F32_TILE});
}

static size_t workspace_size(const void *plan, const rg_call *call) {
    rg_run run = rg_start_run(plan, call);
    rg_lay_out_dbias(&run);
    return rg_arena_bytes(run.arena);
}

/* The longest tiles come first, in sections whose other side stays in L2. */
static regard_status launch_tiles(const rg_run *run, const Call *c, bool of_queries) {
    WorkList queries = rg_query_sections(run, 3, sizeof(float)), keys = run->key_list;
    keys.section_keys = queries.section_keys / (u32)c->group;
    bool first_rows_first = rg_first_rows_first(&run->call->problem, BAND_UNBOUNDED);
    GradientsF32Params p = {of_queries ? queries : keys, of_queries == first_rows_first, rg_stats_params(run, c)};
    return rg_run_stage(run, rg_find_stage(run->plan, &rg_mma_f32_backward_family, of_queries),
                        rg_ctas_for(&p.list, of_queries ? &c->queries : &c->keys), true, &p);
}

static regard_status run_pass(const void *plan, const rg_call *call) {
    if (call->pass == RG_FORWARD) return rg_mma_run(plan, call);
    rg_run run = rg_start_run(plan, call);
    Call c;
    rg_gpu_call(call, &c);
    RG_TRY(rg_run_prologue(&run, &c));
    RG_TRY(launch_tiles(&run, &c, false));
    RG_TRY(launch_tiles(&run, &c, true));
    RG_TRY(rg_run_dbias(&run, &c, rg_lay_out_dbias(&run)));
    RG_TRY(rg_finish_sinks(&run, &c));
    RG_TRY(rg_run_score_pass(&run));
    return rg_guard_mask(plan, call);
}

#define LIMITS                                                                                                         \
    .q_dtypes = RG_DTYPE_BIT(REGARD_F32), .kv_dtypes = RG_DTYPE_BIT(REGARD_F32), .dim_qk = {8, 256},                   \
    .dim_v = {8, 256}, .layout_class = RG_ALIGNED

const rg_path rg_mma_f32_path = {
    .name = "fp32",
    .capabilities[RG_FORWARD] = {LIMITS, .features = RG_MMA_FORWARD_FEATURES},
    .capabilities[RG_BACKWARD] = {LIMITS, .features = RG_MMA_BACKWARD_FEATURES},
    .is_for = is_for,
    .declines = declines,
    .choose = choose,
    .workspace_size = workspace_size,
    .run = run_pass,
};
