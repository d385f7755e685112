/* From a regard_function to the checked form that kernels/mask/function.h interprets. */
#ifndef RG_FUNCTION_CHECK_H
#define RG_FUNCTION_CHECK_H

#include "function/array.h"
#include "mask/function.h"

/* `sizes` are those of the four indices. The arrays are left as rg_read_array describes them. */
regard_status rg_read_function(const regard_function *given, const int sizes[INDICES], rg_views *views,
                               Function *function);

#endif
