/* The carry of carry.h for a forward, where it also holds each row's reference and sum. Every run of keys takes a
 * reference of its own, so a heavy key makes the weights underflow only in the run that it lies in.
 *
 * A thread has `rows` rows, 1 or 2, with a `top` and a `sum` as in Rows. Value i of o is in row i / 2 % rows. */
#ifndef TILE_ROWS_CARRY_H
#define TILE_ROWS_CARRY_H

#include "tile/carry.h"
#include "tile/softmax.h"

/* Fewer than RUN_TERMS: in f16 each key may lose 2^-25 of the run's heaviest. And lse has fp32's precision, while each
 * block may round a row's sum by 2^-24. */
#define RUN_KEYS(block_n) ((block_n) <= 64 ? 8192 : 16384)

/* How far a run's reference may lie below the carry's. The rest that stays in o then cannot overflow. */
#define RUN_DEPTH 16.0f

/* A carry has these for each of two rows, and then the values of o. */
enum { CARRIED_TOP = 0, CARRIED_SUM = 2, CARRIED_SUM_REST = 4, CARRIED_VALUES = 6 };

/* Closes a run. The rows are left with no sum, with the lowest reference that the next run may have, and with what the
 * carry cannot hold in o. An FP8 result does not need that rest, and may begin afresh. */
INLINE void rows_carry_take(Carried *carry, float *top, float *sum, int rows, float *o, int count, int is_first) {
    float of_carry[2], of_run[2], of_rest[2];
    carry += hidden_zero();
    if (is_first) { /* unrolled, this costs the kernels' hot loops registers */
        NO_UNROLL for (int i = 0; i < CARRIED_VALUES + count; i++) carry[i] = i < CARRIED_SUM ? LOWEST_FLOAT : 0;
    }
    UNROLL for (int r = 0; r < rows; r++) {
        /* Each change of reference rounds the whole sum, so a small rise makes none. */
        float before = carry[CARRIED_TOP + r], joint = top[r] - before > 1 ? top[r] : before;
        of_carry[r] = reference_factor(before, joint);
        of_run[r] = reference_factor(top[r], joint);
        float term = multiply_add(sum[r], of_run[r], carry[CARRIED_SUM_REST + r] * of_carry[r]);
        carry[CARRIED_SUM_REST + r] =
            add_keeping_rest(&carry[CARRIED_SUM + r], carry[CARRIED_SUM + r] * of_carry[r], term);
        carry[CARRIED_TOP + r] = joint;
        top[r] = joint - RUN_DEPTH;
        sum[r] = 0;
        of_rest[r] = reference_factor(joint, top[r]);
    }
    UNROLL for (int i = 0; i < count; i++) {
        int r = i / 2 % rows;
        Carried *value = &carry[CARRIED_VALUES + i];
        o[i] = add_keeping_rest(value, *value * of_carry[r], o[i] * of_run[r]) * of_rest[r];
    }
}

/* Adds the carry to the last run. No reference falls. */
INLINE void rows_carry_return(const Carried *carry, float *top, float *sum, int rows, float *o, int count) {
    float of_carry[2], of_run[2];
    carry += hidden_zero();
    UNROLL for (int r = 0; r < rows; r++) {
        float before = carry[CARRIED_TOP + r], joint = max_float(before, top[r]);
        of_carry[r] = reference_factor(before, joint);
        of_run[r] = reference_factor(top[r], joint);
        sum[r] = multiply_add(carry[CARRIED_SUM + r], of_carry[r], sum[r] * of_run[r]);
        top[r] = joint;
    }
    UNROLL for (int i = 0; i < count; i++) o[i] =
        multiply_add(carry[CARRIED_VALUES + i], of_carry[i / 2 % rows], o[i] * of_run[i / 2 % rows]);
}

#endif
