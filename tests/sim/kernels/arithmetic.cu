/* Each thread takes one column of the inputs, and writes one row of results. */
#include "test.h"

INLINE u32 own_index(void) { return cta_index() * 32 + thread_index(); }

TEST(floats, 32) {
    u32 i = own_index();
    float a = float_of_bits(params.a[i]), b = float_of_bits(params.b[i]), c = float_of_bits(params.c[i]);
    float results[] = {max_float(a, b), abs_float(a), multiply_add(a, b, c), multiply_rounded(a, b) + c,
                       fast_exp2(a),    fast_log2(a), fast_reciprocal(a),    fast_tanh(a / 16)};
    UNROLL for (int j = 0; j < 8; j++) params.out[8 * i + j] = bits_of_float(results[j]);
}

TEST(integers, 32) {
    u32 i = own_index();
    params.out[2 * i] = low_bits(params.a[i]);
    params.out[2 * i + 1] = (u32)leading_zeros(params.a[i]);
}

TEST(permute, 32) {
    u32 i = own_index();
    params.out[i] = permute_bytes(params.a[i], params.b[i], params.c[i]);
}

#ifdef FP8_DTYPE
TEST(unpack_fp8, 32) { unpack_fp8(params.out + 2 * own_index(), params.a[own_index()]); }

TEST(pack_fp8, 32) {
    for (int i = (int)thread_index(); i < params.n[0]; i += 32) {
        const float *four = (const float *)params.a + 4 * i;
        params.out[i] = params.n[1]
                            ? pack_fp8_as(DTYPE_E4M3 + DTYPE_E5M2 - FP8_DTYPE, four[0], four[1], four[2], four[3])
                            : pack_fp8(four[0], four[1], four[2], four[3]);
    }
}
#endif

TEST(unpack, 32) {
    for (int i = (int)thread_index(); i < params.n[0]; i += 32) {
        params.out[2 * i] = bits_of_float(MMA_DTYPE == DTYPE_F16 ? f16_pair_low(params.a[i]) : pair_low(params.a[i]));
        params.out[2 * i + 1] =
            bits_of_float(MMA_DTYPE == DTYPE_F16 ? f16_pair_high(params.a[i]) : pair_high(params.a[i]));
    }
}

TEST(pack, 32) {
    const float *values = (const float *)params.a;
    for (int i = (int)thread_index(); i < params.n[0]; i += 32)
        params.out[i] = params.n[1] == 2 ? pack_f16_pair(values[2 * i], values[2 * i + 1])
                        : params.n[1]    ? pack_bf16_pair(values[2 * i], values[2 * i + 1])
                                         : pack_pair(values[2 * i], values[2 * i + 1]);
}
