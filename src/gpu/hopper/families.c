/* The compiled shapes for 16-bit inputs. */
#include "gpu/hopper/hopper.h"

const rg_axis rg_hopper_consumers_axis = RG_NUMBER_AXIS(CONSUMERS, consumers, "m", 64);
static const rg_axis dq_consumers_axis = RG_NAMED_AXIS(CONSUMERS, consumers, {2, ""});
static const rg_axis makes_dq_axis = RG_NAMED_AXIS(MAKES_DQ, makes_dq, {1, ""});
static const rg_axis skew_axis = RG_NAMED_AXIS(SKEW, skew, {0, ""}, {1, "skew"});

static const rg_axis staged_axis = RG_NUMBER_AXIS(STAGED_BIAS, staged_bias, "staged", 0);

/* The engine declines any other set of score features. */
static const rg_axis scores_axis =
    RG_NAMED_AXIS(SCORES, scores, {0, ""}, {SCORE_SOFTCAP, "softcap"}, {SCORE_BIAS, "bias"}, {SCORE_ALIBI, "alibi"},
                  {SCORE_DROPOUT, "dropout"}, {SCORE_BIAS | SCORE_DROPOUT, "bias.dropout"},
                  {SCORE_ALIBI | SCORE_DROPOUT, "alibi.dropout"});

#define COMMON_AXES &rg_half_axis, &rg_dim_qk_axis, &rg_dim_v_axis, &scores_axis, &rg_mask_axis

/* Features that load for each score, or that act after the logits are made, need many registers of their own. */
enum { LOADS = SCORE_READS_MEMORY, HEAVY = LOADS | (SCORE_ANY & ~SCORE_MAKES_LOGITS) };

/* Widths below 64 are compiled only for the calls that are common there: plain ones, and at 32 those with a bias. */
enum { BUT_A_BIAS = ~SCORE_BIAS };

/* A second shape for the runs whose bias can be staged, where shared memory has room for that. */
#define STAGED .staged_bias = 1, .only_for = RG_HALF_BIAS, .without = ~(SCORE_BIAS | SCORE_DROPOUT), .second = true

/* Below width 128 softmax takes as long as the products, and a third consumer hides it. Key blocks are as large as the
 * registers, and from width 192 on the shared memory, allow. A second shape has smaller ones, for rows that see few
 * keys. Skew spares each consumer the keys that only the others see, for shared memory that only width 64 has.
 * Under a mask a block is two cells or one. */
