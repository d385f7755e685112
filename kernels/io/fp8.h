/* What the forwards with an FP8 q share: their scales and their output. */
#ifndef IO_FP8_H
#define IO_FP8_H

#include "io/call.h"
#include "ptx/ptx.h"

/* The scales of one KV head of one sequence. */
typedef struct {
    float scale; /* positive, as softmax needs it */
    float sign;  /* what that leaves to multiply the scores by: 1, -1 or 0 */
    float v, out;
} Fp8Scales;

INLINE Fp8Scales fp8_scales(const Call *call, const Fp8Call *fp8, int sequence, int kv_head) {
    float q = head_value(&fp8->q_descale, sequence, kv_head, 1), k = head_value(&fp8->k_descale, sequence, kv_head, 1);
    float v = head_value(&fp8->v_descale, sequence, kv_head, 1), out = fp8->out_scale ? *fp8->out_scale : 1;
    float scale = call->scale * q * k;
    Fp8Scales scales = {scale == 0 ? 1 : abs_float(scale), scale < 0 ? -1.0f : scale == 0 ? 0.0f : 1.0f, v, out};
    return scales;
}

/* The bits of magnitudes are ordered as their values are, with NaN on top. */
INLINE u32 larger_magnitude(u32 magnitude, float x) {
    u32 other = bits_of_float(x) & 0x7fffffffu;
    return other > magnitude ? other : magnitude;
}

/* The whole warp adds its lanes' magnitudes to out_amax. */
INLINE void report_magnitude(const Fp8Call *fp8, u32 magnitude) {
    UNROLL for (int distance = 16; distance > 0; distance /= 2) {
        magnitude = larger_magnitude(magnitude, warp_exchange(float_of_bits(magnitude), distance));
    }
    /* ptxas would wrap a branch around an atomic whose address it knows to be the same in every lane. */
    u32 lane = thread_index() % 32;
    atomic_max_if(lane == 0, fp8->out_amax + lane, magnitude);
    sync_warp();
}

/* Rounds four values into adjacent elements of o, if they are wanted. `dtype` should be a constant. */
INLINE void store_four_if(int wanted, int dtype, char *to, float a, float b, float c, float d) {
    if (dtype == DTYPE_BF16)
        global_store_pair_if(wanted, to, pack_bf16_pair(a, b), pack_bf16_pair(c, d));
    else if (dtype == DTYPE_F16)
        global_store_pair_if(wanted, to, pack_f16_pair(saturate_f16(a), saturate_f16(b)),
                             pack_f16_pair(saturate_f16(c), saturate_f16(d)));
    else
        global_store_word_if(wanted, to, pack_fp8_as(dtype, a, b, c, d));
}

#endif
