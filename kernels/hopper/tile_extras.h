/* What the scheduler works out for a query tile beyond its walk, so that the consumers need not. The variant's
 * constants say which kernel it serves. */
#ifndef HOPPER_TILE_EXTRAS_H
#define HOPPER_TILE_EXTRAS_H

#include "hopper/fp8_spec.h"
#include "hopper/matrix.h"
#include "score/hook.h"

enum { MOST_PACKED_HEADS = 1 << MOST_GQA_SHIFT };

/* Of the quad that holds a warp's row `row`, with pack GQA. */
INLINE int head_of_row(int row, int gqa_shift) { return row & ((1 << gqa_shift) - 1); }

#if IN_IS_FP8
#include "io/fp8.h"

typedef struct {
    char *o_row, *lse_row; /* the sequence's row 0; lse_row may be NULL */
    Fp8Scales scales;
    float sinks[MOST_PACKED_HEADS]; /* by quad */
} TileExtras;

INLINE void describe_extras(TileExtras *extras, const TileWork *w, const Work *work, const Origin *k) {
    const Call *call = &w->call;
    extras->o_row = view_row(&call->o, work->sequence, work->q.start, work->head);
    extras->lse_row = call->lse.data ? view_row(&call->lse, work->sequence, work->q.start, work->head) : 0;
    extras->scales = fp8_scales(call, &((const Fp8ForwardParams *)w)->fp8, work->sequence, k->head);
    if (!call->sinks) return;
    UNROLL for (int i = 0; i < MOST_PACKED_HEADS; i++) {
        extras->sinks[i] = call->sinks[work->head + head_of_row(i, w->gqa_shift)];
    }
}

#elif MAKES_DQ

typedef struct {
    Origin d_o;
    char *dq_row;   /* the sequence's row 0 */
    u32 stats_tile; /* of that row */
    float head_value;
} TileExtras;

INLINE void describe_extras(TileExtras *extras, const TileWork *w, const Work *work, const Origin *k) {
    const Call *call = &w->call;
    (void)k;
    extras->d_o = origin_of(&call->d_o, work->sequence, work->q, work->head);
    extras->dq_row = view_row(&call->dq, work->sequence, work->q.start, work->head);
    extras->stats_tile = work->first_query_tile * (u32)call->heads_q + (u32)work->head;
    extras->head_value = head_feature_value(call, work->sequence, work->head);
}

#else

typedef struct {
    float sinks[MOST_PACKED_HEADS]; /* by quad */
    float head_value;
} TileExtras;

INLINE void describe_extras(TileExtras *extras, const TileWork *w, const Work *work, const Origin *k) {
    const Call *call = &w->call;
    (void)k;
    if (SCORES & SCORE_HAS_HEAD_VALUE) extras->head_value = head_feature_value(call, work->sequence, work->head);
    if (!call->sinks) return;
    float sinks[MOST_PACKED_HEADS];
    UNROLL for (int i = 0; i < MOST_PACKED_HEADS; i++) {
        sinks[i] = call->sinks[work->head + head_of_row(i, w->gqa_shift)];
    }
    UNROLL for (int i = 0; i < MOST_PACKED_HEADS; i++) extras->sinks[i] = sinks[i];
}
#endif

#endif
