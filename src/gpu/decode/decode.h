/* The forward over a KV cache, a path that GPU engines share. path.c chooses its kernels. For each run, division.c
 * cuts the work and launch.c launches. */
#ifndef RG_DECODE_H
#define RG_DECODE_H

#include "decode/spec.h"
#include "gpu/gpu_call.h"
#include "gpu/plan.h"

enum { RG_DECODE_MOST_ROWS = 1 << 30 }; /* kernels number rows and partials in 32 bits */

/* ---- path.c ---- */

/* Takes paged and FP8 caches, and where it can, batch invariance and the decode size class. */
extern const rg_path rg_decode_path;
extern const rg_family rg_decode_family, rg_combine_family;

enum {
    RG_CACHE_FEATURES =
        RG_SOFTCAP | RG_ALIBI | RG_SINKS | RG_PADDED | RG_PACKED | RG_PAGED | RG_MASK | RG_SCORE_FUNCTION
};

regard_status rg_add_decodes(rg_gpu_plan *plan, const rg_facts *facts);

/* ---- division.c ---- */

/* One launch of a decode kernel. */
typedef struct {
    const rg_stage *stage;
    uint32_t ctas; /* 0 if the run does without it */
    Division division;
    uint64_t partials;
    int most_partials; /* of a row */
} rg_decode_launch;

/* The first launch is for sequences with many queries, and the second for those with few. Both come zeroed. They
 * leave the sequences with more than `most` queries alone. */
void rg_decode_divide(const rg_gpu_plan *plan, const regard_problem *p, int most, rg_decode_launch launches[2]);

/* The columns of a partial result. */
int rg_decode_width(const rg_gpu_plan *plan, const regard_problem *p);

/* Sets the spread, row_warps and row_step from the fields before them. */
void rg_decode_shape_combine(const rg_gpu_plan *plan, bool invariant, CombineParams *combine);

/* ---- launch.c ---- */

typedef struct {
    rg_decode_launch launches[2];
    bool follows_prefill; /* whose first kernel has answered for the lengths, and filled the padding */
    uint64_t rows;        /* of o, if a combine is needed */
    uint64_t partial_count;
    int most_partials;
    Partials partials;
} rg_decode_layout;

/* The decodes of a mixed batch: the sequences that the plan's tiling leaves to them. The check comes before the call's
 * first launch. */
rg_decode_layout rg_lay_out_decodes(const rg_gpu_plan *plan, const regard_problem *p, rg_arena *arena);
regard_status rg_check_decodes(const rg_decode_layout *l);
regard_status rg_launch_decodes(const rg_gpu_plan *plan, const rg_call *call, const rg_decode_layout *l);

/* For a whole call. */
size_t rg_decode_workspace_size(const void *plan, const rg_call *call);
regard_status rg_decode_run(const void *plan, const rg_call *call);

/* ---- merge.c ---- */

extern const rg_family rg_merge_family;

/* For arguments from rg_read_merge. */
regard_status rg_gpu_merge(const regard_merge_args *args);

#endif
