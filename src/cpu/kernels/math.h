/* What every instruction set builds from its vector header, which must be included first. */
#ifndef RG_CPU_KERNELS_MATH_H
#define RG_CPU_KERNELS_MATH_H

#include <float.h>
#include <math.h>

#include "cpu/path.h"

enum { PANEL = LANES * PANEL_VECTORS };
_Static_assert((int)PANEL <= (int)RG_MAX_PANEL && RG_KEY_TILE % PANEL == 0, "a panel must fit the fixed buffers");

typedef vec unaligned_vec __attribute__((aligned(4), may_alias));
typedef ints unaligned_ints __attribute__((aligned(4), may_alias));
typedef halves unaligned_halves __attribute__((aligned(2), may_alias));

VECTOR_INLINE vec vec_load(const float *from) { return *(const unaligned_vec *)from; }
VECTOR_INLINE ints ints_load(const int *from) { return *(const unaligned_ints *)from; }
VECTOR_INLINE void vec_store(float *to, vec x) { *(unaligned_vec *)to = x; }
VECTOR_INLINE vec vec_select(ints where, vec yes, vec no) { return (vec)((where & (ints)yes) | (~where & (ints)no)); }
VECTOR_INLINE vec vec_abs(vec x) { return (vec)((words)x & 0x7FFFFFFFu); }

/* The sum of each vector's lanes. */
VECTOR_INLINE quad vec_sums(vec first, vec second, vec third, vec fourth) {
    quad a = vec_fold(first), b = vec_fold(second), c = vec_fold(third), d = vec_fold(fourth);
    quad ab = (quad){a[0], b[0], a[1], b[1]} + (quad){a[2], b[2], a[3], b[3]};
    quad cd = (quad){c[0], d[0], c[1], d[1]} + (quad){c[2], d[2], c[3], d[3]};
    return (quad){ab[0], ab[1], cd[0], cd[1]} + (quad){ab[2], ab[3], cd[2], cd[3]};
}

#ifndef HAS_OWN_EXP
/* For x <= 0, or NaN. It is exactly 1 at 0, and exactly 0 from -88 down. The polynomial is the minimax fit of 2^f on
 * [-1/2, 1/2], with a relative error of 9e-8. */
VECTOR_INLINE vec vec_exp(vec x) {
    const vec rounder = vec_splat(0x1.8p23f + 127); /* leaves the biased exponent in the lowest bits */
    x = vec_max(vec_splat(-88), x);
    vec shifted = vec_fma(x, vec_splat(LOG2_E), rounder);
    vec f = vec_fma(x, vec_splat(LOG2_E), rounder - shifted);
    vec y = vec_fma(f, vec_splat(0.00132647423f), vec_splat(0.00967151798f));
    y = vec_fma(f, y, vec_splat(0.0555073376f));
    y = vec_fma(f, y, vec_splat(0.24022242f));
    y = vec_fma(f, y, vec_splat(0.693146978f));
    y = vec_fma(f, y, vec_splat(1));
    return y * (vec)((words)shifted << 23);
}
#endif

/* ln 2 in two parts, of which the first has so few bits that its product with an exponent is exact. */
#define LN_2_HIGH 0.693359375f
#define LN_2_LOW (-2.12194440e-4f)

/* For any x: 2^n times the Taylor series of what is left. 2^n comes in two factors, since it may not be a float. */
VECTOR_INLINE vec vec_any_exp(vec x) {
    const vec rounder = vec_splat(0x1.8p23f);
    x = vec_min(vec_splat(89), vec_max(vec_splat(-104), x));
    vec shifted = vec_fma(x, vec_splat(LOG2_E), rounder), n = shifted - rounder;
    vec rest = vec_fma(n, vec_splat(-LN_2_LOW), vec_fma(n, vec_splat(-LN_2_HIGH), x)), y = vec_splat(1.0f / 5040);
    const float factors[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED
    for (int i = 0; i < 7; i++) y = vec_fma(rest, y, vec_splat(factors[i]));
    ints whole = (ints)((words)shifted - (words)rounder), half = whole >> 1;
    return y * (vec)((words)(half + 127) << 23) * (vec)((words)(whole - half + 127) << 23);
}

/* x is 2^n (1 + f), with 1 + f between the roots of 1/2 and of 2. With s = f / (2 + f), log(1 + f) is 2 atanh(s), and
 * 2 s is f - s f, which leaves the rounding errors in the small terms. */
VECTOR_INLINE vec vec_log(vec x) {
    ints is_tiny = x < FLT_MIN;
    words bits = (words)vec_select(is_tiny, x * 0x1p24f, x);
    ints whole = (ints)(bits - 0x3F3504F3u) >> 23;
    vec f = (vec)(bits - ((words)whole << 23)) - 1.0f, n = __builtin_convertvector(whole - (is_tiny & 24), vec);
    vec s = f / (f + 2.0f), square = s * s, y = vec_splat(2.0f / 9);
    UNROLLED
    for (int power = 7; power > 1; power -= 2) y = vec_fma(square, y, vec_splat(2 / (float)power));
    y = vec_fma(s, vec_fma(square, y, -f), n * LN_2_LOW) + f;
    vec odd = vec_select(x == 0.0f, vec_splat(-INFINITY), vec_select(x < 0.0f, vec_splat(NAN), x));
    return vec_select((x > 0.0f) & (x < INFINITY), vec_fma(n, vec_splat(LN_2_HIGH), y), odd);
}

/* Near 0 the quotient cancels, and a softcap multiplies that error, so a minimax polynomial serves there. */
VECTOR_INLINE vec vec_tanh(vec x) {
    vec size = vec_abs(x), square = x * x;
    vec y = vec_fma(square, vec_splat(-0.00570493353f), vec_splat(0.0206390415f));
    y = vec_fma(square, y, vec_splat(-0.0537397017f));
    y = vec_fma(square, y, vec_splat(0.13331442f));
    y = vec_fma(square, y, vec_splat(-0.333332819f));
    vec e = vec_exp(size * -2.0f);
    vec far = (vec)((words)((1.0f - e) / (1.0f + e)) | ((words)x & 0x80000000u));
    return vec_select(size < 0.625f, vec_fma(square * x, y, x), far);
}

#endif
