/* Division by a number that is known before a launch. The host includes this too. */
#ifndef MATH_DIVISOR_H
#define MATH_DIVISOR_H

#include "math/language.h"

/* Divides a number below 2^29 by a multiplication. With a magic of 0 every quotient is 0. */
typedef struct {
    int value;
    u32 magic;
    int shift;
} Divisor;

INLINE Divisor divisor_of(int value) {
    Divisor divisor = {value, 0, 29};
    while (1 << (divisor.shift - 29) < value) divisor.shift++;
    divisor.magic = (u32)((1ull << divisor.shift) / (u32)value + 1);
    return divisor;
}

INLINE int quotient(int number, Divisor by) { return (int)((u64)(u32)number * by.magic >> by.shift); }
INLINE int rest(int number, Divisor by) { return number - quotient(number, by) * by.value; }

#endif
