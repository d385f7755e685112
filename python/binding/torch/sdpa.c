/* The short way for an ordinary call of scaled_dot_product_attention, which takes torch's tensors as they are, with the
 * heads before the tokens. It returns None, having done nothing, for any call that needs more than a kernel, and for
 * any that is refused: the long way then has the words for that. */
#include "torch/adapter.h"

#include "common/plans.h"

enum { QUERY, KEY, VALUE, ATTN_MASK, IS_CAUSAL, SCALE, DROPOUT_P, ALLOW_TF32, SHARED_ARGS };
enum { ENABLE_GQA = SHARED_ARGS, DRAW_STATE, FORWARD_ARGS };
enum { STATE = SHARED_ARGS, O, LSE, D_O, WANT_D_BIAS, BACKWARD_ARGS };

static void spread(PyObject *const *given, PyObject **args) {
    for (int arg = 0; arg < ALL_ARGS; arg++) args[arg] = Py_None;
    args[ARG_Q] = given[QUERY];
    args[ARG_K] = given[KEY];
    args[ARG_V] = given[VALUE];
    args[ARG_BIAS] = given[ATTN_MASK];
    args[ARG_CAUSAL] = given[IS_CAUSAL];
    args[ARG_ALIGN] = rg_py_torch.top_left;
    args[ARG_SCALE] = given[SCALE];
    args[ARG_ALLOW_TF32] = given[ALLOW_TF32];
}

static bool read_call(PyObject *const *args, int count, rg_py_request *request) {
    return rg_py_read_request(&rg_py_torch.framework, rg_py_view_heads_first, args, count, request);
}

static bool read_forward(PyObject *const *args, rg_py_request *request, regard_forward_args *outputs) {
    return read_call(args, CALL_ARGS, request) && rg_py_succeeded(rg_read_forward_args(&request->call, outputs));
}

static bool is_ordinary(const rg_shaped_call *call, PyObject *enable_gqa) {
    const regard_problem *p = &call->problem;
    return call->q.count && call->k.count && p->q.dtype == p->k.dtype && p->q.dtype <= REGARD_BF16 &&
           !rg_py_needs_padding(p) && (p->heads_q == p->heads_kv || enable_gqa == Py_True);
}

/* Routing costs more than a call, so it is asked only where there is no plan yet. */
static bool is_served(const regard_problem *problem, rg_pass_args args) {
    const regard_plan *plan = NULL;
    if (rg_look_up_plan(problem, args, &plan) != REGARD_OK) return false;
    if (plan) return true;
    regard_route route = {.size = sizeof route};
    return (args.forward ? regard_forward_explain(problem, args.forward, &route)
                         : regard_backward_explain(problem, args.backward, &route)) == REGARD_OK;
}

/* By the time of a backward it would be too late to decline. 1 or 0, or -1 after an exception. */
static int are_passes_served(const rg_py_request *request, regard_forward_args outputs, bool tracked) {
    const rg_shaped_call *call = &request->call;
    if (tracked) outputs.lse = call->layout.lse;
    if (!is_served(&call->problem, (rg_pass_args){.forward = &outputs})) return 0;
    if (!tracked) return 1;
    int want_d_bias = rg_py_wants_gradient(request, ARG_BIAS);
    regard_backward_args backward = rg_foresee_backward(call, want_d_bias > 0, false);
    return want_d_bias < 0 ? -1 : is_served(&call->problem, (rg_pass_args){.backward = &backward});
}

/* The state is drawn only now, so that a call that goes the long way draws once, as this one does. */
static PyObject *forward_with_dropout(PyObject *const *given, PyObject **args, bool tracked) {
    PyObject *state = PyObject_CallFunctionObjArgs(given[DRAW_STATE], given[QUERY], NULL);
    if (!state) return NULL;
    args[ARG_DROPOUT_P] = given[DROPOUT_P];
    args[ARG_DROPOUT_STATE] = state;
    rg_py_request request;
    regard_forward_args outputs;
    PyObject *results = read_forward(args, &request, &outputs) ? rg_py_forward(&request, &outputs, tracked) : NULL;
    if (results && tracked) {
        PyObject *pair = results;
        results = PyTuple_Pack(3, PyTuple_GetItem(pair, 0), PyTuple_GetItem(pair, 1), state);
        Py_DECREF(pair);
    }
    Py_DECREF(state);
    return results;
}

PyObject *rg_py_try_sdpa(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    (void)module;
    if (!rg_py_has_count(count, FORWARD_ARGS)) return NULL;
    PyObject *args[ALL_ARGS];
    spread(given, args);
    int way = rg_py_way_of(args);
    if (way < 0) return NULL;
    if (way == RG_THROUGH_PYTHON || !PyFloat_CheckExact(given[DROPOUT_P])) Py_RETURN_NONE;

    rg_py_request request;
    regard_forward_args outputs;
    if (!read_forward(args, &request, &outputs)) return rg_py_leave_to_python();
    double dropout_p = request.call.problem.dropout_p = PyFloat_AsDouble(given[DROPOUT_P]);
    bool tracked = way == RG_TRACKED;
    int served = is_ordinary(&request.call, given[ENABLE_GQA]) ? are_passes_served(&request, outputs, tracked) : 0;
    if (served < 0) return NULL;
    if (!served) Py_RETURN_NONE;
    return dropout_p ? forward_with_dropout(given, args, tracked) : rg_py_forward(&request, &outputs, tracked);
}

PyObject *rg_py_try_sdpa_backward(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    (void)module;
    if (!rg_py_has_count(count, BACKWARD_ARGS)) return NULL;
    PyObject *args[ALL_ARGS];
    spread(given, args);
    args[ARG_DROPOUT_P] = given[DROPOUT_P];
    args[ARG_DROPOUT_STATE] = given[STATE];
    args[ARG_O] = given[O];
    args[ARG_LSE] = given[LSE];
    args[ARG_D_O] = given[D_O];
    args[ARG_WANT_D_BIAS] = given[WANT_D_BIAS];
    int way = rg_py_is_plain_tensor(given[D_O]) ? rg_py_way_of(args) : RG_THROUGH_PYTHON;
    if (way < 0) return NULL;
    if (way != RG_UNTRACKED) Py_RETURN_NONE;

    rg_py_request request;
    regard_backward_args gradients;
    if (!read_call(args, ALL_ARGS, &request) || !rg_py_succeeded(rg_read_backward_args(&request.call, &gradients)))
        return rg_py_leave_to_python();
    return rg_py_backward(&request, gradients);
}
