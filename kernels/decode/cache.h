/* Copies blocks of a paged or dense cache to shared memory, and multiplies by them.
 *
 * There a block is a matrix of mma/matrix.h, in which a key's K and V make one row. */
#ifndef DECODE_CACHE_H
#define DECODE_CACHE_H

#include "decode/shape.h"
#include "mma/matrix.h"

enum {
    CHUNKS = ROW_BYTES / 16,        /* of K, and of V */
    CHUNK_COLUMNS = DIM / CHUNKS,   /* 8, or 16 of FP8 */
    WARP_KEYS = KEYS / WORKER_WARPS /* that one warp copies */
};

INLINE Matrix block_at(u32 address) { return matrix_at(address, KEYS, ROW_BYTES); }

/* ---- Copies ---- */

/* The keys of one split. */
typedef struct {
    const char *k, *v; /* this lane's first chunk in page 0 */
    const int *table;
    int sequence, first_key, end;
    int *mark; /* the worker's word of shared memory, which becomes `sequence` at a bad page */
} Source;

enum { ROW_LANES = CHUNKS < 8 ? CHUNKS : 8 }; /* that copy one key together */

INLINE Source source_of(const DecodeParams *p, int sequence, int head, int first_key, int end, int *mark, int lane) {
    const int *table = p->pages.table ? p->pages.table + sequence * p->pages.table_stride : 0;
    i64 chunk = (i64)(lane % ROW_LANES) * 16;
    const char *k = view_row(&p->call.k, 0, 0, head) + chunk, *v = view_row(&p->call.v, 0, 0, head) + chunk;
    Source source = {k, v, table, sequence, first_key, end, mark};
    return source;
}

/* For copy_block. The table is read only for keys of the split. */
INLINE int look_up_page(const Pages *pages, const Source *source, int warp_key, int lane) {
    int key = warp_key + lane % WARP_KEYS;
    return source->table && key < source->end ? source->table[quotient(key, pages->size)] : source->sequence;
}

/* Starts to copy this warp's part of a block, from `warp_key` on, to the rows from `warp_row` on. Keys past the split's
 * end and columns past a head dim become zeros, and are not read. */
INLINE void copy_block(const DecodeParams *p, const Source *source, u32 block, int warp_row, int warp_key, int page,
                       u64 policy, int lane) {
    int own_key = warp_key + lane % WARP_KEYS, chunk = lane % ROW_LANES, column = chunk * CHUNK_COLUMNS;
    u32 last_page = (u32)p->pages.count - 1, own_page = (u32)page < last_page ? (u32)page : last_page;
    if ((u32)page > last_page && own_key < source->end) *source->mark = source->sequence;
    u32 own_slot = (u32)(source->first_key + rest(own_key, p->pages.size));
    UNROLL for (int first = 0; first < WARP_KEYS; first += 32 / ROW_LANES) {
        int row = first + lane / ROW_LANES, valid = warp_key + row < source->end;
        u64 row_page = warp_read(own_page, row), slot = warp_read(own_slot, row);
        const char *k = source->k + row_page * (u64)p->call.k.batch + slot * (u64)p->call.k.token;
        const char *v = source->v + row_page * (u64)p->call.v.batch + slot * (u64)p->call.v.token;

        /* The block's address is swizzled with the rest, so that no uniform register holds it: see ptx/memory.h. */
        Matrix to = block_at(0);
        u32 offset = block + chunk_offset(to, (u32)(warp_row + row), (u32)chunk);
        UNROLL for (int i = 0; i < CHUNKS; i += ROW_LANES) {
            copy_async_with_policy(chunk_address(to, offset, 0, (u32)i), k + 16L * i,
                                   valid && column < p->call.dim_qk - i * CHUNK_COLUMNS, policy);
        }
        UNROLL for (int i = 0; i < CHUNKS; i += ROW_LANES) {
            copy_async_with_policy(chunk_address(to, offset, 0, (u32)(CHUNKS + i)), v + 16L * i,
                                   valid && column < p->call.dim_v - i * CHUNK_COLUMNS, policy);
        }
    }
}

/* ---- Products ---- */

/* A thread's j-th pair in a row of q or o starts at column_of_lane + column_of_pair. ldmatrix hands a thread four
 * neighbours of FP8, so over such a cache the columns of each 16 are taken in that order. */
INLINE int column_of_lane(int lane) { return lane % 4 * (CHUNK_COLUMNS / 4); }
INLINE int column_of_pair(int j) { return KV_DTYPE ? j / 2 * 16 + j % 2 * 2 : j * 8; }

/* Where the accumulator holds element i of that pair, for row r. */
INLINE int index_in_o(int j, int r, int i) { return KV_DTYPE ? j / 2 * 8 + 4 * i + 2 * r + j % 2 : 4 * j + 2 * r + i; }

/* s[16 x KEYS] = q K^T. q is an A operand for each 16 columns. */
INLINE void multiply_by_keys(float *s, const u32 *q, u32 block) {
    floats_clear(s, KEYS / 2);
    UNROLL for (int k = 0; k < CHUNKS / 2; k++) {
        multiply_across(s, KEYS, &q[k * CHUNK_COLUMNS / 2], 1, block_at(block), 0, k, KV_DTYPE != 0);
    }
}

/* o[16 x DIM] += p V. A chunk of FP8 makes two products: its even columns, and its odd ones. */
INLINE void multiply_by_values(float *o, const u32 *p, u32 block) {
    UNROLL for (int key = 0; key < KEYS; key += 16) {
        if (!KV_DTYPE) multiply_down(o, DIM, &p[key / 4], 1, block_at(block), key, CHUNKS / 2);
        UNROLL for (int chunk = 0; KV_DTYPE && chunk < CHUNKS; chunk += 2) {
            u32 v[4], early[2], late[2];
            load_matrices_transposed(v, fragment_address(block_at(block), key, (CHUNKS + chunk) / 2));
            UNROLL for (int i = 0; i < 2; i++) {
                widen(early, permute_bytes(v[2 * i], 0, 0x3120));
                widen(late, permute_bytes(v[2 * i + 1], 0, 0x3120));
                u32 b[4] = {early[0], late[0], early[1], late[1]};
                multiply_fragment(o, DIM, chunk + i, &p[key / 4], 1, b, 0);
            }
        }
    }
}

#endif
