#include "workload.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support.h"

static _Alignas(64) char placeholder[64];

static void *placeholder_if(bool present) { return present ? placeholder : NULL; }

static void choose_device(const options *given, regard_problem *problem) {
    const char *name = given->device.text;
    regard_device_info info = {.size = sizeof info};
    problem->target = (int32_t)given->target.integer;
    problem->device_type = REGARD_CUDA;
    if (name && problem->target) quit(BAD_USAGE, "--target stands in for a device; give it or --device, not both");
    if (!name) {
        if (!problem->target && regard_get_device_info(0, &info) != REGARD_OK) problem->device_type = REGARD_CPU;
    } else if (strcmp(name, "cpu") == 0) {
        problem->device_type = REGARD_CPU;
    } else if (strcmp(name, "cuda") != 0) {
        const char *index = strncmp(name, "cuda:", 5) == 0 ? name + 5 : "";
        size_t digits = strspn(index, "0123456789");
        if (!digits || digits > 4 || index[digits])
            quit(BAD_USAGE, "--device is '%s', but must be cpu, cuda or cuda:N", name);
        problem->device_index = (int32_t)strtol(index, NULL, 10);
    }
}

static void set_sizes(const options *given, workload *work) {
    regard_problem *problem = &work->problem;
    bool gpu = problem->device_type == REGARD_CUDA;
    int64_t tokens = integer_or(given->seq, gpu ? 8192 : 1024);
    work->queries = integer_or(given->seq_q, tokens);
    work->keys = integer_or(given->seq_kv, tokens);
    problem->batch = integer_or(given->batch, gpu ? 2 : 1);
    problem->heads_q = integer_or(given->heads, gpu ? 16 : 8);
    problem->heads_kv = integer_or(given->heads_kv, problem->heads_q);
    problem->dim_qk = integer_or(given->dim, gpu ? 128 : 64);
    problem->dim_v = integer_or(given->dim_v, problem->dim_qk);

    double elements = (double)problem->batch * (double)(larger(work->queries, work->keys) + given->page_size.integer) *
                      (double)larger(problem->heads_q, problem->heads_kv) *
                      (double)larger(problem->dim_qk, problem->dim_v);
    if (elements > 0x1p56) quit(BAD_USAGE, "batch x seq x heads x dim is %.3g, but must be at most 2^56", elements);
}

static void set_lengths(const options *given, workload *work) {
    regard_problem *problem = &work->problem;
    bool packed = given->packed.given;
    bool paged = given->page_size.given;
    int64_t sequences = packed ? problem->batch : 1;
    problem->seq_q = sequences * work->queries;
    problem->seq_kv = paged ? 0 : sequences * work->keys;
    problem->cu_seqlens_q = placeholder_if(packed);
    problem->cu_seqlens_kv = placeholder_if(packed && !paged);
    problem->seqlens_q = placeholder_if(given->padded.given);
    problem->seqlens_kv = placeholder_if(given->padded.given || paged);
    if (packed) problem->max_seqlen_q = work->queries;
    if (packed || paged) problem->max_seqlen_kv = work->keys;
    if (!paged) return;
    problem->page_table = placeholder_if(true);
    problem->page_size = given->page_size.integer;
    problem->max_pages = (work->keys + problem->page_size - 1) / problem->page_size;
    problem->page_count = problem->batch * problem->max_pages;
}

static regard_tensor make_input(const options *given, int64_t dtype, int64_t tokens, int64_t heads, int64_t dim) {
    return given->head_major.given ? regard_bhsd(NULL, (regard_dtype)dtype, heads, tokens, dim)
                                   : regard_bshd(NULL, (regard_dtype)dtype, tokens, heads, dim);
}

static void set_inputs(const options *given, workload *work) {
    regard_problem *problem = &work->problem;
    int64_t dtype = integer_or(given->dtype, problem->device_type == REGARD_CUDA ? REGARD_BF16 : REGARD_F32);
    int64_t kv_dtype = integer_or(given->kv_dtype, dtype);
    int64_t kv_tokens = problem->page_table ? problem->page_size : problem->seq_kv;
    problem->q = make_input(given, dtype, problem->seq_q, problem->heads_q, problem->dim_qk);
    problem->k = make_input(given, kv_dtype, kv_tokens, problem->heads_kv, problem->dim_qk);
    problem->v = make_input(given, kv_dtype, kv_tokens, problem->heads_kv, problem->dim_v);
    if (given->bias.given)
        problem->bias =
            (regard_tensor){.dtype = (int32_t)given->bias.integer, .token_stride = work->keys, .dim_stride = 1};
    if (given->alibi.given) problem->alibi_slopes = (regard_head_values){placeholder_if(true), 0, 1};
    problem->sinks = placeholder_if(given->sinks.given);
}

