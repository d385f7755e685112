/* The carry of carry.h for a forward, where it also holds each row's reference and sum. Every run of keys takes a
 * reference of its own, so a heavy key makes the weights underflow only in the run that it lies in.
 *
 * A thread has `rows` rows, 1 or 2, with a `top` and a `sum` as in Rows. Value i of o is in row i / 2 % rows. */
#ifndef SUM_ROWS_CARRY_H
#define SUM_ROWS_CARRY_H

#include "score/softmax.h"
#include "sum/carry.h"

/* Fewer than RUN_TERMS: in f16 each key may lose 2^-25 of the run's heaviest. And lse has fp32's precision, while each
 * block may round a row's sum by 2^-24. */
#define RUN_KEYS(block_n) ((block_n) <= 64 ? 8192 : 16384)

/* How far a run's reference may lie below the carry's. The rest that stays in o then cannot overflow. */
#define RUN_DEPTH 16.0f

/* The carry begins with a piece for each row, which holds these. */
#define ROWS_CARRY_PIECES(count, stage) (2 + CARRY_PIECES(count, stage))
enum { CARRIED_TOP, CARRIED_SUM, CARRIED_SUM_REST };

/* The rows' part of rows_carry_add. Returns what carry_add needs for o. `carry` must have had hidden_zero added. */
INLINE CarryFactors carry_rows(Carried *carry, float *top, float *sum, int rows, int is_first, int is_last) {
    CarryFactors factors;
    UNROLL for (int r = 0; r < rows; r++) {
        Carried none = {{LOWEST_FLOAT, 0, 0, 0}}, *kept = &carry[r], row = is_first ? none : *kept;
        float *carried = row.values;

        /* Each change of reference rounds the whole sum, so a small rise makes none. */
        float joint = top[r] - carried[CARRIED_TOP] > (is_last ? 0 : 1) ? top[r] : carried[CARRIED_TOP];
        float of_carry = reference_factor(carried[CARRIED_TOP], joint), of_run = reference_factor(top[r], joint);
        float term = multiply_add(sum[r], of_run, carried[CARRIED_SUM_REST] * of_carry);
        carried[CARRIED_SUM_REST] = add_keeping_rest(&carried[CARRIED_SUM], carried[CARRIED_SUM] * of_carry, term);
        carried[CARRIED_TOP] = joint;
        *kept = row;
        top[r] = is_last ? joint : joint - RUN_DEPTH;
        sum[r] = is_last ? carried[CARRIED_SUM] : 0;
        UNROLL for (int i = r; i < 2; i++) {
            factors.of_carry[i] = of_carry;
            factors.of_run[i] = of_run;
            factors.of_rest[i] = reference_factor(joint, top[r]);
        }
    }
    return factors;
}

/* Ends a run. After the last one the rows and o are those of all runs, and no reference has fallen.
 *
 * Before that the rows are left with no sum, with the lowest reference that the next run may have, and with what the
 * carry cannot hold in o. An FP8 result does not need that rest, and may begin afresh. */
INLINE void rows_carry_add(Carried *carry, int stage, float *top, float *sum, int rows, float *o, int count,
                           int is_first, int is_last) {
    carry += hidden_zero();
    carry_add(carry + 2, stage, o, count, carry_rows(carry, top, sum, rows, is_first, is_last), is_first, is_last);
}

#endif
