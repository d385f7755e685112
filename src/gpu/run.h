/* One run of a plan whose kernels take their work from lists of query tiles and key blocks. */
#ifndef RG_GPU_RUN_H
#define RG_GPU_RUN_H

#include "gpu/decode/decode.h"
#include "score/pass_spec.h"

typedef struct {
    const rg_gpu_plan *plan;
    const rg_call *call;
    rg_tiling tiling;      /* the plan's, but with no pack GQA where each head has its own mask */
    BuiltMask mask;        /* zeros if there is none */
    bool has_aligned_bias; /* the call has the copy of staged_bias.h */
    rg_arena arena;        /* has given out what follows; the path takes its own after that */

    /* By query head, and by KV head; the second only in a backward. They come with sections of one head. */
    WorkList query_list, key_list;
    u32 *ticket; /* 0 when the prologue ends; NULL if the run has no prologue */
    u32 *first_query_tiles;
    rg_decode_layout decodes;      /* of a mixed batch over a paged cache; otherwise zeros */
    uint64_t stats_tiles, entries; /* the second as in entry_of_tile; for the rest see OgradParams */
    char *stats;
    float *excess;
    u32 *turns;
    float *sink_terms;
    Gradient gradients[SUMMED_GRADIENTS];
    char *zeroed; /* the path sets these three, if it wants them */
    u32 zeroed_bytes;
    Claims *claims;
} rg_run;

/* Lays out the workspace that all paths have. Needs only what rg_path.workspace_size is given. */
rg_run rg_start_run(const rg_gpu_plan *plan, const rg_call *call);

static inline regard_status rg_run_stage(const rg_run *run, const rg_stage *stage, uint32_t ctas, bool pdl,
                                         const void *parameters) {
    return rg_launch_for_call(run->plan, run->call, stage, ctas, pdl, parameters);
}

/* For the kernels that write or read the stats. */
OgradParams rg_stats_params(const rg_run *run, const Call *c);

/* The most that the list may have. */
static inline uint64_t rg_count_items(const WorkList *list) { return (uint64_t)list->capacity * list->heads; }

/* For a kernel that loops over the list's tickets. There is a CTA for each, up to what the tokens would fill twice
 * over: a batch may declare thousands of sequences that it does not use. */
uint32_t rg_ctas_for(const WorkList *list, const Lengths *lengths);

/* For a persistent kernel: a CTA for each SM, or for each ticket if those are fewer. */
uint32_t rg_persistent_ctas(const rg_run *run, uint64_t tickets);

/* The query list in sections of heads, whose K and V stay in L2 while the section is worked on. They may fill
 * 1 / l2_divisor of it, counting `element_bytes` for each element. */
WorkList rg_query_sections(const rg_run *run, int l2_divisor, int element_bytes);

/* Whether only the left bound hides keys, so that the first rows see the most, and the last keys are seen by the most.
 * A bound of `no_bound` or more counts as none. */
static inline bool rg_first_rows_first(const regard_problem *p, int64_t no_bound) {
    return p->window_right >= no_bound && p->window_left < no_bound;
}

#endif
