#include "problem/operand.h"

#include <inttypes.h>

#include "problem/dtype.h"
#include "problem/engine.h"
#include "problem/error.h"
#include "problem/words.h"

static const char *const stride_names[RG_AXES] = {"batch_stride", "token_stride", "head_stride", "dim_stride"};

static bool is_empty(const int64_t sizes[RG_AXES]) { return !(sizes[0] && sizes[1] && sizes[2] && sizes[3]); }

static regard_status refuse_self_overlap(const rg_view *view, rg_overlap overlap) {
    return rg_fail(REGARD_INVALID,
                   "%s %s itself, with sizes [%" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64 "] and strides [%" PRId64
                   ", %" PRId64 ", %" PRId64 ", %" PRId64 "]; each element of an output must have its own address",
                   view->name, overlap == RG_OVERLAPPING ? "overlaps" : "may overlap", view->sizes[0], view->sizes[1],
                   view->sizes[2], view->sizes[3], view->strides[0], view->strides[1], view->strides[2],
                   view->strides[3]);
}

/* Finishes the view, and keeps a copy. */
static regard_status keep_view(rg_views *views, rg_view *view) {
    if (views->count == RG_MOST_VIEWS)
        return rg_fail(REGARD_UNSUPPORTED, "%s is one array too many; a call may have at most %d", view->name,
                       RG_MOST_VIEWS);
    if (view->address & (uintptr_t)(view->element_bytes - 1))
        return rg_fail(REGARD_INVALID, "%s is at %#" PRIxPTR "; it must be aligned to its %d-byte elements", view->name,
                       view->address, view->element_bytes);
    int64_t span = view->element_bytes;
    for (int axis = 0; axis < RG_AXES; axis++) {
        if (view->sizes[axis] == 1) view->strides[axis] = 0;
        int64_t stride = view->strides[axis], reach;
        if (stride < 0)
            return rg_fail(REGARD_INVALID, "%s.%s is %" PRId64 "; a stride must not be negative", view->name,
                           stride_names[axis], stride);
        if (__builtin_mul_overflow(stride, (view->sizes[axis] - 1) * view->element_bytes, &reach) ||
            reach > RG_MAX_SPAN - span)
            return rg_fail(REGARD_INVALID,
                           "%s.%s is %" PRId64 " on an axis of size %" PRId64
                           ", which overflows; a tensor must span at most 2^60 bytes",
                           view->name, stride_names[axis], stride, view->sizes[axis]);
        span += reach;
    }
    view->span = span;
    rg_overlap overlap = view->written ? rg_view_overlaps_itself(view) : RG_DISJOINT;
    if (overlap != RG_DISJOINT) return refuse_self_overlap(view, overlap);
    views->items[views->count++] = *view;
    return REGARD_OK;
}

static regard_status refuse_dtype(const char *name, int dtype, uint32_t dtypes) {
    char allowed[96] = "";
    rg_append_dtypes(allowed, sizeof allowed, dtypes);
    return rg_fail(REGARD_INVALID, "%s.dtype is %s (%d); in this call it must be %s", name, rg_dtype_name(dtype), dtype,
                   allowed);
}

/* A summed output has elements even if the problem has none, unless the caller gave it no memory. */
static void shrink_summed_axes(rg_view *view) {
    for (int axis = 0; axis < RG_AXES; axis++) {
        if (view->sizes[axis] == 0 && !view->address) view->strides[axis] = 1;
        if (view->strides[axis] == 0) view->sizes[axis] = 1;
    }
}

static void set_strides(regard_tensor *tensor, const int64_t strides[RG_AXES]) {
    tensor->batch_stride = strides[RG_BATCH];
    tensor->token_stride = strides[RG_TOKEN];
    tensor->head_stride = strides[RG_HEAD];
    tensor->dim_stride = strides[RG_DIM];
}

regard_status rg_add_tensor(rg_views *views, const char *name, regard_tensor *tensor, rg_shape shape, uint32_t dtypes,
                            unsigned role) {
    if (tensor->reserved) return rg_fail(REGARD_INVALID, "%s.reserved is %d; it must be 0", name, tensor->reserved);
    if (tensor->dtype == REGARD_ABSENT && !tensor->data && role & RG_OPTIONAL) {
        *tensor = (regard_tensor){0};
        return REGARD_OK;
    }
    if ((uint32_t)tensor->dtype >= RG_DTYPE_COUNT || !(dtypes & RG_DTYPE_BIT(tensor->dtype)))
        return refuse_dtype(name, tensor->dtype, dtypes);

    rg_view view = {.name = name,
                    .address = (uintptr_t)tensor->data,
                    .sizes = {shape.sizes[0], shape.sizes[1], shape.sizes[2], shape.sizes[3]},
                    .strides = {tensor->batch_stride, tensor->token_stride, tensor->head_stride, tensor->dim_stride},
                    .element_bytes = rg_dtype_bytes(tensor->dtype),
                    .written = (role & RG_WRITTEN) != 0};
    if (role & RG_SUMMED) shrink_summed_axes(&view);
    bool empty = is_empty(view.sizes);
    if (empty) {
        tensor->data = NULL;
        for (int axis = 0; axis < RG_AXES; axis++) view.strides[axis] = role & RG_SUMMED && view.sizes[axis] == 0;
    } else {
        RG_TRY(keep_view(views, &view));
    }
    set_strides(tensor, view.strides);
    if (role & RG_HAS_HEAD_DIM && (empty || view.sizes[RG_DIM] == 1)) tensor->dim_stride = 1;
    return REGARD_OK;
}

regard_status rg_add_head_values(rg_views *views, const char *name, regard_head_values *values, int64_t batch,
                                 int64_t heads) {
    if (!values->data || batch == 0) {
        values->batch_stride = values->head_stride = 0;
        return REGARD_OK;
    }
    rg_view view = {.name = name,
                    .address = (uintptr_t)values->data,
                    .sizes = {batch, 1, heads, 1},
                    .strides = {values->batch_stride, 0, values->head_stride, 0},
                    .element_bytes = sizeof(float)};
    RG_TRY(keep_view(views, &view));
    values->batch_stride = view.strides[RG_BATCH];
    values->head_stride = view.strides[RG_HEAD];
    return REGARD_OK;
}

regard_status rg_add_present_array(rg_views *views, const char *name, rg_array array, unsigned role) {
    if (array.count == 0 || array.rows == 0) return REGARD_OK;
    rg_view view = {.name = name,
                    .address = (uintptr_t)array.data,
                    .sizes = {array.rows, 1, 1, array.count},
                    .strides = {array.row_stride, 0, 0, 1},
                    .element_bytes = array.element_bytes,
                    .written = (role & RG_WRITTEN) != 0};
    return keep_view(views, &view);
}
