/* A row's delta comes from an o of 16 bits. Where a few keys have most of the weight, dP - delta nearly cancels, and a
 * function's derivative may magnify what is left. A pass that sees all of a row's dS can tell delta's error from their
 * sum, and which tiles have weights large enough for it to matter. */
#ifndef SCORE_DELTA_ERROR_H
#define SCORE_DELTA_ERROR_H

#include "math/delta.h"
#include "score/pass.h"

#define HEAVY_WEIGHT 0.0625f /* of a thread's part of one row in one tile */

typedef struct {
    float weights[2], gradients[2]; /* the thread's sums of P and of dS, by row */
    u32 heavy;                      /* a tile_bit for each such tile */
} DeltaError;

/* Tiles that lie 32 apart share it. */
INLINE u32 tile_bit(int key) { return 1u << (u32)key / PASS_TILE % 32; }

INLINE void note_tile(DeltaError *error, const float *weights, const float *ds, int key) {
    float own[2] = {0, 0};
    UNROLL for (int i = 0; i < OWN_SCORES; i++) {
        own[i / 2 % 2] += weights[i];
        error->gradients[i / 2 % 2] += ds[i];
    }
    UNROLL for (int r = 0; r < 2; r++) error->weights[r] += own[r];
    if (max_float(own[0], own[1]) > HEAVY_WEIGHT) error->heavy |= tile_bit(key);
}

/* Of the whole CTA, which must call it while it has no use for the first words of shared memory. */
INLINE u32 heavy_tiles(const DeltaError *error) {
    u32 *of_warps = (u32 *)shared_memory(), all = warp_or(error->heavy);
    if (own_lane() == 0) of_warps[thread_index() / 32] = all;
    sync_cta();
    UNROLL for (int i = 0; i < PASS_THREADS / 32; i++) all |= of_warps[i];
    sync_cta();
    return all;
}

/* What the delta of the thread's row r lacks. It is 0 if the weights fall short of 1, as where o has other keys too. */
INLINE float delta_correction(const DeltaError *error, const Call *call, const Place *at, int row, int r,
                              RowWeight weight, float delta) {
    float keys = quad_sum(error->weights[r]), dot = multiply_add(delta, keys, quad_sum(error->gradients[r]));
    float whole = keys + (call->sinks ? weight_in_row(weight, call->sinks[at->head]) : 0);
    if (row >= at->q.length || !is_whole_row(whole, multiply_add(weight.excess, LN_2, weight.reference))) return 0;
    float d_lse =
        call->d_lse.data ? *(const float *)view_row(&call->d_lse, at->sequence, at->q.start + row, at->head) : 0;
    return dot * fast_reciprocal(whole) - d_lse - delta;
}

#endif
