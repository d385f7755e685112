#include "gpu/hopper/hopper.h"
#include "gpu/scores.h"

static const rg_axis axes[] = {
    {"IN_DTYPE", rg_dtype_choices},
    {"DIM_QK", RG_CHOICES({64, "d64"}, {80, "d80"}, {96, "d96"}, {128, "d128"}, {192, "d192"}, {256, "d256"})},
    {"DIM_V", RG_CHOICES({64, "v64"}, {80, "v80"}, {96, "v96"}, {128, "v128"}, {192, "v192"}, {256, "v256"})},
    {"SCORES", rg_score_choices},
    {"BLOCK_N", RG_CHOICES({64, "n64"}, {80, "n80"}, {96, "n96"}, {112, "n112"}, {128, "n128"})},
    {"CONSUMERS", RG_CHOICES({2, "m128"}, {3, "m192"})},
    {"SKEW", RG_CHOICES({0, ""}, {1, "skew"})},
};

/* Sets of the values of SCORES. */
enum {
    PLAIN = 1 << 0,
    LIGHT = PLAIN | 1 << SCORE_SOFTCAP | 1 << SCORE_ALIBI,
    BIAS = 1 << SCORE_BIAS,
    DROPOUT = 1 << SCORE_DROPOUT,
    UNBIASED = LIGHT | DROPOUT,
    ALL = UNBIASED | BIAS
};

typedef struct {
    int dim_qk, dim_v, scores, block_n, consumers, skew;
} shape;

static bool has_shape(const int *v, const shape *shapes, int count) {
    for (const shape *s = shapes; s < shapes + count; s++)
        if (s->dim_qk == v[RG_H_DIM_QK] && s->dim_v == v[RG_H_DIM_V] && s->scores >> v[RG_H_SCORES] & 1 &&
            s->block_n == v[RG_H_BLOCK_N] && s->consumers == v[RG_H_CONSUMERS] && s->skew == v[RG_H_SKEW])
            return true;
    return false;
}

static bool forward_block(const int *v, rg_block *block) {
    static const shape shapes[] = {
        {64, 64, LIGHT, 128, 3, 0},      {64, 64, PLAIN, 80, 3, 0},          {64, 64, PLAIN, 96, 3, 1},
        {64, 64, PLAIN, 80, 3, 1},       {64, 64, DROPOUT, 128, 2, 0},       {64, 64, BIAS, 80, 2, 0},
        {80, 80, LIGHT, 96, 3, 0},       {80, 80, DROPOUT, 128, 2, 0},       {80, 80, BIAS, 80, 2, 0},
        {96, 96, LIGHT, 80, 3, 0},       {96, 96, DROPOUT, 128, 2, 0},       {96, 96, BIAS, 80, 2, 0},
        {128, 128, UNBIASED, 128, 2, 0}, {128, 128, PLAIN | BIAS, 80, 2, 0}, {192, 128, UNBIASED, 112, 2, 0},
        {192, 128, BIAS, 80, 2, 0},      {192, 192, UNBIASED, 96, 2, 0},     {192, 192, BIAS, 80, 2, 0},
        {256, 256, ALL, 80, 2, 0},
    };
    *block =
        (rg_block){TILES_THREADS(v[RG_H_CONSUMERS]),
                   FORWARD_SHARED(v[RG_H_DIM_QK], v[RG_H_DIM_V], v[RG_H_CONSUMERS], v[RG_H_BLOCK_N], v[RG_H_SKEW])};
    return has_shape(v, shapes, RG_COUNT(shapes));
}

static rg_block items_block(const int *v) {
    return (rg_block){BACKWARD_THREADS(v[RG_H_DIM_QK]), BACKWARD_SHARED(v[RG_H_DIM_QK], v[RG_H_DIM_V])};
}

static bool backward_block(const int *v, rg_block *block) {
    static const shape shapes[] = {
        {64, 64, ALL, 0, 0, 0}, {80, 80, ALL, 0, 0, 0}, {96, 96, ALL, 0, 0, 0}, {128, 128, ALL, 0, 0, 0}};
    *block = items_block(v);
    return has_shape(v, shapes, RG_COUNT(shapes));
}

static bool key_gradients_block(const int *v, rg_block *block) {
    static const shape shapes[] = {{192, 128, ALL, 0, 0, 0}, {192, 192, ALL, 0, 0, 0}, {256, 256, ALL, 0, 0, 0}};
    *block = items_block(v);
    return has_shape(v, shapes, RG_COUNT(shapes));
}

static bool query_gradients_block(const int *v, rg_block *block) {
    static const shape shapes[] = {{192, 128, ALL, 96, 0, 0}, {192, 192, ALL, 80, 0, 0}, {256, 256, ALL, 64, 0, 0}};
    *block = (rg_block){TILES_THREADS(2), QUERY_GRADIENTS_SHARED(v[RG_H_DIM_QK], v[RG_H_DIM_V], v[RG_H_BLOCK_N])};
    return has_shape(v, shapes, RG_COUNT(shapes));
}

static bool sum_parts_block(const int *v, rg_block *block) {
    (void)v;
    *block = (rg_block){SUM_PARTS_THREADS, 0};
    return true;
}

#define FAMILY(name, last_axis)                                                                                        \
    { "hopper", #name, "hopper/" #name ".cu", "regard_hopper_" #name, 90, 90, axes, (last_axis) + 1, name##_block }

const rg_family rg_hopper_forward_family = FAMILY(forward, RG_H_SKEW);
const rg_family rg_hopper_backward_family = FAMILY(backward, RG_H_SCORES);
const rg_family rg_hopper_key_gradients_family = FAMILY(key_gradients, RG_H_SCORES);
const rg_family rg_hopper_query_gradients_family = FAMILY(query_gradients, RG_H_BLOCK_N);
const rg_family rg_hopper_sum_parts_family = FAMILY(sum_parts, RG_H_DTYPE);
