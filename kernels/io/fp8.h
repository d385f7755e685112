/* The inputs of a forward with an FP8 q: their scales, and their way into the products.
 *
 * Two permutations spare all shuffles. Each 16 keys enter P V in the order 0 1 8 9 2 3 10 11 and so on, in which a
 * thread holds their scores. And each 16 columns of V enter it as 0 2 4 .. 14 1 3 .. 15, which leaves each thread with
 * four adjacent columns of o.
 *
 * The FP8 tensor cores of sm_89 and sm_90 keep 13 bits of a score. That is plenty for P, but lse is held to fp32's
 * precision. So a call that asks for lse widens Q and K to f16, which is exact, and multiplies them as that. */
#ifndef IO_FP8_H
#define IO_FP8_H

#include "score/hook.h"

/* The scales of one KV head of one sequence. */
typedef struct {
    float scale;  /* softmax's; positive */
    float factor; /* of the scores. If MAKES_LOGITS it is the descale for the hook, and otherwise 1, -1 or 0. */
    float v, out;
} Fp8Scales;

INLINE Fp8Scales fp8_scales(const Call *call, const Fp8Call *fp8, int sequence, int kv_head) {
    float q = head_value(&fp8->q_descale, sequence, kv_head, 1), k = head_value(&fp8->k_descale, sequence, kv_head, 1);
    float v = head_value(&fp8->v_descale, sequence, kv_head, 1), out = fp8->out_scale ? *fp8->out_scale : 1;
    float scale = call->scale * q * k;
    Fp8Scales scales = {scale == 0 ? 1 : abs_float(scale), scale < 0 ? -1.0f : scale == 0 ? 0.0f : 1.0f, v, out};
    if (MAKES_LOGITS) {
        scales.scale = logit_scale(call);
        scales.factor = q * k;
    }
    return scales;
}

/* ---- Q and K ---- */

#if IN_IS_FP8
/* Turns a fragment of 32 FP8 columns into two of 16 f16 columns. Q and K get the same order of columns. */
INLINE void widen_fragment(u32 *wide, const u32 *narrow) {
    UNROLL for (int i = 0; i < 4; i++) {
        u32 pairs[2];
        unpack_fp8(pairs, narrow[i]);
        wide[i / 2 * 4 + i % 2] = pairs[0];
        wide[i / 2 * 4 + i % 2 + 2] = pairs[1];
    }
}
#endif

/* ---- V ---- */

/* Turns 32 keys by 16 columns of V, as load_matrices_transposed gives them when each lane points at a key, into two B
 * operands: that of the even columns, then that of the odd ones. */
INLINE void transpose_values(u32 *b, const u32 *loaded) {
    UNROLL for (int i = 0; i < 4; i++) {
        b[i] = permute_bytes(loaded[i % 2 * 2], loaded[i % 2 * 2 + 1], i / 2 ? 0x7531 : 0x6420);
    }
}

#endif
