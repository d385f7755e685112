#include "common/shaped.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

_Alignas(256) char rg_nowhere[1];

void rg_make_contiguous(rg_shaped *view) {
    int64_t stride = 1;
    for (int axis = (view->shape.rank < RG_MAX_RANK ? view->shape.rank : RG_MAX_RANK) - 1; axis >= 0; axis--) {
        view->strides.at[axis] = stride;
        if (view->shape.at[axis] > 1) stride *= view->shape.at[axis];
    }
}

rg_phrase rg_spell_axes(const rg_axes *axes) {
    rg_phrase phrase = {"("};
    size_t used = 1;
    for (int axis = 0; axis < axes->rank && axis < RG_MAX_RANK; axis++)
        used += (size_t)snprintf(phrase.text + used, sizeof phrase.text - used, "%s%lld", axis ? ", " : "",
                                 (long long)axes->at[axis]);
    const char *end = axes->rank == 1 ? ",)" : axes->rank > RG_MAX_RANK ? ", ...)" : ")";
    (void)snprintf(phrase.text + used, sizeof phrase.text - used, "%s", end);
    return phrase;
}

regard_status rg_refuse(const rg_shaped *view, rg_property property, const char *rule, ...) {
    static const char *const names[] = {
        [RG_ITS_SHAPE] = "shape", [RG_ITS_STRIDES] = "strides", [RG_ITS_DTYPE] = "dtype", [RG_ITS_DEVICE] = "device"};
    char words[2 * RG_PHRASE_BYTES];
    va_list values;
    va_start(values, rule);
    (void)vsnprintf(words, sizeof words, rule, values);
    va_end(values);
    rg_phrase value =
        property == RG_ITS_STRIDES ? rg_spell_axes(&view->strides) : view->spelling->property(view, property);
    return rg_fail(REGARD_INVALID, "%s has %s %s, but %s", view->name, names[property], value.text, words);
}

regard_status rg_expect_shape(const rg_shaped *view, const rg_axes *shape, const char *axes) {
    bool equal = view->shape.rank == shape->rank;
    for (int axis = 0; equal && axis < shape->rank; axis++) equal = view->shape.at[axis] == shape->at[axis];
    return equal ? REGARD_OK : rg_refuse(view, RG_ITS_SHAPE, "it must be %s: %s", rg_spell_axes(shape).text, axes);
}

regard_status rg_expect_dense_rows(const rg_shaped *view) {
    int last = view->shape.rank - 1;
    if (view->count == 0 || view->shape.at[last] == 1 || view->strides.at[last] == 1) return REGARD_OK;
    return rg_refuse(view, RG_ITS_STRIDES, "its last axis must be contiguous");
}

/* Counts from the last axis. An axis that is missing or has size 1 gets stride 0, which broadcasts it. */
static int64_t stride_from_end(const rg_shaped *view, int back) {
    int axis = view->shape.rank - 1 - back;
    return axis < 0 || view->shape.at[axis] == 1 ? 0 : view->strides.at[axis];
}

static regard_status start_tensor(const rg_shaped *view, regard_tensor *tensor) {
    *tensor = (regard_tensor){.data = view->data, .dtype = view->dtype};
    if (view->dtype <= REGARD_F64) return REGARD_OK;
    return rg_refuse(view, RG_ITS_DTYPE,
                     "it must be float16, bfloat16, float32, float64, float8_e4m3fn or float8_e5m2");
}

regard_status rg_token_tensor(const rg_shaped *view, regard_tensor *tensor) {
    RG_TRY(start_tensor(view, tensor));
    tensor->batch_stride = stride_from_end(view, 3);
    tensor->token_stride = stride_from_end(view, 2);
    tensor->head_stride = stride_from_end(view, 1);
    tensor->dim_stride = stride_from_end(view, 0);
    return REGARD_OK;
}

rg_axes rg_token_strides(const regard_tensor *tensor, int rank) {
    if (rank == 3) return (rg_axes){3, {tensor->token_stride, tensor->head_stride, tensor->dim_stride}};
    return (rg_axes){4, {tensor->batch_stride, tensor->token_stride, tensor->head_stride, tensor->dim_stride}};
}

regard_status rg_row_tensor(const rg_shaped *view, regard_tensor *tensor) {
    RG_TRY(start_tensor(view, tensor));
    tensor->batch_stride = stride_from_end(view, 2);
    tensor->head_stride = stride_from_end(view, 1);
    tensor->token_stride = stride_from_end(view, 0);
    return REGARD_OK;
}

rg_axes rg_row_strides(const regard_tensor *tensor, int rank) {
    if (rank == 2) return (rg_axes){2, {tensor->head_stride, tensor->token_stride}};
    return (rg_axes){3, {tensor->batch_stride, tensor->head_stride, tensor->token_stride}};
}

regard_array rg_array_of(const rg_shaped *view) {
    regard_array array = {.data = view->data, .dtype = view->dtype, .rank = view->shape.rank};
    memcpy(array.sizes, view->shape.at, sizeof array.sizes);
    memcpy(array.strides, view->strides.at, sizeof array.strides);
    return array;
}

regard_status rg_score_tensor(const rg_shaped *view, regard_tensor *tensor) {
    if (view->dtype > REGARD_F64) return rg_refuse(view, RG_ITS_DTYPE, "it must be float32, q's dtype or bool");
    *tensor = (regard_tensor){.data = view->data,
                              .dtype = view->dtype,
                              .batch_stride = stride_from_end(view, 3),
                              .head_stride = stride_from_end(view, 2),
                              .token_stride = stride_from_end(view, 1),
                              .dim_stride = stride_from_end(view, 0)};
    return REGARD_OK;
}
