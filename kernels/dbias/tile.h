/* Writes a square tile of dBias from a CTA's registers, summed along each token axis that it lacks. */
#ifndef DBIAS_TILE_H
#define DBIAS_TILE_H

#include "score/layout.h"

typedef struct {
    char *corner;
    i64 token, dim; /* strides, of which 0 asks for the sum */
    int dtype;
    int rows, keys; /* that the tensor has from the corner on */
} BiasTile;

INLINE void store_bias_element(char *to, int dtype, float value) {
    if (dtype == DTYPE_F32)
        *(float *)to = value;
    else
        *(u16 *)to = (u16)pack_pair(value, 0);
}

/* Thread i adds up the `size` values from i * across on, `along` apart, into the first of them. */
INLINE void fold(float *tile, int size, int across, int along) {
    int thread = (int)thread_index_anew();
    if (thread < size) {
        float sum = 0;
        for (int i = 0; i < size; i++) sum += tile[thread * across + i * along];
        tile[(u32)(thread * across)] = sum;
    }
    sync_cta();
}

/* The CTA has a warp for each 16 of the `size` rows, with its sums in QUAD_ROWS. `staged` is BIAS_TILE_BYTES of shared
 * memory that no thread is using. */
INLINE void store_bias_tile(BiasTile out, float *staged, const float *sums, int size) {
    int pitch = size + 1, thread = (int)thread_index_anew(), key = thread % size;
    ScorePlace place = place_of(QUAD_ROWS, thread / 32 * 16, 0, size, thread % 32);
    UNROLL for (int i = 0; i < size / 2; i++) {
        staged[query_of_score(place, i) * pitch + key_of_score(place, i)] = sums[i];
    }
    sync_cta();
    if (!out.token) fold(staged, size, 1, pitch);
    if (!out.dim) fold(staged, size, pitch, 1);

    int rows = out.token ? min_int(out.rows, size) : 1, keys = out.dim ? out.keys : 1;
    for (int row = thread / size; row < rows && key < keys; row += 2)
        store_bias_element(out.corner + row * out.token + key * out.dim, out.dtype, staged[row * pitch + key]);
    sync_warp();
}

#endif
