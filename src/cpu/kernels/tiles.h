/* Products of pairs on AMX. All eight tiles have 16 rows of 64 bytes for as long as a thread works.
 *
 * A block is 32 rows of c, in tiles 0 to 3. Tiles 4 and 5 hold a, and 6 and 7 hold b, so each load serves two products.
 * As on vectors, the sums start from zero and meet c at the end. That is vector work, and it is done while the tiles
 * are busy with the next block. */
#ifndef RG_CPU_KERNELS_TILES_H
#define RG_CPU_KERNELS_TILES_H

#include "cpu/kernels/math.h"

enum { TILE = 16, BLOCK_ROWS = 2 * TILE, GRAIN = 2 * TILE };
_Static_assert(LANES == TILE && PANEL == 2 * TILE, "a panel must be two tiles wide");

static void configure_tiles(void) {
    static const struct {
        _Alignas(64) uint8_t palette;
        uint8_t start_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {
        .palette = 1,
        .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
        .rows = {TILE, TILE, TILE, TILE, TILE, TILE, TILE, TILE},
    };
    _Static_assert(sizeof shapes == 64, "LDTILECFG reads 64 bytes");
    tile_configure(&shapes);
}

static void release_tiles(void) { tile_release(); }

/* A product, a block at a time. */
typedef struct {
    _Alignas(RG_CACHE_LINE) float sums[BLOCK_ROWS * PANEL];
    const rg_product *product; /* NULL once it is done */
    int row;                   /* the first of the block that the tiles hold */
} product_steps;

/* Tiles are not renamed, so a load waits for the products that read its tile. Each is placed as early as that allows.
 */
VECTOR_INLINE void start_block(const rg_product *product, int row) {
    ptrdiff_t a_pitch = product->a_row_step, b_pitch = product->b_pitch;
    const float *a = product->a + row * a_pitch, *b = product->b;
    bool tall = product->rows - row > TILE;
    tile_zero(0);
    tile_zero(1);
    tile_zero(2);
    tile_zero(3);
    for (int left = product->depth; left > 0; left -= TILE, a += TILE, b += TILE * b_pitch) {
        tile_load(4, a, a_pitch);
        tile_load(6, b, b_pitch);
        tile_dot(0, 4, 6);
        tile_load(7, b + TILE, b_pitch);
        tile_dot(1, 4, 7);
        if (!tall) continue;
        tile_load(5, a + TILE * a_pitch, a_pitch);
        tile_dot(2, 5, 6);
        tile_dot(3, 5, 7);
    }
}

VECTOR_INLINE void store_block(float *to, ptrdiff_t pitch) {
    tile_store(0, to, pitch);
    tile_store(1, to + TILE, pitch);
    tile_store(2, to + TILE * pitch, pitch);
    tile_store(3, to + TILE * pitch + TILE, pitch);
}

VECTOR_INLINE void meet_c(const rg_product *product, const float *sums, int rows, float *c) {
    ptrdiff_t pitch = product->c_pitch;
    if (product->keep) {
        vec left = vec_load(product->keep), right = vec_load(product->keep + LANES);
#pragma GCC unroll 4
        for (int i = 0; i < rows; i++, c += pitch, sums += PANEL) {
            vec_store(c, vec_fma(vec_load(c), left, vec_load(sums)));
            vec_store(c + LANES, vec_fma(vec_load(c + LANES), right, vec_load(sums + LANES)));
        }
    } else {
        vec factor = vec_splat(product->factor);
#pragma GCC unroll 4
        for (int i = 0; i < rows; i++, c += pitch, sums += PANEL) {
            vec_store(c, vec_load(sums) * factor);
            vec_store(c + LANES, vec_load(sums + LANES) * factor);
        }
    }
}

static __attribute__((noinline)) void finish_block(product_steps *steps) {
    const rg_product *product = steps->product;
    int rows = min_int(product->rows - steps->row, BLOCK_ROWS);
    float *c = product->c + steps->row * product->c_pitch;
    bool in_place = !product->keep && product->factor == 1 && rows == BLOCK_ROWS;
    store_block(in_place ? c : steps->sums, in_place ? product->c_pitch : PANEL);
    steps->row += BLOCK_ROWS;
    if (steps->row < product->rows) {
        start_block(product, steps->row);
    } else {
        steps->product = NULL;
    }
    if (!in_place) meet_c(product, steps->sums, rows, c);
}

/* `product` may be NULL. Nothing else may use the tiles until end_steps. */
VECTOR_INLINE void begin_steps(product_steps *steps, const rg_product *product) {
    steps->product = product;
    steps->row = 0;
    if (product) start_block(product, 0);
}

VECTOR_INLINE void take_step(product_steps *steps) {
    if (steps->product) finish_block(steps);
}

VECTOR_INLINE void end_steps(product_steps *steps) {
    while (steps->product) finish_block(steps);
}

static void multiply(const rg_product *product) {
    product_steps steps;
    begin_steps(&steps, product);
    end_steps(&steps);
}

#endif
