#ifndef WORK_RUNNING_SUM_H
#define WORK_RUNNING_SUM_H

#include "ptx/ptx.h"

/* Of this lane's value and those of all lanes before it. */
INLINE u32 warp_running_sum(u32 sum) {
    int lane = (int)(thread_index() % 32);
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        u32 before = warp_read(sum, max_int(lane - distance, 0));
        if (lane >= distance) sum += before;
    }
    return sum;
}

#endif
