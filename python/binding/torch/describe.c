/* Answers about a call that need no data: the layout of its outputs, and its routes. */
#include "torch/adapter.h"

static PyObject *describe_output(const regard_tensor *tensor, rg_axes strides) {
    return Py_BuildValue("(NO)", rg_py_axes_tuple(&strides), rg_py_torch.framework.dtypes[tensor->dtype]);
}

static PyObject *describe_tokens(const regard_tensor *tensor, const rg_shaped *like) {
    return describe_output(tensor, rg_token_strides(tensor, like->shape.rank));
}

PyObject *rg_py_describe_layout(const rg_shaped_call *call) {
    const regard_layout *layout = &call->layout;
    regard_forward_args args;
    regard_key key; /* made only to have the library judge the outputs */
    if (!rg_py_succeeded(rg_read_forward_args(call, &args)) ||
        !rg_py_succeeded(regard_forward_key(&call->problem, &args, &key)))
        return NULL;
    return Py_BuildValue("(NNNNN)", describe_tokens(&layout->o, &call->q),
                         describe_output(&layout->lse, rg_row_strides(&layout->lse, call->lse_shape.rank)),
                         describe_tokens(&layout->dq, &call->q), describe_tokens(&layout->dk, &call->k),
                         describe_tokens(&layout->dv, &call->v));
}

/* A call that is refused before routing has no route, and the library's message stands in for one. */
static PyObject *describe_route(regard_status status, const regard_route *route) {
    const char *text = status == REGARD_OK || route->text[0] ? route->text : regard_last_error();
    return Py_BuildValue("(sss)", route->engine, route->variants, text);
}

static regard_status explain_backward(const rg_py_request *request, const rg_py_extras *extras, regard_route *route) {
    regard_backward_args args = rg_foresee_backward(&request->call, request->args[ARG_WANT_D_BIAS] == Py_True,
                                                    request->args[ARG_WANT_D_SINKS] == Py_True);
    if (PyObject_IsTrue(request->args[ARG_RETURN_LSE]) > 0) args.d_lse = request->call.layout.lse;
    rg_py_add_extra_gradients(extras, &request->call.problem, &args);
    return regard_backward_explain(&request->call.problem, &args, route);
}

PyObject *rg_py_describe_routes(rg_py_request *request, PyObject *target, PyObject *extras) {
    rg_py_extras read;
    regard_forward_args args;
    if (!PyArg_Parse(target, "i", &request->call.problem.target) ||
        !rg_py_succeeded(rg_read_forward_args(&request->call, &args)) ||
        (extras && !rg_py_read_extras(extras, &request->call, &read, &args)))
        return NULL;
    regard_route route = {.size = sizeof route};
    regard_status status = regard_forward_explain(&request->call.problem, &args, &route);
    if (status != REGARD_UNSUPPORTED && !rg_py_succeeded(status)) return NULL;
    PyObject *forward = describe_route(status, &route);
    if (!forward) return NULL;

    /* A legal forward may have no legal backward, which is an answer and not an error. */
    route = (regard_route){.size = sizeof route};
    status = explain_backward(request, extras ? &read : NULL, &route);
    return Py_BuildValue("(NN)", forward, describe_route(status, &route));
}
