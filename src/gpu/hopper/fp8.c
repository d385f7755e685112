/* The hopper engine's forward for an FP8 q: its variants, and its runs. */
#include <string.h>

#include "gpu/fp8.h"
#include "gpu/hopper/hopper.h"
#include "hopper/fp8_spec.h"
#include "problem/error.h"

/* ---- Variants ---- */

enum { QK_FORM = RG_H_CONSUMERS + 1, AXES };

/* A variant's values from DIM_QK on. A plan takes the first pair that is wide enough. Its second is for runs with lse,
 * and has the same tiles. */
static const int shapes[][2][AXES - RG_H_DIM_QK] = {
    {{64, 64, 0, 128, 3, QK_HELD}, {64, 64, 0, 128, 3, QK_WIDE}},
    {{128, 128, 0, 96, 3, QK_SHARED}, {128, 128, 0, 96, 3, QK_WIDE}},
    {{192, 128, 0, 128, 2, QK_HELD}, {192, 128, 0, 96, 2, QK_WIDE}},
    {{256, 256, 0, 96, 2, QK_SHARED}, {256, 256, 0, 64, 2, QK_WIDE}},
};

static bool block_of(const int *v, rg_block *block) {
    *block = (rg_block){TILES_THREADS(v[RG_H_CONSUMERS]),
                        FP8_SHARED(v[RG_H_DIM_QK], v[RG_H_DIM_V], v[RG_H_CONSUMERS], v[RG_H_BLOCK_N], v[QK_FORM])};
    for (int i = 0; i < RG_COUNT(shapes); i++)
        if (memcmp(&v[RG_H_DIM_QK], shapes[i][v[QK_FORM] == QK_WIDE], sizeof shapes[i][0]) == 0) return true;
    return false;
}

static const rg_axis axes[AXES] = {
    {"IN_DTYPE", rg_fp8_dtype_choices},
    {"DIM_QK", rg_fp8_qk_choices},
    {"DIM_V", rg_fp8_v_choices},
    {"SCORES", RG_CHOICES({0, ""})},
    {"BLOCK_N", RG_CHOICES({64, "n64"}, {96, "n96"}, {128, "n128"})},
    {"CONSUMERS", RG_CHOICES({2, "m128"}, {3, "m192"})},
    {"QK_FORM", RG_CHOICES({QK_SHARED, ""}, {QK_HELD, "held"}, {QK_WIDE, "lse"})},
};

const rg_family rg_hopper_fp8_family = {
    "hopper", "forward_fp8", "hopper/forward_fp8.cu", "regard_hopper_forward_fp8", 90, 90, axes, AXES, block_of};

rg_gpu_choice rg_hopper_choose_fp8(const rg_facts *facts) {
    int row = 0, shift = __builtin_ctz((unsigned)(facts->heads_q / facts->heads_kv) | 1U << MOST_GQA_SHIFT);
    while (shapes[row][0][0] < facts->dim_qk || shapes[row][0][1] < facts->dim_v) row++;
    rg_gpu_choice choice = {0};
    for (int i = 0; i < 2; i++) {
        choice.variants[i] = (rg_variant){&rg_hopper_fp8_family, {facts->q_dtype}};
        memcpy(&choice.variants[i].values[RG_H_DIM_QK], shapes[row][i], sizeof shapes[row][i]);
    }
    choice.tiling =
        (rg_tiling){.query_rows = 64 * choice.variants[0].values[RG_H_CONSUMERS] >> shift, .gqa_shift = shift};
    return choice;
}

/* ---- Runs ---- */

/* Fills what lives in the workspace, and returns its size. */
static size_t lay_out(const rg_gpu_plan *plan, const rg_call *call, rg_work *work, Fp8ForwardParams *p,
                      uint32_t *blocks) {
    const int *values = plan->variants[RG_HOPPER_MAIN].values;
    rg_arena arena = rg_arena_over(call->run.workspace);
    rg_work_lay_out(&plan->prologue, call, &arena, work);
    rg_hopper_order order = rg_hopper_order_tiles(plan, call, &work->query_list);
    uint64_t tickets = (uint64_t)work->query_list.capacity * work->query_list.heads;
    uint64_t most = (uint64_t)plan->device.multiprocessors;
    *blocks = (uint32_t)(tickets < most ? tickets : most);

    *p = (Fp8ForwardParams){.work = {.list = work->query_list,
                                     .first_rows_first = order.first_rows_first,
                                     .gqa_shift = plan->prologue.tiling.gqa_shift,
                                     .splits = 1}};
    p->work.list.section_heads = order.section_heads;
    p->work.list.section_keys = order.section_keys;
    if (tickets > 2 * most) p->work.counter = rg_arena_take(&arena, 1, sizeof(TicketCounter));
    if (!FP8_CARRY_IS_SHARED(values[RG_H_DIM_V]))
        p->carries = rg_arena_take(&arena, (uint64_t)*blocks * 4 * (uint64_t)values[RG_H_CONSUMERS],
                                   FP8_CARRY_BYTES((size_t)values[RG_H_DIM_V]));
    return rg_arena_bytes(&arena);
}

size_t rg_hopper_fp8_workspace_size(const void *plan, const rg_call *call) {
    rg_work work;
    Fp8ForwardParams p;
    uint32_t blocks = 0;
    return lay_out(plan, call, &work, &p, &blocks);
}

regard_status rg_hopper_fp8_run(const void *state, const rg_call *call) {
    const rg_gpu_plan *plan = state;
    rg_work work;
    Fp8ForwardParams p;
    uint32_t blocks = 0;
    lay_out(plan, call, &work, &p, &blocks);
    const Call *c = &p.work.call;
    rg_gpu_call(call, &p.work.call);
    p.fp8 = rg_fp8_call(call);
    if (blocks == 0) return rg_prologue_run(&plan->prologue, call, c, &work);

    int kernel = c->lse.data ? RG_HOPPER_SECOND : RG_HOPPER_MAIN;
    int keys = plan->variants[kernel].values[RG_H_BLOCK_N];
    RG_TRY(rg_hopper_map(c, c->q, c->heads_q, c->dim_qk / 2, 64, p.work.gqa_shift, &p.q));
    RG_TRY(rg_hopper_map(c, c->k, c->heads_kv, c->dim_qk / 2, keys, 0, &p.k));
    RG_TRY(rg_hopper_map(c, c->v, c->heads_kv, c->dim_v / 2, keys, 0, &p.v));
    RG_TRY(rg_prologue_run(&plan->prologue, call, c, &work));
    return rg_kernel_launch(&plan->kernels[kernel], blocks, work.ticket || call->out_amax, call->run.stream, &p);
}
