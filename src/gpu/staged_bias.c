#include "gpu/staged_bias.h"

#include "problem/integers.h"

enum { CHUNK_KEYS = 8, CHUNK_BYTES = 16 };

const rg_family rg_align_bias_family = {RG_GPU_KERNEL("score", align_bias), .cta.threads = ALIGN_BIAS_THREADS};

static bool has_whole_chunks(const regard_problem *p) {
    const regard_tensor *bias = &p->bias;
    int64_t steps = bias->batch_stride | bias->token_stride | bias->head_stride | p->seq_kv;
    return bias->dim_stride == 1 && steps % CHUNK_KEYS == 0;
}

bool rg_can_stage_bias(const rg_run *run) {
    const regard_problem *p = &run->call->problem;
    return p->bias.dtype == p->q.dtype && !p->seqlens_kv &&
           (run->has_aligned_bias || (has_whole_chunks(p) && (uintptr_t)p->bias.data % CHUNK_BYTES == 0));
}

size_t rg_size_at_any_bias_address(size_t (*size_of)(const rg_gpu_plan *, const rg_call *), const rg_gpu_plan *plan,
                                   const rg_call *call) {
    static _Alignas(CHUNK_BYTES) char place[CHUNK_BYTES];
    if (call->problem.bias.dtype != call->problem.q.dtype) return size_of(plan, call);
    rg_call moved = *call;
    moved.problem.bias.data = place;
    size_t aligned = size_of(plan, &moved);
    moved.problem.bias.data = place + CHUNK_BYTES / 2;
    size_t shifted = size_of(plan, &moved);
    return aligned > shifted ? aligned : shifted;
}

static double count_chunks(const AlignBiasParams *params) {
    return (double)params->sequences * params->heads * params->rows * divide_up(params->keys, CHUNK_KEYS);
}

/* The copy pays only if it is read more than once. Its size must not depend on an address. */
AlignBiasParams rg_lay_out_aligned_bias(rg_run *run, rg_call *own) {
    const regard_problem *p = &run->call->problem;
    const regard_tensor *bias = &p->bias;
    AlignBiasParams params = {.bias = rg_gpu_view(bias),
                              .sequences = bias->batch_stride ? (u32)p->batch : 1,
                              .heads = bias->head_stride ? (u32)p->heads_q : 1,
                              .rows = bias->token_stride ? (u32)p->seq_q : 1,
                              .keys = (int)p->seq_kv};
    double readers = (double)p->batch * (double)p->heads_q * (double)p->seq_q;
    if (bias->dtype != p->q.dtype || p->seqlens_kv || !bias->dim_stride || has_whole_chunks(p) ||
        readers <= (double)params.sequences * params.heads * params.rows || count_chunks(&params) > INT32_MAX)
        return (AlignBiasParams){0};

    params.aligned = rg_arena_take(&run->arena, (uint64_t)count_chunks(&params), CHUNK_BYTES);
    int64_t row = (int64_t)CHUNK_KEYS * divide_up(params.keys, CHUNK_KEYS), plane = row * params.rows;
    *own = *run->call;
    own->problem.bias = (regard_tensor){.data = params.aligned,
                                        .dtype = bias->dtype,
                                        .batch_stride = bias->batch_stride ? plane * params.heads : 0,
                                        .token_stride = bias->token_stride ? row : 0,
                                        .head_stride = bias->head_stride ? plane : 0,
                                        .dim_stride = 1};
    run->call = own;
    run->has_aligned_bias = true;
    return params;
}

regard_status rg_align_bias(const rg_run *run, const AlignBiasParams *params) {
    uint32_t ctas = (uint32_t)rg_divide_up((int64_t)count_chunks(params), ALIGN_BIAS_THREADS);
    return rg_launch_stage(run->plan, rg_stage_of(run->plan, &rg_align_bias_family), ctas, false, run->call->run.stream,
                           params);
}
