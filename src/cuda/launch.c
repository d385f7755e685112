/* What a run asks of the driver: launches and tensor maps. */
#include <inttypes.h>

#include "cuda/driver.h"
#include "problem/error.h"

regard_status rg_cuda_launch(const rg_launch *launch, const void *parameters) {
    rg_cu_launch_attribute attributes[2];
    unsigned count = 0;
    if (launch->cluster)
        attributes[count++] = (rg_cu_launch_attribute){.id = RG_CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                                       .value.cluster = {launch->cluster, 1, 1}};
    if (launch->pdl)
        attributes[count++] = (rg_cu_launch_attribute){.id = RG_CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                                       .value.allowed = 1};
    rg_cu_launch_config config = {.grid = {launch->grid[0], launch->grid[1], launch->grid[2]},
                                  .block = {launch->threads, 1, 1},
                                  .shared_bytes = launch->shared_bytes,
                                  .stream = launch->stream,
                                  .attributes = count ? attributes : NULL,
                                  .attribute_count = count};
    void *arguments[] = {(void *)parameters};
    return RG_DRIVER(cuLaunchKernelEx, &config, launch->function, arguments, NULL);
}

static int map_data_type(int element_bytes) {
    if (element_bytes == 4) return RG_CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
    return element_bytes == 2 ? RG_CU_TENSOR_MAP_DATA_TYPE_UINT16 : RG_CU_TENSOR_MAP_DATA_TYPE_UINT8;
}

static int map_swizzle(int bytes) {
    switch (bytes) {
    case 32: return RG_CU_TENSOR_MAP_SWIZZLE_32B;
    case 64: return RG_CU_TENSOR_MAP_SWIZZLE_64B;
    case 128: return RG_CU_TENSOR_MAP_SWIZZLE_128B;
    default: return RG_CU_TENSOR_MAP_SWIZZLE_NONE;
    }
}

/* The driver says only "invalid argument", so add what it was given. */
static regard_status explain_map_failure(const rg_map_shape *shape) {
    rg_fail(REGARD_DEVICE_ERROR, "%s; base %p, elements of %d bytes, swizzle %d; size/stride/box:", regard_last_error(),
            shape->base, shape->element_bytes, shape->swizzle_bytes);
    for (int axis = 0; axis < shape->rank && axis < 5; axis++)
        rg_fail(REGARD_DEVICE_ERROR, "%s %" PRIu64 "/%" PRIu64 "/%" PRIu32, regard_last_error(), shape->sizes[axis],
                shape->strides[axis], shape->box[axis]);
    return REGARD_DEVICE_ERROR;
}

regard_status rg_cuda_encode_map(const rg_map_shape *shape, void *map) {
    static const uint32_t every_element[5] = {1, 1, 1, 1, 1};
    regard_status status = RG_DRIVER(
        cuTensorMapEncodeTiled, map, map_data_type(shape->element_bytes), (uint32_t)shape->rank, (void *)shape->base,
        shape->sizes, shape->strides + 1, shape->box, every_element, RG_CU_TENSOR_MAP_INTERLEAVE_NONE,
        map_swizzle(shape->swizzle_bytes), RG_CU_TENSOR_MAP_L2_PROMOTION_L2_128B, RG_CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return status == REGARD_OK ? REGARD_OK : explain_map_failure(shape);
}
