/* Reads a call from positional Python arguments. */
#include "binding.h"

bool rg_py_view_stand_in(const rg_py_framework *framework, PyObject *object, const char *name, int place,
                         rg_shaped *view) {
    *view = (rg_shaped){.object = object, .spelling = &framework->spelling, .name = name, .count = 1};
    PyObject *shape = NULL, *strides = NULL, *dtype = NULL, *device = NULL;
    int offset = 0;
    if (!PyArg_ParseTuple(view->object, "O!O!OOii", &PyTuple_Type, &shape, &PyTuple_Type, &strides, &dtype, &device,
                          &view->device, &offset))
        return false;
    view->dtype = rg_py_dtype_of(framework, dtype);
    view->data = (void *)(((uintptr_t)(place + 1) << 56) + (uintptr_t)offset);
    for (Py_ssize_t axis = 0; axis < PyTuple_Size(shape) && axis < PyTuple_Size(strides); axis++)
        rg_add_axis(view, PyLong_AsLongLong(PyTuple_GetItem(shape, axis)),
                    PyLong_AsLongLong(PyTuple_GetItem(strides, axis)));
    return !PyErr_Occurred();
}

static regard_status view_stand_in(const rg_shaped_call *call, int arg, rg_shaped *view) {
    const rg_py_request *request = call->arguments;
    return rg_py_view_stand_in(request->framework, request->args[arg], rg_arguments[arg].name, arg, view)
               ? REGARD_OK
               : REGARD_INVALID;
}

bool rg_py_read_request(const rg_py_framework *framework, rg_viewer view, PyObject *const *args, int count,
                        rg_py_request *request) {
    request->framework = framework;
    request->args = args;
    rg_start_call(&request->call, view ? view : view_stand_in, request, !view);
    for (int arg = 0; arg < count; arg++) request->call.given[arg] = args[arg] != Py_None;
    return rg_py_read_options(request) && rg_py_succeeded(rg_read_shaped_call(&request->call));
}
