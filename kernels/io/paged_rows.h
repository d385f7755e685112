/* Copies keys of a paged K or V to shared memory by cp.async, PAGED_KEYS for a warp at a time. Any page size will do.
 *
 * They go into a matrix of swizzled panels with rows of 128 bytes, as both engines keep one. */
#ifndef IO_PAGED_ROWS_H
#define IO_PAGED_ROWS_H

#include "io/call.h"
#include "io/pages.h"
#include "work/walk.h"
#include "work/warp_sums.h"

#define NO_PAGE (-1)

/* The keys of one KV head of one sequence. work/schedule.cu has checked the pages of `keys`. The slots and the table's
 * entries of all others may hold anything, and are not read. */
typedef struct ALIGNED(16) {
    int sequence, head;
    Range keys;
} PagedKeys;

INLINE int page_of_key(const Pages *pages, PagedKeys of, int key) {
    return in_range(of.keys, key) ? pages->table[of.sequence * pages->table_stride + quotient(key, pages->size)]
                                  : NO_PAGE;
}

/* The key that this lane looks up, of those from `key` on. */
INLINE int key_of_lane(int key) { return key + (int)(thread_index_anew() % PAGED_KEYS); }

/* Where that key lies, if it is on `page`; NULL for NO_PAGE. */
INLINE const char *row_on_page(const Pages *pages, const View *view, int head, int page, int key) {
    return page == NO_PAGE ? 0 : view_row(view, page, rest(key, pages->size), head);
}

/* Starts to fill the rows at `to`, of a matrix with `panels` of `height` rows. Each lane gives the row of its own key.
 * One that is NULL becomes zeros, and so does what lies beyond a row's `bytes`. */
INLINE void copy_paged_rows(u32 to, int height, int panels, const char *own, int bytes) {
    u32 lane = thread_index_anew() % 32, chunk = lane % 8;
    to += lane / 8 * 128 + (chunk ^ lane / 8) * 16;
    UNROLL for (u32 down = 0; down < PAGED_KEYS; down += 4) {
        u64 row = warp_read_wide((u64)own, (int)(down + lane / 8)), from = row + 16ull * chunk;
        UNROLL for (int i = 0; i < panels; i++) {
            copy_async((to ^ down % 8 * 16) + (down + (u32)(i * height)) * 128, (const char *)from + 128L * i,
                       row && 16 * (int)chunk < bytes - 128 * i);
        }
    }
}

#endif
