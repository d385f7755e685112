/* A framework's types as Python objects, their names in messages, and the library's errors as exceptions. */
#include "binding.h"

/* Takes over a new reference, or NULL. After a failure the phrase is empty, and the exception stays set. */
static rg_phrase spell(PyObject *object) {
    rg_phrase phrase = {""};
    PyObject *string = object ? PyObject_Str(object) : NULL;
    const char *text = string ? PyUnicode_AsUTF8AndSize(string, NULL) : NULL;
    if (text) (void)snprintf(phrase.text, sizeof phrase.text, "%s", text);
    Py_XDECREF(string);
    Py_XDECREF(object);
    return phrase;
}

static rg_phrase spell_property(const rg_shaped *view, rg_property property) {
    if (PyErr_Occurred()) return spell(NULL);
    if (property != RG_ITS_SHAPE)
        return spell(PyObject_GetAttrString(view->object, property == RG_ITS_DTYPE ? "dtype" : "device"));
    PyObject *shape = PyObject_GetAttrString(view->object, "shape");
    PyObject *plain = shape ? PySequence_Tuple(shape) : NULL;
    Py_XDECREF(shape);
    return spell(plain);
}

static rg_phrase spell_dtype(const rg_spelling *spelling, int dtype) {
    return spell(Py_NewRef(((const rg_py_framework *)spelling)->dtypes[dtype]));
}

bool rg_py_connect_framework(PyObject *module, const char *dtype_class, rg_py_framework *framework) {
    framework->spelling = (rg_spelling){spell_property, spell_dtype};
    framework->dtype_class = dtype_class;
    framework->tensor_type = PyObject_GetAttrString(module, "Tensor");
    PyObject *dtypes = framework->tensor_type ? PyObject_GetAttrString(module, "DTYPES") : NULL;
    if (!dtypes) return false;
    for (int dtype = 0; dtype < RG_OTHER_DTYPE; dtype++) {
        framework->dtypes[dtype] = PyTuple_GetItem(dtypes, dtype);
        if (!framework->dtypes[dtype]) return false;
    }
    return true;
}

int rg_py_dtype_of(const rg_py_framework *framework, PyObject *dtype) {
    for (int known = REGARD_F32; known < RG_OTHER_DTYPE; known++)
        if (framework->dtypes[known] == dtype) return known;
    return RG_OTHER_DTYPE;
}

bool rg_py_succeeded(regard_status status) {
    if (status == REGARD_OK) return true;
    if (PyErr_Occurred()) return false;
    PyObject *kind = status == REGARD_INVALID         ? PyExc_ValueError
                     : status == REGARD_UNSUPPORTED   ? PyExc_NotImplementedError
                     : status == REGARD_OUT_OF_MEMORY ? PyExc_MemoryError
                                                      : PyExc_RuntimeError;
    PyErr_Format(kind, "%s", regard_last_error());
    return false;
}

bool rg_py_has_count(Py_ssize_t count, Py_ssize_t expected) {
    if (count == expected) return true;
    PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", expected, count);
    return false;
}
