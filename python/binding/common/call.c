/* Turns the inputs into a problem. The library sees only pointers and one set of sizes, so the ranks, shapes and
 * devices of the arrays, and the dtypes of the plain ones, can be checked only here. */
#include "common/call.h"

static regard_status read_required(const rg_shaped_call *call, int arg, rg_shaped *view) {
    RG_TRY(call->view(call, arg, view));
    if (view->device == call->q.device) return REGARD_OK;
    return rg_refuse(view, RG_ITS_DEVICE, "it must be on q's device, %s",
                     view->spelling->property(&call->q, RG_ITS_DEVICE).text);
}

regard_status rg_read_optional(const rg_shaped_call *call, int arg, rg_shaped *view) {
    view->object = NULL;
    view->data = NULL;
    return call->given[arg] ? read_required(call, arg, view) : REGARD_OK;
}

regard_status rg_read_typed(const rg_shaped_call *call, int arg, int dtype, rg_shaped *view) {
    RG_TRY(rg_read_optional(call, arg, view));
    if (!view->object || view->dtype == dtype) return REGARD_OK;
    return rg_refuse(view, RG_ITS_DTYPE, "it must be %s", view->spelling->dtype(view->spelling, dtype).text);
}

static regard_status read_vector(const rg_shaped_call *call, int arg, int dtype, int64_t size, const char *axes,
                                 const void **data) {
    rg_shaped view;
    RG_TRY(rg_read_typed(call, arg, dtype, &view));
    *data = view.data;
    if (!view.object) return REGARD_OK;
    RG_TRY(rg_expect_shape(&view, &(rg_axes){1, {size}}, axes));
    return rg_expect_dense_rows(&view);
}

static regard_status read_lengths(const rg_shaped_call *call, int arg, int extra, const int32_t **lengths) {
    const void *data = NULL;
    RG_TRY(read_vector(call, arg, RG_INT32, call->problem.batch + extra, extra ? "[batch + 1]" : "[batch]", &data));
    *lengths = data;
    return REGARD_OK;
}

static regard_status read_packed_batch(rg_shaped_call *call) {
    rg_shaped offsets;
    RG_TRY(read_required(call, ARG_CU_SEQLENS_Q, &offsets));
    call->problem.batch = offsets.count - 1;
    if (offsets.shape.rank == 1 && offsets.count > 0) return REGARD_OK;
    return rg_refuse(&offsets, RG_ITS_SHAPE, "it must be [batch + 1]");
}

static regard_status read_q(rg_shaped_call *call) {
    rg_shaped *q = &call->q;
    regard_problem *problem = &call->problem;
    RG_TRY(call->view(call, ARG_Q, q));
    if (q->device == RG_ON_OTHER || (q->device == RG_ON_META && !call->stand_ins))
        return rg_refuse(q, RG_ITS_DEVICE, "it must be on the CPU or a CUDA device");
    problem->device_type = q->device >= 0 ? REGARD_CUDA : REGARD_CPU;
    problem->device_index = q->device >= 0 ? q->device : 0;

    bool packed = call->given[ARG_CU_SEQLENS_Q];
    if (packed && q->shape.rank != 3)
        return rg_refuse(q, RG_ITS_SHAPE, "with cu_seqlens_q it must be [tokens, heads, dim]");
    if (!packed && q->shape.rank != 4)
        return rg_refuse(q, RG_ITS_SHAPE, "without cu_seqlens_q it must be [batch, tokens, heads, dim]");
    const int64_t *sizes = q->shape.at + q->shape.rank - 3;
    problem->batch = q->shape.at[0];
    problem->seq_q = sizes[0];
    problem->heads_q = sizes[1];
    problem->dim_qk = sizes[2];
    call->lse_shape = packed ? (rg_axes){2, {sizes[1], sizes[0]}} : (rg_axes){3, {q->shape.at[0], sizes[1], sizes[0]}};
    RG_TRY(rg_token_tensor(q, &problem->q));
    return packed ? read_packed_batch(call) : REGARD_OK;
}

