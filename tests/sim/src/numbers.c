/* Conversions and the approximate functions, which here are as exact as the C library's. */
#include "numbers.h"

float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
float fast_log2(float x) { return log2f(flushed(x)); }
float fast_reciprocal(float x) { return flushed(1 / flushed(x)); }

/* It keeps 17 bits, which is about as many as an H100 gets right. */
float fast_tanh(float x) {
    int exponent = 0;
    float fraction = frexpf(tanhf(x), &exponent);
    return ldexpf(rintf(ldexpf(fraction, 17)), exponent - 17);
}

/* e5m2 is the upper byte of an f16. So is e4m3, one bit lower and 2^8 too small, but for its NaN. */
VECTORISED static void widen_through_f16(int dtype, const u8 *elements, float *sixteen) {
    u16 halves[16];
    for (int i = 0; i < 16; i++) {
        int sign = elements[i] & 0x80, rest = elements[i] & 0x7f;
        halves[i] = (u16)(sign << 8 | (dtype == DTYPE_E5M2 || rest == 0x7f ? rest << 8 : rest << 7));
    }
    for (int i = 0; i < 16; i += 8) widen_16(DTYPE_F16, halves + i, sixteen + i);
    for (int i = 0; i < 16 && dtype == DTYPE_E4M3; i++) sixteen[i] *= 256;
}

void widen_fp8(int dtype, const u8 *elements, float *sixteen) { widen_through_f16(dtype, elements, sixteen); }

static float float_of(u32 bits) {
    float x = 0;
    memcpy(&x, &bits, sizeof x);
    return x;
}

float float_of_element(int dtype, u32 bits) {
    if (dtype == DTYPE_BF16) return float_of(bits << 16);
    float wide[16];
    widen(dtype, (u16[8]){(u16)bits}, wide);
    return wide[0];
}

static u32 bits_of(float x) {
    u32 bits = 0;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

static u32 shift_to_nearest_even(u32 bits, int shift) {
    return (bits + (1U << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

/* Of a magnitude that does not overflow. */
static u32 round_to_format(float magnitude, u32 bias, u32 fraction_bits) {
    u32 dropped = 23 - fraction_bits, smallest_normal = (128 - bias) << 23, bits = bits_of(magnitude);
    if (bits >= smallest_normal) return shift_to_nearest_even(bits - ((127 - bias) << 23), (int)dropped);
    /* The last place of `offset` is that of the format's subnormals, so the addition rounds. */
    float offset = float_of(smallest_normal + (dropped << 23));
    return bits_of(magnitude + offset) - bits_of(offset);
}

u32 element_of_float(int dtype, float x) {
    if (isnan(x)) return is_fp8(dtype) ? 0x7f : 0x7fff;
    if (dtype == DTYPE_BF16) return shift_to_nearest_even(bits_of(x), 16);
    u32 sign = bits_of(x) >> 31;
    float size = fabsf(x);
    if (dtype == DTYPE_F16) return sign << 15 | (size < 65520 ? round_to_format(size, 15, 10) : 0x7c00);
    if (dtype == DTYPE_E5M2) return sign << 7 | (size < 57344 ? round_to_format(size, 15, 2) : 0x7b);
    return sign << 7 | (size < 448 ? round_to_format(size, 7, 3) : 0x7e);
}
