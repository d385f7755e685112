/* The compiled shapes. They are the same on every chip. */
#include "gpu/short/short.h"
#include "short/spec.h"

static const rg_axis tokens_axis = RG_NUMBER_AXIS(TOKENS, tokens, "t", 1);
static const rg_axis dim_axis = RG_NUMBER_AXIS(DIM, dim_qk, "d", 1);
static const rg_axis stages_axis = RG_NUMBER_AXIS(STAGES, stages, "s", 1);
static const rg_axis scores_axis =
    RG_NAMED_AXIS(SCORES, scores, {0, ""}, {SCORE_BIAS, "bias"}, {SCORE_DROPOUT, "dropout"},
                  {SCORE_BIAS | SCORE_DROPOUT, "bias.dropout"});

/* A second stage keeps a CTA's loads in flight all the time. The largest items have one, so that an SM of an H100 holds
 * eight warps or more. */
static const rg_variant shapes[] = {
    {RG_DIMS(32, 32), .tokens = 16, .stages = 2},   {RG_DIMS(32, 32), .tokens = 32, .stages = 2},
    {RG_DIMS(32, 32), .tokens = 64, .stages = 2},   {RG_DIMS(64, 64), .tokens = 16, .stages = 2},
    {RG_DIMS(64, 64), .tokens = 32, .stages = 2},   {RG_DIMS(64, 64), .tokens = 64, .stages = 2},
    {RG_DIMS(128, 128), .tokens = 16, .stages = 1}, {RG_DIMS(128, 128), .tokens = 32, .stages = 1},
    {RG_DIMS(128, 128), .tokens = 64, .stages = 1},
};

static rg_cta forward_cta(const rg_variant *v) {
    return (rg_cta){SHORT_THREADS(v->tokens), SHORT_FORWARD_SHARED(v->tokens, v->dim_qk, v->stages)};
}

static rg_cta backward_cta(const rg_variant *v) {
    return (rg_cta){SHORT_THREADS(v->tokens), SHORT_BACKWARD_SHARED(v->tokens, v->dim_qk, v->stages)};
}

const rg_family rg_short_forward_family = {
    RG_KERNEL(gpu, short_forward, "short/forward.cu", "regard_short_forward"),
    .axes = {&rg_half_axis, &tokens_axis, &dim_axis, &stages_axis, &scores_axis},
    RG_SHAPES(shapes),
    .cta_of = forward_cta,
};

const rg_family rg_short_backward_family = {
    RG_KERNEL(gpu, short_backward, "short/backward.cu", "regard_short_backward"),
    .axes = {&rg_half_axis, &tokens_axis, &dim_axis, &stages_axis, &scores_axis},
    RG_SHAPES(shapes),
    .cta_of = backward_cta,
};

int rg_short_ctas(const rg_variant *v) {
    return v->family == &rg_short_forward_family ? SHORT_FORWARD_CTAS(v->tokens, v->dim_qk)
                                                 : SHORT_BACKWARD_CTAS(v->tokens, v->dim_qk, v->scores);
}
