/* Long sums. The tensor cores round their fp32 accumulator towards zero, by about 1e-7 for each 16 terms, and a plain
 * fp32 sum drifts too. So a sum is made in runs. When a run is full, the accumulator moves to a carry, and at the end,
 * if any run was closed, the carry is added back.
 *
 * A carry is a thread's array of Carried, which lies in local memory. Declare it by itself: it would take a struct
 * around it there too. Close runs outside the hot loop, with no product in flight. A short sum never touches it. */
#ifndef TILE_CARRY_H
#define TILE_CARRY_H

#include "ptx/ptx.h"

/* The most terms in a run, for a result of type DTYPE. They lose a fifth of its epsilon, or less. */
#define RUN_TERMS (DTYPE == DTYPE_F16 ? 1 << 15 : 1 << 17)

/* Keeps the end of a run out of the way of a short sum's code and registers. */
#define USUALLY(condition) __builtin_expect(condition, 1)

typedef volatile float Carried;

/* 0, which no compiler can know. With constant indices alone, ptxas would keep a carry in registers. */
INLINE int hidden_zero(void) { return (int)((block_index() & thread_index_anew()) / block_count()); }

/* Sets *total to before + term, and returns what that lost in rounding. */
INLINE float add_keeping_rest(Carried *total, float before, float term) {
    float sum = before + term, rest = term - (sum - before);
    *total = sum;
    return abs_float(rest) <= abs_float(sum) ? rest : 0; /* an infinity stays one */
}

/* Closes a run. What the carry cannot hold stays in `sums`, so the next run must add to them. */
INLINE void carry_take(Carried *carry, float *sums, int count, int is_first) {
    carry += hidden_zero();
    UNROLL for (int i = 0; i < count; i++) sums[i] = add_keeping_rest(&carry[i], is_first ? 0 : carry[i], sums[i]);
}

INLINE void carry_return(const Carried *carry, float *sums, int count) {
    carry += hidden_zero();
    UNROLL for (int i = 0; i < count; i++) sums[i] += carry[i];
}

#endif