static regard_status read_k(rg_shaped_call *call) {
    rg_shaped *k = &call->k;
    regard_problem *problem = &call->problem;
    RG_TRY(read_required(call, ARG_K, k));
    bool paged = call->given[ARG_PAGE_TABLE];
    bool packed = !paged && call->given[ARG_CU_SEQLENS_KV];
    if (k->shape.rank != (packed ? 3 : 4))
        return rg_refuse(k, RG_ITS_SHAPE,
                         paged    ? "with page_table it must be [pages, page_size, heads, dim]"
                         : packed ? "with cu_seqlens_kv it must be [tokens, heads, dim]"
                                  : "without cu_seqlens_kv it must be [batch, tokens, heads, dim]");
    const int64_t *sizes = k->shape.at + k->shape.rank - 3;
    if (!paged && !packed && k->shape.at[0] != problem->batch)
        return rg_refuse(k, RG_ITS_SHAPE, "its batch must be q's, %lld", (long long)problem->batch);
    if (sizes[2] != problem->dim_qk)
        return rg_refuse(k, RG_ITS_SHAPE, "its head dim must be q's, %lld", (long long)problem->dim_qk);
    /* To the library, a heads_kv or dim_v of 0 means the same as q's. */
    if (sizes[1] == 0) return rg_refuse(k, RG_ITS_SHAPE, "it must have at least one head");
    problem->heads_kv = sizes[1];
    problem->seq_kv = paged ? 0 : sizes[0];
    problem->page_count = paged ? k->shape.at[0] : 0;
    problem->page_size = paged ? sizes[0] : 0;
    return rg_token_tensor(k, &problem->k);
}

static regard_status read_v(rg_shaped_call *call) {
    rg_shaped *v = &call->v;
    RG_TRY(read_required(call, ARG_V, v));
    rg_axes shape = call->k.shape;
    if (v->shape.rank == shape.rank) shape.at[shape.rank - 1] = v->shape.at[shape.rank - 1];
    RG_TRY(rg_expect_shape(v, &shape, "only its head dim may differ from k's"));
    call->problem.dim_v = shape.at[shape.rank - 1];
    if (call->problem.dim_v == 0) return rg_refuse(v, RG_ITS_SHAPE, "its head dim must be at least 1");
    call->o_shape = call->q.shape;
    call->o_shape.at[call->o_shape.rank - 1] = call->problem.dim_v;
    return rg_token_tensor(v, &call->problem.v);
}

static regard_status read_page_table(rg_shaped_call *call) {
    regard_problem *problem = &call->problem;
    rg_shaped table;
    RG_TRY(rg_read_typed(call, ARG_PAGE_TABLE, RG_INT32, &table));
    if (!table.object) return REGARD_OK;
    if (table.shape.rank != 2 || table.shape.at[0] != problem->batch)
        return rg_refuse(&table, RG_ITS_SHAPE, "it must be [batch, max_pages], with batch %lld",
                         (long long)problem->batch);
    problem->page_table = table.data;
    problem->max_pages = table.shape.at[1];
    if (problem->batch > 1 && table.count > 0) {
        problem->page_table_stride = table.strides.at[0];
        if (table.strides.at[0] < problem->max_pages)
            return rg_refuse(&table, RG_ITS_STRIDES, "its rows must not overlap");
    }
    return rg_expect_dense_rows(&table);
}

static regard_status read_bias(rg_shaped_call *call) {
    rg_shaped *bias = &call->bias;
    regard_problem *problem = &call->problem;
    RG_TRY(rg_read_optional(call, ARG_BIAS, bias));
    if (!bias->object) return REGARD_OK;
    int64_t keys = problem->page_table ? problem->max_pages * problem->page_size : problem->seq_kv;
    const rg_axes scores = {RG_MAX_RANK, {problem->batch, problem->heads_q, problem->seq_q, keys}};
    /* Packed scores have no such shape, and routing declines their bias whatever it is. */
    bool packed = problem->cu_seqlens_q || problem->cu_seqlens_kv;
    bool fits = bias->shape.rank <= RG_MAX_RANK;
    for (int axis = 0; fits && !packed && axis < bias->shape.rank; axis++)
        fits = bias->shape.at[axis] == 1 || bias->shape.at[axis] == scores.at[RG_MAX_RANK - bias->shape.rank + axis];
    if (!fits)
        return rg_refuse(bias, RG_ITS_SHAPE, "it must broadcast to %s: [batch, heads, queries, keys]",
                         rg_spell_axes(&scores).text);
    return rg_score_tensor(bias, &problem->bias);
}

