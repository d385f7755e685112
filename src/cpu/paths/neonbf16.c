#include "cpu/vector/neonbf16.h"

/* The kernels build on the vector header, */
#include "cpu/kernels/dots.h"

/* and these on the products. */
#include "cpu/kernels/pairs.h"

const rg_bf16_path rg_path_neonbf16 = {
    .name = "neonbf16",
    .floats = &rg_path_neon,
    .few_rows = RG_FEW_QUERIES,
    .speed = 2,
    BF16_KERNELS,
};
