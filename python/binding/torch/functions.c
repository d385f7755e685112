/* The module's functions on torch's tensors. _C.pyi describes them. */
#include "torch/adapter.h"

/* explain takes its target after want_d_bias and want_d_sinks. */
enum { ARG_TARGET = ARG_WANT_D_SINKS + 1, EXPLAIN_ARGS };

static bool read_tensors(PyObject *const *args, int count, rg_py_request *request) {
    return rg_py_read_request(&rg_py_torch.framework, rg_py_view_argument, args, count, request);
}

static bool read_stand_ins(PyObject *const *args, rg_py_request *request) {
    return rg_py_read_request(&rg_py_torch.framework, NULL, args, CALL_ARGS, request);
}

static bool read_forward(PyObject *const *args, rg_py_request *request, regard_forward_args *outputs) {
    return read_tensors(args, CALL_ARGS, request) && rg_py_succeeded(rg_read_forward_args(&request->call, outputs));
}

static bool has_fp8(const regard_problem *problem) {
    return problem->k.dtype == REGARD_E4M3 || problem->k.dtype == REGARD_E5M2;
}

static PyObject *try_direct(PyObject *const *args, Py_ssize_t count, bool tracked) {
    int way = rg_py_has_count(count, CALL_ARGS) ? rg_py_way_of(args) : -1;
    if (way < 0) return NULL;
    if (way != (tracked ? RG_TRACKED : RG_UNTRACKED)) Py_RETURN_NONE;
    rg_py_request request;
    regard_forward_args outputs;
    if (!read_forward(args, &request, &outputs)) return rg_py_leave_to_python();
    if (rg_py_needs_padding(&request.call.problem) || (tracked && has_fp8(&request.call.problem))) Py_RETURN_NONE;
    return rg_py_forward(&request, &outputs, tracked);
}

static PyObject *try_forward(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    return try_direct(args, count, false);
}

static PyObject *try_tracked_forward(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    return try_direct(args, count, true);
}

/* After the call may come whether it is tracked, and then its extras. */
static PyObject *forward(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    rg_py_request request;
    regard_forward_args outputs;
    rg_py_extras extras;
    bool has_extras = count == CALL_ARGS + 2, says_more = has_extras || count == CALL_ARGS + 1;
    if (!(says_more || rg_py_has_count(count, CALL_ARGS)) || !read_forward(args, &request, &outputs)) return NULL;
    if (has_extras && !rg_py_read_extras(args[count - 1], &request.call, &extras, &outputs)) return NULL;
    return rg_py_forward(&request, &outputs, says_more && args[CALL_ARGS] == Py_True);
}

static PyObject *backward(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    rg_py_request request;
    rg_py_extras extras;
    bool has_extras = count == ALL_ARGS + 1;
    if (!(has_extras || rg_py_has_count(count, ALL_ARGS)) || !read_tensors(args, ALL_ARGS, &request)) return NULL;
    if (has_extras && !rg_py_read_extras(args[ALL_ARGS], &request.call, &extras, NULL)) return NULL;
    regard_backward_args gradients;
    if (!rg_py_succeeded(rg_read_backward_args(&request.call, &gradients))) return NULL;
    rg_py_add_extra_gradients(has_extras ? &extras : NULL, &request.call.problem, &gradients);
    return rg_py_backward(&request, gradients);
}

static PyObject *layout(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    rg_py_request request;
    if (!rg_py_has_count(count, CALL_ARGS) || !read_stand_ins(args, &request)) return NULL;
    return rg_py_describe_layout(&request.call);
}

static PyObject *explain(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    rg_py_request request;
    PyObject *extras = count == EXPLAIN_ARGS + 1 ? args[EXPLAIN_ARGS] : NULL;
    if (!(extras || rg_py_has_count(count, EXPLAIN_ARGS)) || !read_stand_ins(args, &request)) return NULL;
    return rg_py_describe_routes(&request, args[ARG_TARGET], extras);
}

static PyObject *merge(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    return rg_py_has_count(count, MERGE_ARGS) ? rg_py_merge(args) : NULL;
}

static PyObject *append(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    return rg_py_has_count(count, APPEND_ARGS) ? rg_py_append(args) : NULL;
}

static PyObject *is_eager(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    for (Py_ssize_t i = 0; i < count; i++)
        if (args[i] != Py_None && !rg_py_is_plain_tensor(args[i])) Py_RETURN_FALSE;
    int eager = rg_py_is_eager();
    return eager < 0 ? NULL : PyBool_FromLong(eager);
}

static PyMethodDef functions[] = {
    RG_PY_FAST_CALL(try_forward),
    RG_PY_FAST_CALL(try_tracked_forward),
    RG_PY_FAST_CALL(forward),
    RG_PY_FAST_CALL(backward),
    RG_PY_FAST_CALL(layout),
    RG_PY_FAST_CALL(explain),
    RG_PY_FAST_CALL(merge),
    RG_PY_FAST_CALL(append),
    RG_PY_FAST_CALL(is_eager),
    {"try_sdpa", (PyCFunction)(void (*)(void))rg_py_try_sdpa, METH_FASTCALL, NULL},
    {"try_sdpa_backward", (PyCFunction)(void (*)(void))rg_py_try_sdpa_backward, METH_FASTCALL, NULL},
    {"build_mask", rg_py_build_mask, METH_VARARGS, NULL},
    {"survey_mask", rg_py_survey_mask, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyObject *rg_py_bind_torch(PyObject *module, PyObject *objects) {
    if (!rg_py_connect_torch(objects) || PyModule_AddFunctions(module, functions) < 0) return NULL;
    Py_RETURN_NONE;
}
