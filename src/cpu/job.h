/* One run of the CPU engine: its constants, its workspace, and how its work is dealt out. */
#ifndef RG_CPU_JOB_H
#define RG_CPU_JOB_H

#include "cpu/choice.h"
#include "mask/cells.h"
#include "math/sequence.h"
#include "problem/call.h"
#include "problem/integers.h"

typedef struct {
    rg_cpu_paths paths;
    int cores;
    int slots; /* the most workers; each has scratch memory in the workspace */
} rg_cpu_plan;

/* How rows of one head dim lie in an fp32 buffer. */
typedef struct {
    int dim;
    int width;       /* dim, rounded up to whole panels */
    ptrdiff_t pitch; /* an odd number of cache lines, so that a column spreads over the cache's sets */
} rg_row_shape;

typedef struct {
    const rg_call *call;
    const regard_problem *problem;
    const rg_cpu_path *path;
    const rg_bf16_path *bf16; /* if any sequence may use it */
    int few_rows;             /* see rg_has_few_queries */
    int panel, slots;
    int batch, heads_kv, group; /* group: query heads for each KV head */
    rg_row_shape qk, v;
    Lengths queries, keys;
    Window window;
    int workers; /* every slot, until rg_job_start has looked at the work */
    Dropout dropout;
    const rg_graph *score; /* NULL without a function, and until rg_job_start */
    BuiltMask mask;        /* all zeros without one, and until rg_job_start */
} rg_job;

typedef struct {
    int index;
    Span q, kv;
    Band band;
} rg_sequence;

/* Making a job reads only the declared shapes; starting it reads the call's arrays. The score function's graph goes
 * at the start of the workspace. */
rg_job rg_job_make(const rg_cpu_plan *plan, const rg_call *call);
void rg_job_start(rg_job *job, const rg_cpu_plan *plan);

static inline bool rg_has_mask(const rg_job *job) { return job->problem->mask.kind != REGARD_NO_MASK; }

rg_sequence rg_sequence_at(const rg_job *job, int index);

/* The most keys that one of its queries sees. */
static inline int rg_keys_of_a_query(const rg_sequence *sequence) {
    return (int)rg_max(rg_min(sequence->band.keys, (int64_t)sequence->band.end - sequence->band.first), 0);
}

/* Roughly how many keys its queries see on average. */
double rg_typical_keys(const rg_sequence *sequence);

/* Roughly how many scores one query head of the sequence has. */
double rg_sequence_scores(const rg_sequence *sequence);

static inline Range rg_overlap(Range a, Range b) { return (Range){max_int(a.begin, b.begin), min_int(a.end, b.end)}; }

static inline float rg_head_value(regard_head_values values, int sequence, int head) {
    return values.data ? values.data[sequence * values.batch_stride + head * values.head_stride] : 1;
}

/* Roughly how many times as fast as in fp32 its products are. */
static inline int rg_speed(const rg_job *job) { return job->bf16 ? job->bf16->speed : 1; }

/* Of a tensor, with its padding. */
static inline int64_t rg_all_tokens(const rg_job *job, const Lengths *lengths) {
    return lengths->offsets ? lengths->tokens : (int64_t)job->batch * lengths->tokens;
}

/* How many of those come before a sequence's. */
static inline int64_t rg_tokens_before(const Lengths *lengths, int sequence, Span span) {
    return lengths->offsets ? span.start : (int64_t)sequence * lengths->tokens;
}

ptrdiff_t rg_pitch(int64_t width);

/* ---- Workspace ---- */

/* Hands out cache-aligned pieces of the workspace. With no base it only measures. */
typedef struct {
    char *base;
    size_t used; /* SIZE_MAX once it has overflowed */
} rg_cpu_arena;

/* The workspace after the graph. `workspace` may be NULL. */
rg_cpu_arena rg_cpu_arena_at(const rg_job *job, void *workspace);
void *rg_cpu_take(rg_cpu_arena *arena, int64_t count, size_t bytes_each);
float *rg_cpu_take_rows(rg_cpu_arena *arena, int64_t rows, ptrdiff_t pitch);

/* The workspace that holds what was taken, wherever it starts. */
size_t rg_cpu_arena_bytes(const rg_cpu_arena *arena);

/* ---- Dealing out work ---- */

/* `worker` is below job->workers, and no two calls at one time have the same. */
typedef void (*rg_work)(void *context, int worker, int64_t item);

/* Calls `work` on each of the items, starting them in order. No item may wait for another. */
void rg_for_each(const rg_job *job, int64_t items, rg_work work, void *context);

/* Sequence b has the items [first[b], first[b + 1]). Returns an item's sequence, and makes it count from there. */
int rg_find_item(const rg_job *job, const int64_t *first, int64_t *item);

#endif
