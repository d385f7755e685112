/* A grid too small to fill the chip cuts each item into splits. They leave fp32 records, which sum_parts adds up. */
#ifndef HOPPER_SPLITS_H
#define HOPPER_SPLITS_H

#include "hopper/spec.h"
#include "ptx/ptx.h"

/* Record number `strip` of ticket `ticket`, for an accumulator of at most `dim` columns. */
INLINE char *split_record(char *records, u32 ticket, int strips, int strip, int dim) {
    return records + ((u64)ticket * (u32)strips + (u32)strip) * SPLIT_RECORD_BYTES(dim);
}

/* A lane's four values from this column on, which is a multiple of 8. */
INLINE u64 split_values_at(int column) { return SPLIT_RECORD_BYTES(column) + (u64)(thread_index() % 32 * 16); }

INLINE void split_store(char *record, SplitRows rows, const float *values, int dim) {
    if (thread_index() % 4 == 0) ((SplitRows *)record)[thread_index() % 32 / 4] = rows;
    sync_warp(); /* without it ptxas takes the caller's loop for divergent, and gives up the uniform registers */
    UNROLL for (int i = 0; i < dim / 8; i++) {
        u32 four[4];
        UNROLL for (int j = 0; j < 4; j++) four[j] = bits_of_float(values[4 * i + j]);
        global_store_words(record + split_values_at(8 * i), four);
    }
}

#endif
