#include "function/array.h"

#include <inttypes.h>

#include "problem/dtype.h"
#include "problem/error.h"
#include "problem/validate.h"
#include "problem/words.h"

_Static_assert((int)TYPE_F32 == REGARD_F32 && (int)TYPE_BOOL == REGARD_BOOL && (int)TYPE_I32 == REGARD_I32 &&
                   (int)TYPE_I64 == REGARD_I64 && ARRAY_RANK == REGARD_MAX_RANK && (int)RG_AXES == ARRAY_RANK,
               "the kernels number types and axes as the interface does");

const char *rg_type_name(int dtype) {
    return dtype == REGARD_I32 ? "i32" : dtype == REGARD_I64 ? "i64" : rg_dtype_name(dtype);
}

rg_type_names rg_name_types(unsigned types) {
    rg_type_names names = {""};
    for (; types; types &= types - 1) {
        int left = __builtin_popcount(types) - 1;
        rg_append_format(names.text, sizeof names.text, "%s%s", rg_type_name(__builtin_ctz(types)),
                         left > 1 ? ", "
                         : left   ? " or "
                                  : "");
    }
    return names;
}

static regard_status check_axis(const char *name, const regard_array *given, int axis) {
    int64_t size = given->sizes[axis], stride = given->strides[axis];
    if (size < 0 || size > REGARD_MAX_SIZE)
        return rg_fail(REGARD_INVALID, "%s.sizes[%d] is %" PRId64 "; it must be from 0 to 2^29", name, axis, size);
    if (size > 1 && stride < 0)
        return rg_fail(REGARD_INVALID, "%s.strides[%d] is %" PRId64 "; a stride must not be negative", name, axis,
                       stride);
    return REGARD_OK;
}

Array rg_describe_array(const regard_array *given) {
    Array array = {
        .data = (i64)(intptr_t)given->data, .sizes = {1, 1, 1, 1}, .type = given->dtype, .rank = given->rank};
    for (int axis = 0; axis < given->rank; axis++) {
        array.sizes[axis] = (int)given->sizes[axis];
        array.strides[axis] = given->sizes[axis] > 1 ? given->strides[axis] : 0;
    }
    return array;
}

/* A view knows only the size of its elements, so a tensor of that size stands in. */
static regard_status add_view(const char *name, const Array *array, rg_shape shape, unsigned role, rg_views *views) {
    int like = array->type == REGARD_I64 ? REGARD_F64 : array->type == REGARD_I32 ? REGARD_F32 : array->type;
    const i64 *strides = array->strides;
    regard_tensor tensor = {(void *)(intptr_t)array->data, like, 0, strides[0], strides[1], strides[2], strides[3]};
    return rg_add_tensor(views, name, &tensor, shape, 1u << like, role);
}

regard_status rg_read_array(const char *name, const regard_array *given, unsigned types, rg_views *views,
                            Array *array) {
    if (!rg_is_among(given->dtype, types))
        return rg_fail(REGARD_INVALID, "%s.dtype is %s (%d); it must be %s", name, rg_type_name(given->dtype),
                       given->dtype, rg_name_types(types).text);
    if (given->rank < 0 || given->rank > REGARD_MAX_RANK)
        return rg_fail(REGARD_INVALID, "%s.rank is %d; it must be from 0 to %d", name, given->rank, REGARD_MAX_RANK);
    for (int axis = 0; axis < given->rank; axis++) RG_TRY(check_axis(name, given, axis));
    *array = rg_describe_array(given);

    rg_shape distinct;
    for (int axis = 0; axis < ARRAY_RANK; axis++)
        distinct.sizes[axis] = array->strides[axis] ? array->sizes[axis] : min_int(array->sizes[axis], 1);
    RG_TRY(rg_check_elements(name, distinct));
    array->count = (distinct.sizes[0] * distinct.sizes[1]) * (distinct.sizes[2] * distinct.sizes[3]);
    return add_view(name, array, distinct, RG_REQUIRED, views);
}

Array rg_describe_gradient(const regard_array *of, void *data) {
    const i64 most = RG_MAX_SPAN / 16;
    Array gradient = rg_describe_array(of);
    gradient.data = (i64)(intptr_t)data;
    gradient.count = 1;
    for (int axis = ARRAY_RANK - 1; axis >= 0; axis--) {
        gradient.strides[axis] = gradient.count;
        if (__builtin_mul_overflow(gradient.count, gradient.sizes[axis], &gradient.count) || gradient.count > most)
            gradient.count = most;
    }
    return gradient;
}

regard_status rg_add_array_gradient(const char *name, const regard_array *of, void *data, rg_views *views) {
    if (!rg_is_among(of->dtype, RG_REALS))
        return rg_fail(REGARD_INVALID, "%s is given for an array of %s; only a floating-point array has a gradient",
                       name, rg_type_name(of->dtype));
    Array gradient = rg_describe_gradient(of, data);
    rg_shape shape = {{gradient.sizes[0], gradient.sizes[1], gradient.sizes[2], gradient.sizes[3]}};
    RG_TRY(rg_check_elements(name, shape));
    return add_view(name, &gradient, shape, RG_WRITTEN, views);
}
