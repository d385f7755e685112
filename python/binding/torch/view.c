/* Reads one tensor, through DLPack. */
#include "torch/adapter.h"

static int dtype_of_exchanged(const rg_dl_tensor *tensor) {
    static const struct {
        uint8_t code, bits;
    } types[RG_OTHER_DTYPE] = {
        [REGARD_F32] = {RG_DL_FLOAT, 32}, [REGARD_F16] = {RG_DL_FLOAT, 16}, [REGARD_BF16] = {RG_DL_BFLOAT, 16},
        [REGARD_E4M3] = {RG_DL_E4M3, 8},  [REGARD_E5M2] = {RG_DL_E5M2, 8},  [REGARD_BOOL] = {RG_DL_BOOL, 8},
        [REGARD_F64] = {RG_DL_FLOAT, 64}, [RG_INT32] = {RG_DL_INT, 32},     [RG_INT64] = {RG_DL_INT, 64},
        [RG_UINT8] = {RG_DL_UINT, 8}};
    for (int dtype = REGARD_F32; dtype < RG_OTHER_DTYPE && tensor->type_lanes == 1; dtype++)
        if (types[dtype].code == tensor->type_code && types[dtype].bits == tensor->type_bits) return dtype;
    return RG_OTHER_DTYPE;
}

static int device_of_exchanged(const rg_dl_tensor *tensor) {
    if (tensor->device_type == RG_DL_CUDA) return tensor->device_index;
    return tensor->device_type == RG_DL_CPU || tensor->device_type == RG_DL_PINNED_HOST ? RG_ON_CPU : RG_ON_OTHER;
}

static bool refuse_memory(const rg_shaped *view, const char *fault) {
    PyErr_Clear();
    PyErr_Format(PyExc_ValueError, "%s %s", view->name, fault);
    return false;
}

bool rg_py_view_tensor(PyObject *tensor, const char *name, rg_shaped *view) {
    *view = (rg_shaped){.object = tensor, .spelling = &rg_py_torch.framework.spelling, .name = name, .count = 1};
    if (!PyObject_TypeCheck(tensor, (PyTypeObject *)rg_py_torch.framework.tensor_type)) {
        PyErr_Format(PyExc_ValueError, "%s is a %R, but it must be a torch.Tensor", name, Py_TYPE(tensor));
        return false;
    }
    rg_dl_tensor exchanged;
    if (rg_py_torch.exchange->borrow_tensor(tensor, &exchanged) != 0)
        return refuse_memory(view, "is meta, sparse, nested or quantised, but it must be a strided tensor with data");
    view->dtype = dtype_of_exchanged(&exchanged);
    view->device = device_of_exchanged(&exchanged);
    for (int axis = 0; axis < exchanged.rank; axis++) rg_add_axis(view, exchanged.shape[axis], exchanged.strides[axis]);

    /* The exchange hands over, without complaint, tensors whose memory is missing or does not hold their values. */
    if (view->count && !exchanged.data) return refuse_memory(view, "has no memory, but it must hold its values");
    view->data = view->count ? (char *)exchanged.data + exchanged.byte_offset : rg_nowhere;
    int negated = rg_py_truth(PyObject_CallFunctionObjArgs(rg_py_torch.is_neg, tensor, NULL));
    if (negated > 0) return refuse_memory(view, "is a lazily negated view, but it must hold its values: resolve_neg()");
    return negated == 0;
}

regard_status rg_py_view_argument(const rg_shaped_call *call, int arg, rg_shaped *view) {
    const rg_py_request *request = call->arguments;
    return rg_py_view_tensor(request->args[arg], rg_arguments[arg].name, view) ? REGARD_OK : REGARD_INVALID;
}

rg_axes rg_py_swap_heads(rg_axes axes) { return (rg_axes){4, {axes.at[0], axes.at[2], axes.at[1], axes.at[3]}}; }

regard_status rg_py_view_heads_first(const rg_shaped_call *call, int arg, rg_shaped *view) {
    RG_TRY(rg_py_view_argument(call, arg, view));
    if (arg > ARG_V && arg != ARG_O && arg != ARG_D_O) return REGARD_OK;
    if (view->shape.rank != 4) return rg_refuse(view, RG_ITS_SHAPE, "it must have 4 axes");
    view->shape = rg_py_swap_heads(view->shape);
    view->strides = rg_py_swap_heads(view->strides);
    return REGARD_OK;
}
