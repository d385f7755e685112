/* Which instructions a plan uses. */
#ifndef RG_CPU_CHOICE_H
#define RG_CPU_CHOICE_H

#include "cpu/bf16_path.h"

typedef struct {
    const rg_cpu_path *floats;
    const rg_bf16_path *bf16; /* optional */
} rg_cpu_paths;

/* What REGARD_CPU_PATH names, or else the best that this processor runs. Only a problem whose q, k and v are all bf16
 * gets a bf16 path. */
regard_status rg_choose_paths(bool all_bf16, rg_cpu_paths *paths);

static inline const char *rg_name_of_paths(rg_cpu_paths paths) {
    return paths.bf16 ? paths.bf16->name : paths.floats->name;
}

#endif
