/* What both passes do: find and move rows, and form a score. */
#include "problem/dtype.h"
#include "reference/reference.h"

rg_ref_sequence rg_ref_find_sequence(const regard_problem *p, int64_t index) {
    rg_ref_sequence sequence = {index, 0, p->seq_q, 0, p->seq_kv};
    if (p->cu_seqlens_q) {
        sequence.first_row = p->cu_seqlens_q[index];
        sequence.rows = p->cu_seqlens_q[index + 1] - sequence.first_row;
    }
    if (p->cu_seqlens_kv) {
        sequence.first_key = p->cu_seqlens_kv[index];
        sequence.keys = p->cu_seqlens_kv[index + 1] - sequence.first_key;
    }
    if (p->seqlens_q) sequence.rows = p->seqlens_q[index];
    if (p->seqlens_kv) sequence.keys = p->seqlens_kv[index];
    return sequence;
}

rg_ref_row rg_ref_find_row(const regard_problem *p, const rg_ref_sequence *sequence, int64_t head, int64_t index) {
    int64_t diagonal = p->flags & REGARD_TOP_LEFT ? index : index + sequence->keys - sequence->rows;
    int64_t first = diagonal - p->window_left, end = diagonal + p->window_right + 1;
    return (rg_ref_row){
        sequence, head, index, diagonal, first > 0 ? first : 0, end < sequence->keys ? end : sequence->keys};
}

void rg_ref_load(const regard_tensor *tensor, int64_t offset, int64_t dim, double factor, double *values) {
    for (int64_t d = 0; d < dim; d++)
        values[d] = factor * rg_load(tensor->data, tensor->dtype, offset + d * tensor->dim_stride);
}

void rg_ref_store(const regard_tensor *tensor, int64_t offset, int64_t dim, double factor, const double *values) {
    for (int64_t d = 0; d < dim; d++)
        rg_store(tensor->data, tensor->dtype, offset + d * tensor->dim_stride, factor * values[d]);
}

void rg_ref_fill(const regard_tensor *tensor, const int64_t sizes[4], double value) {
    if (!tensor->data) return;
    for (int64_t b = 0; b < sizes[0]; b++)
        for (int64_t t = 0; t < sizes[1]; t++)
            for (int64_t h = 0; h < sizes[2]; h++)
                for (int64_t d = 0; d < sizes[3]; d++)
                    rg_store(tensor->data, tensor->dtype, rg_ref_offset(tensor, b, t, h) + d * tensor->dim_stride,
                             value);
}

static double head_value(const regard_head_values *values, int64_t batch, int64_t head, double absent) {
    return values->data ? values->data[batch * values->batch_stride + head * values->head_stride] : absent;
}

void rg_ref_load_query(const rg_ref *ref, const rg_ref_row *row) {
    const regard_problem *p = ref->problem;
    double descale = head_value(&p->q_descale, row->sequence->index, row->head / (p->heads_q / p->heads_kv), 1);
    rg_ref_load(&p->q, rg_ref_row_offset(&p->q, row), p->dim_qk, descale, ref->q);
}

void rg_ref_load_keys(const rg_ref *ref, const rg_ref_sequence *sequence, int64_t kv_head, int64_t begin, int64_t end) {
    const regard_problem *p = ref->problem;
    double k_descale = head_value(&p->k_descale, sequence->index, kv_head, 1);
    double v_descale = head_value(&p->v_descale, sequence->index, kv_head, 1);
    for (int64_t key = begin; key < end; key++) {
        int64_t batch = sequence->index, token = sequence->first_key + key;
        if (p->page_table) {
            batch = p->page_table[sequence->index * p->page_table_stride + key / p->page_size];
            token = key % p->page_size;
        }
        rg_ref_load(&p->k, rg_ref_offset(&p->k, batch, token, kv_head), p->dim_qk, k_descale, ref->k + key * p->dim_qk);
        rg_ref_load(&p->v, rg_ref_offset(&p->v, batch, token, kv_head), p->dim_v, v_descale, ref->v + key * p->dim_v);
    }
}

double rg_ref_dot(const double *a, const double *b, int64_t dim) {
    double sum = 0;
    for (int64_t d = 0; d < dim; d++) sum += a[d] * b[d];
    return sum;
}

void rg_ref_add(double *sum, double factor, const double *values, int64_t dim) {
    for (int64_t d = 0; d < dim; d++) sum[d] += factor * values[d];
}

rg_ref_score rg_ref_find_score(const rg_ref *ref, const rg_ref_row *row, int64_t key) {
    const regard_problem *p = ref->problem;
    if (p->mask.kind && !rg_ref_mask_shows(&p->mask, row, key)) return (rg_ref_score){-INFINITY, 0};
    rg_ref_score score = {p->scale * rg_ref_dot(ref->q, ref->k + key * p->dim_qk, p->dim_qk), p->scale};
    if (p->softcap != 0) {
        double capped = tanh(score.value / p->softcap);
        score.value = p->softcap * capped;
        score.derivative *= 1 - capped * capped;
    }
    if (ref->score.count) {
        score.value = rg_ref_apply_function(ref, row, key, score.value);
        if (ref->call->pass == RG_BACKWARD) score.derivative *= ref->values[ref->score.slope].real;
    }
    if (p->bias.dtype) {
        double bias = rg_load(p->bias.data, p->bias.dtype, rg_ref_row_offset(&p->bias, row) + key * p->bias.dim_stride);
        if (p->bias.dtype != REGARD_BOOL)
            score.value += bias;
        else if (bias == 0)
            score.value = -INFINITY;
    }
    score.value -=
        head_value(&p->alibi_slopes, row->sequence->index, row->head, 0) * fabs((double)(row->diagonal - key));
    return score;
}

double rg_ref_dropout_factor(const rg_ref *ref, const rg_ref_row *row, int64_t key) {
    double p = ref->problem->dropout_p;
    if (p == 0) return 1;
    int kept = dropout_keeps(ref->dropout, (int)row->sequence->index, (int)row->head, (int)row->index, (int)key);
    return kept ? 1 / (1 - p) : 0;
}
