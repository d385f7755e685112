/* Counts the steps of a backward's long sum, and closes its runs. See carry.h. */
#ifndef TILE_RUNS_H
#define TILE_RUNS_H

#include "tile/carry.h"

/* wgmma's results may be read only behind a pin. One at the end of every step would make ptxas copy them. */
INLINE void settle(float *sums, int count) {
#if TARGET == 90
    pin_floats(sums, count);
#else
    (void)sums, (void)count;
#endif
}

/* Follows each step of `terms` terms, a power of two. `done` counts that step too. */
INLINE void end_step(Carried *carry, float *sums, int count, u32 done, int terms) {
    if (__builtin_expect(done % (u32)(RUN_TERMS / terms) != 0, 1)) return;
    settle(sums, count);
    carry_take(carry, sums, count, done == (u32)(RUN_TERMS / terms));
}

INLINE void end_sum(const Carried *carry, float *sums, int count, u32 done, int terms) {
    settle(sums, count);
    if (done >= (u32)(RUN_TERMS / terms)) carry_return(carry, sums, count);
}

#endif
