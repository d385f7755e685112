/* With p = exp(s - lse) and the dropout factor m, a row's gradient by its scores is
 *
 *     ds = p * (m * dot(dO, v) - delta),  where delta = dot(dO, o) - dLSE.
 *
 * o and lse are taken as given, so they may belong to more keys than this call has. But a large lse has lost to
 * rounding some or all of the log of its row's sum. If this call's keys account for it, p is their softmax, as in the
 * forward. Likewise they then give delta, in place of an o of 16 bits. */
#include <float.h>

#include "math/delta.h"
#include "problem/dtype.h"
#include "problem/operand.h"
#include "reference/reference.h"

typedef struct {
    double top, sum; /* p = exp(s - top) / sum */
    double delta;
} row_terms;

/* Up to this size, the rounding of an fp32 lse moves p by at most 2e-6 of itself. */
static const double LARGE_LSE = 64;

/* Replaces a top that is lse, unless the row's own keys and sink fall short of it by more than it was rounded. */
static void recover_softmax(const rg_ref *ref, const rg_ref_row *row, row_terms *terms) {
    double sink = ref->problem->sinks ? ref->problem->sinks[row->head] : -INFINITY, top = sink, lse = terms->top;
    for (int64_t key = row->first_key; key < row->end_key; key++)
        top = fmax(top, rg_ref_find_score(ref, row, key).value);
    double sum = exp(sink - top);
    for (int64_t key = row->first_key; key < row->end_key; key++)
        sum += exp(rg_ref_find_score(ref, row, key).value - top);
    double unit = ldexp(ref->call->lse.dtype == REGARD_F64 ? DBL_EPSILON : FLT_EPSILON, ilogb(lse));
    if ((top - lse) + log(sum) >= -0.75 * unit) *terms = (row_terms){top, sum, terms->delta};
}

/* The row's keys must be loaded. Also fills ref->q and ref->d_o. */
static row_terms load_row(const rg_ref *ref, const rg_ref_row *row) {
    const rg_call *call = ref->call;
    int64_t dim = ref->problem->dim_v;
    double lse, d_lse = 0;
    rg_ref_load_query(ref, row);
    rg_ref_load(&call->o, rg_ref_row_offset(&call->o, row), dim, 1, ref->o);
    rg_ref_load(&call->d_o, rg_ref_row_offset(&call->d_o, row), dim, 1, ref->d_o);
    rg_ref_load(&call->lse, rg_ref_row_offset(&call->lse, row), 1, 1, &lse);
    if (call->d_lse.dtype) rg_ref_load(&call->d_lse, rg_ref_row_offset(&call->d_lse, row), 1, 1, &d_lse);
    row_terms terms = {lse, 1, rg_ref_dot(ref->d_o, ref->o, dim) - d_lse};
    if (isfinite(lse) && fabs(lse) > LARGE_LSE) recover_softmax(ref, row, &terms);
    return terms;
}

/* A score may lie above an lse that was rounded or merged, but no probability is above 1. */
static double probability(double score, row_terms terms) {
    return (score > terms.top ? 1 : exp(score - terms.top)) / terms.sum;
}

typedef struct {
    double probability, weight; /* the second is that of v in o */
    double d_score, d_dot;      /* the gradients by the score and by dot(q, k) */
} score_terms;

/* False if the key has no part in the row. */
static bool differentiate(const rg_ref *ref, const rg_ref_row *row, row_terms terms, int64_t key, score_terms *result) {
    if (isinf(terms.top)) return false;
    rg_ref_score score = rg_ref_find_score(ref, row, key);
    if (score.value == -INFINITY) return false;
    int64_t dim = ref->problem->dim_v;
    double p = probability(score.value, terms), factor = rg_ref_dropout_factor(ref, row, key);
    double d_score = p * (factor * rg_ref_dot(ref->d_o, ref->v + key * dim, dim) - terms.delta);
    *result = (score_terms){p, p * factor, d_score,
                            ref->score.count ? rg_chain(d_score, score.derivative) : d_score * score.derivative};
    return true;
}

