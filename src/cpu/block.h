/* A block of queries against a tile of keys: what the forward and the backward share. */
#ifndef RG_CPU_BLOCK_H
#define RG_CPU_BLOCK_H

#include "cpu/job.h"
#include "problem/dtype.h"

enum {
    RG_MAX_BLOCK = 512,
    RG_MOST_ADDITIONS = 128 /* to one fp32 sum: if they all round the same way, it is off by 8e-6 of itself */
};

/* Queries that read the same KV head. A sequence's queries are numbered token by token, with the heads of a group side
 * by side, so the whole group shares each pass over K and V and a panel spans few tokens.
 *
 * A sequence with few queries may instead have all of them, for several KV heads one after another, in one block. */
typedef struct {
    rg_sequence sequence;
    int kv_head, kv_heads, rows;
    bool paired;                                 /* whether its products are on the bf16 path */
    float scale;                                 /* the first KV head's */
    int token[RG_MAX_BLOCK], head[RG_MAX_BLOCK]; /* the last row is repeated to the end of its panel */
} rg_block;

/* One worker's memory for rg_adjust_scores. */
typedef struct {
    float *bias_rows, *bias, *cap_slopes, *dropout;
    float *function_inputs; /* only if arrays get gradients */
    char *strips;
    rg_shown *shown;
} rg_score_scratch;

/* Room for the addresses of an rg_rows. */
typedef struct {
    char *address[RG_MAX_BLOCK + RG_PREFETCH_ROWS];
} rg_addresses;

void rg_take_score_scratch(const rg_job *job, rg_cpu_arena *arena, rg_score_scratch *scratch);

/* The most rows that a block of at most `limit` can have in this job, in whole panels. */
int rg_block_capacity(const rg_job *job, int limit);

/* Up to `limit` queries from `first_row` on, of the `heads` heads from `first_head` on. */
void rg_make_block(const rg_job *job, const rg_sequence *sequence, int first_head, int heads, int64_t first_row,
                   int limit, rg_block *block);

/* All the sequence's queries, for `kv_heads` KV heads from `kv_head` on. */
void rg_make_wide_block(const rg_job *job, const rg_sequence *sequence, int kv_head, int kv_heads, rg_block *block);

/* The scale of the scores, with the descales of q and k. */
float rg_score_scale(const rg_job *job, const rg_sequence *sequence, int kv_head);

/* Whether the forward's products run along the head dim. It goes by the sequence's rows, since how they are cut into
 * blocks depends on the thread count. */
static inline bool rg_has_few_queries(const rg_job *job, const rg_sequence *sequence) {
    return (int64_t)sequence->q.length * job->group <= job->few_rows;
}

/* The tokens of the rows. `count` may reach past the block's end. */
static inline Range rg_tokens_of(const rg_block *block, int row, int count) {
    if (block->kv_heads > 1) return (Range){0, block->sequence.q.length};
    return (Range){block->token[row], block->token[min_int(row + count, block->rows) - 1] + 1};
}

/* The keys that the band leaves any of the rows. */
static inline Range rg_visible_keys(const rg_block *block, int row, int count) {
    Range tokens = rg_tokens_of(block, row, count);
    return band_keys(block->sequence.band, tokens.begin, tokens.end);
}

/* The part of `keys` that lies in the tile of `key`. */
static inline Range rg_tile_from(int key, Range keys) {
    return (Range){key, min_int((key / RG_KEY_TILE + 1) * RG_KEY_TILE, keys.end)};
}

static inline char *rg_address(const regard_tensor *tensor, int64_t batch, int64_t token, int64_t head) {
    int64_t index = batch * tensor->batch_stride + token * tensor->token_stride + head * tensor->head_stride;
    return (char *)tensor->data + index * rg_dtype_bytes(tensor->dtype);
}

/* A row of q, o, lse, the bias or one of their gradients. */
static inline char *rg_query_address(const rg_block *block, const regard_tensor *tensor, int row) {
    return rg_address(tensor, block->sequence.index, block->sequence.q.start + block->token[row], block->head[row]);
}

rg_rows rg_query_rows(const rg_block *block, const regard_tensor *tensor, int dim, int row, int count,
                      rg_addresses *room);

/* The rows of one tile of k, v, dk or dv. Those after it are named for prefetching, up to the key `end`. */
rg_rows rg_key_rows(const rg_job *job, const rg_sequence *sequence, int kv_head, const regard_tensor *tensor, int dim,
                    Range tile, int end, rg_addresses *room);

/* Between rows and columns. Columns come a panel at a time: [panel][width][query]. Both round `count` up to a whole
 * panel, so the rows must have that room; rg_rows_to_columns zeroes it. */
void rg_rows_to_columns(const rg_job *job, float *rows, int count, rg_row_shape shape, float *columns);
void rg_columns_to_rows(const rg_job *job, const float *columns, int count, rg_row_shape shape, float *rows);

/* Describes the scores of the panel that starts at `row`. */
rg_scores rg_panel_scores(const rg_job *job, const rg_block *block, int row, Range keys, float *values,
                          ptrdiff_t pitch);

/* Whether the backward finds a derivative by the scaled dot product in cap_slopes. */
static inline bool rg_has_slopes(const rg_job *job) {
    return job->problem->softcap != 0 || (job->score && job->score->slope != RG_ONE_NODE);
}

/* Applies the softcap, the score function, the bias, ALiBi, the band and the mask. Returns the dropout factors, or
 * NULL. */
const float *rg_adjust_scores(const rg_job *job, const rg_block *block, int row, const rg_scores *scores,
                              const rg_score_scratch *scratch);

#endif
