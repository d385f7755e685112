/* Reads the arguments that are not arrays, each by its kind in the table. The library judges their ranges. */
#include "binding.h"

static const char *label_of(const rg_argument *option) { return option->label ? option->label : option->name; }

static bool refuse(const rg_argument *option, PyObject *value, const char *rule, ...) {
    PyErr_Clear();
    va_list values;
    va_start(values, rule);
    PyObject *words = PyUnicode_FromFormatV(rule, values);
    va_end(values);
    if (words) PyErr_Format(PyExc_ValueError, "%s is %R, but it must be %U", label_of(option), value, words);
    Py_XDECREF(words);
    return false;
}

/* A tensor converts to a number too, but that would wait for its device and cut it off from autograd. */
static bool is_no_tensor(const rg_py_request *request, const rg_argument *option, PyObject *value) {
    if (!PyObject_TypeCheck(value, (PyTypeObject *)request->framework->tensor_type)) return true;
    PyErr_Format(PyExc_ValueError, "%s is a tensor, but it must be a Python number", label_of(option));
    return false;
}

static bool read_integer(rg_py_request *request, const rg_argument *option, PyObject *value) {
    if (!is_no_tensor(request, option, value)) return false;
    int overflow = 0;
    int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (overflow) number = overflow > 0 ? INT64_MAX : INT64_MIN;
    rg_set_option(&request->call, option, (rg_option_value){.integer = number});
    return number != -1 || !PyErr_Occurred() || refuse(option, value, "an int or None");
}

static bool read_real(rg_py_request *request, const rg_argument *option, PyObject *value) {
    if (!is_no_tensor(request, option, value)) return false;
    double number = PyFloat_AsDouble(value);
    rg_set_option(&request->call, option, (rg_option_value){.real = number});
    return number != -1.0 || !PyErr_Occurred() || refuse(option, value, "a float");
}

static bool read_flag(rg_py_request *request, const rg_argument *option, PyObject *value) {
    if (value == Py_False) return true;
    if (!is_no_tensor(request, option, value)) return false;
    int truth = PyNumber_Check(value) ? PyObject_IsTrue(value) : -1;
    rg_set_flag(&request->call, option, truth > 0);
    return truth >= 0 || refuse(option, value, "True or False");
}

/* NULL unless the value is a string with no NUL inside. */
static const char *text_of(PyObject *value) {
    Py_ssize_t length = 0;
    const char *text = PyUnicode_Check(value) ? PyUnicode_AsUTF8AndSize(value, &length) : NULL;
    return text && strlen(text) == (size_t)length ? text : NULL;
}

static bool read_choice(rg_py_request *request, const rg_argument *option, PyObject *value) {
    const char *text = text_of(value);
    if (text && strcmp(text, option->words[0]) == 0) return true;
    rg_set_flag(&request->call, option, true);
    return (text && strcmp(text, option->words[1]) == 0) ||
           refuse(option, value, "'%s' or '%s'", option->words[0], option->words[1]);
}

static bool read_name(rg_py_request *request, const rg_argument *option, PyObject *value) {
    const char *text = text_of(value);
    rg_set_option(&request->call, option, (rg_option_value){.name = text});
    return text || refuse(option, value, "an %s's name or None", option->name);
}

static bool read_dtype(rg_py_request *request, const rg_argument *option, PyObject *value) {
    request->call.out_dtype = rg_py_dtype_of(request->framework, value);
    return request->call.out_dtype <= REGARD_F64 ||
           refuse(option, value, "a floating-point %s", request->framework->dtype_class);
}

bool rg_py_read_mask_shape(PyObject *shape, regard_mask *mask) {
    long long batch = 0, heads = 0, seq_q = 0, seq_kv = 0, bitmaps = 0;
    if (!PyArg_Parse(shape, "(iILLLLL)", &mask->kind, &mask->flags, &batch, &heads, &seq_q, &seq_kv, &bitmaps))
        return refuse(&rg_arguments[ARG_MASK_SHAPE], shape, "a mask's kind, flags, four sizes and bitmaps");
    mask->batch = batch;
    mask->heads = heads;
    mask->seq_q = seq_q;
    mask->seq_kv = seq_kv;
    mask->bitmaps = bitmaps;
    return true;
}

static bool read_option(rg_py_request *request, const rg_argument *option, PyObject *value) {
    switch (option->kind) {
    case RG_FLAG: return read_flag(request, option, value);
    case RG_INTEGER: return read_integer(request, option, value);
    case RG_REAL: return read_real(request, option, value);
    case RG_CHOICE: return read_choice(request, option, value);
    case RG_NAME: return read_name(request, option, value);
    case RG_MASK_SHAPE: return rg_py_read_mask_shape(value, &request->call.problem.mask);
    default: return read_dtype(request, option, value);
    }
}

bool rg_py_read_options(rg_py_request *request) {
    for (int arg = FIRST_OPTION; arg < INPUT_ARGS; arg++) {
        PyObject *value = request->args[arg];
        /* None is neither word of a choice. */
        if (value == Py_None && rg_arguments[arg].kind != RG_CHOICE) continue;
        if (!read_option(request, &rg_arguments[arg], value)) return false;
    }
    return true;
}
