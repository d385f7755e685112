/* A grid too small to fill the chip cuts each item into splits. They leave fp32 records, which sum_parts adds up. */
#ifndef HOPPER_SPLITS_H
#define HOPPER_SPLITS_H

#include "hopper/spec.h"
#include "ptx/ptx.h"

/* Record number `strip` of ticket `ticket`, for an accumulator of at most `dim` columns. */
INLINE char *split_record(char *records, u32 ticket, int strips, int strip, int dim) {
    return records + ((u64)ticket * (u32)strips + (u32)strip) * SPLIT_RECORD_BYTES(dim);
}

INLINE void split_store(char *record, SplitLane lane, const float *values, int dim) {
    u32 index = thread_index() % 32;
    ((SplitLane *)record)[index] = lane;
    UNROLL for (int i = 0; i < dim / 8; i++) {
        u32 four[4];
        UNROLL for (int j = 0; j < 4; j++) four[j] = bits_of_float(values[4 * i + j]);
        global_store_words(record + SPLIT_RECORD_BYTES(8 * i) + (u64)(16 * index), four);
    }
}

#endif
