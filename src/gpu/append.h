/* regard_append on a GPU. */
#ifndef RG_GPU_APPEND_H
#define RG_GPU_APPEND_H

#include "append/spec.h"
#include "gpu/variant.h"

extern const rg_family rg_append_family;

regard_status rg_gpu_append(int device_index, void *stream, const AppendParams *params);

#endif
