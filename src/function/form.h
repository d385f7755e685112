/* The form of a score function: all that its compiled code depends on. The values of its scalars, and the addresses,
 * sizes and strides of its arrays, belong to a run. */
#ifndef RG_FUNCTION_FORM_H
#define RG_FUNCTION_FORM_H

#include <stdbool.h>

#include "cuda/sha256.h"
#include "regard.h"

/* The largest size, and size of an integer scalar, that is modest. Floats hold all differences of such positions. */
#define RG_MODEST_INTEGER 0x1p24

/* Of a checked function. */
rg_digest rg_digest_function(const regard_function *function);

/* Whether the call's sizes and integer scalars are modest, its arrays span fewer than 2^31 elements, and each factor is
 * 0 or lies between 2^-40 and 2^40 in size. Code for such calls alone is faster. */
bool rg_is_modest(const regard_problem *p);

/* A factor is a scalar, converted or not, by which a real is multiplied or divided. This says where one may be. */
bool rg_has_factor_at(int op, int type, int argument);

#endif
