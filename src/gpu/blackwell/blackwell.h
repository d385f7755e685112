/* The host side of the blackwell engine. families.c lists the kernels, engine.c loads one, and launch.c runs it. */
#ifndef RG_BLACKWELL_H
#define RG_BLACKWELL_H

#include "blackwell/spec.h"
#include "gpu/plan.h"

/* ---- families.c: one family for each row of BLACKWELL_CHIPS ---- */

extern const rg_family rg_blackwell_100_family, rg_blackwell_107_family;

/* Its family is NULL if no row has the target. */
rg_variant rg_blackwell_variant(const rg_facts *facts, int target);

/* ---- launch.c ---- */

size_t rg_blackwell_workspace_size(const void *plan, const rg_call *call);
regard_status rg_blackwell_run(const void *plan, const rg_call *call);

#endif
