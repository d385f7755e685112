/* regard._C: what the adapters share of Python. It links no framework, and imports none.
 *
 * A function that returns bool or a pointer has set a Python exception when it returns false or NULL. */
#ifndef RG_BINDING_H
#define RG_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "common/call.h"

/* ---- framework.c: a framework's Python objects ---- */

typedef struct {
    rg_spelling spelling; /* first, so that it leads to the rest */
    PyObject *tensor_type, *dtypes[RG_OTHER_DTYPE];
    const char *dtype_class; /* its name, for messages */
} rg_py_framework;

/* From a module's `Tensor` and `DTYPES`, a tuple that is indexed by dtype. They are kept for good. */
bool rg_py_connect_framework(PyObject *module, const char *dtype_class, rg_py_framework *framework);

int rg_py_dtype_of(const rg_py_framework *framework, PyObject *dtype);

/* Raises the exception that goes with a status other than REGARD_OK, unless a viewer has raised one of its own. */
bool rg_py_succeeded(regard_status status);

bool rg_py_has_count(Py_ssize_t count, Py_ssize_t expected);

#define RG_PY_FAST_CALL(function)                                                                                      \
    { #function, (PyCFunction)(void (*)(void))(function), METH_FASTCALL, NULL }

/* ---- request.c: positional arguments as a call ---- */

typedef struct {
    rg_shaped_call call;
    const rg_py_framework *framework;
    PyObject *const *args; /* in the order of the table */
} rg_py_request;

/* Reads the inputs, and notes which other arrays are among the first `count` arguments. With no viewer, each array is a
 * stand-in: a tuple of its shape, strides, dtype, device, device code and misalignment, with those as attributes too.
 */
bool rg_py_read_request(const rg_py_framework *framework, rg_viewer view, PyObject *const *args, int count,
                        rg_py_request *request);

/* Makes up an address that overlaps none of another place. The table's arguments have their indices as places. */
bool rg_py_view_stand_in(const rg_py_framework *framework, PyObject *object, const char *name, int place,
                         rg_shaped *view);

/* ---- options.c ---- */

bool rg_py_read_options(rg_py_request *request);
bool rg_py_read_mask_shape(PyObject *shape, regard_mask *mask);

/* ---- The adapters ---- */

/* Takes regard._binding.torch_objects, and adds the functions on torch's tensors to the module. */
PyObject *rg_py_bind_torch(PyObject *module, PyObject *objects);

/* Takes regard.jax._objects, adds the functions for JAX to the module, and returns XLA's handlers. */
PyObject *rg_py_bind_jax(PyObject *module, PyObject *objects);

#endif
