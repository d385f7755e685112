/* How one operation is written in C, in the words of kernels/function/vocabulary.h. Step n is the variable vn. */
#ifndef RG_GPU_FUNCTION_SPELL_H
#define RG_GPU_FUNCTION_SPELL_H

#include <stdio.h>

#include "gpu/function/steps.h"

const char *rg_c_type(int type);

/* The expression of any step but a scalar or a load. */
void rg_spell_operation(FILE *out, const rg_step *step);

/* Begins a read from an "array" or a "table". Its arguments and two closing brackets must follow. */
void rg_spell_read(FILE *out, int type, const char *source);

#endif
