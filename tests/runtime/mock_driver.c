/* A driver with two GPUs that runs nothing and prints what it is asked. Like the real one, it needs a current context,
 * and as during a stream capture it allocates only in the relaxed mode.
 * A stream is the name of its context.
 *
 * Threads start in the context that MOCK_CONTEXT names, or else in that of a third GPU.
 * MOCK_TARGET, MOCK_VERSION and MOCK_INIT_ERROR change what it reports. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/driver_api.h"

#define DECLARE(name, parameters) int name parameters;
RG_DRIVER_FUNCTIONS(DECLARE)

int cuDevicePrimaryCtxReset_v2(int device);

enum { INVALID_IMAGE = 200, INVALID_CONTEXT = 201, INVALID_HANDLE = 400, DESTROYED = 709, CAPTURE_UNSUPPORTED = 900 };

typedef struct {
    const char *name;
    int device;
    int resets, is_destroyed;
} mock_context;

static mock_context contexts[] = {{.name = "primary0"},
                                  {.name = "primary1", .device = 1},
                                  {.name = "green1", .device = 1},
                                  {.name = "created1", .device = 1},
                                  {.name = "foreign", .device = 2}};
static char any_library;
static _Thread_local mock_context *chosen;
static _Thread_local int has_chosen;
static _Thread_local int capture_mode = RG_CU_STREAM_CAPTURE_MODE_GLOBAL;

static int setting(const char *name, int fallback) {
    const char *text = getenv(name);
    return text ? (int)strtol(text, NULL, 10) : fallback;
}

static mock_context *context_named(const char *name) {
    for (size_t i = 0; i < sizeof contexts / sizeof *contexts; i++)
        if (strcmp(contexts[i].name, name) == 0) return &contexts[i];
    return NULL;
}

static mock_context *current(void) {
    const char *first = getenv("MOCK_CONTEXT");
    return has_chosen ? chosen : context_named(first ? first : "foreign");
}

static int check_context(void) {
    if (!current() || current()->device == 2) return INVALID_CONTEXT;
    return current()->is_destroyed ? DESTROYED : 0;
}

static int give(int *result, int value) {
    *result = value;
    return 0;
}

static int give_handle(void **result, void *handle) {
    *result = handle;
    return 0;
}

int cuInit(unsigned flags) { return flags ? 1 : setting("MOCK_INIT_ERROR", 0); }
int cuDriverGetVersion(int *version) { return give(version, setting("MOCK_VERSION", 99000)); }
int cuDeviceGetCount(int *count) { return give(count, 2); }
int cuDeviceGet(int *device, int ordinal) { return give(device, ordinal); }
int cuDeviceGetName(char *name, int capacity, int device) { return snprintf(name, capacity, "Mock %d", device) < 0; }
int cuCtxGetCurrent(void **context) { return give_handle(context, current()); }
int cuCtxGetDevice(int *device) { return current() ? give(device, current()->device) : INVALID_CONTEXT; }

int cuDevicePrimaryCtxRetain(void **context, int device) {
    contexts[device].is_destroyed = 0;
    return give_handle(context, &contexts[device]);
}

int cuDevicePrimaryCtxReset_v2(int device) {
    puts("reset");
    contexts[device].resets++;
    contexts[device].is_destroyed = 1;
    return 0;
}

int cuCtxGetId(void *context, unsigned long long *id) {
    const mock_context *asked = context;
    *id = (unsigned long long)(asked - contexts) + 100ULL * (unsigned)asked->resets;
    return asked->is_destroyed ? DESTROYED : 0;
}

int cuMemHostRegister_v2(void *memory, size_t bytes, unsigned flags) {
    if (capture_mode != RG_CU_STREAM_CAPTURE_MODE_RELAXED) return CAPTURE_UNSUPPORTED;
    printf("register %zu bytes in %s, flags %u\n", bytes, current() ? current()->name : "none", flags);
    return memory ? check_context() : 1;
}

int cuMemHostGetDevicePointer_v2(uint64_t *address, void *memory, unsigned flags) {
    *address = (uintptr_t)memory;
    return flags ? 1 : check_context();
}

int cuGetErrorString(int error, const char **text) {
    *text = "mock error";
    return error == 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    int target = setting("MOCK_TARGET", 90);
    switch (attribute) {
    case RG_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return give(value, target / 10);
    case RG_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return give(value, target % 10);
    case RG_CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return give(value, 100 + device);
    default: return give(value, 1 << 18);
    }
}

int cuCtxSetCurrent(void *context) {
    chosen = context;
    has_chosen = 1;
    printf("context %s\n", chosen ? chosen->name : "none");
    return 0;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int before = capture_mode;
    capture_mode = *mode;
    printf("capture mode %d\n", capture_mode);
    return give(mode, before);
}

int cuLibraryLoadData(void **library, const void *code, int *jit_options, void **jit_values, unsigned jit_count,
                      int *options, void **values, unsigned count) {
    if (jit_options || jit_values || jit_count || options || values || count) return 1;
    if (capture_mode != RG_CU_STREAM_CAPTURE_MODE_RELAXED) return CAPTURE_UNSUPPORTED;
    const char *ptx_target = strstr(code, ".target");
    if ((memcmp(code, "\177ELF", 4) != 0 && !ptx_target) || setting("MOCK_VERSION", 99000) < 12000)
        return INVALID_IMAGE;
    puts("library");
    if (ptx_target) printf("%.*s\n", (int)strcspn(ptx_target, "\n"), ptx_target);
    return give_handle(library, &any_library);
}

int cuLibraryGetKernel(void **kernel, void *library, const char *name) {
    printf("function %s\n", name);
    return give_handle(kernel, library);
}

int cuKernelGetFunction(void **function, void *kernel) {
    if (capture_mode != RG_CU_STREAM_CAPTURE_MODE_RELAXED) return CAPTURE_UNSUPPORTED;
    if (check_context()) return check_context();
    printf("into %s\n", current()->name);
    return give_handle(function, kernel);
}

int cuKernelSetAttribute(int attribute, int value, void *kernel, int device) {
    printf("attribute %d = %d on device %d\n", attribute, value, device);
    return kernel ? 0 : INVALID_HANDLE;
}

int cuLaunchKernelEx(const rg_cu_launch_config *config, void *function, void **parameters, void **extra) {
    if (check_context()) return check_context();
    const mock_context *context = config->stream ? context_named(config->stream) : current();
    printf("work in %s\n", context->name);
    printf("launch grid %u %u %u, block %u %u %u, shared %u, parameter %d\n", config->grid[0], config->grid[1],
           config->grid[2], config->block[0], config->block[1], config->block[2], config->shared_bytes,
           *(int *)parameters[0]);
    for (unsigned i = 0; i < config->attribute_count; i++) {
        const unsigned *words = config->attributes[i].value.cluster;
        unsigned more = config->attributes[i].id == RG_CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION ? words[1] * words[2] : 1;
        printf("with %d = %u\n", config->attributes[i].id, words[0] * more);
    }
    return function == &any_library && !extra ? 0 : INVALID_HANDLE;
}

int cuTensorMapEncodeTiled(void *map, int data_type, uint32_t rank, void *base, const uint64_t *sizes,
                           const uint64_t *outer_strides, const uint32_t *box, const uint32_t *element_strides,
                           int interleave, int swizzle, int promotion, int fill) {
    printf("map type %d, interleave %d, swizzle %d, promotion %d, fill %d\n", data_type, interleave, swizzle, promotion,
           fill);
    for (uint32_t axis = 0; axis < rank; axis++)
        printf("axis size %" PRIu64 ", stride %" PRIu64 ", box %u, step %u\n", sizes[axis],
               axis ? outer_strides[axis - 1] : 0, box[axis], element_strides[axis]);
    return map && base ? check_context() : 1;
}
