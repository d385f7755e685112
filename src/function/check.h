/* Checks a regard_function, for a mask or as a score function. */
#ifndef RG_FUNCTION_CHECK_H
#define RG_FUNCTION_CHECK_H

#include "function/array.h"
#include "mask/function.h"

/* To the form that kernels/mask/function.h interprets. `sizes` are those of the four indices. The arrays are left as
 * rg_read_array describes them. */
regard_status rg_read_function(const regard_function *given, const int sizes[INDICES], rg_views *views,
                               Function *function);

static inline int rg_score_dtype(const regard_problem *p) { return p->q.dtype == REGARD_F64 ? REGARD_F64 : REGARD_F32; }

/* Of a problem whose sizes and q are checked. */
regard_status rg_check_score(const regard_problem *p, rg_views *views);

/* Sets a bit of `wanted` for each gradient that is given. */
regard_status rg_check_array_gradients(const regard_function *score, void *const *d_arrays, rg_views *views,
                                       uint32_t *wanted);

/* These two take a checked function. An index that is computed may leave its array where no call looks. One that is
 * used as it is must not. */
regard_status rg_check_reach(const regard_function *function, const int sizes[INDICES]);
int rg_argument_count(const regard_function *function, const regard_node *node);

#endif