/* What the rounding of o has taken from delta, if this call has all of the row's keys. */
static double delta_correction(const rg_ref *ref, const rg_ref_row *row, row_terms terms) {
    int64_t dim = ref->problem->dim_v;
    double weight = ref->problem->sinks ? probability(ref->problem->sinks[row->head], terms) : 0, dot = 0;
    for (int64_t key = row->first_key; key < row->end_key; key++) {
        score_terms score;
        if (!differentiate(ref, row, terms, key, &score)) continue;
        weight += score.probability;
        dot += score.weight * rg_ref_dot(ref->d_o, ref->v + key * dim, dim);
    }
    double error = dot / weight - rg_ref_dot(ref->d_o, ref->o, dim), squares = 0;
    for (int64_t i = 0; i < dim; i++) squares += pow(ref->d_o[i] * ref->o[i], 2);
    bool is_whole = is_whole_row((float)weight, (float)terms.top);
    return is_whole && is_rounding((float)error, (float)squares, ref->call->o.dtype) ? error : 0;
}

/* Stores the row's dq, and adds to the other sums. */
static void backward_row(const rg_ref *ref, const rg_ref_row *row) {
    const regard_problem *p = ref->problem;
    row_terms terms = load_row(ref, row);
    if (rg_dtype_bytes(ref->call->o.dtype) == 2) terms.delta += delta_correction(ref, row, terms);
    memset(ref->dq, 0, (size_t)p->dim_qk * sizeof(double));
    for (int64_t key = row->first_key; key < row->end_key; key++) {
        score_terms score;
        if (!differentiate(ref, row, terms, key, &score)) continue;
        rg_ref_add(ref->dq, score.d_dot, ref->k + key * p->dim_qk, p->dim_qk);
        rg_ref_add(ref->dk + key * p->dim_qk, score.d_dot, ref->q, p->dim_qk);
        rg_ref_add(ref->dv + key * p->dim_v, score.weight, ref->d_o, p->dim_v);
        ref->d_alibi_slopes[row->sequence->index * p->heads_q + row->head] -=
            score.d_score * fabs((double)(row->diagonal - key));
        if (ref->call->wanted_arrays) rg_ref_add_array_gradients(ref, score.d_score);
    }
    rg_ref_store(&ref->call->dq, rg_ref_row_offset(&ref->call->dq, row), p->dim_qk, 1, ref->dq);
    if (p->sinks && !isinf(terms.top)) ref->d_sinks[row->head] -= probability(p->sinks[row->head], terms) * terms.delta;
}

static void backward_kv_head(const rg_ref *ref, const rg_ref_sequence *sequence, int64_t kv_head) {
    const regard_problem *p = ref->problem;
    const regard_tensor *dk = &ref->call->dk, *dv = &ref->call->dv;
    int64_t group = p->heads_q / p->heads_kv;
    rg_ref_load_keys(ref, sequence, kv_head, 0, sequence->keys);
    memset(ref->dk, 0, (size_t)(sequence->keys * p->dim_qk) * sizeof(double));
    memset(ref->dv, 0, (size_t)(sequence->keys * p->dim_v) * sizeof(double));
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head++) {
        for (int64_t i = 0; i < sequence->rows; i++) {
            rg_ref_row row = rg_ref_find_row(p, sequence, head, i);
            backward_row(ref, &row);
        }
    }
    for (int64_t key = 0; key < sequence->keys; key++) {
        int64_t token = sequence->first_key + key;
        rg_ref_store(dk, rg_ref_offset(dk, sequence->index, token, kv_head), p->dim_qk, 1, ref->dk + key * p->dim_qk);
        rg_ref_store(dv, rg_ref_offset(dv, sequence->index, token, kv_head), p->dim_v, 1, ref->dv + key * p->dim_v);
    }
}

/* ---- dBias: a pass of its own, one row of d_bias at a time, so that its sums need only linear memory ---- */

/* Adds the row's ds to ref->scores, by key, or all to the first if the keys are summed. */
static void add_bias_row(const rg_ref *ref, const rg_ref_row *row) {
    const regard_problem *p = ref->problem;
    rg_ref_load_keys(ref, row->sequence, row->head / (p->heads_q / p->heads_kv), row->first_key, row->end_key);
    row_terms terms = load_row(ref, row);
    for (int64_t key = row->first_key; key < row->end_key; key++) {
        score_terms score;
        if (differentiate(ref, row, terms, key, &score))
            ref->scores[ref->call->d_bias.dim_stride ? key : 0] += score.d_score;
    }
}

