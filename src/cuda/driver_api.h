/* The part of the CUDA driver's interface that Regard uses, so that building needs no CUDA headers.
 * tests/runtime/test_cuda_loading.py compares it with cuda.h. Every function returns an int, which is 0 on success. */
#ifndef RG_DRIVER_API_H
#define RG_DRIVER_API_H

#include <stddef.h>
#include <stdint.h>

#define RG_DRIVER_FILE "libcuda.so.1"
#define RG_DRIVER_VARIABLE "REGARD_CUDA_DRIVER" /* names another file to open */

enum {
    RG_CU_ERROR_NO_DEVICE = 100,
    RG_CU_ERROR_HOST_MEMORY_ALREADY_REGISTERED = 712,

    RG_CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
    RG_CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE = 38,
    RG_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
    RG_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
    RG_CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97,

    RG_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,

    RG_CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION = 4,
    RG_CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6,

    RG_CU_MEMHOSTREGISTER_PORTABLE = 1,
    RG_CU_MEMHOSTREGISTER_DEVICEMAP = 2,

    RG_CU_STREAM_CAPTURE_MODE_GLOBAL = 0,
    RG_CU_STREAM_CAPTURE_MODE_RELAXED = 2,

    RG_CU_TENSOR_MAP_DATA_TYPE_UINT8 = 0,
    RG_CU_TENSOR_MAP_DATA_TYPE_UINT16 = 1,
    RG_CU_TENSOR_MAP_DATA_TYPE_FLOAT32 = 7,
    RG_CU_TENSOR_MAP_INTERLEAVE_NONE = 0,
    RG_CU_TENSOR_MAP_SWIZZLE_NONE = 0,
    RG_CU_TENSOR_MAP_SWIZZLE_32B = 1,
    RG_CU_TENSOR_MAP_SWIZZLE_64B = 2,
    RG_CU_TENSOR_MAP_SWIZZLE_128B = 3,
    RG_CU_TENSOR_MAP_L2_PROMOTION_L2_128B = 2,
    RG_CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE = 0
};

typedef struct {
    int id;
    _Alignas(8) union {
        char bytes[64];
        unsigned cluster[3];
        int allowed;
    } value;
} rg_cu_launch_attribute;

typedef struct {
    unsigned grid[3], block[3];
    unsigned shared_bytes;
    void *stream;
    rg_cu_launch_attribute *attributes;
    unsigned attribute_count;
} rg_cu_launch_config;

/* X(the name for dlsym, parameters) for each function that the library calls. */
#define RG_DRIVER_FUNCTIONS(X)                                                                                         \
    X(cuInit, (unsigned flags))                                                                                        \
    X(cuDriverGetVersion, (int *version))                                                                              \
    X(cuGetErrorString, (int error, const char **text))                                                                \
    X(cuDeviceGetCount, (int *count))                                                                                  \
    X(cuDeviceGet, (int *device, int ordinal))                                                                         \
    X(cuDeviceGetName, (char *name, int capacity, int device))                                                         \
    X(cuDeviceGetAttribute, (int *value, int attribute, int device))                                                   \
    X(cuDevicePrimaryCtxRetain, (void **context, int device))                                                          \
    X(cuCtxGetCurrent, (void **context))                                                                               \
    X(cuCtxSetCurrent, (void *context))                                                                                \
    X(cuCtxGetDevice, (int *device))                                                                                   \
    X(cuCtxGetId, (void *context, unsigned long long *id))                                                             \
    X(cuMemHostRegister_v2, (void *memory, size_t bytes, unsigned flags))                                              \
    X(cuMemHostGetDevicePointer_v2, (uint64_t * address, void *memory, unsigned flags))                                \
    X(cuThreadExchangeStreamCaptureMode, (int *mode))                                                                  \
    X(cuLibraryLoadData, (void **library, const void *code, int *jit_options, void **jit_values, unsigned jit_count,   \
                          int *options, void **values, unsigned count))                                                \
    X(cuLibraryGetKernel, (void **kernel, void *library, const char *name))                                            \
    X(cuKernelSetAttribute, (int attribute, int value, void *kernel, int device))                                      \
    X(cuKernelGetFunction, (void **function, void *kernel))                                                            \
    X(cuLaunchKernelEx, (const rg_cu_launch_config *config, void *function, void **parameters, void **extra))          \
    X(cuTensorMapEncodeTiled,                                                                                          \
      (void *map, int data_type, uint32_t rank, void *base, const uint64_t *sizes, const uint64_t *outer_strides,      \
       const uint32_t *box, const uint32_t *element_strides, int interleave, int swizzle, int promotion, int fill))

/* What `regard bench` calls besides. */
#define RG_DRIVER_BENCH_FUNCTIONS(X)                                                                                   \
    X(cuMemAlloc_v2, (uint64_t * address, size_t bytes))                                                               \
    X(cuMemFree_v2, (uint64_t address))                                                                                \
    X(cuMemcpyHtoD_v2, (uint64_t destination, const void *source, size_t bytes))                                       \
    X(cuMemcpyDtoH_v2, (void *destination, uint64_t source, size_t bytes))                                             \
    X(cuMemsetD8Async, (uint64_t address, unsigned char value, size_t bytes, void *stream))                            \
    X(cuStreamCreate, (void **stream, unsigned flags))                                                                 \
    X(cuStreamSynchronize, (void *stream))                                                                             \
    X(cuEventCreate, (void **event, unsigned flags))                                                                   \
    X(cuEventRecord, (void *event, void *stream))                                                                      \
    X(cuEventElapsedTime, (float *milliseconds, void *start, void *end))

/* What `regard bench` calls if the driver has them all; without them it launches call by call. */
#define RG_DRIVER_GRAPH_FUNCTIONS(X)                                                                                   \
    X(cuStreamBeginCapture_v2, (void *stream, int mode))                                                               \
    X(cuStreamEndCapture, (void *stream, void **graph))                                                                \
    X(cuGraphInstantiateWithFlags, (void **executable, void *graph, unsigned long long flags))                         \
    X(cuGraphLaunch, (void *executable, void *stream))                                                                 \
    X(cuGraphExecDestroy, (void *executable))                                                                          \
    X(cuGraphDestroy, (void *graph))

#endif
