/* The bf16 instructions take a subnormal input for 0, yet 1e-39 times 1e38 is not small. So a product of operands that
 * hold any is followed by the terms that it dropped. A sum with no such term keeps its bits, so it does not matter how
 * much of an operand was searched at once. */
#ifndef RG_CPU_SUBNORMALS_H
#define RG_CPU_SUBNORMALS_H

#include "cpu/path.h"

/* To the result of a product of pairs, adds the terms with a subnormal from its a, or from its b. */
void rg_add_subnormals_of_a(const rg_product *product, int panel);
void rg_add_subnormals_of_b(const rg_product *product, int panel);

#endif
