/* Reads a traced function, and the extras of a call. Python has checked them, but an exported program can hold any. */
#include "torch/adapter.h"

enum { NODE_FIELDS = sizeof(regard_node) / sizeof(int32_t) };

/* Its length, or -1 after an exception. */
static int length_of(PyObject *list, const char *name, int most) {
    Py_ssize_t length = PyList_Size(list);
    if (length <= most) return (int)length;
    PyErr_Format(PyExc_ValueError, "%s has %zd entries, but it must have at most %d", name, length, most);
    return -1;
}

static bool read_nodes(PyObject *list, regard_node *nodes, int32_t *count) {
    int length = length_of(list, "nodes", REGARD_MAX_SCORE_NODES * NODE_FIELDS);
    *count = length / NODE_FIELDS;
    for (int i = 0; i < *count; i++) {
        int32_t fields[NODE_FIELDS];
        for (int j = 0; j < NODE_FIELDS; j++)
            if (!PyArg_Parse(PyList_GetItem(list, i * NODE_FIELDS + j), "i", &fields[j])) return false;
        memcpy(&nodes[i], fields, sizeof fields);
    }
    return length >= 0;
}

static bool read_scalars(PyObject *list, regard_scalar *scalars, int32_t *count) {
    *count = length_of(list, "scalars", REGARD_MAX_SCORE_NODES);
    for (int i = 0; i < *count && !PyErr_Occurred(); i++) {
        PyObject *number = PyList_GetItem(list, i);
        if (PyFloat_Check(number))
            scalars[i].real = PyFloat_AsDouble(number);
        else
            scalars[i].integer = PyLong_AsLongLong(number);
    }
    return !PyErr_Occurred();
}

/* `place` gives a stand-in its address. */
static bool view(const rg_py_function *function, PyObject *tensor, const char *name, int place, rg_shaped *shaped) {
    bool viewed = function->call && function->call->stand_ins
                      ? rg_py_view_stand_in(&rg_py_torch.framework, tensor, name, ALL_ARGS + place, shaped)
                      : rg_py_view_tensor(tensor, name, shaped);
    if (!viewed || shaped->device == function->device) return viewed;
    return rg_py_succeeded(rg_refuse(shaped, RG_ITS_DEVICE, "it must be on %s", function->call ? "q's" : "the mask's"));
}

bool rg_py_read_function(const rg_py_function *given, rg_py_function_room *room, regard_function *function) {
    *function = (regard_function){.nodes = room->nodes, .scalars = room->scalars, .arrays = room->arrays};
    const char *name = given->call ? "a tensor of the score function" : "a tensor of the mask's source";
    function->array_count = length_of(given->arrays, "arrays", REGARD_MAX_ARRAYS);
    for (int i = 0; i < function->array_count; i++) {
        rg_shaped array;
        if (!view(given, PyList_GetItem(given->arrays, i), name, i, &array)) return false;
        room->arrays[i] = rg_array_of(&array);
    }
    return function->array_count >= 0 && read_nodes(given->nodes, room->nodes, &function->node_count) &&
           read_scalars(given->scalars, room->scalars, &function->scalar_count);
}

/* ---- Extras. Their outputs are new, contiguous tensors of the right shapes. ---- */

static bool read_output(const rg_py_function *function, PyObject *tensor, const char *name, int place, void **data) {
    rg_shaped output = {0};
    bool done = tensor == Py_None || view(function, tensor, name, REGARD_MAX_ARRAYS + place, &output);
    *data = output.data;
    return done;
}

static bool read_gradients(const rg_py_function *function, PyObject *d_slopes, PyObject *d_arrays,
                           rg_py_extras *extras) {
    void *data = NULL;
    if (!read_output(function, d_slopes, "d_alibi_slopes", REGARD_MAX_ARRAYS, &data)) return false;
    extras->d_alibi_slopes = data;
    memset(extras->d_arrays, 0, sizeof extras->d_arrays);
    int count = length_of(d_arrays, "d_arrays", REGARD_MAX_ARRAYS);
    for (int i = 0; i < count; i++)
        if (!read_output(function, PyList_GetItem(d_arrays, i), "d_arrays", i, &extras->d_arrays[i])) return false;
    return count >= 0;
}

bool rg_py_read_extras(PyObject *given, rg_shaped_call *call, rg_py_extras *extras, regard_forward_args *forward) {
    rg_py_function function = {.call = call, .device = call->q.device};
    PyObject *max_logit = NULL, *d_slopes = NULL, *d_arrays = NULL;
    if (!PyArg_Parse(given, "(O!O!O!OOO!)", &PyList_Type, &function.arrays, &PyList_Type, &function.nodes, &PyList_Type,
                     &function.scalars, &max_logit, &d_slopes, &PyList_Type, &d_arrays))
        return false;
    if (PyList_Size(function.nodes) && !rg_py_read_function(&function, &extras->room, &call->problem.score))
        return false;
    if (forward && max_logit != Py_None) {
        rg_shaped rows;
        if (!view(&function, max_logit, "max_logit", 2 * REGARD_MAX_ARRAYS + 1, &rows) ||
            !rg_py_succeeded(rg_row_tensor(&rows, &forward->max_logit)))
            return false;
    }
    return read_gradients(&function, d_slopes, d_arrays, extras);
}

void rg_py_add_extra_gradients(const rg_py_extras *extras, const regard_problem *problem, regard_backward_args *args) {
    if (!extras) return;
    args->d_alibi_slopes = extras->d_alibi_slopes;
    args->d_arrays = problem->score.node_count ? extras->d_arrays : NULL;
}
