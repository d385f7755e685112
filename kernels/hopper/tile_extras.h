/* What the scheduler works out for a query tile beyond its walk, so that the consumers need not. The variant's
 * constants say which kernel it serves. */
#ifndef HOPPER_TILE_EXTRAS_H
#define HOPPER_TILE_EXTRAS_H

#include "hopper/fp8_spec.h"
#include "hopper/matrix.h"
#include "score/hook.h"
#if IN_IS_FP8
#include "io/fp8.h"
#endif

enum { MOST_PACKED_HEADS = 1 << MOST_GQA_SHIFT };

typedef struct {
    float sinks[MOST_PACKED_HEADS], head_values[MOST_PACKED_HEADS]; /* by quad; see head_feature_value */
#if IN_IS_FP8
    char *o_row, *lse_row; /* the sequence's row 0; lse_row may be NULL */
    Fp8Scales scales;
#elif WIDENS_CACHE
    float k_descale, v_descale;
#elif MAKES_DQ
    Origin d_o;
    char *dq_row;   /* the sequence's row 0 */
    u32 stats_tile; /* of that row */
#endif
} TileExtras;

INLINE void describe_extras(TileExtras *extras, const TileWork *w, const Work *work,
                            int kv_head WITH_PAGES(, const PagedCache *cache)) {
    const Call *call = &w->call;
    (void)kv_head WITH_PAGES(, (void)cache);
#if IN_IS_FP8
    extras->o_row = view_row(&call->o, work->sequence, work->q.start, work->head);
    extras->lse_row = call->lse.data ? view_row(&call->lse, work->sequence, work->q.start, work->head) : 0;
    extras->scales = fp8_scales(call, &((const Fp8ForwardParams *)w)->fp8, work->sequence, kv_head);
#elif WIDENS_CACHE
    extras->k_descale = head_value(&cache->k_descale, work->sequence, kv_head, 1);
    extras->v_descale = head_value(&cache->v_descale, work->sequence, kv_head, 1);
#elif MAKES_DQ
    extras->d_o = origin_of(&call->d_o, work->sequence, work->q, work->head);
    extras->dq_row = view_row(&call->dq, work->sequence, work->q.start, work->head);
    extras->stats_tile = work->first_query_tile * (u32)call->heads_q + (u32)work->head;
#endif

    /* A store would keep the next load waiting, so all loads come first. */
    float loaded[MOST_PACKED_HEADS];
    if (SCORES & SCORE_HAS_HEAD_VALUE) {
        UNROLL for (int i = 0; i < MOST_PACKED_HEADS; i++) {
            loaded[i] = head_feature_value(call, work->sequence, work->head + head_of_row(i, w->gqa_shift));
        }
        UNROLL for (int i = 0; i < MOST_PACKED_HEADS; i++) extras->head_values[i] = loaded[i];
    }
    if (MAKES_DQ || !call->sinks) return;
    UNROLL for (int i = 0; i < MOST_PACKED_HEADS; i++) loaded[i] =
        call->sinks[work->head + head_of_row(i, w->gqa_shift)];
    UNROLL for (int i = 0; i < MOST_PACKED_HEADS; i++) extras->sinks[i] = loaded[i];
}

#endif