static regard_status read_alibi_slopes(rg_shaped_call *call) {
    regard_problem *problem = &call->problem;
    rg_shaped view;
    RG_TRY(rg_read_typed(call, ARG_ALIBI_SLOPES, REGARD_F32, &view));
    if (!view.object) return REGARD_OK;
    bool shared = view.shape.rank == 1;
    rg_axes shape = shared ? (rg_axes){1, {problem->heads_q}} : (rg_axes){2, {problem->batch, problem->heads_q}};
    RG_TRY(rg_expect_shape(&view, &shape, "[heads] or [batch, heads]"));
    problem->alibi_slopes =
        (regard_head_values){view.data, shared ? 0 : view.strides.at[0], view.strides.at[shape.rank - 1]};
    return REGARD_OK;
}

static regard_status read_descale(const rg_shaped_call *call, int arg, regard_head_values *values) {
    rg_shaped view;
    RG_TRY(rg_read_typed(call, arg, REGARD_F32, &view));
    if (!view.object) return REGARD_OK;
    *values = (regard_head_values){view.data, 0, 0};
    if (view.count == 1) return REGARD_OK;
    values->batch_stride = view.strides.at[0];
    values->head_stride = view.strides.at[1];
    rg_axes shape = {2, {call->problem.batch, call->problem.heads_kv}};
    return rg_expect_shape(&view, &shape, "[batch, KV heads], or else one value");
}

static regard_status read_sinks(rg_shaped_call *call) {
    const void *data = NULL;
    RG_TRY(read_vector(call, ARG_SINKS, REGARD_F32, call->problem.heads_q, "[heads]", &data));
    call->problem.sinks = data;
    return REGARD_OK;
}

static regard_status read_dropout_state(rg_shaped_call *call) {
    regard_problem *problem = &call->problem;
    const void *data = NULL;
    RG_TRY(read_vector(call, ARG_DROPOUT_STATE, RG_INT64, 2, "a seed and an offset", &data));
    problem->dropout_seed_device = data;
    problem->dropout_offset_device = data ? problem->dropout_seed_device + 1 : NULL;
    if (data || call->stand_ins || !(problem->dropout_p > 0)) return REGARD_OK;
    return rg_fail(REGARD_INVALID, "dropout_state is None, but a dropout_p of %g needs it", problem->dropout_p);
}

regard_status rg_mask_memory(const rg_shaped *view, regard_mask *mask) {
    if (view->dtype != RG_UINT8) return rg_refuse(view, RG_ITS_DTYPE, "it must be the bytes of a built mask");
    if (view->shape.rank != 1) return rg_refuse(view, RG_ITS_SHAPE, "it must be the bytes of a built mask");
    mask->data = view->data;
    mask->bytes = (size_t)view->count;
    return rg_expect_dense_rows(view);
}

/* Its shape is an option, which has been set. */
static regard_status read_mask(rg_shaped_call *call) {
    rg_shaped view;
    RG_TRY(rg_read_optional(call, ARG_MASK, &view));
    return view.object ? rg_mask_memory(&view, &call->problem.mask) : REGARD_OK;
}

static regard_status read_layout(rg_shaped_call *call) {
    call->layout = (regard_layout){.size = sizeof call->layout};
    RG_TRY(regard_output_layout(&call->problem, &call->layout));
    if (call->out_dtype != REGARD_ABSENT) call->layout.o.dtype = call->out_dtype;
    return REGARD_OK;
}

regard_status rg_read_shaped_call(rg_shaped_call *call) {
    regard_problem *problem = &call->problem;
    RG_TRY(read_q(call));
    RG_TRY(read_k(call));
    RG_TRY(read_v(call));
    RG_TRY(read_lengths(call, ARG_CU_SEQLENS_Q, 1, &problem->cu_seqlens_q));
    RG_TRY(read_lengths(call, ARG_CU_SEQLENS_KV, 1, &problem->cu_seqlens_kv));
    RG_TRY(read_lengths(call, ARG_SEQLENS_Q, 0, &problem->seqlens_q));
    RG_TRY(read_lengths(call, ARG_SEQLENS_KV, 0, &problem->seqlens_kv));
    RG_TRY(read_page_table(call));
    RG_TRY(read_bias(call));
    RG_TRY(read_alibi_slopes(call));
    RG_TRY(read_sinks(call));
    RG_TRY(read_descale(call, ARG_Q_DESCALE, &problem->q_descale));
    RG_TRY(read_descale(call, ARG_K_DESCALE, &problem->k_descale));
    RG_TRY(read_descale(call, ARG_V_DESCALE, &problem->v_descale));
    RG_TRY(read_dropout_state(call));
    RG_TRY(read_mask(call));
    return read_layout(call);
}
