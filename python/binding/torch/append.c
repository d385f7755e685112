/* regard._C.append */
#include "torch/adapter.h"

/* The tensors from TABLE on may be None. */
enum { K, V, K_CACHE, V_CACHE, LENGTHS, NEW_LENGTHS, TABLE, FIRST_POSITIONS, COS, SIN, Q, ROTATED_Q, TENSORS };
enum { INTERLEAVED = TENSORS, Q_AT_START };

static regard_status read_views(PyObject *const *args, rg_shaped views[TENSORS]) {
    static const struct {
        const char *name;
        int rank;
    } tensors[TENSORS] = {{"k", 4},          {"v", 4},
                          {"k_cache", 4},    {"v_cache", 4},
                          {"seqlens_kv", 1}, {"new_seqlens_kv", 1},
                          {"page_table", 2}, {"first_positions", 1},
                          {"cos", 2},        {"sin", 2},
                          {"q", 4},          {"rotated_q", 4}};
    for (int i = 0; i < TENSORS; i++) {
        views[i] = (rg_shaped){0};
        if (i >= TABLE && args[i] == Py_None) continue;
        if (!rg_py_view_tensor(args[i], tensors[i].name, &views[i])) return REGARD_INVALID;
        if (views[i].device < RG_ON_CPU || views[i].device != views[K].device)
            return rg_refuse(&views[i], RG_ITS_DEVICE, "all must be on one CPU or CUDA GPU");
        if (views[i].shape.rank != tensors[i].rank)
            return rg_refuse(&views[i], RG_ITS_SHAPE, "it must have %d axes", tensors[i].rank);
        if (i < LENGTHS || i > FIRST_POSITIONS) continue;
        if (views[i].dtype != RG_INT32) return rg_refuse(&views[i], RG_ITS_DTYPE, "it must be int32");
        RG_TRY(rg_expect_dense_rows(&views[i]));
    }
    return REGARD_OK;
}

static regard_status check_shapes(const rg_shaped views[TENSORS], const regard_append_args *a) {
    const rg_axes lengths = {1, {a->batch}}, angles = {2, {a->positions, a->pairs}};
    const rg_axes queries = {4, {a->batch, a->seq_q, a->heads_q, a->dim_qk}};
    const rg_axes shapes[TENSORS] = {[V] = {4, {a->batch, a->tokens, a->heads_kv, a->dim_v}},
                                     [K_CACHE] = {4, {a->page_count, a->page_size, a->heads_kv, a->dim_qk}},
                                     [V_CACHE] = {4, {a->page_count, a->page_size, a->heads_kv, a->dim_v}},
                                     [LENGTHS] = lengths,
                                     [NEW_LENGTHS] = lengths,
                                     [TABLE] = {2, {a->batch, a->max_pages}},
                                     [FIRST_POSITIONS] = lengths,
                                     [COS] = angles,
                                     [SIN] = angles,
                                     [Q] = queries,
                                     [ROTATED_Q] = queries};
    for (int i = V; i < TENSORS; i++)
        if (views[i].object) RG_TRY(rg_expect_shape(&views[i], &shapes[i], "as the other arguments have it"));
    if (a->batch > 1 && a->max_pages && a->page_table_stride == 0)
        return rg_refuse(&views[TABLE], RG_ITS_STRIDES, "each sequence must have a row of its own");
    return REGARD_OK;
}

static regard_status read_tensors(const rg_shaped views[TENSORS], regard_append_args *a) {
    regard_tensor *tensors[TENSORS] = {
        &a->k, &a->v, &a->k_cache, &a->v_cache, [COS] = &a->cos, &a->sin, &a->q, &a->rotated_q};
    for (int i = 0; i < TENSORS; i++)
        if (tensors[i] && views[i].object) RG_TRY(rg_token_tensor(&views[i], tensors[i]));
    for (int i = COS; i <= SIN; i++) tensors[i]->token_stride = tensors[i]->head_stride;
    return REGARD_OK;
}

PyObject *rg_py_append(PyObject *const *args) {
    rg_shaped views[TENSORS];
    if (!rg_py_succeeded(read_views(args, views))) return NULL;
    int device = views[K].device;
    regard_append_args append = {.size = sizeof append,
                                 .device_type = device == RG_ON_CPU ? REGARD_CPU : REGARD_CUDA,
                                 .device_index = device == RG_ON_CPU ? 0 : device,
                                 .batch = views[K].shape.at[0],
                                 .tokens = views[K].shape.at[1],
                                 .heads_kv = views[K].shape.at[2],
                                 .dim_qk = views[K].shape.at[3],
                                 .dim_v = views[V].shape.at[3],
                                 .page_table = views[TABLE].data,
                                 .page_table_stride = views[TABLE].strides.at[0],
                                 .max_pages = views[TABLE].shape.at[1],
                                 .page_count = views[K_CACHE].shape.at[0],
                                 .page_size = views[K_CACHE].shape.at[1],
                                 .seqlens_kv = views[LENGTHS].data,
                                 .new_seqlens_kv = views[NEW_LENGTHS].data,
                                 .pairs = views[COS].shape.at[1],
                                 .positions = views[COS].shape.at[0],
                                 .first_positions = views[FIRST_POSITIONS].data,
                                 .seq_q = views[Q].shape.at[1],
                                 .heads_q = views[Q].shape.at[2],
                                 .flags = (args[INTERLEAVED] == Py_True ? REGARD_ROTARY_INTERLEAVED : 0) |
                                          (args[Q_AT_START] == Py_True ? REGARD_ROTARY_Q_AT_START : 0)};
    if (!rg_py_succeeded(check_shapes(views, &append)) || !rg_py_succeeded(read_tensors(views, &append)) ||
        !rg_py_borrow_resources(device, &append.run))
        return NULL;

    PyThreadState *thread = PyEval_SaveThread();
    regard_status status = regard_append(&append);
    PyEval_RestoreThread(thread);
    if (!rg_py_succeeded(status)) return NULL;
    Py_RETURN_NONE;
}