static const rg_variant forward_shapes[] = {
    {RG_DIMS(64, 64), .block_n = 128, .consumers = 3, .masked = 1, .without = SCORE_ANY},
    {RG_DIMS(64, 64), .block_n = 128, .consumers = 2, .masked = 1, .without = LOADS},
    {RG_DIMS(64, 64), .block_n = 64, .consumers = 2, .masked = 1},
    {RG_DIMS(96, 96), .block_n = 128, .consumers = 2, .masked = 1, .without = LOADS},
    {RG_DIMS(128, 128), .block_n = 128, .consumers = 2, .masked = 1, .without = LOADS},
    {RG_DIMS(128, 128), .block_n = 64, .consumers = 2, .masked = 1},
    {RG_DIMS(192, 128), .block_n = 64, .consumers = 2, .masked = 1},
    {RG_DIMS(192, 192), .block_n = 64, .consumers = 2, .masked = 1},
    {RG_DIMS(256, 256), .block_n = 64, .consumers = 2, .masked = 1},

    {RG_DIMS(64, 64), .block_n = 96, .consumers = 3, .skew = 1, .without = SCORE_ANY, .only_for = RG_NARROW_BAND},
    {RG_DIMS(64, 64), .block_n = 80, .consumers = 3, .skew = 1, .second = true},
    {RG_DIMS(32, 32), .block_n = 128, .consumers = 3, .without = SCORE_ANY},
    {RG_DIMS(32, 32), .block_n = 80, .consumers = 3, .second = true},
    {RG_DIMS(32, 32), .block_n = 80, .consumers = 2, .without = BUT_A_BIAS},
    {RG_DIMS(32, 32), .block_n = 128, .consumers = 2, STAGED},
    {RG_DIMS(48, 48), .block_n = 128, .consumers = 3, .without = SCORE_ANY},
    {RG_DIMS(48, 48), .block_n = 80, .consumers = 3, .second = true},
    {RG_DIMS(64, 64), .block_n = 128, .consumers = 3, .without = HEAVY},
    {RG_DIMS(64, 64), .block_n = 80, .consumers = 3, .without = SCORE_ANY, .second = true},
    {RG_DIMS(64, 64), .block_n = 128, .consumers = 2, .without = LOADS},
    {RG_DIMS(64, 64), .block_n = 80, .consumers = 2},
    {RG_DIMS(64, 64), .block_n = 128, .consumers = 2, STAGED},
    {RG_DIMS(80, 80), .block_n = 96, .consumers = 3, .without = HEAVY},
    {RG_DIMS(80, 80), .block_n = 128, .consumers = 2, .without = LOADS},
    {RG_DIMS(80, 80), .block_n = 80, .consumers = 2},
    {RG_DIMS(80, 80), .block_n = 96, .consumers = 2, STAGED},
    {RG_DIMS(96, 96), .block_n = 80, .consumers = 3, .without = HEAVY},
    {RG_DIMS(96, 96), .block_n = 128, .consumers = 2, .without = LOADS},
    {RG_DIMS(96, 96), .block_n = 80, .consumers = 2},
    {RG_DIMS(96, 96), .block_n = 96, .consumers = 2, STAGED},
    {RG_DIMS(128, 128), .block_n = 128, .consumers = 2, .without = LOADS},
    {RG_DIMS(128, 128), .block_n = 80, .consumers = 2, .without = SCORE_ANY, .only_for = RG_FEW_QUERIES,
     .second = true},
    {RG_DIMS(128, 128), .block_n = 80, .consumers = 2},
    {RG_DIMS(128, 128), .block_n = 96, .consumers = 2, STAGED},
    {RG_DIMS(192, 128), .block_n = 112, .consumers = 2, .without = LOADS},
    {RG_DIMS(192, 128), .block_n = 80, .consumers = 2},
    {RG_DIMS(192, 192), .block_n = 96, .consumers = 2, .without = LOADS},
    {RG_DIMS(192, 192), .block_n = 80, .consumers = 2},
    {RG_DIMS(256, 256), .block_n = 80, .consumers = 2},
};

static rg_cta forward_cta(const rg_variant *v) {
    return (rg_cta){TILES_THREADS(v->consumers),
                    FORWARD_SHARED(v->dim_qk, v->dim_v, v->consumers, v->block_n, v->skew) +
                        v->staged_bias * FORWARD_BIAS_BYTES(v->consumers, v->block_n)};
}

const rg_family rg_hopper_forward_family = {
    RG_HOPPER_KERNEL(forward),
    .axes = {COMMON_AXES, &rg_block_n_axis, &rg_hopper_consumers_axis, &skew_axis, &staged_axis},
    RG_TAKES_FUNCTION(ForwardParams, work.call),
    RG_SHAPES(forward_shapes),
    .cta_of = forward_cta,
};

static const rg_axis paged_scores_axis =
    RG_NAMED_AXIS(SCORES, scores, {0, ""}, {SCORE_SOFTCAP, "softcap"}, {SCORE_ALIBI, "alibi"});

/* Those of the forward, for the widths that the decode kernels have. An FP8 cache is widened 32 keys at a time. */
static const rg_variant paged_shapes[] = {
    {RG_DIMS(64, 64), .block_n = 128, .consumers = 3, .masked = 1, .without = SCORE_ANY},
    {RG_DIMS(64, 64), .block_n = 128, .consumers = 2, .masked = 1, .without = LOADS},
    {RG_DIMS(128, 128), .block_n = 128, .consumers = 2, .masked = 1, .without = LOADS},
    {RG_DIMS(128, 128), .block_n = 64, .consumers = 2, .masked = 1},
    {RG_DIMS(256, 256), .block_n = 64, .consumers = 2, .masked = 1},

    {RG_DIMS(64, 64), .block_n = 128, .consumers = 3, .without = HEAVY},
    {RG_DIMS(64, 64), .block_n = 80, .consumers = 3, .without = SCORE_ANY, .only_for = RG_NARROW_BAND, .second = true},
    {RG_DIMS(64, 64), .block_n = 80, .consumers = 2},
    {RG_DIMS(128, 128), .block_n = 128, .consumers = 2, .without = LOADS},
    {RG_DIMS(128, 128), .block_n = 80, .consumers = 2},
    {RG_DIMS(256, 256), .block_n = 64, .consumers = 2, .widens = true},
    {RG_DIMS(256, 256), .block_n = 80, .consumers = 2},
};

