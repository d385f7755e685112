/* The forward over a KV cache. spec.h explains items, workers and splits. */
#include "decode/cache.h"
#include "decode/logits.h"
#include "decode/results.h"
#include "decode/start.h"
#include "sum/rows_carry.h"
#if MASKED
#include "decode/arrivals.h"
#endif
#if INVARIANT
#include "decode/invariant.h"
#endif

#define HEADROOM (INVARIANT ? 0.0f : 6.0f)

/* A split is summed in runs of so many keys: see sum/rows_carry.h. Each block may round a row's sum by 2^-24. */
enum { RUN = 256 * KEYS < RUN_KEYS(KEYS) ? 256 * KEYS : RUN_KEYS(KEYS) };
STATIC_ASSERT(RUN <= RUN_KEYS(KEYS) && (RUN & (RUN - 1)) == 0, "a run is short enough, and a mask finds its end");

/* ---- Queries ---- */

typedef struct {
    u32 q[DIM / 4];
    float scale[2]; /* see make_row_logits */
} Queries;

INLINE void load_queries(Queries *queries, const DecodeParams *p, const Split *split, int head_kv, int first_row,
                         int count, int lane) {
    const Call *call = &p->call;
    const Sequence *sequence = &split->sequence;
    float scale = MAKES_LOGITS ? 1 : call->scale, notes[4] = {0, 0, 0, 0};
    if (KV_DTYPE) scale *= scale_of_keys(p, sequence, head_kv);
    UNROLL for (int r = 0; r < 2; r++) {
        UNROLL for (int j = 0; j < DIM / 8; j++) queries->q[2 * j + r] = 0;
        queries->scale[r] = scale;
        if (count <= 8 * r) continue;
        Row row = row_of(p, split, first_row + lane / 4 + 8 * r);
        const u16 *from = (const u16 *)view_row(&call->q, sequence->index, sequence->q.start + row.token, row.head) +
                          column_of_lane(lane);
        int columns = row.is_real ? call->dim_qk : 0;
        UNROLL for (int j = 0; j < DIM / 8; j++) {
            if (column_of_pair(j) < columns) queries->q[2 * j + r] = *(const u32 *)(from + column_of_pair(j));
        }
        notes[r] = row.is_real ? head_feature_value(call, sequence->index, row.head) : 0;
        notes[2 + r] = float_of_bits((u32)row.token);
    }
    shared_store_floats(row_notes(), notes);
    if (MMA_DTYPE != IN_DTYPE) {
        UNROLL for (int r = 0; r < 2; r++) queries->scale[r] *= convert_row(queries->q, DIM, r);
    }
}

/* ---- One block of keys ---- */

/* Beside the widest o, addresses that were kept across the loop would leave no registers to load K and V ahead. */
INLINE int lane_again(int lane) { return DIM > 128 ? (int)(thread_index_anew() % 32) : lane; }

/* From sm_90 on a plain CTA has room for those of V, and is faster with them. */
#define KEEPS_VALUE_ADDRESSES (TARGET >= 90 && WORKER_WARPS > 1 && !SCORES && !MASKED && !KV_DTYPE)

/* Softmax keeps its reference until a logit exceeds it by HEADROOM, so most blocks need no shuffle and no rescaling.
 * The reference is subtracted before the change of base, which is exact however large the logits are. */
INLINE void take_block(float *o, Rows *rows, const DecodeParams *p, const Split *split, const Queries *queries,
                       u32 block, int key, int lane WITH_MASK(, u32 visible)) {
    float s[KEYS / 2];
    u32 weights[KEYS / 4];

    /* S = Q K^T, and from it masked logits */
    multiply_by_keys(s, queries->q, block, lane_again(lane));
    make_row_logits(s, p, split, queries->scale, key, lane);
#if MASKED
    UNROLL for (int r = 0; r < 2; r++) keep_scores(s, KEYS, r, visible >> 16 * r, MINUS_INFINITY);
#endif

    /* Rarely, raise the reference and rescale o */
    float rise = max_float(largest_own_score(s, KEYS, 0) - rows->top[0], largest_own_score(s, KEYS, 1) - rows->top[1]);
    if (warp_any(rise > HEADROOM)) rows_raise(rows, o, DIM, s, KEYS, 1);

    /* P, and o += P V */
    const Rows at_zero = {{0, 0}, {0, 0}};
    UNROLL for (int i = 0; i < KEYS / 2; i++) s[i] -= rows->top[i / 2 % 2];
    float sums[2] = {-0.0f, -0.0f}; /* to which adding costs nothing */
    exponentiate(weights, sums, &at_zero, s, 0, KEYS, 1, 1);
    UNROLL for (int r = 0; r < 2; r++) rows->sum[r] += sums[r];
    multiply_by_values(o, weights, block, KEEPS_VALUE_ADDRESSES ? lane : lane_again(lane));
}

#if !INVARIANT
INLINE void end_run(Carried *carry, float *o, Rows *rows, int is_first, int is_last) {
    rows_carry_add(carry, CARRY_STAGED, rows->top, rows->sum, 2, o, DIM / 2, is_first, is_last);
}
#endif

