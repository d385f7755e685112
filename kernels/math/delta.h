/* When a row's delta, the sum of dO * o, must be found again from its keys.
 *
 * o comes in 16 bits, and dQ gets delta's error times the row's mean key. Unfused attention has such errors too, but
 * one for each key, and they average out. So do the differences between the rows of o. The rounding therefore stands
 * out where rows of o are alike, and breaks the accuracy rule if the keys have a mean as well. */
#ifndef MATH_DELTA_H
#define MATH_DELTA_H

#include "math/language.h"

#define DELTA_SAMPLE 16 /* the keys that stand for those of a row */

/* Summed over the columns of two rows, it is positive if they are four times as large as their spread. */
INLINE float likeness(float x, float y) { return x * x - 8 * (x - y) * (x - y); }

/* Evenly spaced among `count` keys. */
INLINE int sampled_key(int i, int count) { return (int)((u64)(2 * i + 1) * (u32)count / (2 * DELTA_SAMPLE)); }

/* `squares` is the sum of those of delta's terms, and `mean_key` the largest element of the sample's mean. Their
 * product is about dQ's largest error, in units of the dtype's eps. */
INLINE int rounding_shows(float scale, float squares, float mean_key) {
    return squares * (scale * mean_key) * (scale * mean_key) > 0.25f;
}

/* A row whose weights add up to less has keys that this call lacks, as in a ring. Its delta stays as it is. */
INLINE int is_whole_row(float weights) { return weights > 1 - 0x1p-12f && weights < 1 + 0x1p-12f; }

#endif
