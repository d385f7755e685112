/* Blends partial results of one row, four columns at a time. */
#ifndef DECODE_BLEND_H
#define DECODE_BLEND_H

#include "decode/spec.h"
#include "score/layout.h"

/* The result over the keys so far. It is always normalised, so it has the range of the values. */
typedef struct {
    Weight weight;
    FourFloats o;
} Blend;

/* Of a single logit, which may be -infinity. The top is always finite. */
INLINE Weight weight_of_logit(float logit) {
    float top = max_float(logit, LOWEST_FLOAT);
    Weight weight = {top, fast_exp2((logit - top) * LOG2_E)};
    return weight;
}

INLINE float mass_under(Weight weight, float top) { return weight.mass * fast_exp2((weight.top - top) * LOG2_E); }

/* `count` is a constant. */
INLINE void blend_in(Blend *blend, const Blend *others, int count) {
    float top = blend->weight.top;
    UNROLL for (int i = 0; i < count; i++) top = max_float(top, others[i].weight.top);
    float kept = mass_under(blend->weight, top), mass = kept;
    UNROLL for (int i = 0; i < count; i++) mass += mass_under(others[i].weight, top);
    float scale = mass == 0 ? 0 : fast_reciprocal(mass);
    UNROLL for (int c = 0; c < 4; c++) {
        float sum = blend->o.values[c] * (kept * scale);
        UNROLL for (int i = 0; i < count; i++) {
            sum = multiply_add(others[i].o.values[c], mass_under(others[i].weight, top) * scale, sum);
        }
        blend->o.values[c] = sum;
    }
    blend->weight.top = top;
    blend->weight.mass = mass;
}

INLINE float lse_of(Weight weight) { return multiply_add(fast_log2(weight.mass), LN_2, weight.top); }

#endif
