/* Long sums. The tensor cores round their fp32 accumulator towards zero, by about 1e-7 for each 16 terms, and a plain
 * fp32 sum drifts too. So a sum is made in runs. When a run is full, the accumulator moves to a carry, and at the end,
 * if any run was closed, the carry is added back.
 *
 * A carry is a thread's array of CARRY_PIECES, which lies in local memory. Declare it by itself: it would take a struct
 * around it there too. Close runs outside the hot loop, with no product in flight. A short sum never touches it.
 *
 * The code for this is kept short. A launch fetches only the start of a kernel, and whatever it pushes beyond that
 * arrives microseconds late. */
#ifndef SUM_CARRY_H
#define SUM_CARRY_H

#include "ptx/ptx.h"

/* The most terms in a run, for a result of type MMA_DTYPE. They lose a fifth of its epsilon, or less. In fp32
 * the tensor cores do not hold the sum, and it is the roundings of 128 additions that count. */
#define RUN_TERMS (IN_IS_F32 ? 1 << 12 : MMA_DTYPE == DTYPE_F16 ? 1 << 15 : 1 << 17)

/* Keeps the end of a run out of the way of a short sum's code and registers. */
#define USUALLY(condition) __builtin_expect(condition, 1)

typedef FourFloats Carried;

/* How a run reaches its carry. Staged sums pass through the carry's first pieces, so that a rolled loop can reach them.
 * In place takes more code, and fewer registers. */
enum { CARRY_IN_PLACE = 0, CARRY_STAGED = 8 };

/* The carry of so many sums. */
#define CARRY_PIECES(count, stage) ((stage) + (count) / 4)

/* 0, which no compiler can know. With constant indices alone, ptxas would keep a carry in registers. */
INLINE int hidden_zero(void) { return (int)((cta_index() & thread_index_anew()) / cta_count()); }

/* Sets *total to before + term, and returns what that lost in rounding. */
INLINE float add_keeping_rest(float *total, float before, float term) {
    float sum = before + term, rest = term - (sum - before);
    *total = sum;
    return abs_float(rest) <= abs_float(sum) ? rest : 0; /* an infinity stays one */
}

/* Factors for the first two values of each four, and for the others. */
typedef struct {
    float of_carry[2], of_run[2], of_rest[2];
} CarryFactors;

/* Adds a run's value i to its total. Returns the total after the last run, and before that what the total cannot hold.
 */
INLINE float carry_value(float *total, float value, int i, const CarryFactors *f, int is_last) {
    float rest = add_keeping_rest(total, *total * f->of_carry[i / 2 % 2], value * f->of_run[i / 2 % 2]);
    return is_last ? *total : rest * f->of_rest[i / 2 % 2];
}

/* The sums pass through the stage, a few pieces at a time. */
INLINE void carry_in_pieces(Carried *stage, Carried *totals, float *sums, int pieces, const CarryFactors *f,
                            int is_first, int is_last) {
    UNROLL for (int i = 0; i < pieces; i++) {
        Carried piece = {{sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]}};
        stage[i] = piece;
    }
    NO_UNROLL for (int i = 0; i < pieces; i++) {
        Carried none = {{0, 0, 0, 0}}, total = is_first ? none : totals[i], run = stage[i];
        UNROLL for (int j = 0; j < 4; j++) run.values[j] = carry_value(&total.values[j], run.values[j], j, f, is_last);
        totals[i] = total;
        stage[i] = run;
    }
    UNROLL for (int i = 0; i < pieces; i++) {
        Carried piece = stage[i];
        UNROLL for (int j = 0; j < 4; j++) sums[4 * i + j] = piece.values[j];
    }
}

INLINE void carry_in_place(volatile float *totals, float *sums, int count, const CarryFactors *f, int is_first,
                           int is_last) {
    NO_UNROLL for (int i = 0; is_first && i < count; i++) totals[i] = 0;
    UNROLL for (int i = 0; i < count; i++) {
        float total = totals[i];
        sums[i] = carry_value(&total, sums[i], i, f, is_last);
        if (!is_last) totals[i] = total;
    }
}

/* Adds a run to the carry, and leaves carry_value's results in `sums`, so the next run must add to them. `carry` must
 * have had hidden_zero added. */
INLINE void carry_add(Carried *carry, int stage, float *sums, int count, CarryFactors factors, int is_first,
                      int is_last) {
    if (!stage) carry_in_place((float *)carry, sums, count, &factors, is_first, is_last);
    UNROLL for (int first = 0; stage && first < count / 4; first += CARRY_STAGED) {
        carry_in_pieces(carry, carry + CARRY_STAGED + first, sums + 4 * first, min_int(count / 4 - first, CARRY_STAGED),
                        &factors, is_first, is_last);
    }
}

#endif
