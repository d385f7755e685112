/* Long sums of P V. The FP8 tensor cores keep 13 bits and round towards zero, so a sum that stayed in their accumulator
 * would wear away, and small terms would never reach it. Terms of one sign lose 1% for each 1,000 keys.
 *
 * From time to time a warp therefore adds accumulator and carry in fp32. The upper 16 bits of each total become the new
 * carry, and the rest, less than 2^-7 of it, stays in the accumulator. That loses nothing, in half the memory.
 *
 * The rest grows with the sum, and would itself hide small terms in the end. So this near carry serves one run of
 * sum/rows_carry.h at a time. */
#ifndef HOPPER_FP8_CARRY_H
#define HOPPER_FP8_CARRY_H

#include "hopper/fp8_spec.h"
#include "score/softmax.h"

/* Indexed by lane. A thread reads only what it has written. */
typedef struct {
    FourFloats halves[DIM_V / 16][32];
    FourFloats tops[32]; /* the rows' reference when the halves were written */
} NearCarry;

STATIC_ASSERT(sizeof(NearCarry) == FP8_CARRY_BYTES(DIM_V), "the spec's size is wrong");

/* A word holds two values. The second is the whole word as a float: the first's bits only add to its rounding. */
INLINE float carried_value(float word, int which) { return which ? word : float_of_bits(bits_of_float(word) << 16); }

INLINE void near_carry_add(const NearCarry *carry, int lane, const Rows *rows, float *o) {
    FourFloats tops = carry->tops[lane];
    float factor[2];
    UNROLL for (int r = 0; r < 2; r++) factor[r] = reference_factor(tops.values[r], rows->top[r]);
    UNROLL for (int i = 0; i < DIM_V / 16; i++) {
        FourFloats piece = carry->halves[i][lane];
        UNROLL for (int j = 0; j < 8; j++) {
            o[8 * i + j] = multiply_add(carried_value(piece.values[j / 2], j % 2), factor[j / 2 % 2], o[8 * i + j]);
        }
    }
}

INLINE void near_carry_take(NearCarry *carry, int lane, const Rows *rows, float *o) {
    FourFloats tops = {{rows->top[0], rows->top[1], 0, 0}};
    carry->tops[lane] = tops;
    UNROLL for (int i = 0; i < DIM_V / 16; i++) {
        FourFloats piece;
        float *x = &o[8 * i];
        UNROLL for (int j = 0; j < 4; j++) {
            piece.values[j] =
                float_of_bits(permute_bytes(bits_of_float(x[2 * j]), bits_of_float(x[2 * j + 1]), 0x7632));
        }
        carry->halves[i][lane] = piece;
        UNROLL for (int j = 0; j < 8; j++) x[j] -= carried_value(piece.values[j / 2], j % 2);
    }
}

#endif
