/* regard._C: turns torch tensors and keyword values into calls of regard.h. It links no part of torch.
 *
 * A function that returns bool or a pointer has set a Python exception when it returns false or NULL. */
#ifndef RG_BINDING_H
#define RG_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>

#include "exchange.h"
#include "regard.h"

/* The fields of regard._binding.call.Call, in order, which every entry point takes as positional arguments. */
enum {
    ARG_Q,
    ARG_K,
    ARG_V,
    ARG_BIAS,
    ARG_SINKS,
    ARG_ALIBI_SLOPES,
    ARG_SEQLENS_Q,
    ARG_SEQLENS_KV,
    ARG_CU_SEQLENS_Q,
    ARG_CU_SEQLENS_KV,
    ARG_PAGE_TABLE,
    ARG_Q_DESCALE,
    ARG_K_DESCALE,
    ARG_V_DESCALE,
    ARG_OUT_SCALE,
    ARG_DROPOUT_STATE,
    ARG_CAUSAL, /* the first that is no tensor */
    ARG_WINDOW_LEFT,
    ARG_WINDOW_RIGHT,
    ARG_ALIGN,
    ARG_SCALE,
    ARG_SOFTCAP,
    ARG_DROPOUT_P,
    ARG_MAX_SEQLEN_Q,
    ARG_MAX_SEQLEN_KV,
    ARG_OUT_DTYPE,
    ARG_DETERMINISTIC,
    ARG_BATCH_INVARIANT,
    ARG_ENGINE,
    ARG_RETURN_LSE,
    ARG_OUT,
    ARG_OUT_AMAX,
    CALL_ARGS
};

/* What the backward and explain take after those. */
enum { ARG_WANT_D_BIAS = CALL_ARGS, ARG_WANT_D_SINKS, ARG_TARGET, EXPLAIN_ARGS };
enum { ARG_O = ARG_WANT_D_SINKS + 1, ARG_LSE, ARG_D_O, ARG_D_LSE, ARG_DQ, ARG_DK, ARG_DV, BACKWARD_ARGS };

enum { MERGE_ARGS = 6 };

/* These continue regard_dtype, and index regard._binding.torch_objects.DTYPES. */
enum { RG_INT32 = REGARD_F64 + 1, RG_INT64, RG_UINT8, RG_OTHER_DTYPE };

/* A device is a CUDA ordinal or one of these. */
enum { RG_ON_CPU = -1, RG_ON_META = -2, RG_ON_OTHER = -3 };

enum { RG_MAX_RANK = 4 };

/* ---- torch.c: what the binding borrows from torch ---- */

typedef struct {
    const rg_dl_exchange *exchange;
    PyObject *tensor_type, *parameter_type, *dtypes[RG_OTHER_DTYPE];
    PyObject *is_neg, *is_grad_enabled, *increment_version;
    PyObject *requires_grad; /* the attribute's name */
} rg_py_torch_objects;

extern rg_py_torch_objects rg_py_torch;

bool rg_py_connect_torch(void);

/* Takes over a new reference, or NULL. Returns 1 if it is true, 0 if false and -1 after an exception. */
int rg_py_truth(PyObject *result);

/* 1 if nothing traces or transforms torch's operators on this thread, 0 if something does, -1 after an exception. */
int rg_py_is_eager(void);

/* Fills in the current stream of a GPU, or torch's threads. */
bool rg_py_borrow_resources(int device, regard_resources *run);

typedef struct {
    int rank;
    int64_t at[RG_MAX_RANK];
} rg_py_axes;

PyObject *rg_py_axes_tuple(const rg_py_axes *axes);
PyObject *rg_py_empty(const rg_py_axes *shape, const rg_py_axes *strides, int dtype, int device);

/* ---- view.c: one tensor argument ---- */

typedef struct {
    PyObject *object; /* borrowed; NULL if the argument is None */
    const char *name;
    void *data; /* never NULL, even for an empty tensor, since NULL tells the library that an array is absent */
    int dtype, device;
    int64_t count;
    rg_py_axes shape, strides; /* of a rank above RG_MAX_RANK, only the first axes */
} rg_py_view;

bool rg_py_view_tensor(PyObject *tensor, const char *name, rg_py_view *view);

/* Reads a regard._binding.layout.StandIn, and makes up an address that overlaps no other slot's. */
bool rg_py_view_stand_in(PyObject *stand_in, const char *name, int slot, rg_py_view *view);

int rg_py_dtype_of(PyObject *torch_dtype);

/* Raises "NAME has PROPERTY VALUE, but RULE". The property is "shape", "strides", "dtype" or "device", and the rule
 * is a format for PyUnicode_FromFormat. */
bool rg_py_refuse(const rg_py_view *view, const char *property, const char *rule, ...);

bool rg_py_expect_shape(const rg_py_view *view, const rg_py_axes *shape, const char *axes);
bool rg_py_expect_dense_rows(const rg_py_view *view);

/* [batch, token, head, dim] or [token, head, dim], and back. */
bool rg_py_token_tensor(const rg_py_view *view, regard_tensor *tensor);
rg_py_axes rg_py_token_strides(const regard_tensor *tensor, int rank);

/* [batch, head, token] or [head, token], and back. */
bool rg_py_row_tensor(const rg_py_view *view, regard_tensor *tensor);
rg_py_axes rg_py_row_strides(const regard_tensor *tensor, int rank);

/* Anything that broadcasts to [batch, head, query, key]. */
bool rg_py_score_tensor(const rg_py_view *view, regard_tensor *tensor);

/* ---- request.c: the arguments as a problem ---- */

typedef struct {
    PyObject *const *args;
    bool stand_ins; /* in place of tensors */
    rg_py_view q, k, v, bias;
    rg_py_axes o_shape, lse_shape;
    regard_problem problem;
    regard_layout layout; /* with out_dtype applied */
} rg_py_request;

bool rg_py_read_request(PyObject *const *args, bool stand_ins, rg_py_request *request);

/* Views an optional argument, which must be on q's device. */
bool rg_py_read_view(const rg_py_request *request, int arg, const char *name, rg_py_view *view);

/* Reads out, out_scale and out_amax. o has the layout's strides and no data if `out` is None. */
bool rg_py_read_forward_args(const rg_py_request *request, regard_forward_args *args);

/* ---- options.c ---- */

bool rg_py_read_options(PyObject *const *args, regard_problem *problem);

/* ---- run.c, describe.c and merge.c: the entry points ---- */

/* Raises the exception that goes with a status other than REGARD_OK. */
bool rg_py_succeeded(regard_status status);

bool rg_py_create_plan_cache(void);
PyObject *rg_py_forward(const rg_py_request *request, regard_forward_args *args, bool needs_lse);
PyObject *rg_py_backward(const rg_py_request *request);
PyObject *rg_py_describe_layout(const rg_py_request *request);
PyObject *rg_py_describe_routes(rg_py_request *request);
PyObject *rg_py_merge(PyObject *const *args);

#endif
