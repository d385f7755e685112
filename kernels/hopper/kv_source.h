/* How a 16-bit block of K or V reaches the shared memory of a kernel that walks the keys. */
#ifndef HOPPER_KV_SOURCE_H
#define HOPPER_KV_SOURCE_H

#include "hopper/matrix.h"
#include "io/ring.h"

/* K or V, and the ring of its stages. A block fills the first `rows` of a matrix of `height` rows. */
typedef struct {
    Ring ring;
    u32 stages;
    int height, rows, dim;
    const TensorMap *map;
} KvSource;

/* Starts to load the block at `key` into the ring's next stage, once that is free. */
INLINE void kv_feed(KvSource *source, Origin origin, int key) {
    ring_wait_empty(&source->ring);
    mbarrier_arrive_expect(ring_full(&source->ring), MATRIX_BYTES(source->rows, source->dim));
    matrix_load(source->stages + source->ring.stage * MATRIX_BYTES(source->height, source->dim), source->height,
                source->dim, source->map, origin, key, ring_full(&source->ring), evict_normal());
    ring_advance(&source->ring);
}

#endif
