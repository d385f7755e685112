/* Copies a step's keys from a paged or dense cache, by cp.async or TMA. Two warps do that, each for half of the keys.
 *
 * Shared memory holds them in 16 bits, as swizzled panels of 64 columns. Sixteen columns of FP8 land in the place of
 * the first eight, and the thread that has copied them widens them there. */
#ifndef WIDE_PAGES_H
#define WIDE_PAGES_H

#include "wide/splits.h"

enum {
    WARP_KEYS = STEP / 2,
    KEYS_AT_ONCE = WARP_KEYS < 16 ? WARP_KEYS : 16, /* whose addresses a warp passes round together */
    COPY_COLUMNS = KV_DTYPE ? 16 : 8, /* of one copy. Eight lanes share a key, so a warp takes four at a time. */
};

/* Each lane looks after one of its warp's keys. */
typedef struct {
    u32 page, slot;
    int keys;        /* of the warp's, that lie in the split */
    int next_page;   /* asked for a step ahead */
    int kept_blocks; /* see kept_blocks_of */
} Source;

INLINE int first_copied_row(void) { return (int)(thread_index_anew() / 32 % 2) * WARP_KEYS; }
INLINE int own_key(Step step) { return step.token + first_copied_row() + (int)(thread_index_anew() % WARP_KEYS); }

/* The table is read only for keys of the split. */
INLINE void ask_for_page(Source *source, const Params *p, const Item *item, Step step) {
    const Pages *pages = &p->pages;
    int key = own_key(step), sequence = item->sequence.index;
    int is_listed = pages->table && step.token >= 0 && key < item->keys.end;
    source->next_page =
        is_listed ? pages->table[sequence * pages->table_stride + quotient(key, pages->size)] : sequence;
}

/* To the step whose page was asked for last. A bad page is marked, and the last good one is read in its place. */
INLINE void go_to_step(Source *source, const Params *p, const Item *item, Step step, Step next, int *mark) {
    u32 page = (u32)source->next_page, last_page = (u32)p->pages.count - 1;
    if (page > last_page && own_key(step) < item->keys.end) *mark = item->sequence.index;
    sync_warp();
    source->page = page < last_page ? page : last_page;
    source->slot = (u32)(item->sequence.first_key + rest(own_key(step), p->pages.size));
    source->keys = item->keys.end - step.token - first_copied_row();
    source->kept_blocks--;
    ask_for_page(source, p, item, next);
}

/* Of the chunk that starts at this column. The swizzle comes last, so that no part of the address gets a uniform
 * register, with which ptxas spoils a copy that has a hint: see ptx/memory.h. */
INLINE u32 chunk_address_in(u32 matrix, int row, int column) {
    return (matrix + (u32)(column / 64 * PANEL_BYTES + row * 128)) ^ (u32)((column / 8 ^ row) & 7) * 16;
}

/* Where this lane's key lies in K or V. */
INLINE u64 own_row_of(const Source *source, const Params *p, const Item *item, int which) {
    const View *view = view_of_side(&p->call, 1, which);
    return (u64)view_row(view, 0, 0, kv_head_of_item(p, item)) + source->page * (u64)view->batch +
           source->slot * (u64)view->token;
}

/* Starts to copy some pieces of K or V: piece i to to[i], if bit i of the constant `wanted` is set. `own` is from
 * own_row_of. Keys past the split's end and columns past the head dim become zeros, and are not read. */
INLINE void copy_pieces(const u32 *to, u32 wanted, u64 own, const Source *source, const Params *p, int which) {
    int lane = (int)(thread_index_anew() % 32), column = lane % 8 * COPY_COLUMNS, width = width_of(which);
    int first = first_copied_row();
    u64 policy = copy_policy(source->kept_blocks < 0);
    NO_UNROLL for (int upper = 0; upper < WARP_KEYS; upper += KEYS_AT_ONCE) {
        UNROLL for (int down = upper; down < upper + KEYS_AT_ONCE; down += 4) {
            int row = down + lane / 8;
            const char *from = (const char *)warp_read_wide(own, row) + lane % 8 * 16L;
            int room = row < source->keys ? dim_of(&p->call, which) - column : 0;
            UNROLL for (int i = 0; i < width; i += 8 * COPY_COLUMNS) {
                if (!(wanted >> i / PIECE & 1) || (i + 8 * COPY_COLUMNS > width && i + column >= width)) continue;
                u32 place = chunk_address_in(to[i / PIECE], first + row, column) + (u32)(i % PIECE / 64) * PANEL_BYTES;
                if (WGMMA)
                    copy_async_with_policy(place, from + i * 16L / COPY_COLUMNS, i < room, policy);
                else
                    copy_async(place, from + i * 16L / COPY_COLUMNS, i < room);
            }
        }
    }
}

#if WGMMA
/* TMA spares the loaders most of their instructions. But a box must lie within a page, and cannot leave out slots. */
INLINE int has_boxes(const Source *source, const Params *p) {
    u32 first_slot = warp_read(source->slot, 0);
    return warp_uniform(p->box_rows && source->keys >= WARP_KEYS && !(first_slot & (u32)(p->box_rows - 1)));
}

/* As copy_pieces. The bytes of piece i count at barriers[i]. */
INLINE void load_boxes(const u32 *to, const u32 *barriers, u32 wanted, const Source *source, const Params *p,
                       const Item *item, int which) {
    int head = warp_uniform(kv_head_of_item(p, item)), first = warp_uniform(first_copied_row());
    u64 policy = warp_uniform(source->kept_blocks) < 0 ? evict_first() : evict_normal();
    NO_UNROLL for (int row = 0; row < WARP_KEYS; row += p->box_rows) {
        int slot = (int)warp_read(source->slot, row), page = (int)warp_read(source->page, row);
        if (elect_one()) {
            UNROLL for (int i = 0; i < width_of(which); i += 64) {
                if (!(wanted >> i / PIECE & 1)) continue;
                int at[5] = {i, head, slot, page, 0};
                mbarrier_expect(barriers[i / PIECE], (u32)p->box_rows * 128);
                tma_load(to[i / PIECE] + (u32)(i % PIECE / 64 * PANEL_BYTES + (first + row) * 128), &p->boxes[which],
                         at, barriers[i / PIECE], policy);
            }
        }
        sync_warp();
    }
}
#endif

/* Once this thread's copies into the matrix have landed. */
INLINE void widen_columns(u32 matrix, int columns) {
    int lane = (int)(thread_index_anew() % 32), column = lane % 8 * COPY_COLUMNS;
    UNROLL for (int row = 0; KV_DTYPE && row < WARP_KEYS; row += 4) {
        UNROLL for (int i = 0; i < columns; i += 8 * COPY_COLUMNS) {
            if (i + 8 * COPY_COLUMNS > columns && i + column >= columns) continue;
            u32 place =
                    chunk_address_in(matrix + (u32)(i / 64 * PANEL_BYTES), first_copied_row() + row + lane / 8, column),
                pairs[8];
            float narrow[4], wide[8];
            shared_load_floats(narrow, place);
            UNROLL for (int j = 0; j < 4; j++) widen(&pairs[2 * j], bits_of_float(narrow[j]));
            UNROLL for (int j = 0; j < 8; j++) wide[j] = float_of_bits(pairs[j]);
            shared_store_floats(place, wide);
            shared_store_floats(place ^ 16, &wide[4]);
        }
    }
}

#endif
