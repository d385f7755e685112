/* The path for wide heads with many queries, and for their backward. It launches a kernel for each result. */
#include "gpu/dbias.h"
#include "gpu/hopper/hopper.h"
#include "gpu/mask/guard.h"
#include "gpu/score_pass.h"
#include "gpu/scores.h"
#include "gpu/wide/wide.h"
#include "problem/error.h"

/* In the order of their launches, which has the longest items first. */
static const int gradients[] = {RESULT_DK, RESULT_DV, RESULT_DQ};

/* The stages that make results come first in a plan. */
static regard_status choose_from(const rg_family *family, const rg_facts *facts, rg_gpu_plan *plan) {
    if (facts->pass == RG_FORWARD) RG_TRY(rg_add_stages_for(plan, family, facts, RESULT_O));
    for (int i = 0; facts->pass == RG_BACKWARD && i < RG_COUNT(gradients); i++)
        RG_TRY(rg_add_stages_for(plan, family, facts, gradients[i]));
    RG_TRY(rg_add_dbias(plan, facts));
    const rg_variant *v = &plan->stages[0].variant;
    int rows = WIDE_ROWS(v->wgmma) << v->paired;
    return rg_add_prologue(plan, facts, (rg_tiling){.query_rows = rows, .key_rows = rows});
}

static regard_status choose_for_hopper(const rg_facts *facts, const rg_device *device, void *plan) {
    (void)device;
    return choose_from(&rg_hopper_wide_family, facts, plan);
}

static regard_status choose_for_mma(const rg_facts *facts, const rg_device *device, void *plan) {
    (void)device;
    return choose_from(&rg_mma_wide_family, facts, plan);
}

/* A cell that only rows past a sequence's end see could still move the end of a run of its sums. */
static const char *declines(const rg_facts *facts, const rg_device *device) {
    (void)device;
    uint32_t both = RG_BATCH_INVARIANT | RG_MASK;
    return (facts->features & both) == both ? "above head dim 256, a mask with batch_invariant rules out a bias, "
                                              "dropout, max_logit and a strided layout"
                                            : NULL;
}

static int count_kernels(const rg_run *run) { return run->call->pass == RG_FORWARD ? 1 : RG_COUNT(gradients); }

static TicketCounter *take_counter(rg_run *run) {
    return run->plan->stages[0].variant.wgmma ? rg_arena_take(&run->arena, 1, sizeof(TicketCounter)) : NULL;
}

static size_t workspace_size(const void *plan, const rg_call *call) {
    rg_run run = rg_start_run(plan, call);
    for (int i = 0; i < count_kernels(&run); i++) take_counter(&run);
    rg_lay_out_dbias(&run);
    return rg_arena_bytes(run.arena);
}

/* A section of key tiles fills the chip twice: see next_item in kernels/wide/tiles.h. */
static WorkList key_sections(const rg_run *run) {
    WorkList list = run->key_list;
    list.section_keys = (u32)(2 * run->plan->device.multiprocessors * WIDE_ROWS(run->plan->stages[0].variant.wgmma));
    return list;
}

static regard_status map_walked(const Call *c, bool of_queries, TensorMap *maps) {
    int heads = of_queries ? c->heads_q : c->heads_kv;
    RG_TRY(rg_hopper_map(c, of_queries ? c->q : c->k, heads, c->dim_qk, WIDE_STEP(1), 0, &maps[0]));
    return rg_hopper_map(c, of_queries ? c->d_o : c->v, heads, c->dim_v, WIDE_STEP(1), 0, &maps[1]);
}

static uint32_t count_ctas(const rg_run *run, const rg_variant *v, const WorkList *list, const Lengths *lengths) {
    if (!v->wgmma) return rg_ctas_for(list, lengths);
    int takers = max_int(run->plan->device.multiprocessors >> v->paired, 1);
    return (uint32_t)min_i64((i64)rg_count_items(list), takers) << v->paired;
}

/* `*leads` is true until a kernel has been launched. */
static regard_status launch(rg_run *run, const Call *c, const rg_stage *stage, bool *leads) {
    bool owns_keys = WIDE_OWNS_KEYS(stage->variant.result);
    WideParams p = {.list = owns_keys ? key_sections(run) : rg_query_sections(run, 3, 2),
                    .ascends = owns_keys != rg_first_rows_first(&run->call->problem, BAND_UNBOUNDED),
                    .counter = take_counter(run),
                    .leads = *leads,
                    .stats = rg_stats_params(run, c)};
    uint32_t ctas = count_ctas(run, &stage->variant, &p.list, owns_keys ? &c->keys : &c->queries);
    if (ctas == 0) return REGARD_OK;
    if (stage->variant.wgmma) RG_TRY(map_walked(c, owns_keys, p.walked));
    *leads = false;
    return rg_run_stage(run, stage, ctas, run->ticket != NULL, &p);
}

static regard_status run_kernels(rg_run *run, const Call *c) {
    bool leads = true;
    if (run->call->pass == RG_FORWARD && !c->q.data) return REGARD_OK;
    RG_TRY(rg_run_prologue(run, c));
    for (int i = 0; i < count_kernels(run); i++) RG_TRY(launch(run, c, &run->plan->stages[i], &leads));
    RG_TRY(rg_run_dbias(run, c, rg_lay_out_dbias(run)));
    return rg_finish_sinks(run, c);
}

static regard_status run_pass(const void *plan, const rg_call *call) {
    rg_run run = rg_start_run(plan, call);
    Call c;
    rg_gpu_call(call, &c);
    RG_TRY(run_kernels(&run, &c));
    RG_TRY(rg_run_score_pass(&run));
    return rg_guard_mask(plan, call);
}

enum {
    FEATURES = RG_SCORE_FEATURES | RG_SINKS | RG_PADDED | RG_PACKED | RG_MASK,
    FORWARD_FEATURES = FEATURES | RG_BATCH_INVARIANT | RG_MAX_LOGIT,
    BACKWARD_FEATURES = FEATURES | RG_DETERMINISTIC | RG_D_LSE | RG_D_BIAS | RG_D_SINKS | RG_D_ALIBI_SLOPES
};

#define WIDE_PATH(layout)                                                                                              \
    .name = "wide",                                                                                                    \
    .capabilities[RG_FORWARD] = {RG_WIDE_HALF_Q, .kv_dtypes = RG_HALF_DTYPES, .features = FORWARD_FEATURES,            \
                                 .layout_class = (layout)},                                                            \
    .capabilities[RG_BACKWARD] = {RG_WIDE_HALF_Q, .kv_dtypes = RG_HALF_DTYPES, .features = BACKWARD_FEATURES,          \
                                  .layout_class = (layout)},                                                           \
    .is_for = rg_is_wide, .declines = declines, .workspace_size = workspace_size, .run = run_pass

const rg_path rg_hopper_wide_path = {WIDE_PATH(RG_ALIGNED), .choose = choose_for_hopper};
const rg_path rg_mma_wide_path = {WIDE_PATH(RG_STRIDED), .choose = choose_for_mma};
