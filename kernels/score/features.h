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

/* A printed score function. It is compiled with exactly the call's features, and the other bits describe it. */
#define SCORE_FUNCTION 16
#define SCORE_FUNCTION_IS_HEAVY 32  /* it loads for each score, or takes many steps */
#define SCORE_FUNCTION_IS_LONG 64   /* so many that it runs in a rolled loop */
#define SCORE_FUNCTION_SLOPE 128    /* in a backward, its slope is not 1 */
#define SCORE_FUNCTION_WILD 256     /* and may not be finite */
#define SCORE_FUNCTION_KEY_SUMS 512 /* the main backward makes its arrays' gradients: see key_sums.h */
#define SCORE_FUNCTION_RAMP 1024 /* it adds a head's multiple of the key less the query, or of its size: see ramp.h */

/* ---- Properties. Each is the set of the features that have it. ---- */

/* Without these, a logit is score * scale. */
#define SCORE_MAKES_LOGITS (SCORE_SOFTCAP | SCORE_BIAS | SCORE_ALIBI | SCORE_FUNCTION)

/* The logit's derivative by score * scale is not 1, and may even be negative. */
#define SCORE_HAS_SLOPE (SCORE_SOFTCAP | SCORE_FUNCTION_SLOPE)
#define SCORE_SLOPE_IS_SIGNED SCORE_FUNCTION_SLOPE

/* Where a weight is 0, the slope may be anything. */
#define SCORE_SLOPE_IS_WILD SCORE_FUNCTION_WILD

/* Its logits may be anything in the rows past a sequence's end, which an lse of infinity then does not hide. */
#define SCORE_NEEDS_ROW_MASK SCORE_FUNCTION

/* Threads share its work or its loads among 16 queries of one head, which rules out pack GQA. */
#define SCORE_NEEDS_ONE_HEAD (SCORE_DROPOUT | SCORE_FUNCTION)

/* It loads a value for each score, and the addresses take many registers. */
#define SCORE_READS_MEMORY (SCORE_BIAS | SCORE_FUNCTION_IS_HEAVY)

/* Each copy of it takes long to compile. */
#define SCORE_IS_LONG SCORE_FUNCTION_IS_LONG

/* It loads one number for each head. */
#define SCORE_HAS_HEAD_VALUE SCORE_ALIBI

/* Its logits fall away from the diagonal, or often do. */
#define SCORE_FAVOURS_DIAGONAL (SCORE_ALIBI | SCORE_FUNCTION)

#endif