static uint32_t flag_if(option_value option, regard_flag flag) { return option.given ? (uint32_t)flag : 0; }

static void set_options(const options *given, regard_problem *problem) {
    problem->flags = flag_if(given->causal, REGARD_CAUSAL) | flag_if(given->top_left, REGARD_TOP_LEFT) |
                     flag_if(given->window_left, REGARD_HAS_WINDOW_LEFT) |
                     flag_if(given->window_right, REGARD_HAS_WINDOW_RIGHT) | flag_if(given->scale, REGARD_HAS_SCALE) |
                     flag_if(given->deterministic, REGARD_DETERMINISTIC) |
                     flag_if(given->batch_invariant, REGARD_BATCH_INVARIANT);
    problem->engine = given->engine.text;
    problem->window_left = given->window_left.integer;
    problem->window_right = given->window_right.integer;
    problem->scale = given->scale.real;
    problem->softcap = given->softcap.real;
    problem->dropout_p = given->dropout.real;
    problem->sm_margin = given->sm_margin.integer;
}

static void set_outputs(const options *given, workload *work) {
    if (given->d_bias.given && !given->bias.given) quit(BAD_USAGE, "--d-bias needs --bias");
    if (given->d_sinks.given && !given->sinks.given) quit(BAD_USAGE, "--d-sinks needs --sinks");
    regard_layout layout = {.size = sizeof layout};
    require(regard_output_layout(&work->problem, &layout));
    layout.o.dtype = (int32_t)integer_or(given->out_dtype, layout.o.dtype);
    regard_resources run = {.threads = (int32_t)given->threads.integer};
    work->forward = (regard_forward_args){.size = sizeof work->forward, .run = run, .o = layout.o, .lse = layout.lse};
    work->backward = (regard_backward_args){.size = sizeof work->backward,
                                            .run = run,
                                            .o = layout.o,
                                            .lse = layout.lse,
                                            .d_o = layout.o,
                                            .dq = layout.dq,
                                            .dk = layout.dk,
                                            .dv = layout.dv,
                                            .d_sinks = placeholder_if(given->d_sinks.given)};
    if (given->d_lse.given) work->backward.d_lse = layout.lse;
    if (given->d_bias.given) work->backward.d_bias = work->problem.bias;
}

workload describe_workload(const options *given) {
    workload work = {.problem = {.size = sizeof work.problem}};
    work.backward_is_optional = !given->forward.given && !given->backward.given;
    work.runs[FORWARD] = given->forward.given || work.backward_is_optional;
    work.runs[BACKWARD] = given->backward.given || work.backward_is_optional;
    choose_device(given, &work.problem);
    set_sizes(given, &work);
    set_lengths(given, &work);
    set_inputs(given, &work);
    set_options(given, &work.problem);
    set_outputs(given, &work);
    return work;
}

regard_status explain_pass(const workload *work, int pass, regard_route *route) {
    *route = (regard_route){.size = sizeof *route};
    return pass == FORWARD ? regard_forward_explain(&work->problem, &work->forward, route)
                           : regard_backward_explain(&work->problem, &work->backward, route);
}

void drop_missing_backward(workload *work) {
    regard_route route;
    if (!work->backward_is_optional) return;
    require(explain_pass(work, FORWARD, &route));
    if (explain_pass(work, BACKWARD, &route) == REGARD_OK) return;
    printf("backward  left out: %s\n", regard_last_error());
    work->runs[BACKWARD] = false;
}

int64_t visible_keys(const workload *work, int64_t query) {
    const regard_problem *problem = &work->problem;
    int64_t endless = work->queries + work->keys;
    int64_t left = problem->flags & REGARD_HAS_WINDOW_LEFT ? smaller(problem->window_left, endless) : endless;
    int64_t right = problem->flags & REGARD_HAS_WINDOW_RIGHT ? smaller(problem->window_right, endless) : endless;
    if (problem->flags & REGARD_CAUSAL) right = 0;
    int64_t diagonal = problem->flags & REGARD_TOP_LEFT ? query : query + work->keys - work->queries;
    return larger(smaller(diagonal + right + 1, work->keys) - larger(diagonal - left, 0), 0);
}
