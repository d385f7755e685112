/* The host memory that counts as the device's. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "driver.h"

StreamOrder stream_order;

static Buffer *buffers;
static size_t count, capacity;

bool buffer_add(const void *start, size_t bytes, const char *name, bool writable, bool allocated) {
    if (count == capacity) {
        Buffer *grown = realloc(buffers, (2 * capacity + 16) * sizeof *buffers);
        if (!grown) return false;
        buffers = grown;
        capacity = 2 * capacity + 16;
    }
    /* On a GPU, one kernel of the caller's could still be writing all that was added since the last launch. */
    static u64 callers_kernel;
    if (!callers_kernel || stream_order.latest != callers_kernel || stream_order.finished == callers_kernel) {
        stream_order.finished = stream_order.latest;
        callers_kernel = ++stream_order.latest;
    }
    int stretch_bits = writable ? 7 : 62;
    while (bytes >> stretch_bits >> 20) stretch_bits++;
    Uses *uses = calloc((bytes >> stretch_bits) + 2, sizeof *uses);
    if (!uses) return false;
    Buffer *buffer = &buffers[count++];
    *buffer = (Buffer){start, bytes, writable, allocated, stream_order.latest, uses, stretch_bits, ""};
    (void)snprintf(buffer->name, sizeof buffer->name, "%s", name);
    return true;
}

static void remove_at(size_t index) {
    free(buffers[index].uses);
    buffers[index] = buffers[--count];
}

bool buffer_remove(const void *allocation) {
    for (size_t i = 0; i < count; i++) {
        if (buffers[i].start != allocation || !buffers[i].allocated) continue;
        remove_at(i);
        return true;
    }
    return false;
}

static void remove_all(bool allocated) {
    for (size_t i = count; i-- > 0;)
        if (buffers[i].allocated == allocated) remove_at(i);
}

void buffers_clear(void) { remove_all(false); }
void buffers_remove_allocated(void) { remove_all(true); }

static bool holds(const Buffer *buffer, const void *address, size_t bytes, bool writes) {
    size_t offset = (uintptr_t)address - (uintptr_t)buffer->start;
    return offset <= buffer->bytes && bytes <= buffer->bytes - offset && (buffer->writable || !writes);
}

Buffer *buffer_holding(const void *address, size_t bytes, bool writes) {
    static size_t last;
    if (last < count && holds(&buffers[last], address, bytes, writes)) return &buffers[last];
    for (last = 0; last < count; last++)
        if (holds(&buffers[last], address, bytes, writes)) return &buffers[last];
    return NULL;
}

static uintptr_t distance(const Buffer *buffer, const void *address) {
    uintptr_t offset = (uintptr_t)address - (uintptr_t)buffer->start;
    if ((intptr_t)offset < 0) return -offset;
    return offset < buffer->bytes ? 0 : offset - buffer->bytes + 1;
}

void describe_address(const void *address, char *text, size_t text_capacity) {
    const Buffer *nearest = NULL;
    for (size_t i = 0; i < count; i++)
        if (!nearest || distance(&buffers[i], address) < distance(nearest, address)) nearest = &buffers[i];
    if (!nearest) {
        (void)snprintf(text, text_capacity, "%p (no buffer is registered)", address);
        return;
    }
    (void)snprintf(text, text_capacity, "%p (byte %lld of %s, which has %zu%s)", address,
                   (i64)((uintptr_t)address - (uintptr_t)nearest->start), nearest->name, nearest->bytes,
                   nearest->writable ? "" : " and is read-only");
}
