#include "problem/engine.h"
#include "reference/reference.h"

/* Gives each array its place in `workspace`, unless that is NULL, and returns the doubles that they take. */
static size_t place_arrays(const rg_call *call, double *workspace, rg_ref *ref) {
    const regard_problem *p = &call->problem;
    int64_t keys = p->seq_kv, gradient_keys = call->pass == RG_BACKWARD ? keys : 0;
    const struct {
        double **array;
        int64_t count;
    } arrays[] = {{&ref->q, p->dim_qk},
                  {&ref->dq, p->dim_qk},
                  {&ref->o, p->dim_v},
                  {&ref->d_o, p->dim_v},
                  {&ref->k, keys * p->dim_qk},
                  {&ref->v, keys * p->dim_v},
                  {&ref->dk, gradient_keys * p->dim_qk},
                  {&ref->dv, gradient_keys * p->dim_v},
                  {&ref->scores, keys ? keys : 1},
                  {&ref->d_sinks, p->heads_q},
                  {&ref->d_alibi_slopes, call->pass == RG_BACKWARD ? p->batch * p->heads_q : 0}};
    size_t used = 0;
    for (size_t i = 0; i < sizeof arrays / sizeof arrays[0]; i++) {
        if (workspace) *arrays[i].array = workspace + used;
        used += (size_t)arrays[i].count;
    }
    for (int i = 0; i < MOST_ARRAYS; i++) {
        if (workspace) ref->d_arrays[i] = workspace + used;
        used += (size_t)rg_gradient_elements(call, i);
    }
    size_t nodes = (size_t)rg_most_nodes(call);
    if (workspace) {
        ref->values = (rg_number *)(workspace + used);
        ref->score.nodes = (rg_node *)(workspace + used + nodes);
    }
    return used + nodes * (sizeof(rg_number) + sizeof(rg_node)) / sizeof(double);
}

static size_t workspace_size(const void *state, const rg_call *call) {
    (void)state;
    rg_ref ref;
    size_t doubles = place_arrays(call, NULL, &ref); /* under 2^62, since each size is at most 2^29 */
    return doubles > SIZE_MAX / sizeof(double) ? SIZE_MAX : doubles * sizeof(double);
}

static regard_status run(const void *state, const rg_call *call) {
    (void)state;
    const regard_problem *p = &call->problem;
    uint64_t seed = p->dropout_seed + (p->dropout_seed_device ? *p->dropout_seed_device : 0);
    uint64_t offset = p->dropout_offset + (p->dropout_offset_device ? *p->dropout_offset_device : 0);
    rg_ref ref = {.call = call, .problem = p, .dropout = dropout_make(seed, offset, dropout_threshold(p->dropout_p))};
    place_arrays(call, call->run.workspace, &ref);
    if (p->score.node_count) rg_make_graph(call, RG_GIVEN_INTEGERS, &ref.score);
    if (call->pass == RG_FORWARD)
        rg_ref_forward(&ref);
    else
        rg_ref_backward(&ref);
    return REGARD_OK;
}

enum {
    FLOATS = RG_DTYPE_BIT(REGARD_F64) | RG_DTYPE_BIT(REGARD_F32) | RG_HALF_DTYPES,
    WITH_FP8 = FLOATS | RG_FP8_DTYPES,
    FEATURES =
        RG_SOFTCAP | RG_BIAS | RG_ALIBI | RG_SINKS | RG_DROPOUT | RG_PADDED | RG_PACKED | RG_MASK | RG_SCORE_FUNCTION,
    FORWARD_FEATURES = FEATURES | RG_PAGED | RG_BATCH_INVARIANT | RG_MAX_LOGIT,
    BACKWARD_FEATURES = FEATURES | RG_DETERMINISTIC | RG_D_LSE | RG_D_BIAS | RG_D_SINKS | RG_D_ALIBI_SLOPES
};

static const rg_path general = {
    .capabilities[RG_FORWARD] = {.q_dtypes = WITH_FP8,
                                 .kv_dtypes = WITH_FP8,
                                 .features = FORWARD_FEATURES,
                                 .layout_class = RG_STRIDED},
    .capabilities[RG_BACKWARD] = {.q_dtypes = FLOATS,
                                  .kv_dtypes = FLOATS,
                                  .features = BACKWARD_FEATURES,
                                  .layout_class = RG_STRIDED},
    .workspace_size = workspace_size,
    .run = run,
};

const rg_engine rg_reference_engine = {
    .name = "reference",
    .device_type = REGARD_CPU,
    .only_when_pinned = true,
    .paths = RG_PATHS(&general),
};
