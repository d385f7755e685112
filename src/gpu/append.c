#include "gpu/append.h"

#include "gpu/plan.h"

const rg_family rg_append_family = {RG_KERNEL(gpu, append, "append/append.cu", "regard_append_rows"),
                                    .cta.threads = APPEND_THREADS};

regard_status rg_gpu_append(int device_index, void *stream, const AppendParams *params) {
    uint32_t ctas = (uint32_t)divide_up((int)params->rows, APPEND_THREADS / 32);
    return rg_launch_alone(&rg_append_family, device_index, ctas, stream, params);
}
