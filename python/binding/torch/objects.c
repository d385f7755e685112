/* Everything that the adapter asks of torch. regard._binding.torch_objects gathers the objects, so only it knows where
 * they live. */
#include "torch/adapter.h"

#include <pthread.h>

typedef void (*torch_task)(int64_t begin, int64_t end, void *context);
typedef int32_t (*torch_parallel_for)(int64_t begin, int64_t end, int64_t grain, torch_task task, void *context);
typedef int32_t (*torch_thread_count)(uint32_t *count);

rg_py_torch_objects rg_py_torch;

static PyObject *tracer_probes, *function_mode_probe, *pre_dispatch_probe, *forward_ad, *level_name;
static PyObject *empty_cpu, *empty_current_gpu, *empty_any_gpu, *current_gpu;
static torch_parallel_for parallel_for;
static torch_thread_count thread_count;

/* OpenMP's threads do not survive a fork, and a child that waits for them hangs. The library's own are safe. */
static void forget_torch_threads(void) { parallel_for = NULL; }

static void *address_in(PyObject *module, const char *name) {
    PyObject *number = PyObject_GetAttrString(module, name);
    if (!number) return NULL;
    void *address = PyLong_AsVoidPtr(number);
    Py_DECREF(number);
    return address;
}

static bool connect_exchange(PyObject *capsule) {
    rg_py_torch.exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    if (!rg_py_torch.exchange) return false;
    if (rg_py_torch.exchange->major_version == RG_DL_MAJOR_VERSION && rg_py_torch.exchange->borrow_tensor) return true;
    PyErr_Format(PyExc_ImportError, "this torch speaks DLPack %u.%u, but regard needs 1.3 or a later 1.x",
                 rg_py_torch.exchange->major_version, rg_py_torch.exchange->minor_version);
    return false;
}

static bool connect_module(PyObject *module) {
    static PyObject *capsule;
    const struct {
        const char *name;
        PyObject **object;
    } wanted[] = {{"EXCHANGE", &capsule},
                  {"TRACER_PROBES", &tracer_probes},
                  {"Parameter", &rg_py_torch.parameter_type},
                  {"is_neg", &rg_py_torch.is_neg},
                  {"is_grad_enabled", &rg_py_torch.is_grad_enabled},
                  {"increment_version", &rg_py_torch.increment_version},
                  {"has_function_mode", &function_mode_probe},
                  {"has_pre_dispatch_mode", &pre_dispatch_probe},
                  {"forward_ad", &forward_ad},
                  {"empty_cpu", &empty_cpu},
                  {"empty_current_gpu", &empty_current_gpu},
                  {"empty_any_gpu", &empty_any_gpu},
                  {"current_gpu", &current_gpu}};
    for (size_t i = 0; i < sizeof wanted / sizeof *wanted; i++) {
        *wanted[i].object = PyObject_GetAttrString(module, wanted[i].name);
        if (!*wanted[i].object) return false;
    }
    parallel_for = (torch_parallel_for)address_in(module, "PARALLEL_FOR");
    if (!parallel_for) return false;
    thread_count = (torch_thread_count)address_in(module, "THREAD_COUNT");
    return thread_count && connect_exchange(capsule);
}

bool rg_py_connect_torch(PyObject *objects) {
    rg_py_torch.requires_grad = PyUnicode_InternFromString("requires_grad");
    rg_py_torch.top_left = PyUnicode_InternFromString("top_left");
    level_name = PyUnicode_InternFromString("_current_level");
    pthread_atfork(NULL, NULL, forget_torch_threads);
    return rg_py_torch.requires_grad && rg_py_torch.top_left && level_name &&
           rg_py_connect_framework(objects, "torch.dtype", &rg_py_torch.framework) && connect_module(objects);
}

int rg_py_truth(PyObject *result) {
    if (!result) return -1;
    int truth = PyObject_IsTrue(result);
    Py_DECREF(result);
    return truth;
}

static int in_forward_ad(void) {
    PyObject *level = PyObject_GetAttr(forward_ad, level_name);
    if (!level) return -1;
    long depth = PyLong_AsLong(level);
    Py_DECREF(level);
    return depth >= 0;
}

int rg_py_is_eager(void) {
    int traced = in_forward_ad();
    Py_ssize_t probes = PyTuple_Size(tracer_probes);
    for (Py_ssize_t i = 0; i < probes && !traced; i++)
        traced = rg_py_truth(PyObject_CallNoArgs(PyTuple_GetItem(tracer_probes, i)));
    if (!traced) {
        /* Pre-dispatch tracing is slow to ask about, but always comes with a function mode. */
        traced = rg_py_truth(PyObject_CallNoArgs(function_mode_probe));
        if (traced > 0) traced = rg_py_truth(PyObject_CallNoArgs(pre_dispatch_probe));
    }
    return traced < 0 ? -1 : !traced;
}

typedef struct {
    regard_task task;
    void *context;
} job;

static void run_range(int64_t begin, int64_t end, void *context) {
    const job *work = context;
    work->task(work->context, begin, end);
}

static void on_torch_threads(void *pool, int64_t count, regard_task task, void *context) {
    (void)pool;
    job work = {task, context};
    /* It fails only when a task throws a C++ exception, and ours are C. */
    (void)parallel_for(0, count, 1, run_range, &work);
}

bool rg_py_borrow_resources(int device, regard_resources *run) {
    if (device >= 0) return rg_py_torch.exchange->current_stream(RG_DL_CUDA, device, &run->stream) == 0;
    uint32_t threads = 1;
    (void)thread_count(&threads);
    run->threads = (int32_t)threads;
    run->parallel_for = parallel_for ? on_torch_threads : NULL;
    return true;
}

PyObject *rg_py_axes_tuple(const rg_axes *axes) {
    PyObject *tuple = PyTuple_New(axes->rank);
    for (int axis = 0; tuple && axis < axes->rank; axis++) {
        PyObject *number = PyLong_FromLongLong(axes->at[axis]);
        if (!number || PyTuple_SetItem(tuple, axis, number) < 0) Py_CLEAR(tuple);
    }
    return tuple;
}

static PyObject *allocate(PyObject *shape, PyObject *strides, PyObject *dtype, int device) {
    if (device < 0) return PyObject_CallFunctionObjArgs(empty_cpu, shape, strides, dtype, NULL);
    PyObject *ordinal = PyObject_CallNoArgs(current_gpu);
    if (!ordinal) return NULL;
    bool is_current = PyLong_AsLong(ordinal) == device;
    Py_DECREF(ordinal);
    if (is_current) return PyObject_CallFunctionObjArgs(empty_current_gpu, shape, strides, dtype, NULL);
    return PyObject_CallFunction(empty_any_gpu, "OOOi", shape, strides, dtype, device);
}

PyObject *rg_py_empty(const rg_axes *shape, const rg_axes *strides, int dtype, int device) {
    PyObject *sizes = rg_py_axes_tuple(shape);
    PyObject *steps = sizes ? rg_py_axes_tuple(strides) : NULL;
    PyObject *tensor = steps ? allocate(sizes, steps, rg_py_torch.framework.dtypes[dtype], device) : NULL;
    Py_XDECREF(sizes);
    Py_XDECREF(steps);
    return tensor;
}
