/* The host side of score/hook.h. Tuning rules elsewhere test the properties of score/features.h, not features. */
#ifndef RG_GPU_SCORES_H
#define RG_GPU_SCORES_H

#include <stdbool.h>

#include "io/call.h"
#include "problem/facts.h"

enum { RG_SCORE_FEATURES = RG_SOFTCAP | RG_BIAS | RG_ALIBI | RG_DROPOUT | RG_SCORE_FUNCTION };

/* As SCORE_ bits, but for a function's, which come with its text. */
int rg_scores_of(const rg_facts *facts);

/* Fills the fields of a Call that score/hook.h reads, except for the views. */
void rg_describe_scores(const regard_problem *problem, Call *call);

/* What the hook of a variant with exactly the call's features leaves for softmax to multiply by. */
float rg_scale_after_hook(const Call *c);

/* Softmax needs a positive scale, so a kernel multiplies Q by the sign: 1, -1 or 0. */
void rg_take_sign(float scale, float *positive, float *sign);

#endif
