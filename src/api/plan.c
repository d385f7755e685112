#include <stdlib.h>

#include "api/route.h"
#include "cuda/cuda.h"
#include "gpu/faults.h"
#include "problem/dtype.h"
#include "problem/error.h"
#include "problem/validate.h"
#include "problem/words.h"

struct regard_plan {
    const rg_engine *engine;
    const rg_path *path;
    rg_facts facts;
    void *state;
};

static regard_status check_no_target(const regard_problem *problem) {
    if (!problem->target) return REGARD_OK;
    return rg_fail(REGARD_INVALID, "target is %d; it must be 0 except in an explain call", problem->target);
}

/* ---- Making plans ---- */

static regard_status make_plan(rg_pass pass, const regard_problem *problem, const void *args, regard_plan **result) {
    if (!result) return rg_fail(REGARD_INVALID, "plan is NULL; it must point to where the new plan goes");
    *result = NULL;
    rg_request request;
    RG_TRY(rg_read_request(pass, problem, args, &request));
    RG_TRY(check_no_target(&request.call.problem));
    RG_TRY(rg_find_device(&request));
    char text[sizeof(regard_route)];
    rg_destination to = rg_route(rg_engines, &request, text, sizeof text);
    if (!to.engine) return rg_fail_to_route(&request, text);

    regard_plan *plan = malloc(sizeof *plan);
    if (!plan) return rg_fail(REGARD_OUT_OF_MEMORY, "no memory is left for a plan");
    *plan = (regard_plan){.engine = to.engine, .path = to.path, .facts = request.facts};
    regard_status status = rg_choose(to, &request, &plan->state);
    if (status == REGARD_OK && to.engine->load) status = to.engine->load(&request.facts, &request.device, plan->state);
    if (status == REGARD_OK)
        *result = plan;
    else
        regard_plan_destroy(plan);
    return status;
}

regard_status regard_forward_plan(const regard_problem *problem, const regard_forward_args *args, regard_plan **plan) {
    return make_plan(RG_FORWARD, problem, args, plan);
}

regard_status regard_backward_plan(const regard_problem *problem, const regard_backward_args *args,
                                   regard_plan **plan) {
    return make_plan(RG_BACKWARD, problem, args, plan);
}

void regard_plan_destroy(regard_plan *plan) {
    if (plan) rg_free_state(plan->engine, plan->state);
    free(plan);
}

const char *regard_plan_engine(const regard_plan *plan) { return plan ? plan->engine->name : ""; }

static regard_status make_key(rg_pass pass, const regard_problem *problem, const void *args, regard_key *key) {
    _Static_assert(sizeof(rg_facts) <= sizeof key->words - sizeof key->words[0], "the facts fit a key");
    if (!key) return rg_fail(REGARD_INVALID, "key is NULL; it must point to a regard_key");
    rg_request request;
    RG_TRY(rg_read_request(pass, problem, args, &request));
    RG_TRY(check_no_target(&request.call.problem));
    *key = (regard_key){{(uintptr_t)request.pinned}};
    memcpy(&key->words[1], &request.facts, sizeof request.facts);
    return REGARD_OK;
}

regard_status regard_forward_key(const regard_problem *problem, const regard_forward_args *args, regard_key *key) {
    return make_key(RG_FORWARD, problem, args, key);
}

regard_status regard_backward_key(const regard_problem *problem, const regard_backward_args *args, regard_key *key) {
    return make_key(RG_BACKWARD, problem, args, key);
}

/* ---- Whether a call fits a plan ---- */

static regard_status match_number(const char *name, int given, int planned) {
    if (given == planned) return REGARD_OK;
    return rg_fail(REGARD_UNSUPPORTED, "%s is %d; the plan was made for %d", name, given, planned);
}

static regard_status match_word(const char *name, int given, int planned, const char *(*word)(int)) {
    if (given == planned) return REGARD_OK;
    return rg_fail(REGARD_UNSUPPORTED, "%s is %s; the plan was made for %s", name, word(given), word(planned));
}

static regard_status match_features(uint32_t given, uint32_t planned) {
    if (given == planned) return REGARD_OK;
    uint32_t extra = given & ~planned;
    char names[256] = "";
    rg_append_features(names, sizeof names, extra ? extra : planned & ~given);
    return rg_fail(REGARD_UNSUPPORTED, "this call %s %s; a run must have the features that its plan was made for",
                   extra ? "adds" : "lacks", names);
}

static regard_status match_engine(const char *name, const rg_engine *planned) {
    const rg_engine *pinned;
    RG_TRY(rg_find_engine(name, &pinned));
    if (!pinned || pinned == planned) return REGARD_OK;
    return rg_fail(REGARD_UNSUPPORTED, "engine is %s; the plan was made for %s", pinned->name, planned->name);
}

