#include "function/check.h"
#include "problem/dtype.h"
#include "problem/engine.h"
#include "problem/error.h"
#include "problem/operand.h"
#include "problem/sized.h"
#include "problem/validate.h"

static uint32_t lse_dtypes(const regard_problem *p) {
    return RG_DTYPE_BIT(p->q.dtype == REGARD_F64 ? REGARD_F64 : REGARD_F32);
}

static regard_status copy_forward(const regard_forward_args *given, rg_call *call) {
    regard_forward_args args;
    RG_TRY(rg_read_sized("args", given, offsetof(regard_forward_args, out_amax) + sizeof(float *), sizeof args, &args));
    call->run = args.run;
    call->o = args.o;
    call->lse = args.lse;
    call->out_scale = args.out_scale;
    call->out_amax = args.out_amax;
    call->max_logit = args.max_logit;
    return REGARD_OK;
}

static regard_status copy_backward(const regard_backward_args *given, rg_call *call) {
    regard_backward_args args;
    RG_TRY(rg_read_sized("args", given, offsetof(regard_backward_args, d_sinks) + sizeof(float *), sizeof args, &args));
    call->run = args.run;
    call->o = args.o;
    call->lse = args.lse;
    call->d_o = args.d_o;
    call->d_lse = args.d_lse;
    call->dq = args.dq;
    call->dk = args.dk;
    call->dv = args.dv;
    call->d_bias = args.d_bias;
    call->d_sinks = args.d_sinks;
    call->d_alibi_slopes = args.d_alibi_slopes;
    call->d_arrays = args.d_arrays;
    return REGARD_OK;
}

static void assume_layout(rg_call *call) {
    regard_layout layout;
    rg_output_layout(&call->problem, &layout);
    call->o = layout.o;
    call->lse = layout.lse;
    if (call->pass == RG_FORWARD) return;
    call->d_o = layout.o;
    call->dq = layout.dq;
    call->dk = layout.dk;
    call->dv = layout.dv;
}

static regard_status read_forward(rg_call *call, rg_views *views) {
    const regard_problem *p = &call->problem;
    uint32_t o_dtypes = RG_DTYPE_BIT(p->q.dtype);
    if (rg_is_fp8(p->q.dtype))
        o_dtypes = RG_HALF_DTYPES | RG_FP8_DTYPES;
    else if (call->out_scale || call->out_amax)
        return rg_fail(REGARD_INVALID, "%s is given with a q of %s; it needs an FP8 q",
                       call->out_scale ? "out_scale" : "out_amax", rg_dtype_name(p->q.dtype));
    RG_TRY(rg_add_tensor(views, "o", &call->o, rg_query_shape(p, p->dim_v), o_dtypes, RG_WRITTEN | RG_HAS_HEAD_DIM));
    RG_TRY(rg_add_tensor(views, "lse", &call->lse, rg_query_shape(p, 1), lse_dtypes(p), RG_WRITTEN | RG_OPTIONAL));
    RG_TRY(rg_add_tensor(views, "max_logit", &call->max_logit, rg_query_shape(p, 1), lse_dtypes(p),
                         RG_WRITTEN | RG_OPTIONAL));
    RG_TRY(rg_add_array(views, "out_scale", call->out_scale, sizeof(float), 1, 0));
    return rg_add_array(views, "out_amax", call->out_amax, sizeof(float), 1, RG_WRITTEN);
}

static regard_status check_backward_exists(const regard_problem *p) {
    if (p->page_table)
        return rg_fail(REGARD_UNSUPPORTED, "page_table is given; no engine has a backward for paged k and v");
    if (rg_is_fp8(p->k.dtype))
        return rg_fail(REGARD_UNSUPPORTED, "k.dtype is %s; no engine has a backward for FP8 inputs",
                       rg_dtype_name(p->k.dtype));
    return REGARD_OK;
}

static regard_status read_backward(rg_call *call, rg_views *views) {
    const regard_problem *p = &call->problem;
    const uint32_t like_q = RG_DTYPE_BIT(p->q.dtype);
    const unsigned gradient = RG_WRITTEN | RG_HAS_HEAD_DIM;
    RG_TRY(rg_add_tensor(views, "o", &call->o, rg_query_shape(p, p->dim_v), like_q, RG_HAS_HEAD_DIM));
    RG_TRY(rg_add_tensor(views, "lse", &call->lse, rg_query_shape(p, 1), lse_dtypes(p), RG_REQUIRED));
    RG_TRY(rg_add_tensor(views, "d_o", &call->d_o, rg_query_shape(p, p->dim_v), like_q, RG_HAS_HEAD_DIM));
    RG_TRY(rg_add_tensor(views, "d_lse", &call->d_lse, rg_query_shape(p, 1), lse_dtypes(p), RG_OPTIONAL));
    RG_TRY(rg_add_tensor(views, "dq", &call->dq, rg_query_shape(p, p->dim_qk), like_q, gradient));
    RG_TRY(rg_add_tensor(views, "dk", &call->dk, rg_key_shape(p, p->dim_qk), like_q, gradient));
    RG_TRY(rg_add_tensor(views, "dv", &call->dv, rg_key_shape(p, p->dim_v), like_q, gradient));

    if ((call->d_bias.dtype || call->d_bias.data) && (!p->bias.dtype || p->bias.dtype == REGARD_BOOL))
        return rg_fail(REGARD_INVALID, "d_bias is given, but bias is %s; only a floating-point bias has a gradient",
                       rg_dtype_name(p->bias.dtype));
    if (call->d_sinks && !p->sinks)
        return rg_fail(REGARD_INVALID, "d_sinks is given, but sinks is NULL; it needs them");
    RG_TRY(rg_add_tensor(views, "d_bias", &call->d_bias, rg_bias_shape(p), RG_DTYPE_BIT(p->bias.dtype),
                         RG_WRITTEN | RG_OPTIONAL | RG_SUMMED));
    if (call->d_alibi_slopes && !p->alibi_slopes.data)
        return rg_fail(REGARD_INVALID, "d_alibi_slopes is given, but alibi_slopes is NULL; it needs them");
    RG_TRY(
        rg_add_array(views, "d_alibi_slopes", call->d_alibi_slopes, sizeof(float), p->batch * p->heads_q, RG_WRITTEN));
    if (call->d_arrays) RG_TRY(rg_check_array_gradients(&p->score, call->d_arrays, views, &call->wanted_arrays));
    return rg_add_array(views, "d_sinks", call->d_sinks, sizeof(float), p->heads_q, RG_WRITTEN);
}

regard_status rg_read_call(rg_pass pass, const regard_problem *problem, const void *args, rg_call *call,
                           rg_views *views) {
    call->pass = pass;
    RG_TRY(rg_read_problem(problem, &call->problem, views));
    memset(&call->run, 0, sizeof *call - offsetof(rg_call, run));
    if (pass == RG_BACKWARD) RG_TRY(check_backward_exists(&call->problem));
    if (!args)
        assume_layout(call);
    else
        RG_TRY(pass == RG_FORWARD ? copy_forward(args, call) : copy_backward(args, call));
    return pass == RG_FORWARD ? read_forward(call, views) : read_backward(call, views);
}
