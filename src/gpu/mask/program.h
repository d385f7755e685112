/* Arranges a mask's function as kernels/mask/program.h describes. */
#ifndef RG_GPU_MASK_PROGRAM_H
#define RG_GPU_MASK_PROGRAM_H

#include "mask/program.h"

/* For a checked function. Returns the shared memory that a warp needs, which is at most BUILD_SHARED. */
int rg_arrange_function(const Function *function, CellProgram *program);

#endif
