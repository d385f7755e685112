/* Runs after the decode kernels, and may start while they work. Each warp takes some columns of one row of o, or
 * of several when there are many: most of those need nothing, and the rest lie in runs, so a warp's are far apart. */
#include "decode/blend.h"

enum { AT_ONCE = 6 }; /* partials that a lane loads before it uses any */

/* Blends the results of the lanes that are multiples of `lanes` apart. They meet in two plain reductions, which take
 * half as long as blending them in pairs. SHRINK keeps the sum of large values finite. */
#define SHRINK 0x1p-24f

INLINE void blend_lanes(Blend *blend, int lanes) {
    if (lanes == 32) return;
    float top = blend->weight.top;
    UNROLL for (int distance = 16; distance > 0; distance /= 2) {
        if (distance >= lanes) top = max_float(top, warp_exchange(top, distance));
    }
    float mass = mass_under(blend->weight, top);
    UNROLL for (int c = 0; c < 4; c++) blend->o.values[c] *= mass * SHRINK;
    UNROLL for (int distance = 16; distance > 0; distance /= 2) {
        if (distance >= lanes) {
            mass += warp_exchange(mass, distance);
            UNROLL for (int c = 0; c < 4; c++) blend->o.values[c] += warp_exchange(blend->o.values[c], distance);
        }
    }
    float scale = mass == 0 ? 0 : fast_reciprocal(mass * SHRINK);
    UNROLL for (int c = 0; c < 4; c++) blend->o.values[c] *= scale;
    blend->weight.top = top;
    blend->weight.mass = mass;
}

/* Lanes that are `lanes` apart take the same columns of different partials. */
INLINE void blend_partials(Blend *blend, const CombineParams *p, RowPartials row, int column, int lanes, int lane) {
    const Blend nothing = {{LOWEST_FLOAT, 0}, {{0, 0, 0, 0}}};
    int count = min_int(row.count, p->most_partials), dim = p->call.dim_v;
    NO_UNROLL for (int first = lane / lanes; first < count; first += AT_ONCE * p->spread) {
        Blend others[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            int split = first + i * p->spread;
            u32 index = split ? row.rest + (u32)split - 1 : row.first;
            others[i] = nothing;
            if (split >= count || index >= p->partials.count || column >= dim) continue;
            others[i].weight = p->partials.weights[index];
            others[i].o = *(const FourFloats *)(p->partials.o + (u64)index * (u32)p->partials.width + column);
        }
        blend_in(blend, others, AT_ONCE);
    }
    blend_lanes(blend, lanes);
}

/* What a lane finds out about one of its warp's rows, before the decode kernels end. */
typedef struct {
    u32 index;
    int sequence, token, head;
    int is_real;
    float sink;
} Row;

INLINE Row find_row(const CombineParams *p, u32 index) {
    const Call *call = &p->call;
    u32 place = index / (u32)call->heads_q;
    int head = (int)(index % (u32)call->heads_q), token = (int)(place % (u32)call->queries.tokens);
    int sequence = (int)(place / (u32)call->queries.tokens);
    Row row = {index, sequence, token, head, 0, MINUS_INFINITY};
    row.is_real = index < p->rows && sequence_of_token(&call->queries, call->batch, sequence, token) >= 0;
    if (row.is_real && call->sinks) row.sink = call->sinks[head];
    return row;
}

KERNEL(regard_combine, COMBINE_THREADS, 8, CombineParams) {
    const Call *call = &params.call;
    let_next_kernel_start();
    int lane = (int)(thread_index() % 32), lanes = 32 / params.spread;
    u32 warp = cta_index() * (COMBINE_THREADS / 32) + thread_index() / 32;
    int column = 4 * ((int)(warp % params.row_warps) * lanes + lane % lanes);
    u32 first = warp / params.row_warps;
    if (first >= params.row_step) return;
    u64 index = first + (u64)lane * params.row_step;
    Row own = find_row(&params, index < params.rows ? (u32)index : params.rows);

    wait_for_previous_kernel();
    RowPartials listed = {0, 0, 0, 0};
    if (own.is_real) listed = params.partials.rows[own.index];
    if (params.partials.spoils && *params.partials.spoils == SPOILS_CALL) listed.count = 1;
    NO_UNROLL for (u32 left = warp_ballot(own.index < params.rows && listed.count != 1); left;) {
        int owner = 31 - leading_zeros(left);
        left ^= 1u << owner;
        RowPartials partials = {warp_read(listed.first, owner), warp_read(listed.rest, owner),
                                (int)warp_read((u32)listed.count, owner), 0};
        float sink = float_of_bits(warp_read(bits_of_float(own.sink), owner));
        int sequence = (int)warp_read((u32)own.sequence, owner), token = (int)warp_read((u32)own.token, owner);
        int head = (int)warp_read((u32)own.head, owner);
        Blend blend = {weight_of_logit(lane < lanes ? sink : MINUS_INFINITY), {{0, 0, 0, 0}}};
        blend_partials(&blend, &params, partials, column, lanes, lane);
        const float *o = blend.o.values;
        if (lane < lanes && column < call->dim_v)
            *(u64 *)(view_row(&call->o, sequence, token, head) + 2L * column) =
                pack_pair(o[0], o[1]) | (u64)pack_pair(o[2], o[3]) << 32;
        if (lane == 0 && column == 0 && call->lse.data)
            *(float *)view_row(&call->lse, sequence, token, head) = lse_of(blend.weight);
    }
}
