/* Stands in for the CUDA driver. There is one device, and work on any stream is done before the call returns. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "driver.h"

enum { L2_BYTES = 1 << 20, ALLOCATION_ALIGNMENT = 512 };

static char primary_context;
static unsigned resets;
static _Thread_local void *current_context;
static _Thread_local int capture_mode;

int lock_in_context(void) {
    lock();
    return current_context ? 0 : refuse(ERROR_INVALID_CONTEXT, "no context is current on this thread");
}

/* ---- Devices and contexts ---- */

int cuInit(unsigned flags) {
    lock();
    return unlock(flags == 0 && read_environment() ? 0 : ERROR_INVALID_VALUE);
}

int cuDriverGetVersion(int *version) {
    *version = 13000;
    return 0;
}

int cuGetErrorString(int error, const char **text) {
    *text = error ? sim_last_fault() : "no error";
    return 0;
}

int cuDeviceGetCount(int *count) {
    *count = 1;
    return 0;
}

static int check_device(int device) {
    lock();
    return unlock(device == 0 ? 0 : refuse(ERROR_INVALID_DEVICE, "there is no device %d", device));
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return check_device(ordinal);
}

int cuDeviceGetName(char *name, int capacity, int device) {
    (void)snprintf(name, (size_t)capacity, "Simulated sm_%d", settings.target);
    return check_device(device);
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    switch (attribute) {
    case RG_CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = settings.multiprocessors; break;
    case RG_CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: *value = L2_BYTES; break;
    case RG_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = settings.target / 10; break;
    case RG_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = settings.target % 10; break;
    case RG_CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = block_shared_limit(); break;
    default: lock(); return unlock(refuse(ERROR_INVALID_VALUE, "device attribute %d is not simulated", attribute));
    }
    return check_device(device);
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    *context = &primary_context;
    return check_device(device);
}

int cuDevicePrimaryCtxReset_v2(int device) {
    lock();
    resets++;
    buffers_remove_allocated();
    unlock(0);
    return check_device(device);
}

int cuCtxCreate_v2(void **context, unsigned flags, int device) {
    (void)flags;
    current_context = *context = malloc(1);
    return *context ? check_device(device) : ERROR_OUT_OF_MEMORY;
}

int cuCtxGetCurrent(void **context) {
    *context = current_context;
    return 0;
}

int cuCtxSetCurrent(void *context) {
    current_context = context;
    return 0;
}

int cuCtxGetDevice(int *device) {
    *device = 0;
    return current_context ? 0 : ERROR_INVALID_CONTEXT;
}

int cuCtxGetId(void *context, unsigned long long *id) {
    *id = (uintptr_t)context + resets;
    return 0;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int previous = capture_mode;
    capture_mode = *mode;
    *mode = previous;
    return 0;
}

/* ---- Memory ---- */

int check_host_access(const char *what, const void *address, size_t bytes, bool writes) {
    if (!bytes || buffer_holding(address, bytes, writes)) return 0;
    char place[256];
    describe_address(address, place, sizeof place);
    return refuse(ERROR_INVALID_VALUE, "%s of %zu bytes at %s is outside every buffer", what, bytes, place);
}

static int allocate(uint64_t *address, size_t bytes) {
    void *memory = NULL;
    if (!bytes) return refuse(ERROR_INVALID_VALUE, "an allocation must have at least one byte");
    if (posix_memalign(&memory, ALLOCATION_ALIGNMENT, bytes) != 0 ||
        !buffer_add(memory, bytes, "an allocation", true, true)) {
        free(memory);
        return refuse(ERROR_OUT_OF_MEMORY, "no memory for %zu bytes", bytes);
    }
    *address = (uintptr_t)memset(memory, 0xff, bytes);
    return 0;
}

int cuMemAlloc_v2(uint64_t *address, size_t bytes) {
    int error = lock_in_context();
    return unlock(error ? error : allocate(address, bytes));
}

int cuMemFree_v2(uint64_t address) {
    int error = lock_in_context();
    if (!error && !buffer_remove(pointer_of(address))) error = refuse(ERROR_INVALID_VALUE, "that is no allocation");
    if (!error) free(pointer_of(address));
    return unlock(error);
}

int cuMemHostRegister_v2(void *memory, size_t bytes, unsigned flags) {
    int error = lock_in_context();
    if (!error && flags & RG_CU_MEMHOSTREGISTER_DEVICEMAP && !buffer_add(memory, bytes, "pinned memory", true, true))
        error = refuse(ERROR_OUT_OF_MEMORY, "no memory to register %zu bytes", bytes);
    return unlock(error);
}

int cuMemHostGetDevicePointer_v2(uint64_t *address, void *memory, unsigned flags) {
    (void)flags;
    *address = (uintptr_t)memory;
    int error = lock_in_context();
    return unlock(error ? error : check_host_access("a mapping", memory, 1, true));
}

static int copy(void *to, const void *from, size_t bytes, bool to_device) {
    int error = lock_in_context();
    if (!error) error = check_host_access("a copy", to_device ? to : from, bytes, to_device);
    if (!error) memcpy(to, from, bytes);
    return unlock(error);
}

int cuMemcpyHtoD_v2(uint64_t destination, const void *source, size_t bytes) {
    return copy(pointer_of(destination), source, bytes, true);
}

int cuMemcpyDtoH_v2(void *destination, uint64_t source, size_t bytes) {
    return copy(destination, pointer_of(source), bytes, false);
}

/* ---- Streams and events ---- */

static int create(void **object, size_t bytes) {
    int error = lock_in_context();
    if (!error) *object = calloc(1, bytes);
    return unlock(error || *object ? error : refuse(ERROR_OUT_OF_MEMORY, "no memory"));
}

int cuStreamCreate(void **stream, unsigned flags) {
    (void)flags;
    return create(stream, 1);
}

int cuStreamSynchronize(void *stream) {
    (void)stream;
    return unlock(lock_in_context());
}

int cuLaunchHostFunc(void *stream, void (*function)(void *), void *argument) {
    (void)stream;
    function(argument);
    return 0;
}

int cuEventCreate(void **event, unsigned flags) {
    (void)flags;
    return create(event, sizeof(struct timespec));
}

int cuEventRecord(void *event, void *stream) {
    (void)stream;
    return clock_gettime(CLOCK_MONOTONIC, event);
}

int cuEventElapsedTime(float *milliseconds, void *start, void *end) {
    const struct timespec *first = start;
    const struct timespec *last = end;
    *milliseconds = (float)(last->tv_sec - first->tv_sec) * 1e3F + (float)(last->tv_nsec - first->tv_nsec) * 1e-6F;
    return 0;
}