const rg_family rg_hopper_paged_family = {
    RG_KERNEL(hopper, forward_paged, "hopper/forward.cu", "regard_hopper_forward"),
    .min_target = 90,
    .max_target = 90,
    .axes = {&rg_half_axis, &rg_dim_qk_axis, &rg_dim_v_axis, &rg_kv_dtype_axis, &paged_scores_axis, &rg_mask_axis,
             &rg_block_n_axis, &rg_hopper_consumers_axis, &rg_only_paged_axis},
    RG_TAKES_FUNCTION(ForwardParams, work.call),
    RG_SHAPES(paged_shapes),
    .cta_of = forward_cta,
};

static const rg_variant backward_shapes[] = {
    {RG_DIMS(64, 64), .masked = 1},
    {RG_DIMS(32, 32), .without = SCORE_ANY},
    {RG_DIMS(32, 32), .without = BUT_A_BIAS},
    {RG_DIMS(32, 32), STAGED},
    {RG_DIMS(48, 48), .without = SCORE_ANY},
    {RG_DIMS(64, 64), .without = LOADS},
    {RG_DIMS(64, 64)},
    {RG_DIMS(64, 64), STAGED},
    {RG_DIMS(80, 80)},
    {RG_DIMS(96, 96)},
    {RG_DIMS(128, 128)},
};

/* Wider heads take two passes: key_gradients, and query_gradients, whose key blocks and consumers these are. */
static const rg_variant two_pass_shapes[] = {
    {RG_DIMS(192, 128), .block_n = 64, .consumers = 2, .makes_dq = 1, .masked = 1},
    {RG_DIMS(192, 192), .block_n = 64, .consumers = 2, .makes_dq = 1, .masked = 1},
    {RG_DIMS(192, 128), .block_n = 96, .consumers = 2, .makes_dq = 1},
    {RG_DIMS(192, 192), .block_n = 80, .consumers = 2, .makes_dq = 1},
    {RG_DIMS(256, 256), .block_n = 64, .consumers = 2, .makes_dq = 1},
};

static rg_cta key_blocks_cta(const rg_variant *v) {
    return (rg_cta){BACKWARD_THREADS(v->dim_qk),
                    BACKWARD_SHARED(v->dim_qk, v->dim_v) + v->staged_bias * BACKWARD_BIAS_BYTES};
}

static rg_cta query_gradients_cta(const rg_variant *v) {
    return (rg_cta){TILES_THREADS(v->consumers), QUERY_GRADIENTS_SHARED(v->dim_qk, v->dim_v, v->block_n)};
}

const rg_family rg_hopper_backward_family = {RG_HOPPER_KERNEL(backward), .axes = {COMMON_AXES, &staged_axis},
                                             RG_TAKES_FUNCTION(BackwardParams, call), RG_SHAPES(backward_shapes),
                                             .cta_of = key_blocks_cta};
const rg_family rg_hopper_key_gradients_family = {RG_HOPPER_KERNEL(key_gradients), .axes = {COMMON_AXES},
                                                  RG_TAKES_FUNCTION(BackwardParams, call), RG_SHAPES(two_pass_shapes),
                                                  .cta_of = key_blocks_cta};
const rg_family rg_hopper_query_gradients_family = {
    RG_HOPPER_KERNEL(query_gradients), .axes = {COMMON_AXES, &rg_block_n_axis, &dq_consumers_axis, &makes_dq_axis},
    RG_TAKES_FUNCTION(QueryGradientsParams, work.call), RG_SHAPES(two_pass_shapes), .cta_of = query_gradients_cta};
const rg_family rg_hopper_sum_parts_family = {RG_HOPPER_KERNEL(sum_parts), .axes = {&rg_half_axis},
                                              .cta.threads = 32 * SUM_PARTS_WARPS};

const rg_family rg_hopper_order_items_family = {RG_HOPPER_KERNEL(order_items), .cta = {ORDER_THREADS, ORDER_SHARED}};
