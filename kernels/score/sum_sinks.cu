/* Adds up each head's terms of dSink. The order follows the sequences, not the work list, so the bits never vary. */
#include "math/fault.h"
#include "ptx/ptx.h"
#include "score/spec.h"

/* Term i of the sequence whose first tile is `first`. */
INLINE float sink_term(const OgradParams *p, u32 first, u32 i) {
    u32 tile_terms = (u32)p->list.tile_size / 16;
    u64 tile = (u64)(first + i / tile_terms) * (u32)p->call.heads_q + cta_index();
    return p->sink_terms[tile * tile_terms + i % tile_terms];
}

KERNEL(regard_sum_sinks, SUM_SINKS_THREADS, 1, OgradParams) {
    enum { WARPS = SUM_SINKS_THREADS / 32, OWN_TERMS = 4 };
    const Call *call = &params.call;
    float *warp_sums = (float *)shared_memory(), sum = 0;
    u32 head = cta_index(), lane = thread_index() % 32, warp = thread_index() / 32;

    /* A lane adds the first terms of its own sequence, and the whole warp the rest of each long one. */
    for (int round = 0; round < call->batch; round += SUM_SINKS_THREADS) {
        int b = round + (int)(lane * WARPS + warp);
        u32 first = 0, terms = 0;
        if (b < call->batch) {
            first = params.list.entries ? params.first_query_tiles[b] : (u32)b * params.list.tiles;
            terms = first == SPOILT_BITS ? 0 : (u32)divide_up(sequence_span(&call->queries, b).length, 16);
        }
        if (first == SPOILT_BITS) sum = float_of_bits(SPOILT_BITS);
        UNROLL for (u32 i = 0; i < OWN_TERMS; i++) {
            if (i < terms) sum += sink_term(&params, first, i);
        }
        for (u32 left = warp_ballot(terms > OWN_TERMS); left;) {
            int owner = 31 - leading_zeros(left);
            left ^= 1u << owner;
            u32 its_first = warp_read(first, owner), its_terms = warp_read(terms, owner);
            for (u32 i = OWN_TERMS + lane; i < its_terms; i += 32) sum += sink_term(&params, its_first, i);
        }
    }
    UNROLL for (int distance = 16; distance > 0; distance /= 2) sum += warp_exchange(sum, distance);
    if (lane == 0) warp_sums[warp] = sum;
    sync_cta();
    if (thread_index() > 0) return;
    for (int i = 1; i < WARPS; i++) sum += warp_sums[i];
    call->d_sinks[head] = sum;
}
