#include "gpu/scores.h"

#include <float.h>
#include <math.h>
#include <stdbool.h>

#include "math/dropout.h"

static int score_bits(bool softcap, bool bias, bool alibi, bool dropout) {
    return (softcap ? SCORE_SOFTCAP : 0) | (bias ? SCORE_BIAS : 0) | (alibi ? SCORE_ALIBI : 0) |
           (dropout ? SCORE_DROPOUT : 0);
}

int rg_scores_of(const rg_facts *facts) {
    uint32_t has = facts->features;
    return score_bits(has & RG_SOFTCAP, has & RG_BIAS, has & RG_ALIBI, has & RG_DROPOUT);
}

static float clamped(double x, double low, double high) { return (float)fmin(fmax(x, low), high); }

void rg_describe_scores(const regard_problem *p, Call *call) {
    call->scores = score_bits(p->softcap != 0, p->bias.dtype, p->alibi_slopes.data, p->dropout_p > 0) |
                   (p->score.node_count ? SCORE_FUNCTION : 0);
    call->bias_dtype = p->bias.dtype;
    if (p->softcap != 0) {
        /* Beyond these bounds a cap changes no logit that fp32 can tell apart, and its reciprocal would be lost. */
        call->softcap = clamped(fabs(p->softcap), 0x1p-60, 0x1p60);
        call->cap_scale = clamped(p->scale / call->softcap, -FLT_MAX, FLT_MAX);
    }
    call->dropout = (DropoutSource){.seed = p->dropout_seed,
                                    .offset = p->dropout_offset,
                                    .more_seed = (const u64 *)p->dropout_seed_device,
                                    .more_offset = (const u64 *)p->dropout_offset_device,
                                    .threshold = dropout_threshold(p->dropout_p),
                                    .keep_scale = (float)(1 / (1 - p->dropout_p))};
}

float rg_scale_after_hook(const Call *c) {
    if (!(c->scores & SCORE_MAKES_LOGITS)) return c->scale;
    return c->scores == SCORE_SOFTCAP ? c->softcap : 1;
}

void rg_take_sign(float scale, float *positive, float *sign) {
    *positive = scale == 0 ? 1 : fabsf(scale);
    *sign = scale / *positive;
}
