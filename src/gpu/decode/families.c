#include "gpu/decode/decode.h"

static bool decode_block(const int *values, rg_block *block) {
    int dim = values[RG_DECODE_DIM], warps = values[RG_DECODE_WORKER_WARPS];
    int row_bytes = DECODE_ROW_BYTES(dim, values[RG_DECODE_CACHE_DTYPE]);
    *block = (rg_block){DECODE_THREADS(row_bytes, warps), DECODE_SHARED(row_bytes, dim, warps)};
    return true;
}

static const rg_choice dims[] = {{64, "d64"}, {128, "d128"}, {256, "d256"}, {0, NULL}};
static const rg_choice cache_dtypes[] = {{0, ""}, {DTYPE_E4M3, "e4m3"}, {DTYPE_E5M2, "e5m2"}, {0, NULL}};
static const rg_choice worker_warps[] = {{1, "m16"}, {4, "m64"}, {0, NULL}};
static const rg_axis decode_axes[] = {
    {"IN_DTYPE", rg_dtype_choices}, {"DIM", dims}, {"KV_DTYPE", cache_dtypes}, {"WORKER_WARPS", worker_warps}};

const rg_family rg_decode_family = {"gpu", "decode",    "decode/decode.cu",    "regard_decode", 80,
                                    0,     decode_axes, RG_COUNT(decode_axes), decode_block};

static bool combine_block(const int *values, rg_block *block) {
    (void)values;
    *block = (rg_block){COMBINE_THREADS, 0};
    return true;
}

static const rg_axis combine_axes[] = {{"IN_DTYPE", rg_dtype_choices}};

const rg_family rg_combine_family = {"gpu", "combine",    "decode/combine.cu",    "regard_combine", 80,
                                     0,     combine_axes, RG_COUNT(combine_axes), combine_block};

static bool merge_block(const int *values, rg_block *block) {
    (void)values;
    *block = (rg_block){MERGE_THREADS, 0};
    return true;
}

const rg_family rg_merge_family = {"gpu", "merge", "decode/merge.cu", "regard_merge_two", 80, 0, NULL, 0, merge_block};
