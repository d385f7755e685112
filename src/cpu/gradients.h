/* The backward of one block of queries. */
#ifndef RG_CPU_GRADIENTS_H
#define RG_CPU_GRADIENTS_H

#include "cpu/products.h"

enum {
    RG_BACKWARD_BLOCK = 128,                    /* its five buffers and a tile's fit a 512 KB cache at D = 128 */
    RG_SCORE_PITCH = 2 * RG_BACKWARD_BLOCK + 16 /* an odd number of cache lines */
};

/* The rows of the main pass's blocks. Twice as many narrow or paired rows fit, and then K and V are read half as often.
 */
static inline int rg_backward_rows(const rg_job *job) {
    return job->qk.width + job->v.width <= (job->bf16 ? 256 : 128) ? 2 * RG_BACKWARD_BLOCK : RG_BACKWARD_BLOCK;
}

/* A probability is exp(score - top) * share. For most rows these are lse and 1. */
typedef struct {
    float top, share;
} rg_normaliser;

/* Up to this size, the rounding of lse moves a probability by at most 2e-6 of itself. */
static inline bool rg_is_large(float lse) { return fabsf(lse) > 64 && fabsf(lse) < INFINITY; }

static inline bool rg_any_large(const float *values, int count) {
    bool found = false;
    for (int i = 0; i < count; i++) found |= rg_is_large(values[i]);
    return found;
}

typedef struct {
    rg_tile_scratch tile;
    rg_operand q, d_o;
    float *dq;                 /* columns, without the scale */
    float *top, *share;        /* each row's normaliser */
    float *delta;              /* o . dO - dLSE */
    float *weights, *d_scores; /* [key][RG_SCORE_PITCH] */
    float *panel_scores;       /* two of [key][panel], for scores on their way to pairs */
    double *d_bias;            /* [key][RG_BACKWARD_BLOCK] */

    /* The workers share these, by rg_row_index. */
    rg_normaliser *normalisers; /* set only where lse is large */
    float *corrections;         /* of delta */
} rg_gradient_scratch;

static inline bool rg_has_corrections(const rg_job *job) { return job->call->o.dtype != REGARD_F32; }

static inline int64_t rg_row_index(const rg_job *job, const rg_block *block, int row) {
    int64_t token = rg_tokens_before(&job->queries, block->sequence.index, block->sequence.q) + block->token[row];
    return token * job->problem->heads_q + block->head[row];
}

/* For the passes that fill them: deals out the blocks of each sequence that `takes` accepts, or of all if that is NULL.
 * `scratch` has an entry for each worker, and `first_item` has room for one more than the batch. */
typedef void (*rg_block_visitor)(const rg_job *job, const rg_block *block, const rg_gradient_scratch *scratch);
void rg_visit_blocks(const rg_job *job, const rg_gradient_scratch *scratch, int64_t *first_item,
                     bool (*takes)(const rg_job *job, const rg_sequence *sequence), rg_block_visitor visit);

/* With the statistics loaded. A sink may lie above an lse that was rounded or merged. */
static inline double rg_sink_weight(const rg_job *job, const rg_block *block, int row,
                                    const rg_gradient_scratch *scratch) {
    return exp(fmin((double)job->problem->sinks[block->head[row]] - scratch->top[row], 0)) * scratch->share[row];
}

/* The sums for one KV head of one sequence. Each key has a row of dK, without the scale, and then one of dV. */
typedef struct {
    float *rows;
    int ring; /* keys this far apart share a row; a multiple of the key tile, or no less than the length */
} rg_key_sums;

static inline ptrdiff_t rg_key_sums_pitch(const rg_job *job) { return rg_pitch((int64_t)job->qk.width + job->v.width); }

static inline float *rg_sums_of_key(const rg_job *job, rg_key_sums sums, int key) {
    return sums.rows + key % sums.ring * rg_key_sums_pitch(job);
}

void rg_take_gradient_scratch(const rg_job *job, rg_cpu_arena *arena, rg_gradient_scratch *scratch);

/* Fills top, share and delta. A row that sees no key gets a top of +inf, which makes its probabilities 0. */
void rg_load_statistics(const rg_job *job, const rg_block *block, const rg_gradient_scratch *scratch);

/* Those, q and d_o. */
void rg_load_block(const rg_job *job, const rg_block *block, const rg_gradient_scratch *scratch);

/* Computes a panel's scores, of keys in a loaded tile. If its rows' tops are large, the scores have the forward's bits.
 * Returns the dropout factors, or NULL. */
const float *rg_score_panel(const rg_job *job, const rg_block *block, int row, const rg_scores *scores,
                            const rg_gradient_scratch *scratch);

/* Fills the panel's part of weights and d_scores, for a loaded tile. Returns the keys that it sees, of which there may
 * be none. With `of_bias`, the gradients stop short of the score function and the softcap, and are in fp32 even if the
 * block is paired. */
Range rg_differentiate_panel(const rg_job *job, const rg_block *block, int row, Range tile,
                             const rg_gradient_scratch *scratch, bool of_bias);

/* Which gradients to add to. Each has the same bits whether or not the other is wanted. */
typedef enum { RG_DQ = 1, RG_DK_DV = 2, RG_DQ_DK_DV = RG_DQ | RG_DK_DV } rg_wanted;

/* Whether rg_add_gradients has anything to add or to carry. */
bool rg_has_work(const rg_job *job, const rg_block *block, Range keys);

/* Adds what a loaded block and `keys` give to scratch->dq and to `sums`, and carries from them when it is due. */
void rg_add_gradients(const rg_job *job, const rg_block *block, Range keys, const rg_gradient_scratch *scratch,
                      rg_key_sums sums, rg_wanted wanted);

/* The optional outputs, each a pass of its own. `scratch` has an entry for each worker. */
void rg_bias_gradient(const rg_job *job, const rg_gradient_scratch *scratch);
void rg_sink_gradient(const rg_job *job, const rg_gradient_scratch *scratch);

#endif
