#include "gpu/plan.h"

#include <stdlib.h>

#include "gpu/faults.h"
#include "problem/error.h"

void rg_gpu_name_variants(const rg_facts *facts, rg_gpu_choice choice, char *names, size_t capacity) {
    for (int i = 0; i < RG_PLAN_KERNELS; i++)
        if (choice.variants[i].family) rg_variant_append_name(&choice.variants[i], names, capacity);
    if (choice.tiling.query_rows) rg_prologue_name(facts, choice.tiling, names, capacity);
}

regard_status rg_gpu_prepare(const rg_facts *facts, const rg_device *device, rg_gpu_choice choice, void **state) {
    rg_gpu_plan plan = {.device = *device};
    for (int i = 0; i < RG_PLAN_KERNELS; i++) {
        plan.variants[i] = choice.variants[i];
        if (plan.variants[i].family) RG_TRY(rg_variant_load(&plan.variants[i], facts->device_index, &plan.kernels[i]));
    }
    if (choice.tiling.query_rows) RG_TRY(rg_prologue_load(facts, device, choice.tiling, &plan.prologue));
    Mailbox *mailbox;
    if (facts->features & (RG_PADDED | RG_PACKED)) RG_TRY(rg_gpu_mailbox(facts->device_index, &mailbox));
    rg_gpu_plan *kept = malloc(sizeof plan);
    if (!kept) return rg_fail(REGARD_OUT_OF_MEMORY, "no memory is left for a plan");
    *kept = plan;
    *state = kept;
    return REGARD_OK;
}
