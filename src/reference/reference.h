/* The specification as plain float64 loops, on one thread. It shares no arithmetic with the engines that it checks,
 * except the dropout mapping, the dtype conversions and the operations of functions and their derivatives. */
#ifndef RG_REFERENCE_H
#define RG_REFERENCE_H

#include <stdbool.h>

#include "function/graph.h"
#include "math/dropout.h"
#include "problem/call.h"

/* Where one sequence lies on the token axes. */
typedef struct {
    int64_t index;
    int64_t first_row, rows;
    int64_t first_key, keys;
} rg_ref_sequence;

/* One query of one head. */
typedef struct {
    const rg_ref_sequence *sequence;
    int64_t head, index;
    int64_t diagonal;           /* the key at distance 0 */
    int64_t first_key, end_key; /* those that the window leaves */
} rg_ref_row;

/* A run's constants, and its arrays in the workspace. */
typedef struct {
    const rg_call *call;
    const regard_problem *problem;
    Dropout dropout;
    double *q, *o, *d_o, *dq; /* one row each */
    double *k, *v, *dk, *dv;  /* [seq_kv, dim]: one sequence of one KV head */
    double *scores;           /* [seq_kv] */
    double *d_sinks;          /* [heads_q] */
    double *d_alibi_slopes;   /* [batch, heads_q] */
    rg_graph score;           /* with no nodes if there is no function */
    rg_number *values;        /* of its nodes, at the pair of the latest rg_ref_find_score */
    double *d_arrays[MOST_ARRAYS];
} rg_ref;

rg_ref_sequence rg_ref_find_sequence(const regard_problem *p, int64_t index);
rg_ref_row rg_ref_find_row(const regard_problem *p, const rg_ref_sequence *sequence, int64_t head, int64_t index);

static inline int64_t rg_ref_offset(const regard_tensor *tensor, int64_t batch, int64_t token, int64_t head) {
    return batch * tensor->batch_stride + token * tensor->token_stride + head * tensor->head_stride;
}

/* Where the row starts in a tensor that is shaped like q. */
static inline int64_t rg_ref_row_offset(const regard_tensor *tensor, const rg_ref_row *row) {
    return rg_ref_offset(tensor, row->sequence->index, row->sequence->first_row + row->index, row->head);
}

/* These move `dim` elements, which start at `offset`, times `factor`. */
void rg_ref_load(const regard_tensor *tensor, int64_t offset, int64_t dim, double factor, double *values);
void rg_ref_store(const regard_tensor *tensor, int64_t offset, int64_t dim, double factor, const double *values);

/* Sets every element of a tensor of these sizes. */
void rg_ref_fill(const regard_tensor *tensor, const int64_t sizes[4], double value);

/* These dequantise: the row's q into ref->q, and keys [begin, end) into their rows of ref->k and ref->v. */
void rg_ref_load_query(const rg_ref *ref, const rg_ref_row *row);
void rg_ref_load_keys(const rg_ref *ref, const rg_ref_sequence *sequence, int64_t kv_head, int64_t begin, int64_t end);

double rg_ref_dot(const double *a, const double *b, int64_t dim);

/* sum += factor * values */
void rg_ref_add(double *sum, double factor, const double *values, int64_t dim);

typedef struct {
    double value;      /* after softcap, the function, bias and ALiBi; -inf where the mask hides it */
    double derivative; /* by dot(q, k) */
} rg_ref_score;

/* Of a loaded query and key. */
rg_ref_score rg_ref_find_score(const rg_ref *ref, const rg_ref_row *row, int64_t key);

/* Fills ref->values, and returns the function's result. */
double rg_ref_apply_function(const rg_ref *ref, const rg_ref_row *row, int64_t key, double score);

/* Adds to ref->d_arrays, for the pair that ref->values are of. */
void rg_ref_add_array_gradients(const rg_ref *ref, double d_result);

bool rg_ref_mask_shows(const regard_mask *mask, const rg_ref_row *row, int64_t key);

/* What dropout multiplies a probability by. */
double rg_ref_dropout_factor(const rg_ref *ref, const rg_ref_row *row, int64_t key);

void rg_ref_forward(const rg_ref *ref);
void rg_ref_backward(const rg_ref *ref);

#endif
