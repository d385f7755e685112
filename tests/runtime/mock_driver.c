/* A driver with two GPUs that runs nothing and prints what it is asked. Like the real one, it needs a current context,
 * and as during a stream capture it loads modules only in the relaxed mode. Threads start in a foreign context.
 *
 * MOCK_TARGET, MOCK_VERSION and MOCK_INIT_ERROR change what it reports. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/driver_api.h"

#define DECLARE(name, parameters) int name parameters;
RG_DRIVER_FUNCTIONS(DECLARE)

enum { INVALID_IMAGE = 200, INVALID_CONTEXT = 201, CAPTURE_UNSUPPORTED = 900 };

static char context_names[][16] = {"primary0", "primary1", "foreign"};
static _Thread_local void *current = context_names[2];
static _Thread_local int capture_mode = RG_CU_STREAM_CAPTURE_MODE_GLOBAL;

static int setting(const char *name, int fallback) {
    const char *text = getenv(name);
    return text ? (int)strtol(text, NULL, 10) : fallback;
}

static int check_context(void) { return current == context_names[2] ? INVALID_CONTEXT : 0; }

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
int cuDevicePrimaryCtxRetain(void **context, int device) { return give_handle(context, context_names[device]); }
int cuCtxGetCurrent(void **context) { return give_handle(context, current); }

int cuCtxGetDevice(int *device) {
    return check_context() ? INVALID_CONTEXT : give(device, current != context_names[0]);
}

int cuCtxGetId(void *context, unsigned long long *id) {
    *id = (uintptr_t)context;
    return 0;
}

int cuMemHostRegister_v2(void *memory, size_t bytes, unsigned flags) {
    if (capture_mode != RG_CU_STREAM_CAPTURE_MODE_RELAXED) return CAPTURE_UNSUPPORTED;
    printf("register %zu bytes, flags %u\n", bytes, flags);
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
    printf("context %s\n", (const char *)context);
    return give_handle(&current, context);
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int before = capture_mode;
    capture_mode = *mode;
    printf("capture mode %d\n", capture_mode);
    return give(mode, before);
}

int cuModuleLoadData(void **module, const void *image) {
    if (capture_mode != RG_CU_STREAM_CAPTURE_MODE_RELAXED) return CAPTURE_UNSUPPORTED;
    if (memcmp(image, "\177ELF", 4) != 0 || setting("MOCK_VERSION", 99000) < 12000) return INVALID_IMAGE;
    puts("module");
    *module = current;
    return check_context();
}

int cuModuleGetFunction(void **function, void *module, const char *name) {
    printf("function %s\n", name);
    return give_handle(function, module);
}

int cuFuncSetAttribute(void *function, int attribute, int value) {
    printf("attribute %d = %d\n", attribute, value);
    return function == current ? 0 : INVALID_CONTEXT;
}

int cuLaunchKernelEx(const rg_cu_launch_config *config, void *function, void **parameters, void **extra) {
    printf("launch grid %u %u %u, block %u %u %u, shared %u, parameter %d\n", config->grid[0], config->grid[1],
           config->grid[2], config->block[0], config->block[1], config->block[2], config->shared_bytes,
           *(int *)parameters[0]);
    for (unsigned i = 0; i < config->attribute_count; i++) {
        const unsigned *words = config->attributes[i].value.cluster;
        unsigned more = config->attributes[i].id == RG_CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION ? words[1] * words[2] : 1;
        printf("with %d = %u\n", config->attributes[i].id, words[0] * more);
    }
    return function == current && !extra ? 0 : INVALID_CONTEXT;
}

int cuMemsetD8Async(uint64_t address, unsigned char value, size_t bytes, void *stream) {
    printf("memset %" PRIu64 " %d %zu %p\n", address, value, bytes, stream);
    return check_context();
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
