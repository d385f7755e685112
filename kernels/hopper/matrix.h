/* Matrices in shared memory, as spec.h lays them out: moving them by TMA, through registers and into wgmma.
 * `rows` is always the height of the whole matrix, which sets the distance between its panels. */
#ifndef HOPPER_MATRIX_H
#define HOPPER_MATRIX_H

#include "hopper/spec.h"
#include "io/ragged.h"
#include "ptx/ptx.h"

/* ---- TMA: one box for each panel, from the sequence's row `row` on ---- */

INLINE void matrix_load(u32 to, int rows, int dim, const TensorMap *map, Origin origin, int row, u32 barrier,
                        u64 policy) {
    UNROLL for (int i = 0; i < PANELS(dim); i++) {
        int at[5] = {64 * i, origin.head, origin.row + row, origin.low, origin.high};
        tma_load(to + i * rows * ROW_BYTES, map, at, barrier, policy);
    }
}

INLINE void panel_store(u32 from, int panel, const TensorMap *map, Origin origin, int row, u64 policy) {
    int at[5] = {64 * panel, origin.head, origin.row + row, origin.low, origin.high};
    tma_store(map, at, from, policy);
}

INLINE void matrix_store(u32 from, int dim, const TensorMap *map, Origin origin, int row, u64 policy) {
    UNROLL for (int i = 0; i < PANELS(dim); i++) panel_store(from + i * 64 * ROW_BYTES, i, map, origin, row, policy);
    bulk_commit();
}

/* ---- Fragments: 16 columns of a warp's 16 rows, as four registers in the layout of an A operand ---- */

/* Where this lane points load_matrices and store_matrices for the fragment i of the rows from 16 * warp on. */
INLINE u32 fragment_offset(int rows, int warp, int i) {
    u32 lane = thread_index() % 32, row = 16 * warp + lane % 16, chunk = (lane / 16) ^ (lane % 8);
    return i / 4 * rows * ROW_BYTES + ((row * ROW_BYTES + 16 * chunk) ^ (i % 4 * 32));
}

/* The same within a matrix of 64 rows. Swizzling last keeps one offset in a register across a loop, and not four. */
INLINE u32 fragment_address(u32 matrix, int warp, int i) {
    return ((matrix + fragment_offset(64, warp, 0)) ^ (i % 4 * 32)) + i / 4 * 64 * ROW_BYTES;
}

INLINE void fragments_load(u32 *fragments, int dim, u32 matrix, int warp) {
    UNROLL for (int i = 0; i < dim / 16; i++) load_matrices(&fragments[4 * i], matrix + fragment_offset(64, warp, i));
}

/* Rounds an accumulator of `dim` columns into the matrix. A thread's two rows have a factor each. */
INLINE void accumulator_store(u32 matrix, int warp, const float *values, int dim, float upper, float lower) {
    UNROLL for (int i = 0; i < dim / 16; i++) {
        u32 fragment[4];
        UNROLL for (int j = 0; j < 4; j++) {
            float factor = j % 2 ? lower : upper;
            fragment[j] = pack_pair(values[8 * i + 2 * j] * factor, values[8 * i + 2 * j + 1] * factor);
        }
        store_matrices(fragment_address(matrix, warp, i), fragment);
    }
}

/* Rounds a thread's row r of an accumulator straight into global memory, up to column `columns`; `row` may be NULL.
 * Neighbours swap pairs first, so that a quad writes whole sectors. */
INLINE void row_store(char *row, int columns, const float *values, int dim, int r, float factor) {
    int odd = (int)thread_index() % 2, column = 8 * odd + (int)(thread_index() & 2) * 2;
    UNROLL for (int i = 0; i < dim / 16; i++) {
        const float *own = &values[8 * i + 2 * r];
        u32 left = pack_pair(own[0] * factor, own[1] * factor), right = pack_pair(own[4] * factor, own[5] * factor);
        u32 other = bits_of_float(warp_exchange(float_of_bits(odd ? left : right), 1));
        u64 four = odd ? (u64)right << 32 | other : (u64)other << 32 | left;
        if (row && 16 * i + column < columns) *(u64 *)(row + 2 * (i64)(16 * i + column)) = four;
    }
}

/* ---- wgmma operands ---- */

#define K_MAJOR 0  /* the summed index runs along a row */
#define MN_MAJOR 1 /* the summed index runs down the rows */

/* The low word of a descriptor, the only one that varies. */
INLINE u32 operand_of(u32 matrix, int rows) { return matrix >> 4 | (u32)(rows * ROW_BYTES >> 4) << 16; }

/* The same for a matrix that stays put over a loop. The compiler would keep each of its descriptors in a register. */
INLINE u32 fresh_operand(u32 matrix, int rows) {
    pin_words(&matrix, 1);
    return operand_of((u32)warp_uniform((int)matrix), rows);
}

/* The high word says: 1024 bytes between groups of 8 rows, and 128-byte swizzle. */
INLINE u64 descriptor_at(u32 operand, u32 bytes) {
    return (u64)(1024 >> 4 | 1u << 30) << 32 | (operand + (bytes >> 4));
}

/* The descriptors of the k-th 16 of the summed index. */
INLINE u64 k_major(u32 operand, int rows, int k) {
    return descriptor_at(operand, k / 4 * rows * ROW_BYTES + k % 4 * 32);
}
INLINE u64 mn_major(u32 operand, int k) { return descriptor_at(operand, k * 16 * ROW_BYTES); }

#endif
