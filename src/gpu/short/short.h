/* The path for large batches of short sequences, which hopper and mma share. */
#ifndef RG_SHORT_H
#define RG_SHORT_H

#include "gpu/plan.h"

extern const rg_family rg_short_forward_family, rg_short_backward_family;
extern const rg_path rg_short_path;

/* The CTAs of a variant that an SM's registers hold. */
int rg_short_ctas(const rg_variant *variant);

#endif
