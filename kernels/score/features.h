/* The features that act on a score, and what each asks of a kernel. The host includes this too.
 *
 * A Call holds their parameters, and hook.h applies them. All other code tests the properties, not the features. */
#ifndef SCORE_FEATURES_H
#define SCORE_FEATURES_H

#define SCORE_SOFTCAP 1
#define SCORE_BIAS 2
#define SCORE_ALIBI 4
#define SCORE_DROPOUT 8
#define SCORE_ANY 15 /* as a variant's SCORES: it asks the call */

/* ---- Properties. Each is the set of the features that have it. ---- */

/* Without these, a logit is score * scale. */
#define SCORE_MAKES_LOGITS (SCORE_SOFTCAP | SCORE_BIAS | SCORE_ALIBI)

/* The logit's derivative by score * scale is not 1, and may even be negative. */
#define SCORE_HAS_SLOPE SCORE_SOFTCAP
#define SCORE_SLOPE_IS_SIGNED 0

/* Threads share its work among 16 queries of one head, which rules out pack GQA. */
#define SCORE_NEEDS_ONE_HEAD SCORE_DROPOUT

/* It loads a value for each score, and the addresses take many registers. */
#define SCORE_READS_MEMORY SCORE_BIAS

/* It loads one number for each head. */
#define SCORE_HAS_HEAD_VALUE SCORE_ALIBI

/* Its logits fall away from the diagonal. */
#define SCORE_FAVOURS_DIAGONAL SCORE_ALIBI

#endif
