/* What turns a row's scores into the probabilities that the forward gave them. */
#ifndef RG_CPU_NORMALISERS_H
#define RG_CPU_NORMALISERS_H

#include "cpu/gradients.h"

/* Fills the workers' shared table of normalisers, for the rows whose lse is large. `first_item` is room for
 * job->batch + 1 counts. */
void rg_find_normalisers(const rg_job *job, const rg_gradient_scratch *scratch, int64_t *first_item);

#endif
