/* What comes before any GPU engine's main kernel: the work lists, the outputs' padding, and the backward's stats. */
#ifndef RG_GPU_PROLOGUE_H
#define RG_GPU_PROLOGUE_H

#include "gpu/gpu_call.h"
#include "gpu/variant.h"
#include "score/spec.h"

extern const rg_family rg_ograd_family, rg_sum_sinks_family;

/* What an engine's main kernel asks of the prologue. */
typedef struct {
    int query_rows; /* of a tile */
    int key_rows;   /* of a tile of the backward */
    int gqa_shift;  /* a tile of the forward has 2^gqa_shift query heads */
} rg_tiling;

/* The part that lives in a plan. */
typedef struct {
    rg_tiling tiling;
    bool overlap; /* the device lets a kernel start before the previous one ends */
    rg_kernel schedule, ograd, sum_sinks;
} rg_prologue;

/* The part that lives in a run's workspace. The lists come with sections of one head. */
typedef struct {
    WorkList query_list, key_list; /* by query head, and by KV head; the second only in a backward */
    u32 *ticket;                   /* 0 when the prologue ends; NULL if the run has no prologue */
    u32 *first_query_tiles;
    uint64_t stats_tiles, entries; /* the second as in entry_of_tile; for the rest see OgradParams */
    char *stats;
    float *excess;
    u32 *turns;
    float *sink_terms;
    char *zeroed; /* the engine sets these two, if it wants them */
    u32 zeroed_bytes;
} rg_work;

void rg_prologue_name(const rg_facts *facts, rg_tiling tiling, char *names, size_t capacity);
regard_status rg_prologue_load(const rg_facts *facts, const rg_device *device, rg_tiling tiling, rg_prologue *prologue);

/* Needs only call->pass and call->problem. */
void rg_work_lay_out(const rg_prologue *prologue, const rg_call *call, rg_arena *arena, rg_work *work);

/* Blocks for a kernel that loops over the list's tickets. There is one for each, up to what the tokens would fill twice
 * over: a batch may declare thousands of sequences that it does not use. */
uint32_t rg_blocks_for(const WorkList *list, const Lengths *lengths);

/* Launches what the run needs, if anything. If work->ticket is set, the main kernel may overlap it where the device
 * allows. */
regard_status rg_prologue_run(const rg_prologue *prologue, const rg_call *call, const Call *gpu_call,
                              const rg_work *work);

/* Comes after the backward's main kernel. */
regard_status rg_finish_sinks(const rg_prologue *prologue, const rg_call *call, const Call *gpu_call,
                              const rg_work *work);

#endif
