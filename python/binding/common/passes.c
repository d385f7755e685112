/* Checks the arrays that only one pass takes against the call's shapes. */
#include "common/call.h"

/* These two leave `tensor` as it is if the argument is not given. */

static regard_status read_tokens(const rg_shaped_call *call, int arg, const rg_axes *shape, const char *axes,
                                 regard_tensor *tensor) {
    rg_shaped view;
    RG_TRY(rg_read_optional(call, arg, &view));
    if (!view.object) return REGARD_OK;
    RG_TRY(rg_expect_shape(&view, shape, axes));
    return rg_token_tensor(&view, tensor);
}

static regard_status read_rows(const rg_shaped_call *call, int arg, regard_tensor *tensor) {
    rg_shaped view;
    RG_TRY(rg_read_optional(call, arg, &view));
    if (!view.object) return REGARD_OK;
    const char *axes = call->lse_shape.rank == 2 ? "[heads, tokens]" : "[batch, heads, tokens]";
    RG_TRY(rg_expect_shape(&view, &call->lse_shape, axes));
    return rg_row_tensor(&view, tensor);
}

static const char like_o[] = "q's shape with v's head dim";

static regard_status read_one_value(const rg_shaped_call *call, int arg, float **value) {
    rg_shaped view;
    RG_TRY(rg_read_typed(call, arg, REGARD_F32, &view));
    *value = view.data;
    return !view.object || view.count == 1 ? REGARD_OK : rg_refuse(&view, RG_ITS_SHAPE, "it must hold one value");
}

regard_status rg_read_forward_args(const rg_shaped_call *call, regard_forward_args *args) {
    *args = (regard_forward_args){.size = sizeof *args, .o = call->layout.o};
    float *out_scale = NULL;
    RG_TRY(read_one_value(call, ARG_OUT_SCALE, &out_scale));
    args->out_scale = out_scale;
    RG_TRY(read_one_value(call, ARG_OUT_AMAX, &args->out_amax));

    rg_shaped out;
    RG_TRY(rg_read_optional(call, ARG_OUT, &out));
    if (!out.object) return REGARD_OK;
    if (call->out_dtype != REGARD_ABSENT && out.dtype != call->out_dtype)
        return rg_refuse(&out, RG_ITS_DTYPE, "it must be out_dtype, %s",
                         out.spelling->dtype(out.spelling, call->out_dtype).text);
    RG_TRY(rg_expect_shape(&out, &call->o_shape, like_o));
    return rg_token_tensor(&out, &args->o);
}

regard_status rg_read_backward_args(const rg_shaped_call *call, regard_backward_args *args) {
    static const char like_input[] = "its input's shape";
    const regard_layout *layout = &call->layout;
    *args = (regard_backward_args){.size = sizeof *args, .dq = layout->dq, .dk = layout->dk, .dv = layout->dv};
    if (call->problem.page_table)
        return rg_fail(REGARD_UNSUPPORTED, "page_table is given, but paged k and v have no backward");
    RG_TRY(read_tokens(call, ARG_O, &call->o_shape, like_o, &args->o));
    RG_TRY(read_tokens(call, ARG_D_O, &call->o_shape, like_o, &args->d_o));
    RG_TRY(read_rows(call, ARG_LSE, &args->lse));
    RG_TRY(read_rows(call, ARG_D_LSE, &args->d_lse));
    RG_TRY(read_tokens(call, ARG_DQ, &call->q.shape, like_input, &args->dq));
    RG_TRY(read_tokens(call, ARG_DK, &call->k.shape, like_input, &args->dk));
    return read_tokens(call, ARG_DV, &call->v.shape, like_input, &args->dv);
}

regard_backward_args rg_foresee_backward(const rg_shaped_call *call, bool want_d_bias, bool want_d_sinks) {
    static float d_sinks; /* only a run would follow the pointer */
    const regard_layout *layout = &call->layout;
    regard_backward_args args = {.size = sizeof args,
                                 .o = layout->o,
                                 .lse = layout->lse,
                                 .d_o = layout->o,
                                 .dq = layout->dq,
                                 .dk = layout->dk,
                                 .dv = layout->dv,
                                 .d_sinks = want_d_sinks ? &d_sinks : NULL};
    if (want_d_bias && call->bias.object) {
        rg_shaped d_bias = call->bias;
        d_bias.data = NULL;
        rg_make_contiguous(&d_bias);
        (void)rg_score_tensor(&d_bias, &args.d_bias); /* the bias has passed the same check */
    }
    return args;
}
