/* The first kernel of a call with lengths: it checks them, lists the tiles, and fills the outputs' padding. */
#ifndef RG_GPU_SCHEDULE_H
#define RG_GPU_SCHEDULE_H

#include "gpu/run.h"

extern const rg_family rg_schedule_family;

regard_status rg_run_schedule(const rg_run *run, const Call *c);

#endif
