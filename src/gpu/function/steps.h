/* A score function's graph, rewritten as the steps that a GPU takes, each with what is known of it. */
#ifndef RG_GPU_FUNCTION_STEPS_H
#define RG_GPU_FUNCTION_STEPS_H

#include "function/graph.h"
#include "function/tables.h"

/* Operations that only steps use. A diagonal is the key less the query, as an integer or a real. */
enum { OP_FUSED = OP_CHAIN + 1, OP_NEGATE, OP_DIAGONAL, OP_STEP_COUNT };

/* As a node's `scalar`: what the score is multiplied by before the function sees it. */
enum { RG_SCORE_FACTOR = -1 };

typedef struct {
    rg_node node;    /* OP_SCORE is the score before its factor */
    int along;       /* of function/tables.h; what reads the score is along pairs */
    int cost;        /* about its instructions for each position, with those of its arguments; it saturates */
    bool on_host;    /* it depends on scalars alone, so a run computes it */
    bool is_tame;    /* finite wherever the score is */
    bool is_divisor; /* a factor that is not 0 */
    bool is_quick;   /* it may use the GPU's approximations: it reads the score, and no comparison or floor reads it */

    /* An integer that is by_query * query + by_key * key + what depends on neither. */
    bool is_linear;
    u64 by_query, by_key;
} rg_step;

typedef struct {
    int load, derivative;
} rg_term;

typedef struct {
    rg_step *list; /* in order of evaluation; some are not needed */
    rg_term *terms;
    int count, term_count;
    int value, slope; /* the slope may be RG_ONE_NODE */
    bool is_ramp;     /* as in SCORE_FUNCTION_RAMP */
    bool is_modest;   /* they serve only calls that are */
} rg_steps;

/* Whether it succeeds or not, the result needs rg_free_steps. */
regard_status rg_make_steps(const rg_call *call, bool is_modest, rg_steps *steps);
void rg_free_steps(rg_steps *steps);

/* About the instructions of this step alone. */
int rg_own_cost(const rg_step *step);

static inline int rg_along_both(int a, int b) { return !a ? b : !b || a == b ? a : ALONG_PAIRS; }

#endif
