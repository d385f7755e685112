/* Finds the calls that need no more of Python than perhaps a node in autograd's graph. */
#include "torch/adapter.h"

/* A subclass may keep its values elsewhere, or want to see the operator. */
bool rg_py_is_plain_tensor(PyObject *object) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    return type == rg_py_torch.framework.tensor_type || type == rg_py_torch.parameter_type;
}

static int requires_grad(PyObject *tensor) { return rg_py_truth(PyObject_GetAttr(tensor, rg_py_torch.requires_grad)); }

int rg_py_wants_gradient(const rg_py_request *request, int arg) {
    return request->call.given[arg] ? requires_grad(request->args[arg]) : 0;
}

int rg_py_way_of(PyObject *const *args) {
    int eager = rg_py_is_eager();
    if (eager <= 0) return eager < 0 ? -1 : RG_THROUGH_PYTHON;
    int records = rg_py_truth(PyObject_CallNoArgs(rg_py_torch.is_grad_enabled));
    if (records < 0) return -1;
    bool tracked = false, has_backward = true;
    for (int arg = 0; arg < CALL_ARGS; arg++) {
        rg_argument_kind kind = rg_arguments[arg].kind;
        if (args[arg] == Py_None || kind >= RG_FLAG) continue;
        if (!rg_py_is_plain_tensor(args[arg])) return RG_THROUGH_PYTHON;
        int wants = records ? requires_grad(args[arg]) : 0;
        if (wants < 0) return -1;
        if (arg == ARG_PAGE_TABLE || kind == RG_WRITTEN || (wants && kind != RG_DIFFERENTIABLE)) has_backward = false;
        tracked |= wants;
    }
    return !tracked ? RG_UNTRACKED : has_backward ? RG_TRACKED : RG_THROUGH_PYTHON;
}

bool rg_py_needs_padding(const regard_problem *problem) {
    return problem->device_type == REGARD_CUDA &&
           (problem->dim_qk % RG_GPU_DIM_MULTIPLE != 0 || problem->dim_v % RG_GPU_DIM_MULTIPLE != 0);
}

PyObject *rg_py_leave_to_python(void) {
    if (!PyErr_ExceptionMatches(PyExc_ValueError)) return NULL;
    PyErr_Clear();
    Py_RETURN_NONE;
}
