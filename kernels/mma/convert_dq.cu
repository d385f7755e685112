/* Runs after dqdkdv: scales the sums of dQ and rounds them. If that had splits, a second launch does dK and dV. */
#include "mma/matrix.h"
#include "mma/spec.h"
#include "mma/sums.h"

STATIC_ASSERT(DIM_QK % 32 == 0 && DIM_QK <= 256, "unsupported head dim");
STATIC_ASSERT(QUERIES == 32 || QUERIES == 64, "a step has 32 or 64 queries");

/* A piece is the same chunk of two rows. */
enum { CHUNKS = DIM_QK / 8, PIECES = QUERIES / 2 * CHUNKS };

/* Adds up `terms` tiles of sums, which lie `apart` floats apart and have `rows` rows. */
INLINE void convert(GlobalRows out, const float *sums, int rows, u32 terms, u32 apart, float factor) {
    for (u32 piece = thread_index(); piece < PIECES; piece += CONVERT_THREADS) {
        int chunk = (int)(piece % CHUNKS), upper = (int)(piece / CHUNKS % 8), strip = (int)(piece / CHUNKS / 8);
        if (8 * chunk >= out.columns) continue;
        float values[16];
        floats_clear(values, 16);
        if (rows < 16 * strip + 16)
            last_rows_gather(values, sums + (u32)(16 * strip * DIM_QK), rows - 16 * strip, 8 * chunk, upper);
        for (u32 i = 0; i < terms && rows >= 16 * strip + 16; i++)
            patch_gather(values, sums + (u64)i * apart + (u32)((strip * CHUNKS + chunk) * PATCH_FLOATS), (u32)upper);
        UNROLL for (int r = 0; r < 2; r++) {
            int row = 16 * strip + upper + 8 * r;
            u32 four[4];
            UNROLL for (int i = 0; i < 4; i++) {
                four[i] = pack_pair(values[8 * r + 2 * i] * factor, values[8 * r + 2 * i + 1] * factor);
            }
            if (row < out.rows) chunk_store(global_chunk(out, row, chunk), out.dim, four);
        }
    }
}

/* Backwards, since what was added last is still in L2. */
INLINE void convert_queries(const DqdkdvParams *p) {
    const Call *call = &p->call;
    NO_UNROLL for (int ticket = (int)(work_tickets(&p->list) - 1 - cta_index()); ticket >= 0;
                   ticket -= (int)cta_count()) {
        Work work = work_of_ticket(call, &p->list, (u32)ticket);
        int row = work.rank * QUERIES, rows = min_int(work.q.length - row, QUERIES);
        convert(global_rows(&call->dq, work.sequence, work.q, row, work.head, call->dim_qk),
                p->sums + entry_of_tile(call, &work, row, rows, work.head) * DIM_QK, rows, 1, 0, call->scale);
    }
}

INLINE void convert_keys(const DqdkdvParams *p) {
    const Call *call = &p->call;
    u32 tiles = (u32)p->list.tile_size / QUERIES, ticket = cta_index() / (2 * tiles), tile = cta_index() % (2 * tiles);
    if (ticket >= work_tickets(&p->list)) return;
    Work work = work_of_ticket(call, &p->list, ticket);
    int is_dv = tile >= tiles;
    int key = tile_of_work(&work, !p->last_keys_first) * p->list.tile_size + (int)(tile % tiles) * QUERIES;
    GlobalRows out = global_rows(is_dv ? &call->dv : &call->dk, work.sequence, work.kv, key, work.head,
                                 is_dv ? call->dim_v : call->dim_qk);
    convert(out, p->records + ((u64)ticket * p->splits * 2 * tiles + tile) * SUM_FLOATS, QUERIES, p->splits,
            2 * tiles * SUM_FLOATS, is_dv ? call->dropout.keep_scale : call->scale);
}

KERNEL(regard_mma_convert_dq, CONVERT_THREADS, 8, DqdkdvParams) {
    wait_for_previous_kernel();
    if (params.records)
        convert_keys(&params);
    else
        convert_queries(&params);
}
