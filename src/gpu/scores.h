/* The host side of score/hook.h. */
#ifndef RG_GPU_SCORES_H
#define RG_GPU_SCORES_H

#include "gpu/variant.h"
#include "io/call.h"

enum { RG_SCORE_FEATURES = RG_SOFTCAP | RG_BIAS | RG_ALIBI | RG_DROPOUT };

/* The values of the constant SCORES. */
extern const rg_choice rg_score_choices[];

/* One feature has a variant of its own. Several share the one that asks the call, which keeps variants few. */
int rg_choose_scores(const rg_facts *facts);

/* Fills the fields of a Call that score/hook.h reads, except for the views. */
void rg_describe_scores(const regard_problem *problem, Call *call);

#endif
