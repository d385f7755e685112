/* Reads a custom call's attributes and buffers as a call. */
#include "jax/adapter.h"

#include <stdio.h>

static const struct {
    int code;
    const char *name;
} dtypes[RG_OTHER_DTYPE + 1] = {[REGARD_F32] = {RG_XLA_F32, "float32"},
                                [REGARD_F16] = {RG_XLA_F16, "float16"},
                                [REGARD_BF16] = {RG_XLA_BF16, "bfloat16"},
                                [REGARD_E4M3] = {RG_XLA_E4M3, "float8_e4m3fn"},
                                [REGARD_E5M2] = {RG_XLA_E5M2, "float8_e5m2"},
                                [REGARD_BOOL] = {RG_XLA_BOOL, "bool"},
                                [REGARD_F64] = {RG_XLA_F64, "float64"},
                                [RG_INT32] = {RG_XLA_INT32, "int32"},
                                [RG_INT64] = {RG_XLA_INT64, "int64"},
                                [RG_UINT8] = {RG_XLA_UINT8, "uint8"},
                                [RG_OTHER_DTYPE] = {0, "unknown"}};

static const char *name_of(int arg) {
    static const char *const results[] = {"d_bias", "d_sinks", "workspace"};
    return arg < ALL_ARGS ? rg_arguments[arg].name : results[arg - ALL_ARGS];
}

/* ---- Buffers ---- */

static rg_phrase spell_dtype(const rg_spelling *spelling, int dtype) {
    (void)spelling;
    rg_phrase phrase;
    (void)snprintf(phrase.text, sizeof phrase.text, "%s", dtypes[dtype].name);
    return phrase;
}

/* All buffers of a frame are on one device, so no message names it. */
static rg_phrase spell_property(const rg_shaped *view, rg_property property) {
    return property == RG_ITS_SHAPE ? rg_spell_axes(&view->shape) : spell_dtype(view->spelling, view->dtype);
}

static int dtype_of(const rg_xla_buffer *buffer) {
    int dtype = REGARD_F32;
    while (dtype < RG_OTHER_DTYPE && dtypes[dtype].code != buffer->dtype) dtype++;
    return dtype;
}

void rg_jax_view(rg_xla_buffer *buffer, const char *name, int device, rg_shaped *view) {
    static const rg_spelling spelling = {spell_property, spell_dtype};
    *view = (rg_shaped){.object = buffer, .spelling = &spelling, .name = name, .device = device, .count = 1};
    if (!buffer) return;
    view->dtype = dtype_of(buffer);
    for (int64_t axis = 0; axis < buffer->rank; axis++) rg_add_axis(view, buffer->sizes[axis], 0);
    rg_make_contiguous(view);
    view->data = view->count ? buffer->data : rg_nowhere;
}

static regard_status view_buffer(const rg_shaped_call *call, int arg, rg_shaped *view) {
    const rg_jax_request *request = call->arguments;
    rg_xla_buffer *buffer = request->buffers[arg];
    rg_jax_view(buffer, name_of(arg), request->device, view);
    if (!buffer) return rg_fail(REGARD_INVALID, "the custom call has no %s, but it needs one", view->name);

    /* JAX has no 64-bit integers by default, so the seed and the offset come as two words each. */
    if (arg == ARG_DROPOUT_STATE && buffer->dtype == RG_XLA_UINT32 && buffer->rank == 1) {
        view->dtype = RG_INT64;
        view->count = view->shape.at[0] /= 2;
    }
    return REGARD_OK;
}

/* ---- Attributes ---- */

static bool says(const rg_xla_text *text, const char *word) {
    return text->length && *text->start == *word && strlen(word) == text->length &&
           memcmp(text->start, word, text->length) == 0;
}

static bool read_scalar(int kind, const void *attribute, int dtype, void *value, size_t bytes) {
    const rg_xla_scalar *scalar = attribute;
    if (kind != RG_XLA_SCALAR || scalar->dtype != dtype) return false;
    memcpy(value, scalar->value, bytes);
    return true;
}

