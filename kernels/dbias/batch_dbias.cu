/* The gradient of a 16-bit bias that the batch shares, summed over the batch. It runs after ograd_dot_o.
 *
 * A CTA owns a tile of one head's scores, and makes dS again for each of its sequences. The tile's bias and its sums
 * stay in registers, so only Q, K, dO and V stream in: the tile is as large as it is because L2's bandwidth bounds
 * that. They come as pairs, through a ring. Each warp has 32 queries and 64 keys. There are no atomics, so the bits
 * never vary. */
#include "dbias/spec.h"
#include "dbias/tile.h"
#include "mma/matrix.h"
#include "score/gradient.h"
#include "score/row_stats.h"
#include "score/staged_bias.h"

enum {
    THREADS = BATCH_DBIAS_THREADS,
    TILE = BATCH_DBIAS_TILE,
    STAGES = BATCH_DBIAS_STAGES,
    STRIPS = 2,
    KEYS = 64,       /* of a warp */
    EACH = KEYS / 2, /* scores of a strip, in a thread */
    HALF = KEYS / 2, /* scores are made for so many keys at a time */
    STRIP_BIAS_BYTES = STAGED_BIAS_BYTES(16, KEYS)
};

enum { Q_AND_K, D_O_AND_V };

STATIC_ASSERT(DIM == 32 || DIM == 64, "unsupported head dim");
STATIC_ASSERT(STAGED_BIAS && (SCORES & ~SCORE_DROPOUT) == SCORE_BIAS, "it takes a staged bias, and perhaps dropout");
STATIC_ASSERT(DIM < 32 || THREADS / 32 * STRIP_BIAS_BYTES <= BATCH_DBIAS_SHARED(DIM),
              "the bias passes through the ring");

typedef struct {
    int team, head, row, key; /* the last two are the first of each */
    int warp_row, warp_key;   /* within the tile */
} Tile;

INLINE Tile own_tile(const Call *call) {
    u32 key_tiles = (u32)divide_up(call->keys.tokens, TILE), query_tiles = (u32)divide_up(call->queries.tokens, TILE);
    u32 line = cta_index() / key_tiles, plane = line / query_tiles;
    int warp = warp_uniform((int)(thread_index() / 32));
    Tile tile = {(int)(plane / (u32)call->heads_q),
                 (int)(plane % (u32)call->heads_q),
                 (int)(line % query_tiles) * TILE,
                 (int)(cta_index() % key_tiles) * TILE,
                 warp % 4 * 16 * STRIPS,
                 warp / 4 * KEYS};
    return tile;
}

INLINE ScorePlace strip_place(const Tile *tile, int t) {
    return place_of(QUAD_ROWS, tile->row + tile->warp_row + 16 * t, tile->key + tile->warp_key, KEYS,
                    (int)(thread_index_anew() % 32));
}

INLINE ScoreHead head_of_tile(const Call *call, const Tile *tile, int sequence) {
    return score_head(call, sequence, tile->head, call->queries.tokens, call->keys.tokens);
}

/* ---- The ring ---- */

INLINE Matrix of_queries(u32 stage) {
    return matrix_at(shared_address(shared_memory()) + stage * 4 * TILE * DIM, TILE, DIM);
}

INLINE Matrix of_keys(u32 stage) { return matrix_at(of_queries(stage).address + 2 * TILE * DIM, TILE, DIM); }

INLINE void request_pair(const Call *call, const Tile *tile, int sequence, int pair, u32 stage) {
    Span rows = {0, call->queries.tokens}, keys = {0, call->keys.tokens};
    int dim = pair == Q_AND_K ? call->dim_qk : call->dim_v;
    if (sequence < call->batch) {
        matrix_load(of_queries(stage),
                    global_rows(pair == Q_AND_K ? &call->q : &call->d_o, sequence, rows, tile->row, tile->head, dim),
                    THREADS);
        matrix_load(of_keys(stage),
                    global_rows(pair == Q_AND_K ? &call->k : &call->v, sequence, keys, tile->key,
                                kv_head_of(call, tile->head), dim),
                    THREADS);
    }
    copy_commit();
}

