/* The driver's kernels, launches, memsets and graphs. */
#include <stdlib.h>
#include <string.h>

#include "driver.h"

enum { DEFAULT_SHARED_BYTES = 48 * 1024, MAX_PARAMETER_BYTES = 4096, MAX_THREADS = 1024 };

typedef struct {
    Module *module;
    const SimKernel *kernel;
    u32 shared_limit;
    char name[];
} Function;

/* A launch if it has a function, else a memset. A graph is a list of them, whose first does nothing. */
typedef struct Work {
    _Alignas(64) char parameters[MAX_PARAMETER_BYTES];
    Function *function;
    Launch launch;
    void *address;
    size_t bytes;
    unsigned char value;
    struct Work *next;
    int owners; /* of the graph that this begins */
} Work;

static struct {
    void *stream;
    Work *first, *last;
} capture;

/* ---- Kernels ---- */

int cuLibraryLoadData(void **library, const void *code, int *jit_options, void **jit_values, unsigned jit_count,
                      int *options, void **values, unsigned count) {
    lock();
    if (jit_options || jit_values || jit_count || options || values || count)
        return unlock(refuse(ERROR_INVALID_VALUE, "options for a library are not simulated"));
    return unlock(module_load(code, (Module **)library));
}

int cuLibraryGetKernel(void **function, void *module, const char *name) {
    lock();
    const SimKernel *kernel = module_kernel(module, name);
    if (!kernel) return unlock(refuse(ERROR_NOT_FOUND, "the module has no kernel %s", name));
    if (kernel->parameter_bytes > MAX_PARAMETER_BYTES)
        return unlock(refuse(ERROR_INVALID_IMAGE, "%s has %u bytes of parameters, but may have at most %d", name,
                             kernel->parameter_bytes, MAX_PARAMETER_BYTES));
    Function *found = malloc(sizeof *found + strlen(name) + 1);
    if (!found) return unlock(refuse(ERROR_OUT_OF_MEMORY, "no memory for a function"));
    *found = (Function){module, kernel, DEFAULT_SHARED_BYTES};
    memcpy(found->name, name, strlen(name) + 1);
    *function = found;
    return unlock(0);
}

int cuKernelGetFunction(void **function, void *kernel) {
    *function = kernel;
    return unlock(lock_in_context());
}

