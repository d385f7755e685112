/* When a row's delta, the sum of dO * o, must be found again from its keys.
 *
 * o comes in 16 bits, and dQ gets delta's error times the row's mean key. Unfused attention has such errors too, but
 * one for each key, and they average out. So do the differences between the rows of o. The rounding therefore stands
 * out where rows of o are alike, and breaks the accuracy rule if the keys have a mean as well. */
#ifndef MATH_DELTA_H
#define MATH_DELTA_H

#include "math/band.h"
#include "math/dtypes.h"

/* A mask may hide most of a band. So besides keys from all over it, there are samples from where the seen ones usually
 * lie: at either end, and up to the diagonal. */
enum { DELTA_SAMPLES = 4, SAMPLE_KEYS = 16 };

/* Summed over the columns of two rows, it is positive if they are eleven times as large as their spread. */
INLINE float likeness(float x, float y) { return x * x - 64 * (x - y) * (x - y); }

/* Key i of a sample, for rows that see some `keys`. */
INLINE int sampled_key(int sample, int i, Range keys, int diagonal) {
    if (sample == 0) return keys.begin + (int)((u64)(2 * i + 1) * (u32)(keys.end - keys.begin) / (2 * SAMPLE_KEYS));
    int key = sample == 1 ? keys.begin + i : sample == 2 ? keys.end - 1 - i : diagonal - i;
    return clamp_int(key, keys.begin, keys.end - 1);
}

/* `squares` is the sum of those of delta's terms, and `mean_key` the largest element of a sample's mean. Their
 * product is about dQ's largest error, in units of the dtype's eps. */
INLINE int rounding_shows(float scale, float squares, float mean_key) {
    return squares * (scale * mean_key) * (scale * mean_key) > 0.25f;
}

/* A row whose weights add up to less than lse's rounding allows has keys that this call lacks, as in a ring. Its delta
 * stays as it is. */
INLINE int is_whole_row(float weights, float lse) {
    float size = lse < 0 ? -lse : lse, slack = 0x1p-15f + (size < 4096 ? size : 4096) * 0x1p-22f;
    return weights > 1 - slack && weights < 1 + slack;
}

/* Keys elsewhere may weigh next to nothing and have large values. So only what rounding can explain is an error. */
INLINE int is_rounding(float error, float squares, int dtype) {
    float units = error * (dtype == DTYPE_F16 ? 0x1p9f : 0x1p6f);
    return units * units <= squares;
}

#endif