/* Waits for a pair, and asks for the same one of the sequence `next`, in the stage that all warps have just left. */
INLINE u32 await_pair(const Call *call, const Tile *tile, int next, int pair, u32 stage_before) {
    COPY_WAIT(STAGES - 2);
    barrier_sync(CTA_BARRIER, THREADS);
    request_pair(call, tile, next, pair, stage_before);
    return stage_before == STAGES - 1 ? 0 : stage_before + 1;
}

/* The warp's queries times one half of its keys. */
INLINE void multiply_pair(float *out, const Tile *tile, u32 stage, int half) {
    floats_clear(out, STRIPS * HALF / 2);
    UNROLL for (int k = 0; k < DIM / 16; k++) {
        u32 a[4 * STRIPS];
        UNROLL for (int t = 0; t < STRIPS; t++) fragment_load(&a[4 * t], of_queries(stage), tile->warp_row + 16 * t, k);
        multiply_across(out, HALF, a, STRIPS, of_keys(stage), tile->warp_key + half * HALF, k, 0);
    }
}

/* ---- The tile ---- */

INLINE void hold_bias(u32 *bias, const Call *call, const Tile *tile) {
    ScoreHead head = head_of_tile(call, tile, 0);
    u32 buffer = shared_address(shared_memory()) + thread_index() / 32 * STRIP_BIAS_BYTES;
    UNROLL for (int t = 0; t < STRIPS; t++) {
        request_bias(buffer, call, &head, strip_place(tile, t));
        take_bias(&bias[t * EACH / 2], buffer, strip_place(tile, t));
    }
    barrier_sync(CTA_BARRIER, THREADS);
}

/* Each lane loads the stats of one of the warp's rows, half a step ahead. Past the last of either it takes the last. */
INLINE RowStats load_own_row(const DbiasParams *p, const Tile *tile, int sequence) {
    const Call *call = &p->stats.call;
    int row = min_int(tile->row + tile->warp_row + (int)(thread_index_anew() % 32), call->queries.tokens - 1);
    return load_row_stats(&p->stats, min_int(sequence, call->batch - 1), tile->head, row);
}

/* From those, the value of the thread's row r in strip t. */
INLINE float of_row(float own, int t, int r) {
    return float_of_bits(warp_read(bits_of_float(own), (int)(thread_index_anew() % 32 / 4) + 16 * t + 8 * r));
}

INLINE ScorePlace half_place(const Tile *tile, int t, int half) {
    ScorePlace at = strip_place(tile, t);
    return place_of(QUAD_ROWS, at.query, at.key + half * HALF, HALF, at.lane);
}

/* S = Q K^T, and from it P, in 16 bits as in the main kernels. */
INLINE void make_weights(u32 *packed, u32 *bias, const Call *call, const Tile *tile, const ScoreHead *head, u32 stage,
                         RowWeight own) {
    RowWeight rows[2 * STRIPS];
    UNROLL for (int i = 0; i < 2 * STRIPS; i++) {
        rows[i].reference = of_row(own.reference, i / 2, i % 2);
        rows[i].excess = of_row(own.excess, i / 2, i % 2);
    }
    pin_words(bias, STRIPS * EACH / 2); /* or it would be kept in fp32 */
    UNROLL for (int half = 0; half < 2; half++) {
        float s[STRIPS][HALF / 2];
        multiply_pair((float *)s, tile, stage, half);
        UNROLL for (int t = 0; t < STRIPS; t++) {
            int first = t * EACH / 2 + half * HALF / 4;
            ScorePlace at = half_place(tile, t, half);
            at.bias = &bias[first];
            make_logits(s[t], s[t], call, head, at);
            UNROLL for (int i = 0; i < HALF / 2; i++) s[t][i] = weight_in_row(rows[2 * t + i / 2 % 2], s[t][i]);
            UNROLL for (int i = 0; i < HALF / 2; i += 2) packed[first + i / 2] = pack_pair(s[t][i], s[t][i + 1]);
        }
    }
}

