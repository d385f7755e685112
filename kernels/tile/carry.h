/* Long sums. The tensor cores round their fp32 accumulator towards zero, by about 1e-7 for each 16 terms, and a plain
 * fp32 sum drifts too. So a sum is made in runs. When a run is full, the accumulator moves to a carry, and at the end,
 * if any run was closed, the carry is added back.
 *
 * A carry is a thread's array of CARRY_PIECES, which lies in local memory. Declare it by itself: it would take a struct
 * around it there too. Close runs outside the hot loop, with no product in flight. A short sum never touches it.
 *
 * The code for this is kept short. A launch fetches only the start of a kernel, and whatever it pushes beyond that
 * arrives microseconds late. */
#ifndef TILE_CARRY_H
#define TILE_CARRY_H

#include "ptx/ptx.h"

/* The most terms in a run, for a result of type DTYPE. They lose a fifth of its epsilon, or less. */
#define RUN_TERMS (DTYPE == DTYPE_F16 ? 1 << 15 : 1 << 17)

/* Keeps the end of a run out of the way of a short sum's code and registers. */
#define USUALLY(condition) __builtin_expect(condition, 1)

typedef struct ALIGNED(16) {
    float values[4];
} Carried;

/* The carry of so many sums. They pass through its first pieces, so that a rolled loop can reach them. */
#define CARRY_PIECES(count) (CARRY_STAGE + (count) / 4)
enum { CARRY_STAGE = 8 };

#if TARGET == 89 && defined(FP8_DTYPE)
#define CARRY_IS_STAGED 0 /* there it makes the main loop spill */
#else
#define CARRY_IS_STAGED 1
#endif

/* 0, which no compiler can know. With constant indices alone, ptxas would keep a carry in registers. */
INLINE int hidden_zero(void) { return (int)((block_index() & thread_index_anew()) / block_count()); }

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
INLINE float carry_value(float *total, float value, int i, const CarryFactors *f, int is_first, int is_last) {
    float before = is_first ? 0 : *total * (i & 2 ? f->of_carry[1] : f->of_carry[0]);
    float rest = add_keeping_rest(total, before, value * (i & 2 ? f->of_run[1] : f->of_run[0]));
    return is_last ? *total : rest * (i & 2 ? f->of_rest[1] : f->of_rest[0]);
}

/* Adds a run to the carry, and leaves carry_value's results in `sums`, so the next run must add to them. */
INLINE void carry_add(Carried *carry, float *sums, int count, CarryFactors factors, int is_first, int is_last) {
    carry += hidden_zero();
    float *stage = (float *)carry, *totals = (float *)(carry + CARRY_STAGE);
    UNROLL for (int i = 0; !CARRY_IS_STAGED && i < count; i++) {
        sums[i] = carry_value(&totals[i], sums[i], i, &factors, is_first, is_last);
    }
    UNROLL for (int first = 0; CARRY_IS_STAGED && first < count; first += 4 * CARRY_STAGE) {
        int pieces = min_int((count - first) / 4, CARRY_STAGE);
        UNROLL for (int i = 0; i < pieces; i++) {
            const float *four = &sums[first + 4 * i];
            Carried piece = {{four[0], four[1], four[2], four[3]}};
            carry[i] = piece;
        }
        NO_UNROLL for (int i = 0; i < 4 * pieces; i++) {
            stage[i] = carry_value(&totals[first + i], stage[i], i, &factors, is_first, is_last);
        }
        UNROLL for (int i = 0; i < pieces; i++) {
            Carried piece = carry[i];
            UNROLL for (int j = 0; j < 4; j++) sums[first + 4 * i + j] = piece.values[j];
        }
    }
}

#endif
