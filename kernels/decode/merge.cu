/* Merges the results for two sets of keys. A row lies within one warp, so it can be overwritten in place. */
#include "decode/blend.h"

INLINE float widened(u32 element, int dtype) {
    return dtype == DTYPE_F16 ? f16_pair_low(element) : float_of_bits(element << 16);
}

INLINE u32 narrowed(float low, float high, int dtype) {
    return dtype == DTYPE_F16 ? pack_f16_pair(low, high) : pack_bf16_pair(low, high);
}

/* Four columns from `from` on, of which the row has `count`. */
INLINE FourFloats load_columns(const MergeResult *part, const char *from, int count) {
    if (part->is_aligned && part->dtype == DTYPE_F32) return *(const FourFloats *)from;
    FourFloats columns = {{0, 0, 0, 0}};
    if (part->is_aligned) {
        u64 four = *(const u64 *)from;
        UNROLL for (int c = 0; c < 4; c++) columns.values[c] = widened((u16)(four >> 16 * c), part->dtype);
        return columns;
    }
    UNROLL for (int c = 0; c < 4; c++) {
        const char *element = from + c * part->o.dim;
        if (c >= count) continue;
        columns.values[c] =
            part->dtype == DTYPE_F32 ? *(const float *)element : widened(*(const u16 *)element, part->dtype);
    }
    return columns;
}

INLINE void store_columns(const MergeResult *whole, char *to, int count, FourFloats columns) {
    u64 four = narrowed(columns.values[0], columns.values[1], whole->dtype) |
               (u64)narrowed(columns.values[2], columns.values[3], whole->dtype) << 32;
    if (whole->is_aligned && whole->dtype == DTYPE_F32) *(FourFloats *)to = columns;
    if (whole->is_aligned && whole->dtype != DTYPE_F32) *(u64 *)to = four;
    if (whole->is_aligned) return;
    UNROLL for (int c = 0; c < 4; c++) {
        if (c < count && whole->dtype == DTYPE_F32) *(float *)(to + c * whole->o.dim) = columns.values[c];
        if (c < count && whole->dtype != DTYPE_F32) *(u16 *)(to + c * whole->o.dim) = (u16)(four >> 16 * c);
    }
}

KERNEL(regard_merge_two, MERGE_THREADS, 4, MergeParams) {
    const MergeResult *whole = &params.whole;
    int lanes = 1 << params.lanes_log2, first = 4 * ((int)thread_index() & (lanes - 1));
    u32 row = cta_index() * (MERGE_THREADS >> params.lanes_log2) + (thread_index() >> params.lanes_log2);
    int head = (int)(row % params.heads), token = (int)(row / params.heads % params.tokens);
    int sequence = (int)(row / params.heads / params.tokens), is_real = row < params.rows;

    Weight weights[2];
    UNROLL for (int i = 0; i < 2; i++) {
        float lse = is_real ? *(const float *)view_row(&params.parts[i].lse, sequence, token, head) : 0;
        weights[i] = weight_of_logit(lse == -MINUS_INFINITY ? MINUS_INFINITY : lse);
    }
    Weight total = weights[0];
    for (int column = first; is_real && column < params.dim; column += 4 * lanes) {
        Blend both[2];
        UNROLL for (int i = 0; i < 2; i++) {
            const MergeResult *part = &params.parts[i];
            const char *from = view_row(&part->o, sequence, token, head) + column * part->o.dim;
            both[i].o = load_columns(part, from, params.dim - column);
            both[i].weight = weights[i];
        }
        UNROLL for (int i = 0; i < 2; i++) {
            if (weights[i].mass == 0) floats_clear(both[i].o.values, 4);
        }
        blend_in(&both[0], &both[1], 1);
        total = both[0].weight;
        store_columns(whole, view_row(&whole->o, sequence, token, head) + column * whole->o.dim, params.dim - column,
                      both[0].o);
    }
    sync_warp();
    if (is_real && first == 0 && whole->lse.data)
        *(float *)view_row(&whole->lse, sequence, token, head) = lse_of(total);
}
