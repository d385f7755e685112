/* Counts the steps of a backward's long sum, and closes its runs. See carry.h. */
#ifndef SUM_RUNS_H
#define SUM_RUNS_H

#include "sum/carry.h"

/* How many of the `left` steps fit into the run, after `done` steps of `terms` terms each, a power of two. */
INLINE int steps_in_run(u32 done, int left, int terms) {
    return min_int(left, RUN_TERMS / terms - (int)(done % (u32)(RUN_TERMS / terms)));
}

/* Follows those steps. `done` now counts them too, and after the last ones `sums` get the total. */
INLINE void end_steps(Carried *carry, float *sums, int count, u32 done, int terms, int are_last) {
    const CarryFactors ones = {{1, 1}, {1, 1}, {1, 1}};
    u32 run = (u32)(RUN_TERMS / terms);
    if (USUALLY(are_last ? done <= run : done == 0 || done % run != 0)) return;
#if TARGET == 90
    /* wgmma's results may be read only behind a pin. One at the end of every step would make ptxas copy them. */
    pin_floats(sums, count);
#endif
    carry_add(carry + hidden_zero(), CARRY_STAGED, sums, count, ones, done == run, are_last);
}

#endif
