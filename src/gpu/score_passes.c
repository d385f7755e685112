#include "gpu/score_passes.h"

#include "gpu/function/tabulate.h"
#include "problem/error.h"

static const rg_axis dim_axis = RG_NUMBER_AXIS(DIM, dim_qk, "d", 1);
static const rg_variant shapes[] = {{RG_DIMS(64, 64)}, {RG_DIMS(128, 128)}, {RG_DIMS(256, 256)}};

#define PASS_FAMILY(kernel, Params)                                                                                    \
    RG_GPU_KERNEL("score", kernel), RG_TAKES_FUNCTION(Params, rows.call), RG_SHAPES(shapes),                           \
        .axes = {&rg_half_axis, &dim_axis, &rg_mask_axis, &rg_strided_axis, &rg_any_scores_axis}

static rg_cta logits_cta(const rg_variant *v) { return (rg_cta){PASS_THREADS, LARGEST_LOGITS_SHARED(v->dim_qk)}; }
static rg_cta gradients_cta(const rg_variant *v) { return (rg_cta){PASS_THREADS, SCORE_GRADIENTS_SHARED(v->dim_qk)}; }

const rg_family rg_largest_logits_family = {PASS_FAMILY(largest_logits, LargestLogitsParams), .cta_of = logits_cta};
const rg_family rg_score_gradients_family = {PASS_FAMILY(score_gradients, ScoreGradientsParams),
                                             .cta_of = gradients_cta};
const rg_family rg_settle_sums_family = {RG_GPU_KERNEL("score", settle_sums), .cta.threads = SPREAD_THREADS};

regard_status rg_add_score_passes(rg_gpu_plan *plan, const rg_facts *facts) {
    if (facts->features & RG_MAX_LOGIT) return rg_add_stages(plan, &rg_largest_logits_family, facts);
    plan->sums_slopes = facts->features & RG_D_ALIBI_SLOPES;
    if (plan->sums_slopes || facts->wanted_arrays) RG_TRY(rg_add_stages(plan, &rg_settle_sums_family, facts));
    bool has_terms = plan->function.term_count && !(plan->function.scores & SCORE_FUNCTION_KEY_SUMS);
    if (plan->sums_slopes || has_terms) RG_TRY(rg_add_stages(plan, &rg_score_gradients_family, facts));
    return REGARD_OK;
}

static regard_status run_largest_logits(const rg_run *run, const rg_stage *stage, const Call *c) {
    LargestLogitsParams p = {rg_gpu_view(&run->call->max_logit), run->tiling.gqa_shift, rg_stats_params(run, c)};
    p.rows.list = run->query_list;
    if (!p.max_logit.data) return REGARD_OK;
    return rg_run_stage(run, stage, (uint32_t)max_int((int)rg_ctas_for(&p.rows.list, &c->queries), 1), false, &p);
}

static regard_status settle_sums(const rg_run *run, const rg_stage *stage, bool rounds) {
    SettleParams p = {.rounds = rounds};
    int64_t most = 0;
    for (int i = 0; i < SUMMED_GRADIENTS; i++) {
        p.gradients[i] = run->gradients[i];
        most = max_i64(most, p.gradients[i].count);
    }
    return rg_run_stage(run, stage, rg_spread_ctas(run->plan, most), false, &p);
}

regard_status rg_clear_gradients(const rg_run *run) {
    const rg_stage *settler = rg_stage_of(run->plan, &rg_settle_sums_family);
    return settler ? settle_sums(run, settler, false) : REGARD_OK;
}

static regard_status run_gradients(const rg_run *run, const rg_stage *settler, const Call *c) {
    const rg_stage *stage = rg_stage_of(run->plan, &rg_score_gradients_family);
    ScoreGradientsParams p = {.rows = rg_stats_params(run, c)};
    p.rows.list = run->query_list;
    for (int i = 0; i < SUMMED_GRADIENTS; i++) p.gradients[i] = run->gradients[i];
    if (stage) RG_TRY(rg_run_stage(run, stage, rg_ctas_for(&p.rows.list, &c->queries), false, &p));
    return run->call->problem.flags & REGARD_DETERMINISTIC ? settle_sums(run, settler, true) : REGARD_OK;
}

regard_status rg_run_score_passes(const rg_run *run) {
    const rg_stage *finder = rg_stage_of(run->plan, &rg_largest_logits_family);
    const rg_stage *settler = rg_stage_of(run->plan, &rg_settle_sums_family);
    if (!finder && !settler) return REGARD_OK;
    Call c;
    rg_gpu_call(run->call, &c);
    return finder ? run_largest_logits(run, finder, &c) : run_gradients(run, settler, &c);
}
