/* A GPU engine's plan: the kernels that the engine chose for some facts, and the prologue that they ask for. */
#ifndef RG_GPU_PLAN_H
#define RG_GPU_PLAN_H

#include "gpu/prologue.h"

enum { RG_PLAN_KERNELS = 3 };

typedef struct {
    rg_variant variants[RG_PLAN_KERNELS]; /* one that is not needed has no family */
    rg_tiling tiling;                     /* all zeros for kernels that need no prologue */
} rg_gpu_choice;

typedef struct {
    rg_device device;
    rg_variant variants[RG_PLAN_KERNELS];
    rg_kernel kernels[RG_PLAN_KERNELS];
    rg_prologue prologue;
} rg_gpu_plan;

/* An engine's name_variants and prepare, given its choice. `state` becomes an rg_gpu_plan. */
void rg_gpu_name_variants(const rg_facts *facts, rg_gpu_choice choice, char *names, size_t capacity);
regard_status rg_gpu_prepare(const rg_facts *facts, const rg_device *device, rg_gpu_choice choice, void **state);

#endif
