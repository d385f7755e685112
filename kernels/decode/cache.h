/* Copies blocks of a paged or dense cache to shared memory, and multiplies by them.
 *
 * There a key's K and V make one row of 16-byte chunks. The rows are cut into swizzled panels of eight chunks. */
#ifndef DECODE_CACHE_H
#define DECODE_CACHE_H

#include "decode/shape.h"
#include "decode/widen.h"

enum {
    CHUNKS = ROW_BYTES / 16,        /* of K, and of V */
    CHUNK_COLUMNS = DIM / CHUNKS,   /* 8, or 16 of FP8 */
    WARP_KEYS = KEYS / WORKER_WARPS /* that one warp copies */
};

/* Of one of the first eight chunks. */
INLINE u32 chunk_offset(int row, int chunk) { return (u32)(row * 128 + (chunk ^ row % 8) * 16); }

/* Moves an address on by constants: a multiple of 8 rows, and chunks that share no bit with its own chunk. With
 * mma/matrix.h's way, the block's address gets a uniform register, and ptxas spoils the copies: see ptx/memory.h. */
INLINE u32 moved(u32 address, int rows, int chunks) {
    return (address ^ (u32)(chunks % 8 * 16)) + (u32)((chunks / 8 * KEYS + rows) * 128);
}

/* ---- Copies ---- */

/* The keys of one split. */
typedef struct {
    const char *k, *v; /* this lane's first chunk in page 0 */
    const int *table;
    int sequence, first_key, end;
    int *mark; /* the worker's word of shared memory, which becomes `sequence` at a bad page */
#if INVARIANT
    int begin; /* a block may start before it */
#endif
} Source;

#if INVARIANT
#define HAS_KEY(source, key) ((key) >= (source)->begin && (key) < (source)->end)
#else
#define HAS_KEY(source, key) ((key) < (source)->end)
#endif

enum { ROW_LANES = CHUNKS < 8 ? CHUNKS : 8 }; /* that copy one key together */

INLINE Source source_of(const DecodeParams *p, int sequence, int head, int first_key, int end, int *mark, int lane) {
    const int *table = p->pages.table ? p->pages.table + sequence * p->pages.table_stride : 0;
    i64 chunk = (i64)(lane % ROW_LANES) * 16;
    Source source = {view_row(&p->call.k, 0, 0, head) + chunk,
                     view_row(&p->call.v, 0, 0, head) + chunk,
                     table,
                     sequence,
                     first_key,
                     end,
                     mark};
    return source;
}

/* For copy_block. The table is read only for keys of the split. */
INLINE int look_up_page(const Pages *pages, const Source *source, int warp_key, int lane) {
    int key = warp_key + lane % WARP_KEYS;
    return source->table && HAS_KEY(source, key) ? source->table[quotient(key, pages->size)] : source->sequence;
}

/* Starts to copy this warp's part of a block, from `warp_key` on, to the rows from `warp_row` on. Keys outside the
 * split and columns past a head dim become zeros, and are not read. */
INLINE void copy_block(const DecodeParams *p, const Source *source, u32 block, int warp_row, int warp_key, int page,
                       u64 policy, int lane) {
    int own_key = warp_key + lane % WARP_KEYS, chunk = lane % ROW_LANES, column = chunk * CHUNK_COLUMNS;
    u32 last_page = (u32)p->pages.count - 1, own_page = (u32)page < last_page ? (u32)page : last_page;
    if ((u32)page > last_page && HAS_KEY(source, own_key)) *source->mark = source->sequence;
    u32 own_slot = (u32)(source->first_key + rest(own_key, p->pages.size));
    UNROLL for (int first = 0; first < WARP_KEYS; first += 32 / ROW_LANES) {
        int row = first + lane / ROW_LANES, valid = HAS_KEY(source, warp_key + row);
        u64 row_page = warp_read(own_page, row), slot = warp_read(own_slot, row);
        const char *k = source->k + row_page * (u64)p->call.k.batch + slot * (u64)p->call.k.token;
        const char *v = source->v + row_page * (u64)p->call.v.batch + slot * (u64)p->call.v.token;
        u32 to = block + chunk_offset(warp_row + row, chunk);
        UNROLL for (int i = 0; i < CHUNKS; i += ROW_LANES) {
            copy_async_with_policy(moved(to, 0, i), k + 16L * i, valid && column < p->call.dim_qk - i * CHUNK_COLUMNS,
                                   policy);
        }
        UNROLL for (int i = 0; i < CHUNKS; i += ROW_LANES) {
            copy_async_with_policy(moved(to, 0, CHUNKS + i), v + 16L * i,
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
INLINE void multiply_by_keys(float *s, const u32 *q, u32 block, int lane) {
    u32 own = block + chunk_offset(lane % 8 + lane / 16 * 8, lane / 8 % 2);
    UNROLL for (int i = 0; i < KEYS / 2; i++) s[i] = 0;
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
        UNROLL for (int key = 0; key < KEYS; key += 16) {
            u32 k[4], wide[2];
            load_matrices(k, moved(own, key, chunk));
            UNROLL for (int i = 0; i < 4; i += KV_DTYPE ? 1 : 2) {
                if (KV_DTYPE) widen(wide, k[i]);
                mma(&s[key / 2 + i / 2 * 4], &q[(chunk + i % 2) * CHUNK_COLUMNS / 4], KV_DTYPE ? wide : &k[i]);
            }
        }
    }
}

/* o[16 x DIM] += p V. A chunk of FP8 makes two products: its even columns, and its odd ones. */
INLINE void multiply_by_values(float *o, const u32 *p, u32 block, int lane) {
    u32 own = block + chunk_offset(lane % 16, lane / 16);
    UNROLL for (int key = 0; key < KEYS; key += 16) {
        UNROLL for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
            u32 v[4];
            load_matrices_transposed(v, moved(own, key, CHUNKS + chunk));
            UNROLL for (int i = 0; i < 4; i += 2) {
                float *sums = &o[(chunk + i / 2) * CHUNK_COLUMNS / 2];
                if (!KV_DTYPE) {
                    mma(sums, &p[key / 4], &v[i]);
                    continue;
                }
                u32 early[2], late[2];
                widen(early, permute_bytes(v[i], 0, 0x3120));
                widen(late, permute_bytes(v[i + 1], 0, 0x3120));
                UNROLL for (int odd = 0; odd < 2; odd++) {
                    u32 b[2] = {early[odd], late[odd]};
                    mma(&sums[4 * odd], &p[key / 4], b);
                }
            }
        }
    }
}

#endif
