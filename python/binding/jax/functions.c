/* The module's functions for JAX, which serve tracing and lowering and take only stand-ins. _C.pyi describes them. */
#include "binding.h"

#include "common/plans.h"
#include "jax/adapter.h"

enum { TRAINING_ARGS = ARG_WANT_D_SINKS + 1 };

static rg_py_framework jax;

static PyObject *jax_check(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    rg_py_request request;
    if (!rg_py_has_count(count, CALL_ARGS) || !rg_py_read_request(&jax, NULL, args, CALL_ARGS, &request)) return NULL;
    regard_forward_args outputs;
    regard_key key; /* made only to have the library judge the whole call */
    if (!rg_py_succeeded(rg_read_forward_args(&request.call, &outputs)) ||
        !rg_py_succeeded(regard_forward_key(&request.call.problem, &outputs, &key)))
        return NULL;
    const regard_layout *layout = &request.call.layout;
    return PyTuple_Pack(2, jax.dtypes[layout->o.dtype], jax.dtypes[layout->lse.dtype]);
}

/* Needs no GIL. `count` tells the pass, as _C.pyi says. */
static regard_status size_workspace(const rg_py_request *request, Py_ssize_t count, regard_forward_args *forward,
                                    size_t *bytes) {
    const rg_shaped_call *call = &request->call;
    const regard_plan *plan = NULL;
    if (count == CALL_ARGS) {
        RG_TRY(rg_obtain_plan(&call->problem, (rg_pass_args){.forward = forward}, &plan));
        return regard_workspace_size(plan, &call->problem, bytes);
    }
    regard_backward_args backward = rg_foresee_backward(call, request->args[ARG_WANT_D_BIAS] == Py_True,
                                                        request->args[ARG_WANT_D_SINKS] == Py_True);
    if (call->given[ARG_D_LSE]) backward.d_lse = call->layout.lse;
    RG_TRY(count == TRAINING_ARGS ? rg_obtain_training_plan(&call->problem, forward, &backward, &plan)
                                  : rg_obtain_plan(&call->problem, (rg_pass_args){.backward = &backward}, &plan));
    return regard_workspace_size(plan, &call->problem, bytes);
}

static PyObject *jax_plan(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    rg_py_request request;
    regard_forward_args forward;
    if (!(count == CALL_ARGS || count == TRAINING_ARGS || rg_py_has_count(count, ALL_ARGS)) ||
        !rg_py_read_request(&jax, NULL, args, (int)count, &request) ||
        !rg_py_succeeded(rg_read_forward_args(&request.call, &forward)))
        return NULL;
    size_t bytes = 0;
    PyThreadState *thread = PyEval_SaveThread();
    regard_status status = size_workspace(&request, count, &forward, &bytes);
    PyEval_RestoreThread(thread);
    return rg_py_succeeded(status) ? PyLong_FromSize_t(bytes) : NULL;
}

static PyObject *jax_mask_bytes(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    if (!rg_py_has_count(count, RG_JAX_MASK_RECIPE + RG_MAX_RANK)) return NULL;
    int64_t recipe[RG_JAX_MASK_RECIPE];
    rg_axes sizes = {.rank = RG_MAX_RANK};
    for (int i = 0; i < count; i++) {
        int64_t number = PyLong_AsLongLong(args[i]);
        if (number == -1 && PyErr_Occurred()) return NULL;
        *(i < RG_JAX_MASK_RECIPE ? &recipe[i] : &sizes.at[i - RG_JAX_MASK_RECIPE]) = number;
    }
    size_t bytes = 0;
    return rg_py_succeeded(rg_jax_size_mask(recipe, &sizes, &bytes)) ? PyLong_FromSize_t(bytes) : NULL;
}

static PyMethodDef functions[] = {
    RG_PY_FAST_CALL(jax_check), RG_PY_FAST_CALL(jax_plan), RG_PY_FAST_CALL(jax_mask_bytes), {NULL, NULL, 0, NULL}};

static PyObject *capsule_of(rg_xla_handler *handler) { return PyCapsule_New((void *)handler, NULL, NULL); }

static PyObject *by_job(rg_xla_handler *forward, rg_xla_handler *backward, rg_xla_handler *mask) {
    return Py_BuildValue("{sNsNsN}", "forward", capsule_of(forward), "backward", capsule_of(backward), "mask",
                         capsule_of(mask));
}

PyObject *rg_py_bind_jax(PyObject *module, PyObject *objects) {
    if (!rg_py_connect_framework(objects, "dtype", &jax) || PyModule_AddFunctions(module, functions) < 0) return NULL;
    return Py_BuildValue("{sNsN}", "cpu", by_job(rg_jax_cpu_forward, rg_jax_cpu_backward, rg_jax_cpu_mask), "cuda",
                         by_job(rg_jax_gpu_forward, rg_jax_gpu_backward, rg_jax_gpu_mask));
}