/* dP = dO V^T, and sums += P (dP - delta) */
INLINE void add_gradients(float *sums, const u32 *packed, const Call *call, const Tile *tile, const ScoreHead *head,
                          u32 stage, float own_delta, Dropout dropout) {
    float deltas[2 * STRIPS];
    UNROLL for (int i = 0; i < 2 * STRIPS; i++) deltas[i] = of_row(own_delta, i / 2, i % 2);
    UNROLL for (int half = 0; half < 2; half++) {
        float dp[STRIPS][HALF / 2];
        u64 kept[STRIPS];
        pin_words(&dropout.key_low, 1); /* these keep each round's key out of the registers */
        pin_words(&dropout.key_high, 1);
        UNROLL for (int t = 0; t < STRIPS; t++) kept[t] = kept_scores(call, dropout, head, half_place(tile, t, half));
        multiply_pair((float *)dp, tile, stage, half);
        UNROLL for (int j = 0; j < STRIPS * HALF / 2; j++) {
            int t = j / (HALF / 2), i = j % (HALF / 2), own = t * EACH + half * HALF / 2 + i;
            float weight = own % 2 ? pair_high(packed[own / 2]) : pair_low(packed[own / 2]);
            sums[own] += score_gradient(call, weight, dp[t][i], deltas[2 * t + i / 2 % 2], kept[t], i);
        }
    }
}

/* What the band hides, and what lies past the sequence's end, may be anything afterwards. */
INLINE void add_sequences(float *sums, const DbiasParams *p, const Tile *tile) {
    const Call *call = &p->stats.call;
    Dropout dropout = call_dropout(call);
    u32 bias[STRIPS * EACH / 2], weights[STRIPS * EACH / 2], stage = STAGES - 1;
    hold_bias(bias, call, tile);
    request_pair(call, tile, tile->team, Q_AND_K, 0);
    request_pair(call, tile, tile->team, D_O_AND_V, 1);
    RowStats coming = load_own_row(p, tile, tile->team);
    NO_UNROLL for (int sequence = tile->team; sequence < call->batch; sequence += p->parts.teams) {
        ScoreHead head = head_of_tile(call, tile, sequence);
        RowWeight weight = weight_of_stats(coming);
        float delta = coming.delta;
        stage = await_pair(call, tile, sequence + p->parts.teams, Q_AND_K, stage);
        make_weights(weights, bias, call, tile, &head, stage, weight);
        coming = load_own_row(p, tile, sequence + p->parts.teams);
        stage = await_pair(call, tile, sequence + p->parts.teams, D_O_AND_V, stage);
        add_gradients(sums, weights, call, tile, &head, stage, delta, dropout);
    }
    COPY_WAIT(0);
}

KERNEL(regard_batch_dbias, THREADS, 1, DbiasParams) {
    const Call *call = &params.stats.call;
    Tile tile = own_tile(call);
    Band band = band_make(call->window, call->queries.tokens, call->keys.tokens);
    Range seen = band_keys(band, tile.row, tile.row + TILE);
    float sums[STRIPS * EACH];
    floats_clear(sums, STRIPS * EACH);
    if (seen.begin < tile.key + TILE && seen.end > tile.key) add_sequences(sums, &params, &tile);

    /* The band is the same in every sequence, so it is applied to the sums. */
    const View *out = &call->d_bias;
    int dtype = params.parts.sums.data ? DTYPE_F32 : call->bias_dtype;
    UNROLL for (int t = 0; t < STRIPS; t++) {
        ScorePlace at = strip_place(&tile, t);
        mask_scores(&sums[t * EACH], band, at, 0);
        UNROLL for (int i = 0; i < EACH; i++) {
            int row = query_of_score(at, i), key = key_of_score(at, i);
            if (row < band.rows && key < band.keys)
                store_bias_element(view_row(out, tile.team, row, tile.head) + key * out->dim, dtype,
                                   sums[t * EACH + i]);
        }
    }
}
