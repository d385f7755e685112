/* The forward over a KV cache, which every GPU engine shares. choice.c decides, engine.c loads, and launch.c runs. */
#ifndef RG_DECODE_H
#define RG_DECODE_H

#include "decode/spec.h"
#include "gpu/plan.h"

enum { RG_DECODE_MOST_ROWS = 1 << 30 }; /* kernels number rows and partials in 32 bits */

/* ---- engine.c ---- */

/* For rg_engine.shared. Takes paged and FP8 caches, and where it can, batch invariance and the decode size class. */
extern const rg_engine rg_decode_engine;

/* ---- families.c: the compiled shapes ---- */

extern const rg_family rg_decode_family, rg_combine_family, rg_merge_family;

/* A variant's values, in the order of its family's axes. */
enum { RG_DECODE_DTYPE, RG_DECODE_DIM, RG_DECODE_CACHE_DTYPE, RG_DECODE_WORKER_WARPS };

/* ---- choice.c: every tuning rule ---- */

/* A plan's kernels, in the order of their launches. The first two are decode kernels: one whose workers are blocks,
 * for sequences with many queries, and one whose workers are warps, for those with few. */
enum { RG_DECODE_MANY, RG_DECODE_FEW, RG_DECODE_COMBINE };

rg_gpu_choice rg_decode_choose(const rg_facts *facts);

/* One launch of a decode kernel. */
typedef struct {
    uint32_t blocks; /* 0 if the run does without it */
    Division division;
    uint64_t partials;
    int most_partials; /* of a row */
} rg_decode_launch;

void rg_decode_divide(const rg_gpu_plan *plan, const regard_problem *p, rg_decode_launch launches[2]);

/* Sets the spread, row_warps and row_step from the fields before them. */
void rg_decode_shape_combine(const rg_gpu_plan *plan, bool invariant, CombineParams *combine);

/* ---- launch.c ---- */

size_t rg_decode_workspace_size(const void *plan, const rg_call *call);
regard_status rg_decode_run(const void *plan, const rg_call *call);

/* ---- merge.c ---- */

/* For arguments from rg_read_merge. */
regard_status rg_gpu_merge(const regard_merge_args *args);

#endif
