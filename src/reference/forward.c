#include "problem/dtype.h"
#include "problem/operand.h"
#include "reference/reference.h"

/* Unlike fmax, keeps a NaN. */
static double larger(double a, double b) { return b > a || isnan(b) ? b : a; }

/* Leaves the row's output in ref->o, stores its largest logit, and returns its lse. */
static double attend(const rg_ref *ref, const rg_ref_row *row) {
    const regard_problem *p = ref->problem;
    double sink = p->sinks ? p->sinks[row->head] : -INFINITY, most = -INFINITY;
    rg_ref_load_query(ref, row);
    for (int64_t key = row->first_key; key < row->end_key; key++) {
        ref->scores[key] = rg_ref_find_score(ref, row, key).value;
        most = larger(most, ref->scores[key]);
    }
    const regard_tensor *max_logit = &ref->call->max_logit;
    if (max_logit->dtype) rg_ref_store(max_logit, rg_ref_row_offset(max_logit, row), 1, 1, &most);
    most = larger(sink, most);
    memset(ref->o, 0, (size_t)p->dim_v * sizeof(double));
    if (most == -INFINITY) return most;

    double sum = exp(sink - most);
    for (int64_t key = row->first_key; key < row->end_key; key++) {
        if (ref->scores[key] == -INFINITY) continue;
        double weight = exp(ref->scores[key] - most);
        sum += weight;
        rg_ref_add(ref->o, weight * rg_ref_dropout_factor(ref, row, key), ref->v + key * p->dim_v, p->dim_v);
    }
    for (int64_t d = 0; d < p->dim_v; d++) ref->o[d] /= sum;
    return most + log(sum);
}

/* Returns the largest |o| of the head. */
static double forward_head(const rg_ref *ref, const rg_ref_sequence *sequence, int64_t head) {
    const rg_call *call = ref->call;
    double amax = 0;
    for (int64_t i = 0; i < sequence->rows; i++) {
        rg_ref_row row = rg_ref_find_row(ref->problem, sequence, head, i);
        double lse = attend(ref, &row);
        for (int64_t d = 0; d < ref->problem->dim_v; d++) {
            amax = larger(amax, fabs(ref->o[d]));
            if (call->out_scale) ref->o[d] *= *call->out_scale;
            if (rg_saturates_f16(call) && fabs(ref->o[d]) > LARGEST_F16) ref->o[d] = copysign(LARGEST_F16, ref->o[d]);
        }
        rg_ref_store(&call->o, rg_ref_row_offset(&call->o, &row), ref->problem->dim_v, 1, ref->o);
        if (call->lse.dtype) rg_ref_store(&call->lse, rg_ref_row_offset(&call->lse, &row), 1, 1, &lse);
    }
    return amax;
}

void rg_ref_forward(const rg_ref *ref) {
    const regard_problem *p = ref->problem;
    int64_t group = p->heads_q / p->heads_kv;
    double amax = 0;
    /* What no sequence overwrites is padding. */
    rg_ref_fill(&ref->call->o, rg_query_shape(p, p->dim_v).sizes, 0);
    rg_ref_fill(&ref->call->lse, rg_query_shape(p, 1).sizes, -INFINITY);
    rg_ref_fill(&ref->call->max_logit, rg_query_shape(p, 1).sizes, -INFINITY);
    for (int64_t b = 0; b < p->batch; b++) {
        rg_ref_sequence sequence = rg_ref_find_sequence(p, b);
        for (int64_t head = 0; head < p->heads_q; head++) {
            if (head % group == 0) rg_ref_load_keys(ref, &sequence, head / group, 0, sequence.keys);
            amax = larger(amax, forward_head(ref, &sequence, head));
        }
    }
    if (ref->call->out_amax) *ref->call->out_amax = (float)amax;
}