const int64_t *rg_jax_integers(int kind, const void *attribute, size_t count) {
    const rg_xla_array *array = attribute;
    return kind == RG_XLA_ARRAY && array->dtype == RG_XLA_INT64 && array->count == count ? array->values : NULL;
}

static bool read_position(const rg_xla_frame *frame, int arg, int kind, const void *attribute,
                          rg_jax_request *request) {
    int64_t position = 0, operands = frame->operands.count;
    if (!read_scalar(kind, attribute, RG_XLA_INT64, &position, sizeof position)) return false;
    if (position < 0 || position >= operands + frame->results.count) return false;
    request->buffers[arg] =
        position < operands ? frame->operands.items[position] : frame->results.items[position - operands];
    if (arg < ALL_ARGS) request->call.given[arg] = true;
    return true;
}

static bool read_text(const rg_argument *option, const rg_xla_text *text, rg_jax_request *request) {
    if (option->kind == RG_CHOICE) {
        rg_set_flag(&request->call, option, says(text, option->words[1]));
        return says(text, option->words[0]) || says(text, option->words[1]);
    }
    if (text->length >= sizeof request->engine) return false;
    memcpy(request->engine, text->start, text->length);
    request->engine[text->length] = 0;
    rg_set_option(&request->call, option, (rg_option_value){.name = request->engine});
    return true;
}

static bool read_option(const rg_argument *option, int kind, const void *attribute, rg_jax_request *request) {
    uint8_t flag = 0;
    rg_option_value value;
    switch (option->kind) {
    case RG_FLAG:
        if (!read_scalar(kind, attribute, RG_XLA_BOOL, &flag, sizeof flag)) return false;
        rg_set_flag(&request->call, option, flag);
        return true;
    case RG_INTEGER:
    case RG_REAL:
        if (!read_scalar(kind, attribute, option->kind == RG_REAL ? RG_XLA_F64 : RG_XLA_INT64, &value, sizeof value))
            return false;
        rg_set_option(&request->call, option, value);
        return true;
    case RG_CHOICE:
    case RG_NAME: return kind == RG_XLA_TEXT && read_text(option, attribute, request);
    case RG_MASK_SHAPE: {
        const int64_t *shape = rg_jax_integers(kind, attribute, RG_JAX_MASK_SHAPE);
        if (shape) rg_jax_set_mask_shape(shape, &request->call.problem.mask);
        return shape != NULL;
    }
    default: return false;
    }
}

static regard_status read_attribute(const rg_xla_frame *frame, int64_t index, rg_jax_request *request) {
    const rg_xla_text *name = frame->attributes.names[index];
    const void *attribute = frame->attributes.values[index];
    int kind = frame->attributes.kinds[index], arg = 0;
    while (arg < RG_JAX_ARRAYS && !says(name, name_of(arg))) arg++;
    if (arg == RG_JAX_ARRAYS)
        return rg_fail(REGARD_INVALID, "the custom call has the attribute %.*s, but regard %s knows none of that name",
                       (int)name->length, name->start, regard_version());
    bool is_array = arg >= ALL_ARGS || rg_arguments[arg].kind < RG_FLAG;
    if (is_array ? read_position(frame, arg, kind, attribute, request)
                 : read_option(&rg_arguments[arg], kind, attribute, request))
        return REGARD_OK;
    return rg_fail(REGARD_INVALID, "the custom call's attribute %s has the wrong type or value", name_of(arg));
}

regard_status rg_jax_read_frame(const rg_xla_frame *frame, int device, rg_jax_request *request) {
    rg_start_call(&request->call, view_buffer, request, false);
    request->device = device;
    memset(request->buffers, 0, sizeof request->buffers);
    for (int64_t index = 0; index < frame->attributes.count; index++) RG_TRY(read_attribute(frame, index, request));
    return rg_read_shaped_call(&request->call);
}