/* ---- Results ---- */

typedef struct ALIGNED(8) {
    float x, y;
} FloatPair;

INLINE void store_row(const float *o, const Rows *rows, int r, const DecodeParams *p, const Split *split, Row row,
                      float v_scale, int lane) {
    const Call *call = &p->call;
    int sequence = split->sequence.index, token = split->sequence.q.start + row.token, is_whole = split->count == 1;
    RowResult result = result_of_row(call, rows, r, row, is_whole, v_scale);
    float factor = result.factor;
    if (!row.is_real) return;

    if (is_whole) {
        u16 *to = (u16 *)view_row(&call->o, sequence, token, row.head) + column_of_lane(lane);
        UNROLL for (int j = 0; j < DIM / 8; j++) {
            float x = o[index_in_o(j, r, 0)] * factor, y = o[index_in_o(j, r, 1)] * factor;
            u32 pair = MMA_DTYPE == IN_DTYPE ? pack_pair(x, y) : pack_bf16_pair(x, y);
            if (column_of_pair(j) < call->dim_v) *(u32 *)(to + column_of_pair(j)) = pair;
        }
        if (lane % 4 == 0 && call->lse.data) *(float *)view_row(&call->lse, sequence, token, row.head) = result.lse;
    } else {
        float *to = p->partials.o + (u64)row.partial * DIM + column_of_lane(lane);
        UNROLL for (int j = 0; j < DIM / 8; j++) {
            FloatPair pair = {o[index_in_o(j, r, 0)] * factor, o[index_in_o(j, r, 1)] * factor};
            *(FloatPair *)(to + column_of_pair(j)) = pair;
        }
        if (lane % 4 == 0) p->partials.weights[row.partial] = result.weight;
    }
    list_partials(p, split, row, token, lane);
}

/* ---- A split ---- */

INLINE void sync_worker(void) {
    if (WORKER_WARPS == 1)
        sync_warp();
    else
        sync_cta();
}

/* A warp's part in filling its worker's ring. */
typedef struct {
    Source source;
    u32 ring, block; /* the block is the next to be filled, and the oldest */
    int row, key;    /* the warp's first in that block */
    int page;
    WITH_MASK(int next;) /* the block after that one */
} Feed;

#if MASKED
#define NEXT_KEY(feed) ((feed)->next + (feed)->row)
#else
#define NEXT_KEY(feed) ((feed)->key + KEYS)
#endif

/* Waits for the oldest block, and refills the stage that all warps have just left. Loads return in order, so the next
 * block's page is asked for before this block's keys; after the barrier, ptxas might put it behind them. */
INLINE void turn_ring(const DecodeParams *p, Feed *feed, int *kept_blocks, int lane) {
    int next_page = look_up_page(&p->pages, &feed->source, NEXT_KEY(feed), lane);
    COPY_WAIT(DECODE_STAGES - 2);
    sync_worker();
    if (feed->key - feed->row < feed->source.end) {
        u64 policy = copy_policy((*kept_blocks)-- <= 0);
        copy_block(p, &feed->source, feed->block, feed->row, feed->key, feed->page, policy, lane);
    }
    copy_commit();
    feed->page = next_page;
    feed->key = NEXT_KEY(feed);
    feed->block = feed->block + BLOCK_BYTES == feed->ring + RING_BYTES ? feed->ring : feed->block + BLOCK_BYTES;
}

