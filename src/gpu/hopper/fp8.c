/* The hopper engine's path for an FP8 q: its shapes, and its runs. */
#include "gpu/fp8.h"

#include "gpu/hopper/hopper.h"
#include "hopper/fp8_spec.h"
#include "problem/error.h"

static const rg_axis qk_form_axis =
    RG_NAMED_AXIS(QK_FORM, qk_form, {QK_SHARED, ""}, {QK_HELD, "held"}, {QK_WIDE, "lse"});

/* Each second shape is for runs with lse, and has the same query tiles. */
static const rg_variant shapes[] = {
    {RG_DIMS(64, 64), .block_n = 128, .consumers = 3, .qk_form = QK_HELD},
    {RG_DIMS(64, 64), .block_n = 128, .consumers = 3, .qk_form = QK_WIDE, .second = true},
    {RG_DIMS(128, 128), .block_n = 96, .consumers = 3, .qk_form = QK_SHARED},
    {RG_DIMS(128, 128), .block_n = 96, .consumers = 3, .qk_form = QK_WIDE, .second = true},
    {RG_DIMS(192, 128), .block_n = 128, .consumers = 2, .qk_form = QK_HELD},
    {RG_DIMS(192, 128), .block_n = 96, .consumers = 2, .qk_form = QK_WIDE, .second = true},
    {RG_DIMS(256, 256), .block_n = 96, .consumers = 2, .qk_form = QK_SHARED},
    {RG_DIMS(256, 256), .block_n = 64, .consumers = 2, .qk_form = QK_WIDE, .second = true},
};

static rg_cta cta_of(const rg_variant *v) {
    return (rg_cta){TILES_THREADS(v->consumers), FP8_SHARED(v->dim_qk, v->dim_v, v->consumers, v->block_n, v->qk_form)};
}

const rg_family rg_hopper_fp8_family = {
    RG_HOPPER_KERNEL(forward_fp8),
    .axes = {&rg_fp8_axis, &rg_dim_qk_axis, &rg_dim_v_axis, &rg_logit_scores_axis, &rg_block_n_axis,
             &rg_hopper_consumers_axis, &qk_form_axis},
    RG_SHAPES(shapes),
    .cta_of = cta_of,
};

static regard_status choose(const rg_facts *facts, const rg_device *device, void *state) {
    (void)device;
    rg_gpu_plan *plan = state;
    RG_TRY(rg_add_stages(plan, &rg_hopper_fp8_family, facts));
    return rg_add_prologue(plan, facts, rg_hopper_forward_tiling(&plan->stages[0].variant, facts));
}

/* Fills the parameters that live in the workspace. */
static rg_run lay_out(const rg_gpu_plan *plan, const rg_call *call, Fp8ForwardParams *p) {
    const rg_variant *v = &rg_stage_of(plan, &rg_hopper_fp8_family)->variant;
    rg_run run = rg_start_run(plan, call);
    uint64_t tickets = rg_count_items(&run.query_list), ctas = rg_persistent_ctas(&run, tickets);
    *p = (Fp8ForwardParams){.work = rg_hopper_tile_work(&run)};
    p->work.splits = 1;
    if (tickets > 2 * ctas) p->work.counter = rg_arena_take(&run.arena, 1, sizeof(TicketCounter));
    if (!FP8_CARRY_IS_SHARED(v->dim_v))
        p->carries = rg_arena_take(&run.arena, ctas * 4 * (uint64_t)v->consumers, FP8_CARRY_BYTES((size_t)v->dim_v));
    return run;
}

static size_t workspace_size(const void *plan, const rg_call *call) {
    Fp8ForwardParams p;
    return rg_arena_bytes(lay_out(plan, call, &p).arena);
}

static regard_status launch(const void *plan, const rg_call *call) {
    Fp8ForwardParams p;
    rg_run run = lay_out(plan, call, &p);
    const Call *c = &p.work.call;
    rg_gpu_call(call, &p.work.call);
    p.fp8 = rg_fp8_call(call);
    uint32_t ctas = rg_persistent_ctas(&run, rg_count_items(&run.query_list));
    if (ctas == 0) return rg_run_prologue(&run, c);

    const rg_stage *stage = rg_find_stage(plan, &rg_hopper_fp8_family, c->lse.data != NULL);
    RG_TRY(rg_hopper_map(c, c->q, c->heads_q, c->dim_qk / 2, 64, p.work.gqa_shift, &p.q));
    RG_TRY(rg_hopper_map(c, c->k, c->heads_kv, c->dim_qk / 2, stage->variant.block_n, 0, &p.k));
    RG_TRY(rg_hopper_map(c, c->v, c->heads_kv, c->dim_v / 2, stage->variant.block_n, 0, &p.v));
    RG_TRY(rg_run_prologue(&run, c));
    return rg_run_stage(&run, stage, ctas, run.ticket || call->out_amax, &p);
}

const rg_path rg_hopper_fp8_path = {RG_FP8_PATH, .choose = choose, .workspace_size = workspace_size, .run = launch};
