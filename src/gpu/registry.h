/* All kernel families, for regard_list_variants and regard_compile_variant. */
#ifndef RG_GPU_REGISTRY_H
#define RG_GPU_REGISTRY_H

#include "gpu/variant.h"

/* The last is NULL. */
extern const rg_family *const rg_families[];

#endif
