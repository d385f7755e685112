/* The score hook: the one place where features turn scores into logits, in any layout of layout.h.
 *
 *     forward:   make_logits(s, s, ...); mask_scores; softmax with logit_scale; drop_pairs on the packed P;
 *                o is multiplied by keep_scale at the end
 *     backward:  make_logits(p, s, ...); P from p with logit_scale; mask_scores; drop_pairs on the packed P, for dV;
 *                dS = times_slope(score_gradient(...), s); dV is multiplied by keep_scale at the end
 *
 * Both passes round a logit in the same steps, so they agree on it to the bit. */
#ifndef SCORE_HOOK_H
#define SCORE_HOOK_H

#include "score/bias.h"
#include "score/dropout.h"
#include "score/mask.h"
#if SCORES & SCORE_FUNCTION
#include "score/function.h"
#endif

/* Otherwise make_logits only copies. A cache that was widened still lacks its descale. */
#define MAKES_LOGITS ((SCORES & SCORE_MAKES_LOGITS) != 0 || WIDENS_CACHE)

/* What turns the result of make_logits into a logit. If MAKES_LOGITS it is positive, whatever the call's scale. */
INLINE float logit_scale(const Call *call) {
    return SCORES == SCORE_SOFTCAP ? call->softcap : MAKES_LOGITS ? 1.0f : call->scale;
}

INLINE void add_alibi(float *logits, const Call *call, const ScoreHead *head, ScorePlace at) {
    int diagonal = window_diagonal(call->window, head->rows, head->keys);
    UNROLL for (int i = 0; i < score_count(at); i++) {
        int first = query_of_score(at, first_in_row(at, i)) - key_of_score(at, first_in_row(at, i));
        int further = query_of_score(at, i) - key_of_score(at, i) - first; /* a constant */
        logits[i] = multiply_add(abs_float((float)(first + diagonal) + (float)further), -head->value, logits[i]);
    }
}

/* The GPU's own tanh may have only 11 bits. That is too few for fp32, and for the lse of an FP8 q. */
INLINE float precise_tanh(float x) {
    float square = x * x, series = multiply_add(square, 62.0f / 2835, -17.0f / 315);
    series = multiply_add(square, multiply_add(square, series, 2.0f / 15), -1.0f / 3);
    float far = multiply_add(fast_reciprocal(fast_exp2(x * (2 * LOG2_E)) + 1), -2, 1);
    return abs_float(x) < 0.3f ? multiply_add(x * square, series, x) : far;
}

/* Before the cap's own factor. */
INLINE float capped_score(const Call *call, const ScoreHead *head, float s) {
    float x = s * (call->cap_scale * head->descale);
    return IN_IS_F32 ? precise_tanh(x) : fast_tanh(x);
}

/* `logits` may be `s`. If it is not, `s` is left as logit_slope needs it. */
INLINE void make_logits(float *logits, float *s, const Call *call, const ScoreHead *head, ScorePlace at) {
    int capped = uses(call, SCORE_SOFTCAP);
    if (IN_IS_FP8 && capped && call->lse.data) {
        UNROLL for (int i = 0; i < score_count(at); i++) s[i] = precise_tanh(s[i] * (call->cap_scale * head->descale));
    } else if (capped) {
        UNROLL for (int i = 0; i < score_count(at); i++) s[i] = capped_score(call, head, s[i]);
    }
#if SCORES & SCORE_FUNCTION
    UNROLL for (int i = 0; KV_DTYPE && !capped && i < score_count(at); i++) s[i] =
        multiply_rounded(s[i], head->descale);
    apply_function(logits, s, call, head, at);
#else
    int scaled = MAKES_LOGITS && SCORES != SCORE_SOFTCAP;
    float factor = capped ? call->softcap : call->scale * head->descale;
    UNROLL for (int i = 0; i < score_count(at); i++) logits[i] = scaled ? multiply_rounded(s[i], factor) : s[i];
#endif
    if (uses(call, SCORE_BIAS)) add_bias(logits, call, head, at);
    if (uses(call, SCORE_ALIBI)) add_alibi(logits, call, head, at);
}

/* The derivative of a logit by score * scale, from what make_logits left of that score. */
INLINE float logit_slope(const Call *call, float s) {
    if (SCORES & SCORE_FUNCTION) return SCORES & SCORE_HAS_SLOPE ? s : 1;
    return uses(call, SCORE_SOFTCAP) ? multiply_add(-s, s, 1) : 1;
}

INLINE float times_slope(const Call *call, float x, float s) {
    return SCORES & SCORE_SLOPE_IS_WILD && x == 0 ? x : x * logit_slope(call, s);
}

#endif
