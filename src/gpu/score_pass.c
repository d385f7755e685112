#include "gpu/score_pass.h"

#include "problem/error.h"

static const rg_axis dim_axis = RG_NUMBER_AXIS(DIM, dim_qk, "d", 1);
static const rg_axis purpose_axis = RG_NAMED_AXIS(SUMS_GRADIENTS, sums_gradients, {0, "logits"}, {1, "gradients"});

static const rg_variant shapes[] = {
    {RG_DIMS(64, 64), .sums_gradients = 1, .only_for = RG_BACKWARD_CALL},
    {RG_DIMS(128, 128), .sums_gradients = 1, .only_for = RG_BACKWARD_CALL},
    {RG_DIMS(256, 256), .sums_gradients = 1, .only_for = RG_BACKWARD_CALL},
    {RG_DIMS(64, 64)},
    {RG_DIMS(128, 128)},
    {RG_DIMS(256, 256)},
};

static rg_cta cta_of(const rg_variant *v) {
    return (rg_cta){PASS_THREADS, PASS_SHARED(v->in_dtype, v->dim_qk, v->sums_gradients)};
}

const rg_family rg_score_pass_family = {
    RG_GPU_KERNEL("score", score_pass),
    .axes = {&purpose_axis, &rg_half_axis, &dim_axis, &rg_mask_axis, &rg_strided_axis, &rg_any_scores_axis},
    RG_TAKES_FUNCTION(PassParams, rows.call),
    RG_SHAPES(shapes),
    .cta_of = cta_of,
};

/* For gradients, shared memory holds K and V up to width 128. */
static const rg_variant f32_shapes[] = {
    {RG_DIMS(64, 64), .sums_gradients = 1, .only_for = RG_BACKWARD_CALL},
    {RG_DIMS(128, 128), .sums_gradients = 1, .only_for = RG_BACKWARD_CALL},
    {RG_DIMS(64, 64)},
    {RG_DIMS(128, 128)},
    {RG_DIMS(256, 256)},
};

const rg_family rg_score_pass_f32_family = {
    RG_KERNEL(gpu, score_pass_f32, "score/score_pass.cu", "regard_score_pass"),
    .axes = {&purpose_axis, &rg_f32_axis, &dim_axis, &rg_mask_axis, &rg_tf32_axis, &rg_any_scores_axis},
    RG_TAKES_FUNCTION(PassParams, rows.call),
    RG_SHAPES(f32_shapes),
    .cta_of = cta_of,
};

static const rg_family *family_of(int dtype) {
    return dtype == REGARD_F32 ? &rg_score_pass_f32_family : &rg_score_pass_family;
}

static const rg_stage *stage_of(const rg_run *run) {
    return rg_stage_of(run->plan, family_of(run->call->problem.q.dtype));
}

regard_status rg_add_score_pass(rg_gpu_plan *plan, const rg_facts *facts) {
    plan->sums_slopes = facts->features & RG_D_ALIBI_SLOPES;
    bool is_wanted = facts->features & RG_MAX_LOGIT || plan->sums_slopes || facts->wanted_arrays;
    return is_wanted ? rg_add_stages(plan, family_of(facts->q_dtype), facts) : REGARD_OK;
}

static regard_status launch(const rg_run *run, const rg_stage *stage, int task) {
    Call c;
    rg_gpu_call(run->call, &c);
    PassParams p = {.task = task,
                    .max_logit = rg_gpu_view(&run->call->max_logit),
                    .gqa_shift = run->tiling.gqa_shift,
                    .rows = rg_stats_params(run, &c)};
    int64_t most = 0;
    for (int i = 0; i < SUMMED_GRADIENTS; i++) {
        p.gradients[i] = run->gradients[i];
        most = max_i64(most, p.gradients[i].count);
    }
    uint32_t ctas =
        task == WALKS_SCORES ? rg_ctas_for(&p.rows.list, &c.queries) : rg_spread_ctas(run->plan, most, PASS_THREADS);
    if (p.max_logit.data && ctas == 0) ctas = 1; /* a packed batch of no sequences still has padding */
    return rg_run_stage(run, stage, ctas, false, &p);
}

regard_status rg_clear_gradients(const rg_run *run) {
    const rg_stage *stage = stage_of(run);
    return stage && stage->variant.sums_gradients ? launch(run, stage, CLEARS_SUMS) : REGARD_OK;
}

regard_status rg_run_score_pass(const rg_run *run) {
    const rg_gpu_plan *plan = run->plan;
    const rg_stage *stage = stage_of(run);
    if (!stage) return REGARD_OK;
    if (!stage->variant.sums_gradients) return run->call->max_logit.data ? launch(run, stage, WALKS_SCORES) : REGARD_OK;
    bool has_terms = plan->function.term_count && !(plan->function.scores & SCORE_FUNCTION_KEY_SUMS);
    if (has_terms || plan->sums_slopes) RG_TRY(launch(run, stage, WALKS_SCORES));
    return run->call->problem.flags & REGARD_DETERMINISTIC ? launch(run, stage, ROUNDS_SUMS) : REGARD_OK;
}
