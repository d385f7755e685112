/* The FP8 forward on mma.sync, from sm_89 on.
 *
 * A CTA takes one query tile of one head, and walks its keys BLOCK_N at a time, while the next K
 * and V load. Each warp owns 16 of the rows, and sits out the blocks of keys that those do not see. To matrix.h, two
 * FP8 columns are one of 16 bits.
 *
 * The FP8 tensor cores may keep as few as 13 bits, so they add up only one block's P V. The blocks are added in fp32.
 */
#include "io/fp8_output.h"
#include "mma/matrix.h"
#include "mma/spec.h"
#include "score/softmax_fp8.h"
#include "sum/rows_carry.h"

STATIC_ASSERT(DIM_QK % 64 == 0 && DIM_QK <= 256 && DIM_V % 64 == 0 && DIM_V <= 256, "unsupported head dim");
STATIC_ASSERT(BLOCK_N % 32 == 0 && BLOCK_N <= 128, "a product takes 32 keys, and a row's mask must fit in one word");
STATIC_ASSERT(MMA_FP8_SHARED(DIM_QK, DIM_V, BLOCK_N) <= MMA_SHARED_LIMIT, "too much shared memory");

enum { Q_BYTES = MMA_FP8_ROWS * DIM_QK, K_BYTES = BLOCK_N * DIM_QK, STAGE_BYTES = BLOCK_N * (DIM_QK + DIM_V) };

/* From sm_90 to sm_11x mma_fp8 is no instruction: ptxas widens its operands, in more registers, and adds in fp32. */
#define HAS_FP8_MMA (TARGET < 90 || TARGET >= 120)

enum { CTAS = HAS_FP8_MMA && DIM_QK == 64 ? 2 : 1 }; /* of an SM */

/* Lives in registers: every function is inlined, and every index is a constant. */
typedef struct {
    float o[DIM_V / 2];
    Rows rows;
    float least; /* that a thread's sums should be by now */
    Fp8Scales scales;
    Band band;
    ScoreHead head;
    int first, row; /* the warp's first row, in the tile and in the sequence */
} Warp;

INLINE Matrix queries(void) { return matrix_at(shared_address(shared_memory()), MMA_FP8_ROWS, DIM_QK / 2); }

INLINE Matrix keys(u32 stage) {
    return matrix_at(queries().address + Q_BYTES + stage * STAGE_BYTES, BLOCK_N, DIM_QK / 2);
}

INLINE Matrix values(u32 stage) { return matrix_at(keys(stage).address + K_BYTES, BLOCK_N, DIM_V / 2); }

/* ---- One block of keys ---- */

/* `widens` is a constant. */
INLINE void multiply_keys(float *s, const Warp *w, Matrix k, int widens) {
    floats_clear(s, BLOCK_N / 2);
    UNROLL for (int step = 0; step < DIM_QK / 32; step++) {
        u32 q[4], wide_q[8];
        fragment_load(q, queries(), w->first, step);
        widen_fragment(wide_q, q);
        UNROLL for (int i = 0; i < BLOCK_N / 16; i++) {
            u32 loaded[4], wide[8];
            fragment_load(loaded, k, 16 * i, step);
            widen_fragment(wide, loaded);

            /* As B operands, a fragment's even registers are its first eight keys, and the odd ones the others. */
            UNROLL for (int half = 0; half < 2; half++) {
                u32 b[2] = {loaded[half], loaded[half + 2]};
                u32 wide_b[4] = {wide[half], wide[half + 2], wide[half + 4], wide[half + 6]};
                float *sums = &s[8 * i + 4 * half];
                if (widens) {
                    mma(sums, wide_q, wide_b);
                    mma(sums, wide_q + 4, wide_b + 2);
                } else {
                    mma_fp8(sums, q, b);
                }
            }
        }
    }
}

INLINE void multiply_values(float *o, const u32 *p, Matrix v) {
    UNROLL for (int i = 0; i < DIM_V / 16; i++) {
        float sums[8];
        floats_clear(sums, 8);
        UNROLL for (int step = 0; step < BLOCK_N / 32; step++) {
            u32 loaded[4], b[4];
            load_matrices_transposed(loaded, chunk_address(v, chunk_offset(v, own_lane(), 0), 32 * step, i));
            transpose_values(b, loaded);
            mma_fp8(sums, &p[4 * step], b);
            mma_fp8(sums + 4, &p[4 * step], b + 2);
        }
        UNROLL for (int j = 0; j < 8; j++) o[8 * i + j] += sums[j];
    }
}

/* The hot loop. */
INLINE void attend(Warp *w, const Call *call, int key, u32 stage) {
    float s[BLOCK_N / 2], sums[2] = {0, 0};
    u32 p[BLOCK_N / 8];

    /* S = Q K^T, and from it masked logits */
    if (call->lse.data || !HAS_FP8_MMA)
        multiply_keys(s, w, keys(stage), 1);
    else
        multiply_keys(s, w, keys(stage), 0);
    make_logits(s, s, call, &w->head, place_of(QUAD_ROWS, w->row, key, BLOCK_N, (int)own_lane()));
    float sign = MAKES_LOGITS ? 1 : w->scales.factor;
    if (sign != 1 || !band_covers(w->band, w->row, 16, key, BLOCK_N)) {
        UNROLL for (int i = 0; i < BLOCK_N / 2; i++) s[i] *= sign;
        mask_scores(s, w->band, place_of(QUAD_ROWS, w->row, key, BLOCK_N, (int)own_lane()), MINUS_INFINITY);
    }

    /* Move the reference to the maximum, or down behind a heavy key, and rescale o */
    float lowest[2] = {w->rows.top[0], w->rows.top[1]};
    if (warp_any(w->rows.sum[0] < w->least || w->rows.sum[1] < w->least))
        find_lowest(lowest, &w->rows, w->rows.sum, w->least);
    w->least += least_block_sum(BLOCK_N);
    rows_move(&w->rows, lowest, w->o, DIM_V, s, BLOCK_N, w->scales.scale);

    /* P, and o += P V */
    exponentiate_block(p, sums, &w->rows, s, BLOCK_N, w->scales.scale);
    UNROLL for (int r = 0; r < 2; r++) w->rows.sum[r] += sums[r];
    multiply_values(w->o, p, values(stage));
}

