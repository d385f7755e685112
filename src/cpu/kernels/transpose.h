/* Between rows and columns. */
#ifndef RG_CPU_KERNELS_TRANSPOSE_H
#define RG_CPU_KERNELS_TRANSPOSE_H

#include "cpu/kernels/math.h"

/* `mask` is the type of the indices. */
#if defined(__clang__) || __GNUC__ >= 12
#define SHUFFLE(mask, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(mask, a, b, ...) __builtin_shuffle(a, b, (mask){__VA_ARGS__})
#endif

typedef float aliased_quad __attribute__((vector_size(16), may_alias));
typedef int quad_indices __attribute__((vector_size(16)));

VECTOR_INLINE void transpose_quads(const float *in, ptrdiff_t in_pitch, float *out, ptrdiff_t out_pitch) {
    quad a = *(const aliased_quad *)in, b = *(const aliased_quad *)(in + in_pitch);
    quad c = *(const aliased_quad *)(in + 2 * in_pitch), d = *(const aliased_quad *)(in + 3 * in_pitch);
    quad ab_low = SHUFFLE(quad_indices, a, b, 0, 4, 1, 5), ab_high = SHUFFLE(quad_indices, a, b, 2, 6, 3, 7);
    quad cd_low = SHUFFLE(quad_indices, c, d, 0, 4, 1, 5), cd_high = SHUFFLE(quad_indices, c, d, 2, 6, 3, 7);
    *(aliased_quad *)out = SHUFFLE(quad_indices, ab_low, cd_low, 0, 1, 4, 5);
    *(aliased_quad *)(out + out_pitch) = SHUFFLE(quad_indices, ab_low, cd_low, 2, 3, 6, 7);
    *(aliased_quad *)(out + 2 * out_pitch) = SHUFFLE(quad_indices, ab_high, cd_high, 0, 1, 4, 5);
    *(aliased_quad *)(out + 3 * out_pitch) = SHUFFLE(quad_indices, ab_high, cd_high, 2, 3, 6, 7);
}

#if LANES == 16
/* Each round zips the upper half of the rows with the lower, which moves one bit of an index from its row to its
 * column. */
VECTOR_INLINE void transpose_vectors(const float *in, ptrdiff_t in_pitch, float *out, ptrdiff_t out_pitch) {
    vec rows[2][LANES];
    UNROLLED
    for (int i = 0; i < LANES; i++) rows[0][i] = vec_load(in + i * in_pitch);
    UNROLLED
    for (int round = 0; round < 4; round++) {
        UNROLLED
        for (int i = 0; i < LANES / 2; i++) {
            vec a = rows[round % 2][i], b = rows[round % 2][i + LANES / 2], *zipped = rows[1 - round % 2] + 2 * i;
            zipped[0] = SHUFFLE(ints, a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            zipped[1] = SHUFFLE(ints, a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
        }
    }
    UNROLLED
    for (int i = 0; i < LANES; i++) vec_store(out + i * out_pitch, rows[0][i]);
}
#endif

static void transpose(const float *from, ptrdiff_t from_pitch, int rows, int columns, float *to, ptrdiff_t to_pitch) {
#if LANES == 16
    if (rows % LANES == 0 && columns % LANES == 0) {
        for (int j = 0; j < columns; j += LANES)
            for (int i = 0; i < rows; i += LANES)
                transpose_vectors(from + i * from_pitch + j, from_pitch, to + j * to_pitch + i, to_pitch);
        return;
    }
#endif
    for (int j = 0; j < columns; j += 4)
        for (int i = 0; i < rows; i += 4)
            transpose_quads(from + i * from_pitch + j, from_pitch, to + j * to_pitch + i, to_pitch);
}

#endif
