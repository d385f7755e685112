/* The compiled shapes, and which of them a problem gets: the first that is wide enough for its head dims. */
#include <string.h>

#include "gpu/mma/mma.h"
#include "gpu/scores.h"

static const rg_choice qk_widths[] = {{32, "d32"},   {64, "d64"},   {96, "d96"}, {128, "d128"},
                                      {192, "d192"}, {256, "d256"}, {0, NULL}};
static const rg_choice v_widths[] = {{32, "v32"},   {64, "v64"},   {96, "v96"}, {128, "v128"},
                                     {192, "v192"}, {256, "v256"}, {0, NULL}};
static const rg_choice warp_rows[] = {{16, "r16"}, {32, "r32"}, {0, NULL}};
static const rg_choice step_queries[] = {{32, "m32"}, {64, "m64"}, {0, NULL}};
static const rg_choice stages[] = {{1, "s1"}, {2, "s2"}, {0, NULL}};
static const rg_choice strided[] = {{0, ""}, {1, "strided"}, {0, NULL}};

/* The values of a forward or dqdkdv variant. A warp has WARP_ROWS rows of scores, and takes STEP columns at a time. */
enum { DTYPE, DIM_QK, DIM_V, WARP_ROWS, STEP, STAGES, SCORES, STRIDED, VALUES };

typedef struct {
    int dim_qk, dim_v, warp_rows, step, stages;
} shape;

enum { WIDTHS = 7 };

static const shape forward_shapes[WIDTHS] = {
    {32, 32, 32, 64, 2},   {64, 64, 32, 64, 2},   {96, 96, 32, 64, 1},   {128, 128, 32, 64, 1},
    {192, 128, 16, 64, 1}, {192, 192, 16, 64, 1}, {256, 256, 16, 64, 1},
};

/* Score features need registers of their own. */
static const shape featured_forward_shapes[WIDTHS] = {
    {32, 32, 16, 64, 2},   {64, 64, 16, 64, 2},   {96, 96, 16, 64, 1},   {128, 128, 16, 64, 1},
    {192, 128, 16, 64, 1}, {192, 192, 16, 64, 1}, {256, 256, 16, 64, 1},
};

static const shape dqdkdv_shapes[WIDTHS] = {
    {32, 32, 32, 64, 2},   {64, 64, 32, 64, 2},   {96, 96, 32, 32, 2},   {128, 128, 32, 32, 2},
    {192, 128, 16, 32, 2}, {192, 192, 16, 32, 2}, {256, 256, 16, 32, 1},
};

/* Strided tensors are slow anyway, so they share the variant that has every score feature. */
static rg_variant main_variant(const rg_family *family, int dtype, int dim_qk, int dim_v, int scores, bool is_strided) {
    if (is_strided) scores = SCORE_ANY;
    const shape *s = family == &rg_mma_dqdkdv_family ? dqdkdv_shapes
                     : scores                        ? featured_forward_shapes
                                                     : forward_shapes;
    while (dim_qk > s->dim_qk || dim_v > s->dim_v) s++;
    return (rg_variant){family, {dtype, s->dim_qk, s->dim_v, s->warp_rows, s->step, s->stages, scores, is_strided}};
}

static rg_variant variant_for(const rg_family *family, const rg_facts *facts) {
    return main_variant(family, facts->q_dtype, facts->dim_qk, facts->dim_v, rg_choose_scores(facts),
                        facts->layout_class == RG_STRIDED);
}

/* A variant exists if some problem gets it. */
static bool exists(const rg_family *family, const int *v) {
    rg_variant chosen = main_variant(family, v[DTYPE], v[DIM_QK], v[DIM_V], v[SCORES], v[STRIDED]);
    return memcmp(chosen.values, v, VALUES * sizeof *v) == 0;
}

/* ---- forward ---- */

static bool forward_block(const int *v, rg_block *block) {
    *block =
        (rg_block){32 * MMA_FORWARD_WARPS, MMA_FORWARD_SHARED(v[DIM_QK], v[DIM_V], v[WARP_ROWS], v[STEP], v[STAGES])};
    return exists(&rg_mma_forward_family, v);
}

