/* The kernels of the blackwell engine. */
#ifndef RG_BLACKWELL_H
#define RG_BLACKWELL_H

#include "blackwell/spec.h"
#include "gpu/prologue.h"

/* One for each row of BLACKWELL_CHIPS. */
extern const rg_family rg_blackwell_100_family, rg_blackwell_107_family;

#endif
