/* The operands of a block's matrix products, and those products. They are in fp32, or, if the block is `paired`, in
 * pairs of bf16. Nothing above this layer depends on which. */
#ifndef RG_CPU_PRODUCTS_H
#define RG_CPU_PRODUCTS_H

#include "cpu/block.h"

/* A tile of K or V, or a block of Q or dO, laid out for a sum along the head dim and for one across tokens.
 *
 *                       along the head dim                  across tokens
 *   keys, fp32          rows: [key][pitch]                  the same
 *   keys, paired        rows: [key][pair of dims]           columns: [dim][pair of keys]
 *   queries, fp32       columns: [panel][dim][query]        rows: [query][pitch]
 *   queries, paired     columns: [panel][pair][query]       rows: [pair of queries][pitch]
 *
 * A key's place is its remainder by RG_KEY_TILE, so that the keys that share a pair do not depend on the block. */
typedef struct {
    rg_row_shape shape;
    float *rows, *columns; /* only those that the pass needs */
    bool *has_subnormal;   /* if paired */
} rg_operand;

/* The work on pairs that has been put off, to be done beside other work. */
typedef struct rg_backlog rg_backlog;

/* One worker's memory for a tile. */
typedef struct {
    rg_operand k, v;
    float *staging; /* two panels of rows on their way to or from columns */
    rg_score_scratch scores;
    float *paired_weights; /* two of rg_paired_scores.by_keys */
    rg_backlog *backlog;
} rg_tile_scratch;

void rg_take_tile_scratch(const rg_job *job, rg_cpu_arena *arena, rg_tile_scratch *scratch);
rg_operand rg_take_queries(const rg_job *job, rg_cpu_arena *arena, rg_row_shape shape, int rows);

/* `tensor` is q or dO. */
void rg_load_queries(const rg_job *job, const rg_block *block, const regard_tensor *tensor, const rg_operand *to,
                     const rg_tile_scratch *scratch);

/* Fills scratch->k and scratch->v. */
void rg_load_tile(const rg_job *job, const rg_block *block, Range tile, const rg_tile_scratch *scratch);

/* out[key] = factor * (keys[key] . queries), for the keys of `out` and the panel that starts at `row`. */
void rg_multiply_keys(const rg_job *job, const rg_block *block, int row, const rg_scores *out, const rg_operand *keys,
                      const rg_operand *queries, float factor);

/* The path's kernels of these names. If the block is paired, the results go to the scratch for rg_add_weighted_keys;
 * and those for rg_add_weighted_queries go to `weights` and `d_scores`, which are otherwise where the inputs are. */
void rg_softmax(const rg_job *job, const rg_block *block, const rg_scores *scores, const float *dropout, float *max,
                float *sum, float *keep, const rg_tile_scratch *scratch);
void rg_differentiate(const rg_job *job, const rg_block *block, const rg_scores *scores,
                      const rg_score_gradients *gradients, float *weights, float *d_scores, ptrdiff_t pitch,
                      const rg_tile_scratch *scratch);

/* columns = columns * keep + the sum over keys of keys[key] * weights[key], for the panel that last went through one of
 * those two. It may be put off until rg_finish_tile, which must follow a tile's last panel. */
void rg_add_weighted_keys(const rg_job *job, const rg_block *block, const rg_scores *weights, const rg_operand *keys,
                          float *columns, const float *keep, const rg_tile_scratch *scratch);
void rg_finish_tile(const rg_job *job, const rg_block *block, const rg_tile_scratch *scratch);

/* The weights of some keys for all of a block's queries, and where their sums go. */
typedef struct {
    const float *weights;
    float *sums;
    ptrdiff_t weight_pitch, sum_pitch;
    int keys;
} rg_key_strip;

/* How many floats the weights of this many queries take. */
static inline int rg_weight_floats(const rg_block *block, int queries) { return block->paired ? queries / 2 : queries; }

/* sums[key] += the sum over `rows` of weights[key][row] * queries[row]. If the block is paired, the other weights of
 * those rows' panels must be 0. */
void rg_add_weighted_queries(const rg_job *job, const rg_block *block, rg_key_strip strip, Range rows,
                             const rg_operand *queries);

extern const float rg_keep_all[RG_MAX_PANEL];

#endif
