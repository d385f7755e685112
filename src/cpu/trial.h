#ifndef RG_CPU_TRIAL_H
#define RG_CPU_TRIAL_H

#include "cpu/bf16_path.h"

/* Whether the path gets a small product exactly right. It takes some tens of microseconds. */
bool rg_passes_trial(const rg_bf16_path *path);

#endif
