/* The first kernel of a call with lengths: it checks them, lists the tiles, and fills the outputs' padding. */
#ifndef RG_GPU_SCHEDULE_H
#define RG_GPU_SCHEDULE_H

#include "gpu/prologue.h"

extern const rg_family rg_schedule_family;

regard_status rg_schedule_run(const rg_kernel *kernel, const rg_call *call, const Call *c, const rg_work *work);

#endif
