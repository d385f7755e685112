/* The calls that the short path takes, and its runs.
 *
 * A plan must be right at every length. So it also holds mma's general kernels, for a run that its own cannot hold. */
#include "gpu/dbias.h"
#include "gpu/mma/mma.h"
#include "gpu/short/short.h"
#include "problem/error.h"
#include "short/spec.h"

enum {
    FEATURES = RG_BIAS | RG_DROPOUT,
    BACKWARD_FEATURES = FEATURES | RG_DETERMINISTIC | RG_D_LSE | RG_D_BIAS,
    RESERVED_SHARED_BYTES = 1024 /* that the driver adds to each CTA's */
};

static const rg_family *family_of(int pass) {
    return pass == RG_FORWARD ? &rg_short_forward_family : &rg_short_backward_family;
}

/* Whatever it cannot serve goes on to a later path. Grouped heads do too: those paths read K and V once for a group. */
static bool is_for(const rg_facts *facts) {
    return facts->short_tokens && facts->heads_q == facts->heads_kv && facts->kv_dtype == facts->q_dtype &&
           !(facts->features & ~(uint32_t)BACKWARD_FEATURES) && facts->layout_class == RG_ALIGNED &&
           rg_has_variant(family_of(facts->pass), facts);
}

static regard_status choose(const rg_facts *facts, const rg_device *device, void *plan) {
    RG_TRY(rg_mma_choose(facts, device, plan));
    return rg_add_stages(plan, family_of(facts->pass), facts);
}

/* NULL if the run is empty, or longer than the plan was made for. */
static const rg_stage *stage_for(const rg_gpu_plan *plan, const rg_call *call) {
    const regard_problem *p = &call->problem;
    const rg_stage *stage = rg_stage_of(plan, family_of((int)call->pass));
    bool fits = p->seq_q <= stage->variant.tokens && p->seq_kv <= stage->variant.tokens;
    return fits && p->batch && p->seq_q && p->seq_kv ? stage : NULL;
}

/* As many as are all resident at once. */
static int count_teams(const rg_gpu_plan *plan, const rg_stage *stage, const regard_problem *p) {
    int by_memory =
        (plan->device.shared_bytes + RESERVED_SHARED_BYTES) / (stage->cta.shared_bytes + RESERVED_SHARED_BYTES);
    int resident = plan->device.multiprocessors * min_int(rg_short_ctas(&stage->variant), by_memory);
    return clamp_int(resident / (int)p->heads_q, 1, (int)p->batch);
}

/* The size of a workspace is asked for without d_bias, so the parts have room wherever a plan makes one. Returns that
 * size. */
static size_t lay_out(const rg_gpu_plan *plan, const rg_stage *stage, const rg_call *call, ShortParams *params) {
    const regard_problem *p = &call->problem;
    rg_arena arena = rg_arena_over(call->run.workspace);
    *params = (ShortParams){.parts.teams = count_teams(plan, stage, p)};
    if (!rg_stage_of(plan, &rg_sum_bias_family)) return 0;
    BiasParts parts = rg_lay_out_bias_parts(&arena, p, params->parts.teams);
    const regard_tensor *d_bias = &call->d_bias;
    if (!d_bias->batch_stride)
        params->parts = rg_fit_bias_parts(parts, d_bias);
    else if (!d_bias->head_stride)
        params->parts.teams = 0;
    return rg_arena_bytes(arena);
}

static size_t workspace_size(const void *plan, const rg_call *call) {
    const rg_stage *stage = stage_for(plan, call);
    ShortParams params;
    return stage ? lay_out(plan, stage, call, &params) : rg_mma_workspace_size(plan, call);
}

static regard_status run(const void *plan, const rg_call *call) {
    const rg_stage *stage = stage_for(plan, call);
    if (!stage) return rg_mma_run(plan, call);
    ShortParams params;
    const Call *c = &params.call;
    lay_out(plan, stage, call, &params);
    rg_gpu_call(call, &params.call);
    int ctas = params.parts.teams ? params.parts.teams * c->heads_q : c->batch;
    RG_TRY(rg_launch_stage(plan, stage, (uint32_t)ctas, false, call->run.stream, &params));
    return rg_sum_bias_parts(plan, c, params.parts, call->run.stream);
}

#define LIMITS                                                                                                         \
    .q_dtypes = RG_HALF_DTYPES, .kv_dtypes = RG_HALF_DTYPES, .dim_qk = {8, 128}, .dim_v = {8, 128},                    \
    .layout_class = RG_ALIGNED

const rg_path rg_short_path = {
    .name = "short",
    .capabilities[RG_FORWARD] = {LIMITS, .features = FEATURES},
    .capabilities[RG_BACKWARD] = {LIMITS, .features = BACKWARD_FEATURES},
    .is_for = is_for,
    .choose = choose,
    .workspace_size = workspace_size,
    .run = run,
};
