/* The host side of score/hook.h. Only this knows the score features by name; tuning rules test their properties. */
#ifndef RG_GPU_SCORES_H
#define RG_GPU_SCORES_H

#include "io/call.h"
#include "problem/facts.h"

enum { RG_SCORE_FEATURES = RG_SOFTCAP | RG_BIAS | RG_ALIBI | RG_DROPOUT };

/* As SCORE_ bits. */
int rg_scores_of(const rg_facts *facts);

/* Fills the fields of a Call that score/hook.h reads, except for the views. */
void rg_describe_scores(const regard_problem *problem, Call *call);

/* Softmax needs a positive scale, so a kernel multiplies Q by the sign: 1, -1 or 0. */
void rg_split_scale(float scale, float *positive, float *sign);

#endif
