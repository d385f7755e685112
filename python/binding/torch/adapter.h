/* The adapter for torch: its tensors, allocator, streams and threads. It links no part of torch. */
#ifndef RG_TORCH_ADAPTER_H
#define RG_TORCH_ADAPTER_H

#include "binding.h"
#include "torch/exchange.h"

enum { MERGE_ARGS = 6, APPEND_ARGS = 14 };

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

/* ---- function.c ---- */

/* The three lists of a traced function, and where it runs. */
typedef struct {
    PyObject *arrays, *nodes, *scalars;
    const rg_shaped_call *call; /* NULL for a mask's */
    int device;
} rg_py_function;

typedef struct {
    regard_node nodes[REGARD_MAX_SCORE_NODES];
    regard_scalar scalars[REGARD_MAX_SCORE_NODES];
    regard_array arrays[REGARD_MAX_ARRAYS];
} rg_py_function_room;

bool rg_py_read_function(const rg_py_function *given, rg_py_function_room *room, regard_function *function);

/* What a call has beyond the table of arguments: regard._binding.call.Extras. */
typedef struct {
    rg_py_function_room room;
    float *d_alibi_slopes;
    void *d_arrays[REGARD_MAX_ARRAYS];
} rg_py_extras;

/* Points the call's score at `extras`. `forward` may be NULL in the first, and `extras` in the second. */
bool rg_py_read_extras(PyObject *given, rg_shaped_call *call, rg_py_extras *extras, regard_forward_args *forward);
void rg_py_add_extra_gradients(const rg_py_extras *extras, const regard_problem *problem, regard_backward_args *args);

/* ---- run.c, describe.c, merge.c, append.c and mask.c: the entry points ---- */

/* A forward is tracked if autograd records it. It then returns lse too, and prepares for its backward. */
PyObject *rg_py_forward(const rg_py_request *request, regard_forward_args *args, bool tracked);
PyObject *rg_py_backward(const rg_py_request *request, const rg_py_extras *extras);
PyObject *rg_py_describe_layout(const rg_shaped_call *call);
PyObject *rg_py_describe_routes(rg_py_request *request, PyObject *target, PyObject *extras);
PyObject *rg_py_merge(PyObject *const *args);
PyObject *rg_py_append(PyObject *const *args);
PyObject *rg_py_build_mask(PyObject *module, PyObject *arguments);
PyObject *rg_py_survey_mask(PyObject *module, PyObject *arguments);

#endif
