/* regard._C.merge(o_a, lse_a, o_b, lse_b, o, lse) */
#include "torch/adapter.h"

enum { O_A, LSE_A, O_B, LSE_B, WHOLE_O, WHOLE_LSE };

static regard_status read_views(PyObject *const *args, rg_shaped views[MERGE_ARGS]) {
    static const char *const names[MERGE_ARGS] = {"o_a", "lse_a", "o_b", "lse_b", "out[0]", "out[1]"};
    for (int i = 0; i < MERGE_ARGS; i++)
        if (!rg_py_view_tensor(args[i], names[i], &views[i])) return REGARD_INVALID;
    const rg_axes *o = &views[O_A].shape;
    if (views[O_A].device < RG_ON_CPU)
        return rg_refuse(&views[O_A], RG_ITS_DEVICE, "it must be on a CPU or a CUDA GPU");
    if (o->rank != 3 && o->rank != 4)
        return rg_refuse(&views[O_A], RG_ITS_SHAPE, "it must be [batch, tokens, heads, dim] or [tokens, heads, dim]");

    rg_axes lse = o->rank == 3 ? (rg_axes){2, {o->at[1], o->at[0]}} : (rg_axes){3, {o->at[0], o->at[2], o->at[1]}};
    const char *lse_axes = o->rank == 3 ? "[heads, tokens]" : "[batch, heads, tokens]";
    for (int i = LSE_A; i < MERGE_ARGS; i++) {
        if (views[i].device != views[O_A].device) return rg_refuse(&views[i], RG_ITS_DEVICE, "it must be on o_a's");
        RG_TRY(rg_expect_shape(&views[i], i % 2 ? &lse : o, i % 2 ? lse_axes : "o_a's shape"));
    }
    return REGARD_OK;
}

PyObject *rg_py_merge(PyObject *const *args) {
    rg_shaped views[MERGE_ARGS];
    if (!rg_py_succeeded(read_views(args, views))) return NULL;
    int device = views[O_A].device, rank = views[O_A].shape.rank;
    const int64_t *shape = views[O_A].shape.at;
    regard_merge_args merge = {.size = sizeof merge,
                               .device_type = device == RG_ON_CPU ? REGARD_CPU : REGARD_CUDA,
                               .device_index = device == RG_ON_CPU ? 0 : device,
                               .batch = rank == 4 ? shape[0] : 1,
                               .seq_q = shape[rank - 3],
                               .heads_q = shape[rank - 2],
                               .dim_v = shape[rank - 1]};
    regard_tensor *tensors[MERGE_ARGS] = {&merge.o_a, &merge.lse_a, &merge.o_b, &merge.lse_b, &merge.o, &merge.lse};
    for (int i = 0; i < MERGE_ARGS; i++)
        if (!rg_py_succeeded((i % 2 ? rg_row_tensor : rg_token_tensor)(&views[i], tensors[i]))) return NULL;
    if (!rg_py_borrow_resources(device, &merge.run)) return NULL;

    PyThreadState *thread = PyEval_SaveThread();
    regard_status status = regard_merge(&merge);
    PyEval_RestoreThread(thread);
    if (!rg_py_succeeded(status)) return NULL;
    Py_RETURN_NONE;
}
