/* The module's functions for JAX, which serve tracing and lowering and take only stand-ins. _C.pyi describes them. */
#include "binding.h"

#include "common/plans.h"
#include "jax/adapter.h"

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

static regard_status read_backward(const rg_py_request *request, regard_backward_args *args) {
    static float d_sinks; /* only a run would follow the pointer */
    RG_TRY(rg_read_backward_args(&request->call, args));
    if (request->args[ARG_WANT_D_SINKS] == Py_True) args->d_sinks = &d_sinks;
    if (request->args[ARG_WANT_D_BIAS] == Py_True) {
        args->d_bias = request->call.problem.bias;
        args->d_bias.data = NULL;
    }
    return REGARD_OK;
}

static PyObject *jax_plan(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    bool is_forward = count == CALL_ARGS;
    rg_py_request request;
    regard_forward_args forward;
    regard_backward_args backward;
    if (!(is_forward || rg_py_has_count(count, ALL_ARGS)) ||
        !rg_py_read_request(&jax, NULL, args, (int)count, &request) ||
        !rg_py_succeeded(is_forward ? rg_read_forward_args(&request.call, &forward)
                                    : read_backward(&request, &backward)))
        return NULL;

    rg_pass_args pass = {is_forward ? &forward : NULL, is_forward ? NULL : &backward};
    const regard_plan *plan = NULL;
    size_t bytes = 0;
    PyThreadState *thread = PyEval_SaveThread();
    regard_status status = rg_obtain_plan(&request.call.problem, pass, &plan);
    PyEval_RestoreThread(thread);
    if (!rg_py_succeeded(status) || !rg_py_succeeded(regard_workspace_size(plan, &request.call.problem, &bytes)))
        return NULL;
    return PyLong_FromSize_t(bytes);
}

static PyMethodDef functions[] = {RG_PY_FAST_CALL(jax_check), RG_PY_FAST_CALL(jax_plan), {NULL, NULL, 0, NULL}};

static PyObject *capsule_of(rg_xla_handler *handler) { return PyCapsule_New((void *)handler, NULL, NULL); }

PyObject *rg_py_bind_jax(PyObject *module, PyObject *objects) {
    if (!rg_py_connect_framework(objects, "dtype", &jax) || PyModule_AddFunctions(module, functions) < 0) return NULL;
    return Py_BuildValue("{s{sNsN}s{sNsN}}", "cpu", "forward", capsule_of(rg_jax_cpu_forward), "backward",
                         capsule_of(rg_jax_cpu_backward), "cuda", "forward", capsule_of(rg_jax_gpu_forward), "backward",
                         capsule_of(rg_jax_gpu_backward));
}
