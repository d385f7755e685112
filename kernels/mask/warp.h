/* What the lanes of a builder's warp, which is a whole CTA, work out together. */
#ifndef MASK_WARP_H
#define MASK_WARP_H

#include "mask/spec.h"
#include "work/warp_sums.h"

INLINE int own_lane(void) { return (int)thread_index(); }

INLINE u32 warp_total(u32 x) { return warp_read(warp_running_sum(x), 31); }

/* Divides *index, which is not negative, by `size`, and returns the remainder. */
INLINE int take_digit(i64 *index, int size) {
    i64 whole = *index;
    *index = floor_divide(whole, size);
    return (int)(whole - *index * size);
}

#endif
