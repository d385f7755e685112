/* The module, with what needs no framework. _C.pyi describes it. */
#include "binding.h"

static PyObject *add_nvrtc_folder(PyObject *module, PyObject *folder) {
    (void)module;
    const char *path = PyBytes_AsString(folder);
    if (!path || !rg_py_succeeded(regard_add_nvrtc_folder(path))) return NULL;
    Py_RETURN_NONE;
}

static PyObject *describe_argument(const rg_argument *row) {
    static const char *const kinds[] = {[RG_DIFFERENTIABLE] = "differentiable",
                                        [RG_READ] = "read",
                                        [RG_WRITTEN] = "written",
                                        [RG_FLAG] = "flag",
                                        [RG_INTEGER] = "integer",
                                        [RG_REAL] = "real",
                                        [RG_CHOICE] = "choice",
                                        [RG_NAME] = "name",
                                        [RG_DTYPE] = "dtype",
                                        [RG_MASK_SHAPE] = "integers"};
    return Py_BuildValue("(sszi)", row->name, kinds[row->kind], row->initial, row->added);
}

static bool add_arguments(PyObject *module, const char *name, int first, int end) {
    PyObject *rows = PyTuple_New(end - first);
    for (int arg = first; rows && arg < end; arg++) {
        PyObject *row = describe_argument(&rg_arguments[arg]);
        if (!row || PyTuple_SetItem(rows, arg - first, row) < 0) Py_CLEAR(rows);
    }
    bool added = rows && PyModule_AddObjectRef(module, name, rows) == 0;
    Py_XDECREF(rows);
    return added;
}

static bool add_constants(PyObject *module) {
    return PyModule_AddStringConstant(module, "VERSION", regard_version()) == 0 &&
           PyModule_AddIntConstant(module, "GPU_DIM_MULTIPLE", RG_GPU_DIM_MULTIPLE) == 0 &&
           add_arguments(module, "CALL_ARGUMENTS", 0, CALL_ARGS) &&
           add_arguments(module, "BACKWARD_ARGUMENTS", CALL_ARGS, ALL_ARGS);
}

static PyMethodDef functions[] = {
    {"add_nvrtc_folder", add_nvrtc_folder, METH_O, NULL},
    {"bind_jax", rg_py_bind_jax, METH_O, NULL},
    {"bind_torch", rg_py_bind_torch, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "regard._C", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__C(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && !add_constants(module)) Py_CLEAR(module);
    return module;
}
