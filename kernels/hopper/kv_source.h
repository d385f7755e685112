/* How a 16-bit block of K or V reaches the shared memory of a kernel that walks the keys. */
#ifndef HOPPER_KV_SOURCE_H
#define HOPPER_KV_SOURCE_H

#include "hopper/tiles.h"

/* K or V, and the ring of its stages. A block fills the first `rows` of a matrix of `height` rows. */
typedef struct {
    Ring ring;
    u32 stages;
    int height, rows, dim;
    const TensorMap *map;
} KvSource;

/* Starts to load the block at `key` into the ring's next stage, once that is free. */
INLINE void kv_feed(KvSource *source, Origin origin, BlockKey key) {
    ring_wait_empty(&source->ring);
    mbarrier_arrive_expect(ring_full(&source->ring), MATRIX_BYTES(source->rows, source->dim));
#if MASKED
    UNROLL for (int i = 0; i < BLOCK_CELLS; i++) {
        u32 stage = source->stages + source->ring.stage * MATRIX_BYTES(source->height, source->dim);
        matrix_load(stage + i * CELL * ROW_BYTES, source->height, source->dim, source->map, origin, key_of_cell(key, i),
                    ring_full(&source->ring), evict_normal());
    }
#else
    matrix_load(source->stages + source->ring.stage * MATRIX_BYTES(source->height, source->dim), source->height,
                source->dim, source->map, origin, key, ring_full(&source->ring), evict_normal());
#endif
    ring_advance(&source->ring);
}

#if MASKED
/* Comes before K's kv_feed, whose barrier then stands for the notes too. */
INLINE void note_block(BlockNote notes[][CONSUMERS], const KvSource *keys, const BuiltMask *mask, const Tile *tile,
                       int gqa_shift, BlockKey key) {
    BlockNote made[CONSUMERS];
    UNROLL for (int i = 0; i < CONSUMERS; i++) {
        made[i] = note_of_block(mask, tile->plane, token_at(tile, 64 * i, gqa_shift), key);
    }
    ring_wait_empty(&keys->ring);
    UNROLL for (int i = 0; i < CONSUMERS; i++) notes[keys->ring.stage][i] = made[i];
}
#endif

#endif
