/* regard._C.build_mask and survey_mask. Python has checked their arguments, but an exported program can hold any. */
#include "torch/adapter.h"

static bool view_memory(PyObject *tensor, PyObject *shape, rg_shaped *view, regard_mask *mask) {
    return rg_py_view_tensor(tensor, "mask", view) && rg_py_read_mask_shape(shape, mask) &&
           rg_py_succeeded(rg_mask_memory(view, mask));
}

PyObject *rg_py_build_mask(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *data = NULL, *shape = NULL, *arrays = NULL, *nodes = NULL, *scalars = NULL;
    long long block_rows = 0, block_keys = 0;
    if (!PyArg_ParseTuple(arguments, "OO(LL)O!O!O!", &data, &shape, &block_rows, &block_keys, &PyList_Type, &arrays,
                          &PyList_Type, &nodes, &PyList_Type, &scalars))
        return NULL;
    rg_py_function_room room;
    memset(room.arrays, 0, sizeof room.arrays);
    regard_mask_args args = {.size = sizeof args, .block_rows = block_rows, .block_keys = block_keys};
    rg_shaped view;
    if (!view_memory(data, shape, &view, &args.mask)) return NULL;
    if (view.device < RG_ON_CPU) {
        rg_py_succeeded(rg_refuse(&view, RG_ITS_DEVICE, "it must be on the CPU or a CUDA device"));
        return NULL;
    }
    if (!rg_py_read_function(&(rg_py_function){arrays, nodes, scalars, NULL, view.device}, &room, &args.function) ||
        !rg_py_borrow_resources(view.device, &args.run))
        return NULL;
    args.device_type = view.device == RG_ON_CPU ? REGARD_CPU : REGARD_CUDA;
    args.device_index = view.device == RG_ON_CPU ? 0 : view.device;
    args.seen = args.begin = args.chosen = room.arrays[0]; /* the kind says which is read */
    args.end = room.arrays[1];

    PyThreadState *thread = PyEval_SaveThread();
    regard_status status = regard_build_mask(&args);
    PyEval_RestoreThread(thread);
    if (!rg_py_succeeded(status)) return NULL;
    Py_RETURN_NONE;
}

/* ---- Surveys ---- */

static bool read_bound(PyObject *bound, uint32_t flag, regard_survey *survey, int64_t *field) {
    if (bound == Py_None) return true;
    int overflow = 0;
    *field = PyLong_AsLongLongAndOverflow(bound, &overflow);
    if (overflow) *field = overflow > 0 ? INT64_MAX : INT64_MIN;
    survey->flags |= flag;
    return !PyErr_Occurred();
}

static bool read_band(PyObject *band, regard_survey *survey) {
    int causal = 0, top_left = 0;
    PyObject *left = NULL, *right = NULL;
    if (!PyArg_ParseTuple(band, "ppOO", &causal, &top_left, &left, &right)) return false;
    survey->flags = (causal ? REGARD_CAUSAL : 0) | (top_left ? REGARD_TOP_LEFT : 0);
    return read_bound(left, REGARD_HAS_WINDOW_LEFT, survey, &survey->window_left) &&
           read_bound(right, REGARD_HAS_WINDOW_RIGHT, survey, &survey->window_right);
}

/* The counts are a new tensor of the right size. */
static bool read_tiles(PyObject *tiles, regard_survey *survey) {
    if (tiles == Py_None) return true;
    long long rows = 0, keys = 0;
    PyObject *counts = NULL;
    rg_shaped view;
    if (!PyArg_ParseTuple(tiles, "LLO", &rows, &keys, &counts) || !rg_py_view_tensor(counts, "counts", &view))
        return false;
    survey->tile_rows = rows;
    survey->tile_keys = keys;
    survey->tiles = view.data;
    return true;
}

PyObject *rg_py_survey_mask(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *data = NULL, *shape = NULL, *band = NULL, *tiles = NULL;
    long long batch = 0, head = 0, seq_q = 0, seq_kv = 0;
    if (!PyArg_ParseTuple(arguments, "OO(LLLL)OO", &data, &shape, &batch, &head, &seq_q, &seq_kv, &band, &tiles))
        return NULL;
    regard_survey survey = {.size = sizeof survey, .batch = batch, .head = head, .seq_q = seq_q, .seq_kv = seq_kv};
    regard_mask mask = {0};
    rg_shaped view;
    if (!view_memory(data, shape, &view, &mask) || !read_band(band, &survey) || !read_tiles(tiles, &survey))
        return NULL;

    PyThreadState *thread = PyEval_SaveThread();
    regard_status status = regard_survey_mask(&mask, &survey);
    PyEval_RestoreThread(thread);
    return rg_py_succeeded(status) ? Py_BuildValue("(LL)", (long long)survey.visible, (long long)survey.computed)
                                   : NULL;
}
