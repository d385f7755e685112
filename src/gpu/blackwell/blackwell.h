/* The host side of the blackwell engine. engine.c lists its kernels and its one path, and launch.c runs that. */
#ifndef RG_BLACKWELL_H
#define RG_BLACKWELL_H

#include "blackwell/spec.h"
#include "gpu/prologue.h"

/* One for each row of BLACKWELL_CHIPS. */
extern const rg_family rg_blackwell_100_family, rg_blackwell_107_family;

size_t rg_blackwell_workspace_size(const void *plan, const rg_call *call);
regard_status rg_blackwell_run(const void *plan, const rg_call *call);

#endif
