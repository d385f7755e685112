/* Runs the tests' own kernels through the library's driver layer, on the simulator or on a GPU. See rig.py. */
#include <stdlib.h>

#include "cuda/driver.h"
#include "cuda/nvrtc.h"
#include "gpu/gpu_call.h"
#include "problem/error.h"

#pragma GCC visibility push(default)

/* The context stays current on this thread. */
regard_status rig_open(int *target) {
    rg_device device = {0};
    void *previous = NULL;
    RG_TRY(rg_cuda_describe_device(0, &device));
    *target = device.target;
    return rg_cuda_enter(0, &previous);
}

/* `source` may include anything under kernels/. */
regard_status rig_compile(const char *path, const char *source, int target, rg_binary *binary) {
    return rg_nvrtc_compile(&(rg_program){.name = path, .path = path}, source, target, binary);
}

regard_status rig_launch(void *library, const char *entry, unsigned blocks, unsigned threads, int shared_bytes,
                         int overlap, unsigned cluster, const void *parameters) {
    rg_launch launch = {.grid = {blocks, 1, 1},
                        .cluster = cluster,
                        .threads = threads,
                        .shared_bytes = (unsigned)shared_bytes,
                        .pdl = overlap};
    RG_TRY(RG_DRIVER(cuLibraryGetKernel, &launch.function, library, entry));
    RG_TRY(RG_DRIVER(cuKernelSetAttribute, RG_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes,
                     launch.function, 0));
    return rg_cuda_launch(&launch, parameters);
}

regard_status rig_map(const rg_map_shape *shape, void *map) { return rg_cuda_encode_map(shape, map); }

regard_status rig_ragged_map(const View *view, int heads, int dim, int rows, TensorMap *map) {
    return rg_ragged_map(view, heads, dim, 2, 128, rows, 0, map);
}