static regard_status match_plan(const regard_plan *plan, const rg_call *call, const rg_facts *given) {
    const rg_facts *planned = &plan->facts;
    RG_TRY(check_no_target(&call->problem));
    RG_TRY(match_word("the pass", given->pass, planned->pass, rg_pass_name));
    RG_TRY(match_word("device_type", given->device_type, planned->device_type, rg_device_type_name));
    RG_TRY(match_number("device_index", given->device_index, planned->device_index));
    RG_TRY(match_word("q.dtype", given->q_dtype, planned->q_dtype, rg_dtype_name));
    RG_TRY(match_word("k.dtype", given->kv_dtype, planned->kv_dtype, rg_dtype_name));
    RG_TRY(match_word("o.dtype", given->o_dtype, planned->o_dtype, rg_dtype_name));
    RG_TRY(match_word("bias.dtype", given->bias_dtype, planned->bias_dtype, rg_dtype_name));
    RG_TRY(match_number("heads_q", given->heads_q, planned->heads_q));
    RG_TRY(match_number("heads_kv", given->heads_kv, planned->heads_kv));
    RG_TRY(match_number("dim_qk", given->dim_qk, planned->dim_qk));
    RG_TRY(match_number("dim_v", given->dim_v, planned->dim_v));
    RG_TRY(match_features(given->features, planned->features));
    RG_TRY(match_number("REGARD_ALLOW_TF32", given->allows_tf32, planned->allows_tf32));
    RG_TRY(match_number("sm_margin", given->sm_margin, planned->sm_margin));
    if (given->wanted_arrays != planned->wanted_arrays)
        return rg_fail(REGARD_UNSUPPORTED, "d_arrays has the entries of the bits %#x; the plan was made for %#x",
                       given->wanted_arrays, planned->wanted_arrays);
    if (memcmp(&given->function, &planned->function, sizeof given->function) != 0)
        return rg_fail(REGARD_UNSUPPORTED,
                       "score has other nodes than the plan was made for; on a GPU a plan serves one function");
    if (given->is_extreme > planned->is_extreme)
        return rg_fail(REGARD_UNSUPPORTED,
                       "score meets a size or an integer above 2^24, a factor beyond 2^40 or 2^-40, or an array that "
                       "spans 2^31 elements; the plan was made for a call with none");
    if (given->layout_class > planned->layout_class)
        return rg_fail(REGARD_UNSUPPORTED, "the layout of %s is strided; the plan was made for " RG_ALIGNED_RULE,
                       rg_strided_tensor(call));
    return match_engine(call->problem.engine, plan->engine);
}

/* ---- Runs ---- */

static regard_status check_plan(const regard_plan *plan) {
    if (plan) return REGARD_OK;
    return rg_fail(REGARD_INVALID, "plan is NULL; it must come from regard_forward_plan or regard_backward_plan");
}

static regard_status size_workspace(const regard_plan *plan, const rg_call *call, size_t *bytes) {
    size_t needed = plan->path->workspace_size(plan->state, call);
    if (needed > (size_t)RG_MAX_SPAN)
        return rg_fail(REGARD_INVALID, "the size of the workspace overflows; it must be at most 2^60 bytes");
    *bytes = needed;
    return REGARD_OK;
}

regard_status regard_workspace_size(const regard_plan *plan, const regard_problem *problem, size_t *bytes) {
    RG_TRY(check_plan(plan));
    if (!bytes) return rg_fail(REGARD_INVALID, "bytes is NULL; it must point to where the size goes");
    rg_call call = {.pass = (rg_pass)plan->facts.pass, .wanted_arrays = plan->facts.wanted_arrays};
    rg_views views;
    RG_TRY(rg_read_problem(problem, &call.problem, &views));
    rg_facts facts = rg_call_facts(&call);
    /* The facts that come from the arguments are taken on trust until the run. */
    facts.o_dtype = plan->facts.o_dtype;
    facts.features |= plan->facts.features & (RG_MAX_LOGIT | RG_D_LSE | RG_D_BIAS | RG_D_SINKS | RG_D_ALIBI_SLOPES);
    RG_TRY(match_plan(plan, &call, &facts));
    return size_workspace(plan, &call, bytes);
}

static regard_status run(rg_pass pass, const regard_plan *plan, const regard_problem *problem, const void *args) {
    RG_TRY(check_plan(plan));
    if (!args) return rg_fail(REGARD_INVALID, "args is NULL; a run needs to know where its results go");
    rg_call call;
    rg_views views;
    size_t workspace_bytes = 0;
    RG_TRY(rg_read_call(pass, problem, args, &call, &views));
    rg_facts facts = rg_call_facts(&call);
    RG_TRY(match_plan(plan, &call, &facts));
    RG_TRY(size_workspace(plan, &call, &workspace_bytes));
    RG_TRY(rg_check_run(&call, &views, workspace_bytes));
    if (call.problem.device_type != REGARD_CUDA) return plan->path->run(plan->state, &call);
    RG_TRY(rg_gpu_take_fault(call.problem.device_index));
    void *previous = NULL;
    RG_TRY(rg_cuda_enter(call.problem.device_index, &previous));
    regard_status status = plan->path->run(plan->state, &call);
    rg_cuda_leave(previous);
    return status;
}

regard_status regard_forward(const regard_plan *plan, const regard_problem *problem, const regard_forward_args *args) {
    return run(RG_FORWARD, plan, problem, args);
}

regard_status regard_backward(const regard_plan *plan, const regard_problem *problem,
                              const regard_backward_args *args) {
    return run(RG_BACKWARD, plan, problem, args);
}
