/* What the score features know of a call, and of the head that they act on. */
#ifndef SCORE_HEAD_H
#define SCORE_HEAD_H

#include "io/call.h"
#include "score/layout.h"

INLINE int uses(const Call *call, int feature) { return (SCORES == SCORE_ANY ? call->scores : SCORES) & feature; }

/* The hook itself then loads from global memory, and the addresses take many registers. */
#define LOADS_FOR_EACH_SCORE ((SCORES & SCORE_READS_MEMORY) && !STAGED_BIAS)

/* One query head of one sequence; with pack GQA the first of several, but with the thread's own value. Fields that
 * SCORES does not need cost nothing while this lives in registers. */
typedef struct {
    int sequence, head;
    int rows, keys;
    float value;   /* head_feature_value */
    float descale; /* of FP8 scores */
#if SCORES & SCORE_FUNCTION
    int asked_tables, asked_columns; /* constants: what ask_for_tables has loaded */
    u32 entries[ASKED_TABLES][32];   /* by score */
#endif
} ScoreHead;

/* For scores other than those whose entries were asked for. */
INLINE void forget_columns(ScoreHead *head) {
    (void)head;
#if SCORES & SCORE_FUNCTION
    head->asked_columns = 0;
#endif
}

/* The one number that the features load for a head: ALiBi's slope. A producer may load it ahead. */
INLINE float head_feature_value(const Call *call, int sequence, int head) {
    const HeadValues *slopes = &call->alibi_slopes;
    return uses(call, SCORE_ALIBI) ? slopes->data[sequence * slopes->batch + head * slopes->head] : 0;
}

INLINE ScoreHead score_head(const Call *call, int sequence, int head, int rows, int keys) {
    ScoreHead made = {sequence, head, rows, keys, head_feature_value(call, sequence, head), 1};
    return made;
}

#endif
