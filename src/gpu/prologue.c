#include "gpu/prologue.h"

#include "gpu/function/tabulate.h"
#include "gpu/mask/guard.h"
#include "gpu/schedule.h"
#include "gpu/score_pass.h"
#include "problem/dtype.h"
#include "problem/error.h"

static const rg_axis tile_rows_axis = RG_NUMBER_AXIS(TILE_ROWS, query_rows, "m", 1);
static const rg_variant ograd_shapes[] = {{.query_rows = 32}, {.query_rows = 64}, {.query_rows = 128}};

static rg_cta ograd_cta(const rg_variant *v) { return (rg_cta){.threads = OGRAD_THREADS(v->query_rows)}; }

const rg_family rg_ograd_family = {
    RG_GPU_KERNEL("score", ograd_dot_o),
    .axes = {&rg_half_axis, &tile_rows_axis, &rg_mask_axis, &rg_strided_axis, &rg_any_scores_axis},
    RG_TAKES_FUNCTION(OgradParams, call),
    RG_SHAPES(ograd_shapes),
    .cta_of = ograd_cta,
};

static const rg_variant ograd_f32_shapes[] = {{.query_rows = 64}};

const rg_family rg_ograd_f32_family = {
    RG_KERNEL(gpu, ograd_dot_o_f32, "score/ograd_dot_o.cu", "regard_ograd_dot_o"),
    .axes = {&rg_f32_axis, &tile_rows_axis, &rg_mask_axis, &rg_tf32_axis, &rg_any_scores_axis},
    RG_TAKES_FUNCTION(OgradParams, call),
    RG_SHAPES(ograd_f32_shapes),
    .cta_of = ograd_cta,
};

static const rg_family *ograd_family(int dtype) {
    return dtype == REGARD_F32 ? &rg_ograd_f32_family : &rg_ograd_family;
}

const rg_family rg_sum_sinks_family = {RG_GPU_KERNEL("score", sum_sinks), .cta = {SUM_SINKS_THREADS, SUM_SINKS_SHARED}};

regard_status rg_add_prologue(rg_gpu_plan *plan, const rg_facts *facts, rg_tiling tiling) {
    plan->tiling = tiling;
    if (facts->features & (RG_PADDED | RG_PACKED) || rg_is_fp8(facts->q_dtype))
        RG_TRY(rg_add_stages(plan, &rg_schedule_family, facts));
    if (facts->pass == RG_BACKWARD) RG_TRY(rg_add_stages(plan, ograd_family(facts->q_dtype), facts));
    if (facts->features & RG_D_SINKS) RG_TRY(rg_add_stages(plan, &rg_sum_sinks_family, facts));
    RG_TRY(rg_add_tabulate(plan, facts));
    RG_TRY(rg_add_score_pass(plan, facts));
    return rg_add_mask_guard(plan, facts);
}

regard_status rg_run_on_stats(const rg_run *run, const Call *c, const rg_family *family, uint32_t ctas, bool pdl) {
    OgradParams params = rg_stats_params(run, c);
    params.list.section_heads = (u32)c->heads_q; /* the heads of a token are usually adjacent in memory */
    return rg_run_stage(run, rg_stage_of(run->plan, family), ctas, pdl, &params);
}

static bool schedules(const rg_run *run) { return rg_has_lengths(&run->call->problem) || run->call->out_amax; }

regard_status rg_run_lists(const rg_run *run, const Call *c) {
    RG_TRY(rg_check_tile_count(rg_count_items(&run->query_list), c));
    RG_TRY(rg_check_tile_count(rg_count_items(&run->key_list), c));
    RG_TRY(rg_check_decodes(&run->decodes));
    RG_TRY(rg_clear_gradients(run));
    RG_TRY(rg_run_tabulate(run->plan, run->call, c));
    return schedules(run) ? rg_run_schedule(run, c) : REGARD_OK;
}

regard_status rg_run_stats(const rg_run *run, const Call *c, bool follows_order) {
    uint32_t ctas = run->stats_tiles ? rg_ctas_for(&run->query_list, &c->queries) : 1;
    return rg_run_on_stats(run, c, ograd_family(run->call->problem.q.dtype), ctas, follows_order || schedules(run));
}

regard_status rg_run_prologue(const rg_run *run, const Call *c) {
    RG_TRY(rg_run_lists(run, c));
    return run->call->pass == RG_FORWARD ? REGARD_OK : rg_run_stats(run, c, false);
}

regard_status rg_finish_decodes(const rg_run *run) {
    return run->decodes.follows_prefill ? rg_launch_decodes(run->plan, run->call, &run->decodes) : REGARD_OK;
}

regard_status rg_finish_sinks(const rg_run *run, const Call *c) {
    return c->d_sinks ? rg_run_on_stats(run, c, &rg_sum_sinks_family, (uint32_t)c->heads_q, false) : REGARD_OK;
}