static const rg_axis forward_axes[VALUES] = {
    {"IN_DTYPE", rg_dtype_choices},       {"DIM_QK", qk_widths}, {"DIM_V", v_widths},          {"WARP_ROWS", warp_rows},
    {"BLOCK_N", RG_CHOICES({64, "n64"})}, {"STAGES", stages},    {"SCORES", rg_score_choices}, {"STRIDED", strided},
};

const rg_family rg_mma_forward_family = {"mma", "forward",    "mma/forward.cu", "regard_mma_forward", 80,
                                         0,     forward_axes, VALUES,           forward_block};

rg_variant rg_mma_forward_variant(const rg_facts *facts, rg_tiling *tiling) {
    rg_variant variant = variant_for(&rg_mma_forward_family, facts);
    *tiling = (rg_tiling){.query_rows = MMA_FORWARD_WARPS * variant.values[WARP_ROWS]};
    return variant;
}

/* ---- dqdkdv ---- */

static bool dqdkdv_block(const int *v, rg_block *block) {
    *block = (rg_block){64 * DQDKDV_PAIRS,
                        DQDKDV_SHARED(v[DIM_QK], v[DIM_V], DQDKDV_PAIRS * v[WARP_ROWS], v[STEP], v[STAGES])};
    return exists(&rg_mma_dqdkdv_family, v);
}

static const rg_axis dqdkdv_axes[VALUES] = {
    {"IN_DTYPE", rg_dtype_choices}, {"DIM_QK", qk_widths}, {"DIM_V", v_widths},          {"PAIR_KEYS", warp_rows},
    {"QUERIES", step_queries},      {"STAGES", stages},    {"SCORES", rg_score_choices}, {"STRIDED", strided},
};

const rg_family rg_mma_dqdkdv_family = {"mma", "dqdkdv",    "mma/dqdkdv.cu", "regard_mma_dqdkdv", 80,
                                        0,     dqdkdv_axes, VALUES,          dqdkdv_block};

rg_variant rg_mma_dqdkdv_variant(const rg_facts *facts, rg_tiling *tiling) {
    rg_variant variant = variant_for(&rg_mma_dqdkdv_family, facts);
    *tiling = (rg_tiling){.query_rows = variant.values[STEP], .key_rows = DQDKDV_PAIRS * variant.values[WARP_ROWS]};
    return variant;
}

size_t rg_mma_sum_bytes(const rg_variant *dqdkdv) { return sizeof(float) * (size_t)dqdkdv->values[DIM_QK]; }

/* ---- convert_dq ---- */

static bool convert_block(const int *values, rg_block *block) {
    *block = (rg_block){CONVERT_THREADS, 0};
    for (int i = 0; i < WIDTHS; i++)
        if (values[1] == dqdkdv_shapes[i].dim_qk && values[2] == dqdkdv_shapes[i].step) return true;
    return false;
}

static const rg_axis convert_axes[] = {
    {"IN_DTYPE", rg_dtype_choices}, {"DIM_QK", qk_widths}, {"QUERIES", step_queries}, {"STRIDED", strided}};

const rg_family rg_mma_convert_family = {
    "mma",        "convert_dq",           "mma/convert_dq.cu", "regard_mma_convert_dq", 80, 0,
    convert_axes, RG_COUNT(convert_axes), convert_block};

rg_variant rg_mma_convert_variant(const rg_variant *dqdkdv) {
    const int *v = dqdkdv->values;
    return (rg_variant){&rg_mma_convert_family, {v[DTYPE], v[DIM_QK], v[STEP], v[STRIDED]}};
}

/* ---- dbias ---- */

static bool dbias_block(const int *values, rg_block *block) {
    *block = (rg_block){DBIAS_THREADS, DBIAS_SHARED};
    return values[1] == SCORE_ANY || (values[1] == SCORE_BIAS && !values[2]);
}

static const rg_axis dbias_axes[] = {
    {"IN_DTYPE", rg_dtype_choices}, {"SCORES", rg_score_choices}, {"STRIDED", strided}};

const rg_family rg_mma_dbias_family = {"mma", "dbias",    "mma/dbias.cu",       "regard_mma_dbias", 80,
                                       0,     dbias_axes, RG_COUNT(dbias_axes), dbias_block};

rg_variant rg_mma_dbias_variant(const rg_variant *dqdkdv) {
    const int *v = dqdkdv->values;
    return (rg_variant){&rg_mma_dbias_family, {v[DTYPE], v[SCORES], v[STRIDED]}};
}
