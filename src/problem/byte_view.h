/* A checked tensor with its strides in bytes, as kernels take it. */
#ifndef RG_BYTE_VIEW_H
#define RG_BYTE_VIEW_H

#include "io/call.h"
#include "problem/dtype.h"

static inline View rg_byte_view(const regard_tensor *tensor) {
    if (tensor->dtype == REGARD_ABSENT) return (View){0};
    i64 bytes = (i64)rg_dtype_bytes(tensor->dtype);
    return (View){tensor->data, tensor->batch_stride * bytes, tensor->token_stride * bytes, tensor->head_stride * bytes,
                  tensor->dim_stride * bytes};
}

#endif
