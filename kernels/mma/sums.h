/* The fp32 sums of dQ. A tile of them is cut into patches of 16 rows by 8 columns, one mma's result each, in row-major
 * order. Within a patch the order is the one in which a warp's additions fill whole lines.
 *
 * A sequence's last rows, if they are fewer than 16, are plain rows instead. So no length makes the sums outgrow dQ. */
#ifndef MMA_SUMS_H
#define MMA_SUMS_H

#include "ptx/ptx.h"

enum { PATCH_FLOATS = 16 * 8, SUM_FLOATS = QUERIES * DIM_QK };

/* Where a lane's value i lies in its patch. */
INLINE u32 patch_slot(u32 lane, u32 i) { return TARGET >= 90 ? 4 * lane + i : 32 * i + lane; }

INLINE void patch_add(float *patch, const float *four) {
    float *own = patch + patch_slot(thread_index() % 32, 0);
#if TARGET >= 90
    atomic_add_floats(own, four);
#else
    UNROLL for (u32 i = 0; i < 4; i++) atomic_add_float(own + patch_slot(0, i), four[i]);
#endif
}

/* The same for a patch at `column` of the last `rows` rows. */
INLINE void last_rows_add(float *first_row, int rows, int column, const float *four) {
    int lane = (int)(thread_index_anew() % 32);
    UNROLL for (int i = 0; i < 4; i++) {
        int row = lane / 4 + 8 * (i / 2);
        if (row < rows) atomic_add_float(first_row + (u32)(row * DIM_QK + column + 2 * (lane % 4) + i % 2), four[i]);
    }
}

INLINE void patch_store(float *patch, const float *four) {
    float *own = patch + patch_slot(thread_index_anew() % 32, 0);
    FourFloats together = {{four[0], four[1], four[2], four[3]}};
    if (TARGET >= 90) *(FourFloats *)own = together;
    UNROLL for (u32 i = 0; TARGET < 90 && i < 4; i++) own[patch_slot(0, i)] = four[i];
}

/* patch_gather for the last `rows` rows. */
INLINE void last_rows_gather(float *sixteen, const float *first_row, int rows, int column, int row) {
    UNROLL for (int i = 0; i < 4; i++) {
        if (row + 8 * (i / 2) >= rows) continue;
        FourFloats four = *(const FourFloats *)(first_row + (u32)((row + 8 * (i / 2)) * DIM_QK + column + 4 * (i % 2)));
        UNROLL for (int j = 0; j < 4; j++) sixteen[4 * i + j] += four.values[j];
    }
}

/* Adds the rows `row` and `row + 8` of a patch, one after the other, to `sixteen`. */
INLINE void patch_gather(float *sixteen, const float *patch, u32 row) {
    UNROLL for (u32 piece = 0; piece < 4; piece++) {
        FourFloats four =
            *(const FourFloats *)(patch + (TARGET >= 90 ? patch_slot(4 * row + piece, 0) : patch_slot(4 * row, piece)));
        UNROLL for (u32 j = 0; j < 4; j++) {
            u32 lane = TARGET >= 90 ? piece : j, i = TARGET >= 90 ? j : piece;
            sixteen[i / 2 * 8 + 2 * lane + i % 2] += four.values[j];
        }
    }
}

#endif