/* ---- The tile ---- */

INLINE void load_block(u32 stage, GlobalRows *k, GlobalRows *v) {
    matrix_load(keys(stage), *k, MMA_FP8_THREADS);
    matrix_load(values(stage), *v, MMA_FP8_THREADS);
    copy_commit();
    *k = rows_from(*k, BLOCK_N, 0);
    *v = rows_from(*v, BLOCK_N, 0);
}

INLINE void begin_run(Warp *w) {
    floats_clear(w->o, DIM_V / 2);
    UNROLL for (int r = 0; r < 2; r++) {
        w->rows.top[r] = LOWEST_FLOAT;
        w->rows.sum[r] = 0;
    }
    w->least = 0;
}

INLINE void run_tile(Warp *w, const Call *call, const Work *work, int kv_head, Range seen) {
    GlobalRows q = global_rows(&call->q, work->sequence, work->q, w->row - w->first, work->head, call->dim_qk / 2);
    GlobalRows k = global_rows(&call->k, work->sequence, work->kv, seen.begin, kv_head, call->dim_qk / 2);
    GlobalRows v = global_rows(&call->v, work->sequence, work->kv, seen.begin, kv_head, call->dim_v / 2);
    matrix_load(queries(), q, MMA_FP8_THREADS);
    load_block(0, &k, &v);

    Range own = band_keys(w->band, w->row, w->row + 16);
    Carried carry[ROWS_CARRY_PIECES(DIM_V / 2, CARRY_IN_PLACE)];
    u32 stage = 0;
    for (int key = seen.begin;;) {
        int stop = min_int(key + RUN_KEYS(BLOCK_N), seen.end);
        NO_UNROLL for (; key < stop; key += BLOCK_N, stage ^= 1) {
            COPY_WAIT(0);
            sync_cta();
            if (key + BLOCK_N < seen.end) load_block(stage ^ 1, &k, &v);
            if (w->row < w->band.rows && key < own.end && key + BLOCK_N > own.begin) attend(w, call, key, stage);
        }
        int is_first = stop - seen.begin <= RUN_KEYS(BLOCK_N), is_last = stop == seen.end;
        if (USUALLY(is_first && is_last)) return;
        rows_carry_add(carry, CARRY_IN_PLACE, w->rows.top, w->rows.sum, 2, w->o, DIM_V / 2, is_first, is_last);
        if (is_last) return;
        begin_run(w);
    }
}

INLINE void store_output(Warp *w, const MmaForwardParams *p, const Work *work) {
    const Call *call = &p->call;
    float lse[2], factor[2];
    char *rows[2];
    rows_finish(lse, factor, &w->rows, call->sinks ? call->sinks[work->head] : MINUS_INFINITY);
    UNROLL for (int r = 0; r < 2; r++) {
        int row = w->row + (int)own_lane() / 4 + 8 * r, token = work->q.start + row;
        rows[r] = row < work->q.length ? view_row(&call->o, work->sequence, token, work->head) : 0;
        if (call->lse.data && rows[r] && own_lane() % 4 == 0)
            *(float *)view_row(&call->lse, work->sequence, token, work->head) = lse[r];
    }
    store_fp8_output(&p->fp8, w->scales, rows, call->dim_v, w->o, DIM_V, factor);
}

INLINE void take_ticket(const MmaForwardParams *p, u32 ticket) {
    const Call *call = &p->call;
    Work work = work_of_ticket(call, &p->list, ticket);
    int row = MMA_FP8_ROWS * tile_of_work(&work, p->first_rows_first);
    int kv_head = kv_head_of(call, work.head);

    Warp w;
    w.band = band_of_work(call, &work);
    w.scales = fp8_scales(call, &p->fp8, work.sequence, kv_head);
    w.head = score_head(call, work.sequence, work.head, work.q.length, work.kv.length);
    w.head.descale = w.scales.factor;
    w.first = 16 * warp_uniform((int)(thread_index() / 32));
    w.row = row + w.first;
    begin_run(&w);
    Range seen = band_keys(w.band, row, row + MMA_FP8_ROWS);
    if (seen.begin < seen.end) run_tile(&w, call, &work, kv_head, seen);
    store_output(&w, p, &work);
}

KERNEL(regard_mma_forward_fp8, MMA_FP8_THREADS, CTAS, MmaForwardParams) {
    wait_for_previous_kernel();
    u32 ticket = cta_index();
    if (ticket >= work_tickets(&params.list)) return;
    for (;;) {
        take_ticket(&params, ticket);
        ticket += cta_count();
        if (USUALLY(ticket >= work_tickets(&params.list))) return;
        sync_cta();
    }
}
