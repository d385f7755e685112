/* The two ways in which a loader's warp moves a block of a paged K or V.
 *
 * TMA moves boxes, each of which lies within a page, and gives zeros for one that has no key to read. But it cannot
 * leave out a part of a box, whose slots may hold NaN. So a block with such a box is copied by cp.async, as is every
 * block where the pages are too small for boxes. */
#ifndef HOPPER_KV_PAGES_H
#define HOPPER_KV_PAGES_H

#include "hopper/tiles.h"

STATIC_ASSERT(BLOCK_N % PAGED_KEYS == 0 && !SKEW, "a block is made of whole boxes");

enum { CACHE_BYTES = KV_DTYPE ? 1 : 2 }; /* of an element */

/* K or V. */
typedef struct {
    const PagedCache *cache;
    const View *view;
    const TensorMap *map;
    int dim;       /* compiled, in columns of 16 bits */
    int row_bytes; /* of the call */
} PagedTensor;

INLINE int key_of_row(BlockKey block, int row) {
#if MASKED
    return (row < CELL ? block.keys[0] : block.keys[BLOCK_CELLS - 1]) + row % CELL;
#else
    return block + row;
#endif
}

/* Once the ring's stage is free, starts to fill it in boxes of so many rows, a constant. Returns 0 and does nothing if
 * a box is not whole. A lane looks each box up before the wait, which hides that load and the shuffles.
 *
 * The map's axes are (column, head, slot, page), and NO_PAGE is out of its bounds. */
INLINE int load_boxes_of(int rows, const PagedTensor *tensor, PagedKeys of, BlockKey block, const Ring *ring, u32 stage,
                         u32 barrier) {
    const Pages *pages = &tensor->cache->pages;
    int lane = (int)(thread_index() % 32), key = key_of_row(block, rows * min_int(lane % 8, BLOCK_N / rows - 1));
    int page = page_of_key(pages, of, key), slot = rest(key, pages->size);
    int keys = min_int(key + rows, of.keys.end) - max_int(key, of.keys.begin);
    if (warp_any(keys > 0 && keys < rows)) return 0;

    /* Each eight lanes read their own. Values that ptxas knew to be uniform would crowd the uniform registers. */
    Origin boxes[BLOCK_N / PAGED_KEYS];
    UNROLL for (int i = 0; i < BLOCK_N / rows; i++) {
        Origin box = {of.head, (int)warp_read((u32)slot, (lane & 24) + i), (int)warp_read((u32)page, (lane & 24) + i),
                      0};
        boxes[i] = box;
    }
    ring_wait_empty(ring);
    sync_warp();
    if (elect_one()) {
        mbarrier_arrive_expect(barrier, MATRIX_BYTES(BLOCK_N, tensor->dim));
        UNROLL for (int i = 0; i < BLOCK_N / rows; i++) {
            matrix_load(stage + (u32)(i * rows * ROW_BYTES), BLOCK_N, tensor->dim, tensor->map, boxes[i], 0, barrier,
                        evict_normal());
        }
    }
    return 1;
}

INLINE int load_boxes(const PagedTensor *tensor, PagedKeys of, BlockKey block, const Ring *ring, u32 stage,
                      u32 barrier) {
    int rows = tensor->cache->box_rows;
    if (BLOCK_N % LARGE_BOX == 0 && rows == LARGE_BOX)
        return load_boxes_of(LARGE_BOX, tensor, of, block, ring, stage, barrier);
    return rows && load_boxes_of(PAGED_KEYS, tensor, of, block, ring, stage, barrier);
}

/* Returns once this lane's part has arrived. Pages are looked up a step ahead. */
INLINE void copy_keys(const PagedTensor *tensor, PagedKeys of, BlockKey block, u32 stage) {
    const Pages *pages = &tensor->cache->pages;
    int page = page_of_key(pages, of, key_of_lane(key_of_row(block, 0)));
    NO_UNROLL for (int row = 0; row < BLOCK_N; row += PAGED_KEYS) {
        const char *own = row_on_page(pages, tensor->view, of.head, page, key_of_lane(key_of_row(block, row)));
        page = page_of_key(pages, of, key_of_lane(key_of_row(block, row + PAGED_KEYS)));
        copy_paged_rows(stage + (u32)row * ROW_BYTES, BLOCK_N, PANELS(tensor->dim), own, tensor->row_bytes);
    }
    copy_commit();
    COPY_WAIT(0);
}

#endif
