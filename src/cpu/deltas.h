/* Takes the rounding of a 16-bit o out of the backward's deltas. */
#ifndef RG_CPU_DELTAS_H
#define RG_CPU_DELTAS_H

#include "cpu/gradients.h"

/* Corrects scratch->delta, for a loaded block of at most RG_BACKWARD_BLOCK rows, by a walk over its keys. */
void rg_correct_deltas(const rg_job *job, const rg_block *block, const rg_gradient_scratch *scratch);

/* Fills the corrections that the workers share. `scratch` has an entry for each worker, and `first_item` has room for
 * one more than the batch. */
void rg_find_corrections(const rg_job *job, const rg_gradient_scratch *scratch, int64_t *first_item);

#endif
