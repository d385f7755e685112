#include "cpu/vector/amx.h"

/* The kernels build on the vector header, */
#include "cpu/kernels/tiles.h"

/* and these on the products. */
#include "cpu/kernels/pairs.h"

const rg_bf16_path rg_path_amx = {
    .name = "amx",
    .floats = &rg_path_avx512,
    .few_rows = 8,
    .speed = 4,
    .is_permitted = request_tiles,
    .enter = configure_tiles,
    .leave = release_tiles,
    BF16_KERNELS,
};
