/* Lets XLA's CPU runtime call the handlers of a GPU as its CUDA runtime would, with the simulator as device 0. */
#include <stdbool.h>

#include "../../python/binding/jax/xla.h"

/* simulated_gpu_job.py sets these, and reads the count. */
rg_xla_handler *gpu_forward, *gpu_backward;
void (*register_memory)(const void *address, size_t bytes, const char *name, int writable);
void (*forget_memory)(void);
int streams_given;

static rg_xla_error *find_device(rg_xla_device_query *query) {
    query->ordinal = 0;
    return NULL;
}

static rg_xla_error *find_stream(rg_xla_stream_query *query) {
    query->stream = &streams_given;
    streams_given++;
    return NULL;
}

static void register_all(const rg_xla_buffers *buffers, bool writable) {
    for (int64_t i = 0; i < buffers->count; i++) {
        const rg_xla_buffer *buffer = buffers->items[i];
        int dtype = buffer->dtype;
        size_t bytes = dtype == RG_XLA_BOOL || dtype == RG_XLA_UINT8 ? 1
                       : dtype == RG_XLA_F16 || dtype == RG_XLA_BF16 ? 2
                                                                     : 4;
        for (int64_t axis = 0; axis < buffer->rank; axis++) bytes *= (size_t)buffer->sizes[axis];
        if (bytes) register_memory(buffer->data, bytes, writable ? "a result" : "an operand", writable);
    }
}

static rg_xla_error *pose(rg_xla_handler *handler, rg_xla_frame *frame) {
    if (frame->head.extension) return handler(frame);
    rg_xla_api api = *frame->api;
    api.find_device = find_device;
    api.find_stream = find_stream;
    rg_xla_frame posed = *frame;
    posed.api = &api;

    /* No memory is registered yet, so a launch in this stage would fault. */
    posed.stage = RG_XLA_INITIALIZE;
    rg_xla_error *error = handler(&posed);
    if (error) return error;

    register_all(&frame->operands, false);
    register_all(&frame->results, true);
    posed.stage = RG_XLA_EXECUTE;
    error = handler(&posed);
    forget_memory();
    return error;
}

rg_xla_error *posed_forward(rg_xla_frame *frame) { return pose(gpu_forward, frame); }
rg_xla_error *posed_backward(rg_xla_frame *frame) { return pose(gpu_backward, frame); }
