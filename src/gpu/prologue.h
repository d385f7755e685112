/* What comes before a path's main kernels: the work lists, the outputs' padding, and the backward's stats. */
#ifndef RG_GPU_PROLOGUE_H
#define RG_GPU_PROLOGUE_H

#include "gpu/run.h"

extern const rg_family rg_ograd_family, rg_ograd_f32_family, rg_sum_sinks_family;

/* Sets the plan's tiling, and adds the stages that these facts need around the main ones. */
regard_status rg_add_prologue(rg_gpu_plan *plan, const rg_facts *facts, rg_tiling tiling);

/* Launches what the run needs, if anything. If run->ticket is set, the main kernel may follow with PDL. */
regard_status rg_run_prologue(const rg_run *run, const Call *c);

/* Its two halves, for a backward that orders its work between them. */
regard_status rg_run_lists(const rg_run *run, const Call *c);
regard_status rg_run_stats(const rg_run *run, const Call *c, bool follows_order);

/* Launches a kernel that takes OgradParams. */
regard_status rg_run_on_stats(const rg_run *run, const Call *c, const rg_family *family, uint32_t ctas, bool pdl);

/* Comes after the forward's main kernels, and takes the sequences of a mixed batch that those have left. */
regard_status rg_finish_decodes(const rg_run *run);

/* Comes after the backward's main kernels. */
regard_status rg_finish_sinks(const rg_run *run, const Call *c);

#endif