/* The ring starts empty for each split. Meanwhile the other workers keep the memory busy. */
INLINE void attend(const DecodeParams *p, const Split *split, int warp, int *kept_blocks) {
    const Division *d = &p->division;
    const Sequence *sequence = &split->sequence;
    int lane = (int)(thread_index() % 32), own = warp % WORKER_WARPS, head_kv = quotient(split->item, d->head_tiles);
    int own_rows = min_int(d->tile_tokens, sequence->q.length - split->token) * d->tile_heads.value - 16 * own;
    u32 ring = shared_address(shared_memory()) + (u32)(warp / WORKER_WARPS * RING_BYTES);
    int *mark = mark_of(warp / WORKER_WARPS);
    Feed feed = {source_of(p, sequence->index, head_kv, sequence->first_key, split->keys.end, mark, lane),
                 ring,
                 ring,
                 own * WARP_KEYS,
                 split->keys.begin + own * WARP_KEYS,
                 0};
#if INVARIANT
    feed.source.begin = split->keys.begin;
    feed.key -= split->keys.begin % KEYS;
#endif
    WITH_MASK(feed.key = begin_walk(p, split) + feed.row;)
    feed.page = look_up_page(&p->pages, &feed.source, feed.key, lane);
    Queries queries;
    load_queries(&queries, p, split, head_kv, 16 * own, own_rows, lane);

    Rows rows = {{LOWEST_FLOAT, LOWEST_FLOAT}, {0, 0}};
    float o[DIM / 2];
    UNROLL for (int i = 0; i < DIM / 2; i++) o[i] = 0;
#if MASKED
    /* The steps of the other loop, down the blocks that are not hidden. */
    Carried carry[ROWS_CARRY_PIECES(DIM / 2, CARRY_STAGED)];
    put_aside(queries.q);
    sync_worker();
    mark_bad_pages(&p->pages, split, mark, lane);
    NO_UNROLL
    do {
        int key = advance_walk(p, split, feed.key - feed.row, &feed.next);
        turn_ring(p, &feed, kept_blocks, lane);
        if (key == NO_KEY || own_rows <= 0) continue;
        u32 visible = visible_scores(p, split, 16 * own, key);
        if (!warp_any(visible != 0)) continue;
        int before = count_block();
        if (!USUALLY(before == 0 || before % RUN != 0)) end_run(carry, o, &rows, before == RUN, 0);
        take_back(queries.q);
        take_block(o, &rows, p, split, &queries, feed.block, key, lane, visible);
    } while (blocks_are_arriving());
    if (!USUALLY(own_walk()->attended <= RUN)) end_run(carry, o, &rows, 0, 1);
#elif INVARIANT
    /* The steps of the other loop, with blocks and runs at fixed places. */
    int start = split->keys.begin & -KEYS, key = start - (DECODE_STAGES - 1) * KEYS;
    Carried carry[2 * ROW_CARRY];
    NO_UNROLL
    do {
        NO_UNROLL
        do {
            turn_ring(p, &feed, kept_blocks, lane);
            if (key >= start && own_rows > 0) take_block(o, &rows, p, split, &queries, feed.block, key, lane);
            key += KEYS;
        } while (key < split->keys.end && key % RUN != 0);
        if (!USUALLY(key <= start || (start ^ (split->keys.end - 1)) < RUN))
            end_own_runs(carry, o, &rows, p, split, 16 * own + lane / 4, key - 1, RUN);
    } while (key < split->keys.end);
#else
    /* The first steps only fill the ring. Runs are counted from the end. */
    int key = split->keys.begin - (DECODE_STAGES - 1) * KEYS;
    Carried carry[ROWS_CARRY_PIECES(DIM / 2, CARRY_STAGED)];
    NO_UNROLL for (;;) {
        NO_UNROLL
        do {
            /* Take the oldest block, and attend to it. */
            turn_ring(p, &feed, kept_blocks, lane);
            if (key >= split->keys.begin && own_rows > 0)
                take_block(o, &rows, p, split, &queries, feed.block, key, lane);
            key += KEYS;
        } while ((key - split->keys.end) & (RUN - KEYS));
        int is_first = key - split->keys.begin <= RUN, is_last = key >= split->keys.end;
        if (USUALLY(is_first && is_last)) break;
        if (key > split->keys.begin && own_rows > 0) end_run(carry, o, &rows, is_first, is_last);
        if (is_last) break;
    }
#endif

    /* The worker has met since its last copy began, so every warp sees the mark. */
    int is_marked = warp_any(*mark == sequence->index);
    if (is_marked) rows.sum[0] = rows.sum[1] = float_of_bits(SPOILT_BITS);
    float v_scale = KV_DTYPE ? scale_of_values(p, sequence, head_kv) : 1;
    UNROLL for (int r = 0; r < 2; r++) {
        if (own_rows > 8 * r)
            store_row(o, &rows, r, p, split, row_of(p, split, 16 * own + lane / 4 + 8 * r), v_scale, lane);
    }
    if (__builtin_expect(is_marked, 0) && own == 0) answer_for_pages(p, split);
}

/* A share waits in shared memory during a split, so as to leave its registers to the hot loop. */
INLINE Share *share_aside(int warp) { return (Share *)((char *)shared_memory() + WAYS_OFFSET) + warp; }

INLINE void set_share_aside(const Share *share, int warp) {
    sync_warp();
    *share_aside(warp) = *share;
}

KERNEL(regard_decode, THREADS, DECODE_CTAS(DIM), DecodeParams) {
    if (!params.runs_beside) wait_for_previous_kernel();
    let_next_kernel_start();
    u32 sector = own_sector();
    ask_for_inputs(&params, sector);
    int warp = warp_uniform((int)(thread_index() / 32)), worker = (int)cta_index() * WORKERS + warp / WORKER_WARPS;
    Share share = find_share(&params, worker);
    int spoils = judge_lengths(&params, sector);
    if (__builtin_expect(spoils, 0)) {
        if (params.answers_for_lengths) answer_for_lengths(&params, spoils);
        if (spoils == SPOILS_CALL) share.size = share.at;
    }
    *mark_of(warp / WORKER_WARPS) = -1;
    int kept_blocks = kept_blocks_of(&params.division, &share);
    Split split = {0};
    NO_UNROLL while (next_split(&params, &share, &split)) {
        set_share_aside(&share, warp);
        attend(&params, &split, warp, &kept_blocks);
        share = *share_aside(warp);
    }

    /* So that whatever waits for this kernel waits for that one too. */
    if (params.runs_beside && cta_index() == 0) wait_for_previous_kernel();
}