int cuKernelSetAttribute(int attribute, int value, void *function, int device) {
    lock();
    if (device != 0) return unlock(refuse(ERROR_INVALID_DEVICE, "there is no device %d", device));
    if (attribute != RG_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
        return unlock(refuse(ERROR_INVALID_VALUE, "function attribute %d is not simulated", attribute));
    if (value < 0 || value > block_shared_limit())
        return unlock(refuse(ERROR_INVALID_VALUE, "%s asks for %d bytes of shared memory, but sm_%d allows %d",
                             ((Function *)function)->name, value, settings.target, block_shared_limit()));
    ((Function *)function)->shared_limit = (u32)value;
    return unlock(0);
}

/* ---- Work ---- */

static int perform(const Work *work) {
    if (!work->function) {
        int error = check_host_access("a memset", work->address, work->bytes, true);
        if (!error && work->bytes) memset(work->address, work->value, work->bytes);
        stream_order.finished = stream_order.latest; /* no kernel overlaps a memset */
        return error;
    }
    Module *module = NULL;
    int error = module_with_patch(work->function->module, &module);
    if (error) return error;
    Launch launch = work->launch;
    launch.module = module;
    launch.kernel = module_kernel(module, launch.name);
    launch.parameters = work->parameters;
    return launch.kernel ? run_launch(&launch) : refuse(ERROR_NOT_FOUND, "the patch removes %s", launch.name);
}

static int record(const Work *work) {
    Work *node = aligned_alloc(_Alignof(Work), sizeof *node);
    if (!node) return refuse(ERROR_OUT_OF_MEMORY, "no memory for a graph");
    *node = *work;
    *(capture.first ? &capture.last->next : &capture.first) = node;
    capture.last = node;
    return 0;
}

static int submit(const Work *work, const void *stream) {
    return capture.first && capture.stream == stream ? record(work) : perform(work);
}

int cuMemsetD8Async(uint64_t address, unsigned char value, size_t bytes, void *stream) {
    int error = lock_in_context();
    Work work = {.address = pointer_of(address), .bytes = bytes, .value = value};
    return unlock(error ? error : submit(&work, stream));
}

static int read_attributes(const rg_cu_launch_config *config, Launch *launch) {
    for (unsigned i = 0; i < config->attribute_count; i++) {
        const rg_cu_launch_attribute *attribute = &config->attributes[i];
        if (settings.target < 90)
            return refuse(ERROR_INVALID_VALUE, "%s has launch attribute %d, which needs sm_90", launch->name,
                          attribute->id);
        if (attribute->id == RG_CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
            launch->overlap = attribute->value.allowed;
        else if (attribute->id == RG_CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION && attribute->value.cluster[0] <= 2)
            launch->pairs = attribute->value.cluster[0] == 2;
        else
            return refuse(ERROR_INVALID_VALUE, "launch attribute %d is not simulated", attribute->id);
    }
    if (launch->pairs && launch->blocks % 2)
        return refuse(ERROR_INVALID_VALUE, "%s has %u blocks, which make no whole pairs", launch->name, launch->blocks);
    return 0;
}

static int check_launch(const rg_cu_launch_config *config, const Function *function) {
    const char *name = function->name;
    if (function->module->target != settings.target)
        return refuse(ERROR_INVALID_IMAGE, "%s was compiled for sm_%d, but the device is sm_%d", name,
                      function->module->target, settings.target);
    if (config->grid[0] - 1 >= INT32_MAX || config->grid[1] != 1 || config->grid[2] != 1)
        return refuse(ERROR_INVALID_VALUE, "%s has a grid of %u x %u x %u, but must have one axis of 1 to 2^31 - 1",
                      name, config->grid[0], config->grid[1], config->grid[2]);
    u32 threads = config->block[0];
    if (!threads || threads % 32 || threads > function->kernel->threads || threads > MAX_THREADS ||
        config->block[1] != 1 || config->block[2] != 1)
        return refuse(ERROR_INVALID_VALUE, "%s has %u threads, but must have whole warps on one axis, and at most %u",
                      name, threads, function->kernel->threads);
    if (config->shared_bytes > function->shared_limit)
        return refuse(ERROR_INVALID_VALUE, "%s is launched with %u bytes of shared memory, but its limit is set to %u",
                      name, config->shared_bytes, function->shared_limit);
    return 0;
}

int cuLaunchKernelEx(const rg_cu_launch_config *config, void *function, void **parameters, void **extra) {
    (void)extra;
    Function *launched = function;
    int error = lock_in_context();
    if (!launched) return unlock(refuse(ERROR_INVALID_VALUE, "the function is NULL"));
    if (!error) error = check_launch(config, launched);
    if (error) return unlock(error);
    Work work = {.function = launched,
                 .launch = {.name = launched->name,
                            .blocks = config->grid[0],
                            .threads = config->block[0],
                            .shared_bytes = config->shared_bytes}};
    memcpy(work.parameters, parameters[0], launched->kernel->parameter_bytes);
    error = read_attributes(config, &work.launch);
    if (settings.listener) settings.listener(work.launch.name, work.launch.blocks, work.launch.overlap);
    return unlock(error ? error : submit(&work, config->stream));
}

/* ---- Graphs: one stream is captured at a time, and an executable graph is the graph itself ---- */

int cuStreamBeginCapture_v2(void *stream, int mode) {
    (void)mode;
    lock();
    if (!stream || capture.first) return unlock(refuse(ERROR_INVALID_VALUE, "this stream cannot be captured now"));
    capture.stream = stream;
    return unlock(record(&(Work){.owners = 1}));
}

int cuStreamEndCapture(void *stream, void **graph) {
    lock();
    if (!capture.first || capture.stream != stream) return unlock(refuse(ERROR_INVALID_VALUE, "no capture has begun"));
    *graph = capture.first;
    capture.first = NULL;
    return unlock(0);
}

int cuGraphInstantiateWithFlags(void **executable, void *graph, unsigned long long flags) {
    (void)flags;
    ((Work *)graph)->owners++;
    *executable = graph;
    return 0;
}

int cuGraphLaunch(void *executable, void *stream) {
    (void)stream;
    int error = lock_in_context();
    for (const Work *work = executable; work && !error; work = work->next) error = perform(work);
    return unlock(error);
}

int cuGraphDestroy(void *graph) {
    Work *work = graph;
    if (--work->owners > 0) return 0;
    while (work) {
        Work *next = work->next;
        free(work);
        work = next;
    }
    return 0;
}

int cuGraphExecDestroy(void *executable) { return cuGraphDestroy(executable); }