/* Sums the rows in the box that starts at `first` and has `counts` along each axis. */
static void sum_bias_rows(const rg_ref *ref, const int64_t first[RG_DIM], const int64_t counts[RG_AXES]) {
    for (int64_t b = first[RG_BATCH]; b < first[RG_BATCH] + counts[RG_BATCH]; b++) {
        rg_ref_sequence sequence = rg_ref_find_sequence(ref->problem, b);
        for (int64_t i = first[RG_TOKEN]; i < first[RG_TOKEN] + counts[RG_TOKEN] && i < sequence.rows; i++) {
            for (int64_t head = first[RG_HEAD]; head < first[RG_HEAD] + counts[RG_HEAD]; head++) {
                rg_ref_row row = rg_ref_find_row(ref->problem, &sequence, head, i);
                add_bias_row(ref, &row);
            }
        }
    }
}

static void backward_bias(const rg_ref *ref) {
    const regard_tensor *d_bias = &ref->call->d_bias;
    const int64_t strides[RG_AXES] = {d_bias->batch_stride, d_bias->token_stride, d_bias->head_stride,
                                      d_bias->dim_stride};
    rg_shape shape = rg_bias_shape(ref->problem);
    int64_t stored[RG_AXES], summed[RG_AXES], at[RG_DIM];
    for (int axis = 0; axis < RG_AXES; axis++) {
        stored[axis] = strides[axis] ? shape.sizes[axis] : 1;
        summed[axis] = strides[axis] ? 1 : shape.sizes[axis];
    }
    for (at[RG_BATCH] = 0; at[RG_BATCH] < stored[RG_BATCH]; at[RG_BATCH]++) {
        for (at[RG_TOKEN] = 0; at[RG_TOKEN] < stored[RG_TOKEN]; at[RG_TOKEN]++) {
            for (at[RG_HEAD] = 0; at[RG_HEAD] < stored[RG_HEAD]; at[RG_HEAD]++) {
                memset(ref->scores, 0, (size_t)stored[RG_DIM] * sizeof(double));
                sum_bias_rows(ref, at, summed);
                rg_ref_store(d_bias, rg_ref_offset(d_bias, at[RG_BATCH], at[RG_TOKEN], at[RG_HEAD]), stored[RG_DIM], 1,
                             ref->scores);
            }
        }
    }
}

void rg_ref_backward(const rg_ref *ref) {
    const rg_call *call = ref->call;
    const regard_problem *p = ref->problem;
    /* What no sequence overwrites is padding. */
    rg_ref_fill(&call->dq, rg_query_shape(p, p->dim_qk).sizes, 0);
    rg_ref_fill(&call->dk, rg_key_shape(p, p->dim_qk).sizes, 0);
    rg_ref_fill(&call->dv, rg_key_shape(p, p->dim_v).sizes, 0);
    memset(ref->d_sinks, 0, (size_t)p->heads_q * sizeof(double));
    memset(ref->d_alibi_slopes, 0, (size_t)(p->batch * p->heads_q) * sizeof(double));
    for (int i = 0; i < MOST_ARRAYS; i++)
        memset(ref->d_arrays[i], 0, (size_t)ref->score.gradients[i].count * sizeof(double));
    for (int64_t b = 0; b < p->batch; b++) {
        rg_ref_sequence sequence = rg_ref_find_sequence(p, b);
        for (int64_t kv_head = 0; kv_head < p->heads_kv; kv_head++) backward_kv_head(ref, &sequence, kv_head);
    }
    for (int64_t head = 0; call->d_sinks && head < p->heads_q; head++) call->d_sinks[head] = (float)ref->d_sinks[head];
    for (int64_t i = 0; call->d_alibi_slopes && i < p->batch * p->heads_q; i++)
        call->d_alibi_slopes[i] = (float)ref->d_alibi_slopes[i];
    for (int i = 0; i < MOST_ARRAYS; i++)
        for (int64_t at = 0; at < ref->score.gradients[i].count; at++)
            rg_store(call->d_arrays[i], ref->score.gradients[i].type, at, ref->d_arrays[i][at]);
    if (call->d_bias.data) backward_bias(ref);
}
