/* The forward of one block of queries. */
#ifndef RG_CPU_ATTEND_H
#define RG_CPU_ATTEND_H

#include "cpu/products.h"

/* Attention over some of the keys, not yet normalised. Each array has room for whole panels. */
typedef struct {
    float *o;         /* rows of job->v.pitch: the sum of weight * v */
    float *max, *sum; /* a weight is exp(score - max) */
} rg_partial;

typedef struct {
    rg_tile_scratch tile;
    rg_operand q;
    float *q_rows; /* of a few queries */
    float *o;      /* columns */
    float *scores;
    double *totals; /* of the runs of a long range of keys: for each row its max, its sum and its o */
} rg_attend_scratch;

/* The floats of a partial with room for this many rows, and that partial in aligned memory. */
ptrdiff_t rg_partial_floats(const rg_job *job, int rows);
rg_partial rg_partial_at(const rg_job *job, float *memory, int rows);

/* The most rows that a block of the forward with at most `limit` can have in this job, in whole panels. */
int rg_forward_capacity(const rg_job *job, int limit);

/* How many KV heads a block of this sequence is best given: a divisor of their number, and at most `limit`. */
int rg_block_heads(const rg_job *job, const rg_sequence *sequence, int limit);

void rg_take_attend_scratch(const rg_job *job, rg_cpu_arena *arena, rg_attend_scratch *scratch);

/* A row's bits depend on its panel and `keys`, and not on the rest of the block. */
void rg_attend(const rg_job *job, const rg_block *block, Range keys, const rg_attend_scratch *scratch, rg_partial out);

void rg_merge(const rg_job *job, int rows, rg_partial into, rg_partial from);

/* Stores o and lse. Returns the largest |o| if the call asks for that. */
float rg_finish(const rg_job *job, const rg_block *block, rg_partial partial);

/* The larger, or NaN if either is: always the same NaN, so that the order of a reduction changes no bit. */
static inline float rg_larger(float a, float b) { return isunordered(a, b) ? NAN : a > b ? a : b; }

#endif
