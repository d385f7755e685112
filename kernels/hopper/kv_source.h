/* How a block of K or V reaches the shared memory of a kernel that walks the keys. */
#ifndef HOPPER_KV_SOURCE_H
#define HOPPER_KV_SOURCE_H

#include "hopper/tiles.h"
#if PAGED
#include "hopper/kv_pages.h"
#endif
#if WIDENS_CACHE
#include "hopper/kv_widen.h"
#endif

/* K or V, and the ring of its stages. A block fills the first `rows` of a matrix of `height` rows. */
typedef struct {
    Ring ring;
    u32 stages, stage_bytes;
    int height, rows, dim; /* in 16-bit columns */
    const TensorMap *map;
    u32 landing; /* bytes from a stage's slot to the one that hears of its arrival; 0 unless a converter comes first */
    WITH_PAGES(PagedTensor paged;)
    WITH_PAGES(Ring narrow;) /* hears of the arrival of FP8, which the loader then widens */
} KvSource;

INLINE KvSource kv_source(const Slot *slots, u32 count, const void *stages, u32 stage_bytes, int height, int dim,
                          const TensorMap *map) {
    KvSource source = {ring_make(slots, count), shared_address(stages), stage_bytes, height, height, dim, map, 0};
    return source;
}

#if PAGED
/* `dim` is the call's. */
INLINE void use_pages(KvSource *source, const PagedCache *cache, const View *view, int dim, const Slot *landing) {
    PagedTensor paged = {cache, view, source->map, source->dim * CACHE_BYTES / 2, dim * CACHE_BYTES};
    source->paged = paged;
    source->narrow = ring_make(landing, 1);
}
#endif

/* One thread loads K or V. Under a mask or with pages it is a whole warp, whose lanes make the notes and look the pages
 * up between them: one thread alone would take longer over a block than the consumers do. */
#define LOADER_IS_WARP (MASKED || PAGED)

/* Only this one of them starts copies and arrives at barriers. */
INLINE int leads_loader(void) {
    if (LOADER_IS_WARP) sync_warp();
    return !LOADER_IS_WARP || elect_one();
}

/* Starts to load the block at `key` into the ring's next stage, once that is free. */
#if PAGED
INLINE void kv_feed(KvSource *source, PagedKeys keys, BlockKey key) {
    u32 stage = source->stages + source->ring.stage * source->stage_bytes, full = ring_full(&source->ring);
    int in_boxes =
        load_boxes(&source->paged, keys, key, &source->ring, stage, WIDENS_CACHE ? ring_full(&source->narrow) : full);
    if (!in_boxes) {
        ring_wait_empty(&source->ring);
        copy_keys(&source->paged, keys, key, stage);
    }
#if WIDENS_CACHE
    if (in_boxes) {
        ring_wait_full(&source->narrow);
        ring_advance(&source->narrow);
    }
    sync_warp();
    widen_block(stage, source->dim);
#endif
    if (WIDENS_CACHE || !in_boxes) {
        fence_async_shared();
        hand_over(full);
    }
    ring_advance(&source->ring);
}
#else
INLINE void kv_feed(KvSource *source, Origin origin, BlockKey key) {
    u32 stage = source->stages + source->ring.stage * source->stage_bytes;
    u32 full = ring_full(&source->ring) + source->landing;
    ring_wait_empty(&source->ring);
    if (leads_loader()) {
        mbarrier_arrive_expect(full, MATRIX_BYTES(source->rows, source->dim));
#if MASKED
        UNROLL for (int i = 0; i < BLOCK_CELLS; i++) {
            matrix_load(stage + i * CELL * ROW_BYTES, source->height, source->dim, source->map, origin, key.keys[i],
                        full, evict_normal());
        }
#else
        matrix_load(stage, source->height, source->dim, source->map, origin, key, full, evict_normal());
#endif
    }
    ring_advance(&source->ring);
}
#endif

#if MASKED
/* Comes before K's kv_feed, whose barrier then stands for the notes too. A lane takes one cell of one consumer. */
INLINE void note_block(BlockNote notes[][CONSUMERS], const KvSource *keys, const BuiltMask *mask, const Tile *tile,
                       int gqa_shift, BlockKey block) {
    int own = (int)(thread_index() % 32 % (CONSUMERS * BLOCK_CELLS)), group = own / BLOCK_CELLS, i = own % BLOCK_CELLS;
    int key = i ? block.keys[BLOCK_CELLS - 1] : block.keys[0];
    u32 cell = cell_at(mask, &mask->by_query, tile->plane, token_at(tile, 64 * group, gqa_shift), key);
    ring_wait_empty(&keys->ring);
    notes[keys->ring.stage][group].keys[i] = key;
    notes[keys->ring.stage][group].cells[i] = cell;
}
#endif

#endif
