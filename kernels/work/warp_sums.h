/* Sums over the lanes of a warp. */
#ifndef WORK_WARP_SUMS_H
#define WORK_WARP_SUMS_H

#include "ptx/ptx.h"

INLINE u64 warp_read_wide(u64 x, int lane) {
    return (u64)warp_read((u32)(x >> 32), lane) << 32 | warp_read((u32)x, lane);
}

/* Of this lane's value and those of all lanes before it. `is_wide` is a constant: the sum may pass 32 bits. */
INLINE u64 running_sum(u64 sum, int is_wide) {
    int lane = (int)(thread_index() % 32);
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        int from = max_int(lane - distance, 0);
        u64 before = is_wide ? warp_read_wide(sum, from) : warp_read((u32)sum, from);
        if (lane >= distance) sum += before;
    }
    return sum;
}

INLINE u32 warp_running_sum(u32 x) { return (u32)running_sum(x, 0); }

#endif
