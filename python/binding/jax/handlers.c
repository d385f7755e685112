/* What XLA calls: reads a frame, finds the plan and runs it in XLA's buffers. */
#include "jax/adapter.h"

#include "common/plans.h"

typedef enum { FORWARD, BACKWARD, MASK } pass;

/* ---- The results ---- */

static regard_status read_result(const rg_jax_request *request, int arg, int dtype, const rg_axes *shape,
                                 rg_shaped *view) {
    RG_TRY(request->call.view(&request->call, arg, view));
    if (view->dtype != dtype)
        return rg_refuse(view, RG_ITS_DTYPE, "it must be %s", view->spelling->dtype(view->spelling, dtype).text);
    return shape ? rg_expect_shape(view, shape, "the inputs call for that") : REGARD_OK;
}

static regard_status read_forward(const rg_jax_request *request, regard_forward_args *args) {
    const rg_shaped_call *call = &request->call;
    rg_shaped lse;
    RG_TRY(rg_read_forward_args(call, args));
    RG_TRY(read_result(request, ARG_LSE, call->layout.lse.dtype, &call->lse_shape, &lse));
    return rg_row_tensor(&lse, &args->lse);
}

static regard_status read_backward(const rg_jax_request *request, regard_backward_args *args) {
    const rg_shaped_call *call = &request->call;
    rg_shaped view;
    RG_TRY(rg_read_backward_args(call, args));
    if (request->buffers[RG_JAX_D_BIAS] && call->bias.object) {
        RG_TRY(read_result(request, RG_JAX_D_BIAS, call->bias.dtype, &call->bias.shape, &view));
        RG_TRY(rg_score_tensor(&view, &args->d_bias));
    }
    if (request->buffers[RG_JAX_D_SINKS]) {
        RG_TRY(read_result(request, RG_JAX_D_SINKS, REGARD_F32, &(rg_axes){1, {call->problem.heads_q}}, &view));
        args->d_sinks = view.data;
    }
    return REGARD_OK;
}

/* ---- Runs ---- */

/* On the CPU the library uses its own threads: XLA's pool only queues tasks, and may be the thread that is here. */
static regard_status serve(const rg_xla_frame *frame, pass which, int device, void *stream) {
    if (which == MASK) return rg_jax_build_mask(frame, device, stream);
    rg_jax_request request;
    regard_forward_args forward;
    regard_backward_args backward;
    rg_pass_args args = {which == FORWARD ? &forward : NULL, which == BACKWARD ? &backward : NULL};
    RG_TRY(rg_jax_read_frame(frame, device, &request));
    RG_TRY(which == FORWARD ? read_forward(&request, &forward) : read_backward(&request, &backward));

    const regard_plan *plan = NULL;
    RG_TRY(rg_obtain_plan(&request.call.problem, args, &plan));
    if (frame->stage != RG_XLA_EXECUTE) return REGARD_OK;

    rg_shaped workspace;
    RG_TRY(read_result(&request, RG_JAX_WORKSPACE, RG_UINT8, NULL, &workspace));
    *rg_resources_of(args) = (regard_resources){.workspace = workspace.count ? workspace.data : NULL,
                                                .workspace_bytes = (size_t)workspace.count,
                                                .stream = stream};
    return rg_run_plan(plan, &request.call.problem, args);
}

static rg_xla_error *report(const rg_xla_frame *frame, regard_status status) {
    if (status == REGARD_OK) return NULL;
    int code = status == REGARD_INVALID         ? RG_XLA_INVALID
               : status == REGARD_UNSUPPORTED   ? RG_XLA_UNIMPLEMENTED
               : status == REGARD_OUT_OF_MEMORY ? RG_XLA_EXHAUSTED
                                                : RG_XLA_INTERNAL;
    rg_xla_failure failure = {.head.size = sizeof failure, .message = regard_last_error(), .code = code};
    return frame->api->make_error(&failure);
}

/* XLA also calls a handler with nothing to run, to learn its version and traits. */
static bool answer_metadata(const rg_xla_frame *frame, uint32_t traits) {
    const rg_xla_extension *extension = frame->head.extension;
    if (!extension || extension->kind != RG_XLA_ASKS_FOR_METADATA) return false;
    rg_xla_metadata *metadata = extension->metadata;
    metadata->version = (rg_xla_version){{sizeof metadata->version, NULL}, RG_XLA_MAJOR_VERSION, RG_XLA_MINOR_VERSION};
    metadata->traits = traits;
    metadata->state_type = 0;
    return true;
}

static rg_xla_error *on_cpu(const rg_xla_frame *frame, pass which) {
    return answer_metadata(frame, 0) ? NULL : report(frame, serve(frame, which, RG_ON_CPU, NULL));
}

/* A run only launches, and what it launches depends on no value in device memory, so XLA may capture it. */
static rg_xla_error *on_gpu(const rg_xla_frame *frame, pass which) {
    if (answer_metadata(frame, which == MASK ? 0 : RG_XLA_MAY_BE_CAPTURED)) return NULL;
    rg_xla_device_query device = {.head.size = sizeof device, .context = frame->context};
    rg_xla_stream_query stream = {.head.size = sizeof stream, .context = frame->context};
    rg_xla_error *error = frame->api->find_device(&device);
    if (!error && frame->stage == RG_XLA_EXECUTE) error = frame->api->find_stream(&stream);
    if (error) return error;
    if (device.ordinal < 0) return report(frame, rg_fail(REGARD_DEVICE_ERROR, "XLA names no GPU for this call"));
    return report(frame, serve(frame, which, device.ordinal, stream.stream));
}

rg_xla_error *rg_jax_cpu_forward(rg_xla_frame *frame) { return on_cpu(frame, FORWARD); }
rg_xla_error *rg_jax_cpu_backward(rg_xla_frame *frame) { return on_cpu(frame, BACKWARD); }
rg_xla_error *rg_jax_gpu_forward(rg_xla_frame *frame) { return on_gpu(frame, FORWARD); }
rg_xla_error *rg_jax_gpu_backward(rg_xla_frame *frame) { return on_gpu(frame, BACKWARD); }
rg_xla_error *rg_jax_cpu_mask(rg_xla_frame *frame) { return on_cpu(frame, MASK); }
rg_xla_error *rg_jax_gpu_mask(rg_xla_frame *frame) { return on_gpu(frame, MASK); }
