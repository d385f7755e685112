/* The adapter for torch: its tensors, allocator, streams and threads. It links no part of torch. */
#ifndef RG_TORCH_ADAPTER_H
#define RG_TORCH_ADAPTER_H

#include "binding.h"
#include "torch/exchange.h"

enum { MERGE_ARGS = 6 };

/* ---- objects.c: what the adapter borrows from torch ---- */

typedef struct {
    rg_py_framework framework;
    const rg_dl_exchange *exchange;
    PyObject *parameter_type;
    PyObject *is_neg, *is_grad_enabled, *increment_version;
    PyObject *requires_grad; /* the attribute's name */
} rg_py_torch_objects;

extern rg_py_torch_objects rg_py_torch;

bool rg_py_connect_torch(PyObject *objects);

/* Takes over a new reference, or NULL. Returns 1 if it is true, 0 if false and -1 after an exception. */
int rg_py_truth(PyObject *result);

/* 1 if nothing traces or transforms torch's operators on this thread, 0 if something does, -1 after an exception. */
int rg_py_is_eager(void);

/* Fills in the current stream of a GPU, or torch's threads. */
bool rg_py_borrow_resources(int device, regard_resources *run);

PyObject *rg_py_axes_tuple(const rg_axes *axes);
PyObject *rg_py_empty(const rg_axes *shape, const rg_axes *strides, int dtype, int device);

/* ---- view.c ---- */

bool rg_py_view_tensor(PyObject *tensor, const char *name, rg_shaped *view);

/* The rg_viewer of a request of tensors. */
regard_status rg_py_view_argument(const rg_shaped_call *call, int arg, rg_shaped *view);

/* ---- run.c, describe.c, merge.c and mask.c: the entry points ---- */

/* A forward is tracked if autograd records it. It then returns lse too, and prepares for its backward. */
PyObject *rg_py_forward(const rg_py_request *request, regard_forward_args *args, bool tracked);
PyObject *rg_py_backward(const rg_py_request *request);
PyObject *rg_py_describe_layout(const rg_shaped_call *call);
PyObject *rg_py_describe_routes(rg_py_request *request, PyObject *target);
PyObject *rg_py_merge(PyObject *const *args);
PyObject *rg_py_build_mask(PyObject *module, PyObject *arguments);
PyObject *rg_py_survey_mask(PyObject *module, PyObject *arguments);

#endif
