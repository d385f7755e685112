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
    PyObject *requires_grad, *top_left; /* those words */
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

/* The same for tensors in the order of scaled_dot_product_attention: [batch, heads, tokens, dim]. */
regard_status rg_py_view_heads_first(const rg_shaped_call *call, int arg, rg_shaped *view);
rg_axes rg_py_swap_heads(rg_axes axes);

/* ---- direct.c: which calls need no more of Python ---- */

/* The dispatcher has no business with the last two. Autograd records the last, for gradients that exist. */
enum { RG_THROUGH_PYTHON, RG_UNTRACKED, RG_TRACKED };

/* Of a call's arguments; -1 after an exception. */
int rg_py_way_of(PyObject *const *args);

/* 1 if the argument is a tensor that requires grad, 0 if not, and -1 after an exception. */
int rg_py_wants_gradient(const rg_py_request *request, int arg);

bool rg_py_is_plain_tensor(PyObject *object);
bool rg_py_needs_padding(const regard_problem *problem);

/* After a failure to read a call. None if it was a ValueError, which Python may mend, or will meet again. */
PyObject *rg_py_leave_to_python(void);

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

/* ---- run.c, describe.c, merge.c, append.c, mask.c and sdpa.c: the entry points ---- */

/* A forward is tracked if autograd records it. It then returns lse too, and prepares for its backward. */
PyObject *rg_py_forward(const rg_py_request *request, regard_forward_args *args, bool tracked);
PyObject *rg_py_backward(const rg_py_request *request, regard_backward_args args);
PyObject *rg_py_describe_layout(const rg_shaped_call *call);
PyObject *rg_py_describe_routes(rg_py_request *request, PyObject *target, PyObject *extras);
PyObject *rg_py_merge(PyObject *const *args);
PyObject *rg_py_append(PyObject *const *args);
PyObject *rg_py_build_mask(PyObject *module, PyObject *arguments);
PyObject *rg_py_survey_mask(PyObject *module, PyObject *arguments);
PyObject *rg_py_try_sdpa(PyObject *module, PyObject *const *given, Py_ssize_t count);
PyObject *rg_py_try_sdpa_backward(PyObject *module, PyObject *const *given, Py_ssize_t count);

#endif
