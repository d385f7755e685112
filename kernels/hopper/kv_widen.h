/* Widens a block of an FP8 cache to q's type, in place. That is exact, so the descales come after the products. */
#ifndef HOPPER_KV_WIDEN_H
#define HOPPER_KV_WIDEN_H

#include "hopper/matrix.h"

/* Of one of a row's pieces of 16 bytes, given the address of its first. */
INLINE u32 chunk_of_row(u32 row, int chunk) {
    return (row ^ (u32)(chunk % 8 * 16)) + (u32)(chunk / 8 * BLOCK_N * ROW_BYTES);
}

/* Eight values. */
INLINE void store_widened(u32 to, const float *narrow) {
    float wide[4];
    UNROLL for (int i = 0; i < 2; i++) {
        u32 pairs[2];
        unpack_fp8(pairs, bits_of_float(narrow[i]));
        UNROLL for (int j = 0; j < 2; j++) {
            if (MMA_DTYPE != DTYPE_F16) pairs[j] = pack_pair(f16_pair_low(pairs[j]), f16_pair_high(pairs[j]));
            wide[2 * i + j] = float_of_bits(pairs[j]);
        }
    }
    shared_store_floats(to, wide);
}

/* For a whole warp, each of whose lanes takes a row. Going from the right, it overwrites only what it has read. */
INLINE void widen_block(u32 matrix, int dim) {
    enum { AHEAD = 2 }; /* loads on their way */
    NO_UNROLL for (u32 own = thread_index() % 32; own < BLOCK_N; own += 32) {
        u32 row = matrix + own * ROW_BYTES + own % 8 * 16;
        float narrow[AHEAD + 1][4];
        UNROLL for (int chunk = dim / 16 - 1 + AHEAD; chunk >= 0; chunk--) {
            if (chunk >= AHEAD)
                shared_load_floats(narrow[(chunk - AHEAD) % (AHEAD + 1)], chunk_of_row(row, chunk - AHEAD));
            UNROLL for (int half = 0; chunk < dim / 16 && half < 2; half++) {
                store_widened(chunk_of_row(row, 2 * chunk + half), &narrow[chunk % (AHEAD + 1)][2 * half]);
            }
        }
    }
}

#endif
