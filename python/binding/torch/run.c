/* Allocates the outputs, finds the plan and runs it. */
#include "torch/adapter.h"

#include "common/plans.h"

/* ---- Runs ---- */

static const regard_plan *make_plan(const rg_py_request *request, rg_pass_args args, bool tracked) {
    const regard_problem *problem = &request->call.problem;
    int want_d_bias = tracked ? rg_py_wants_gradient(request, ARG_BIAS) : 0;
    int want_d_sinks = tracked && want_d_bias >= 0 ? rg_py_wants_gradient(request, ARG_SINKS) : 0;
    if (want_d_bias < 0 || want_d_sinks < 0) return NULL;
    regard_backward_args backward = rg_foresee_backward(&request->call, want_d_bias, want_d_sinks);

    const regard_plan *plan = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    regard_status status = tracked ? rg_obtain_training_plan(problem, args.forward, &backward, &plan)
                                   : rg_obtain_plan(problem, args, &plan);
    PyEval_RestoreThread(thread);
    return rg_py_succeeded(status) ? plan : NULL;
}

static const regard_plan *find_plan(const rg_py_request *request, rg_pass_args args, bool tracked) {
    const regard_plan *plan = NULL;
    if (!rg_py_succeeded(rg_look_up_plan(&request->call.problem, args, &plan))) return NULL;
    return plan ? plan : make_plan(request, args, tracked);
}

/* Stores the new tensor in *owner, for the caller to release, and its address in *data. */
static bool allocate(const rg_py_request *request, const rg_axes *shape, rg_axes strides, int dtype, PyObject **owner,
                     void **data) {
    *owner = rg_py_empty(shape, &strides, dtype, request->call.q.device);
    rg_dl_tensor exchanged;
    if (!*owner || rg_py_torch.exchange->borrow_tensor(*owner, &exchanged) != 0) return false;
    *data = exchanged.data;
    return true;
}

static bool allocate_tokens(const rg_py_request *request, const rg_axes *shape, PyObject **owner,
                            regard_tensor *tensor) {
    rg_axes sizes = *shape, strides = rg_token_strides(tensor, shape->rank);
    if (request->call.view == rg_py_view_heads_first) {
        sizes = rg_py_swap_heads(sizes);
        strides = rg_py_swap_heads(strides);
    }
    return allocate(request, &sizes, strides, tensor->dtype, owner, &tensor->data);
}

static bool allocate_vector(const rg_py_request *request, int64_t size, int dtype, PyObject **owner, void **data) {
    return allocate(request, &(rg_axes){1, {size}}, (rg_axes){1, {1}}, dtype, owner, data);
}

static bool run(const rg_py_request *request, rg_pass_args args, bool tracked) {
    const regard_problem *problem = &request->call.problem;
    regard_resources *resources = rg_resources_of(args);
    const regard_plan *plan = find_plan(request, args, tracked);
    if (!plan || !rg_py_succeeded(regard_workspace_size(plan, problem, &resources->workspace_bytes)) ||
        !rg_py_borrow_resources(request->call.q.device, resources))
        return false;

    /* Torch hands freed GPU memory only to later work on the same stream, so the workspace may go right after the
     * launch. */
    PyObject *workspace = NULL;
    bool done = resources->workspace_bytes == 0 || allocate_vector(request, (int64_t)resources->workspace_bytes,
                                                                   RG_UINT8, &workspace, &resources->workspace);
    if (done) {
        PyThreadState *thread = PyEval_SaveThread();
        regard_status status = rg_run_plan(plan, problem, args);
        PyEval_RestoreThread(thread);
        done = rg_py_succeeded(status);
    }
    Py_XDECREF(workspace);
    return done;
}

/* Lets autograd notice if it had saved a tensor that the caller had us overwrite. */
static bool mark_written(const rg_py_request *request, int first_arg, int last_arg) {
    for (int arg = first_arg; arg <= last_arg; arg++)
        if (request->args[arg] != Py_None &&
            rg_py_truth(PyObject_CallFunctionObjArgs(rg_py_torch.increment_version, request->args[arg], NULL)) < 0)
            return false;
    return true;
}

/* ---- Forward ---- */

static bool allocate_lse(const rg_py_request *request, PyObject **owner, regard_tensor *lse) {
    *lse = request->call.layout.lse;
    const rg_axes *shape = &request->call.lse_shape;
    return allocate(request, shape, rg_row_strides(lse, shape->rank), lse->dtype, owner, &lse->data);
}

PyObject *rg_py_forward(const rg_py_request *request, regard_forward_args *args, bool tracked) {
    int wants_lse = tracked ? 1 : PyObject_IsTrue(request->args[ARG_RETURN_LSE]);
    PyObject *o = request->args[ARG_OUT] == Py_None ? NULL : Py_NewRef(request->args[ARG_OUT]);
    PyObject *lse = NULL, *result = NULL;
    if (wants_lse >= 0 && (o || allocate_tokens(request, &request->call.o_shape, &o, &args->o)) &&
        (!wants_lse || allocate_lse(request, &lse, &args->lse)) &&
        run(request, (rg_pass_args){.forward = args}, tracked) && mark_written(request, ARG_OUT, ARG_OUT_AMAX))
        result = lse ? PyTuple_Pack(2, o, lse) : Py_NewRef(o);
    Py_XDECREF(o);
    Py_XDECREF(lse);
    return result;
}

/* ---- Backward ---- */

enum { DQ, DK, DV, D_BIAS, D_SINKS, GRADIENTS, D_O_COPY = GRADIENTS, OWNED };

/* Takes the caller's tensor, or allocates one with the layout that `tensor` holds. */
static bool place_gradient(const rg_py_request *request, int arg, const rg_shaped *input, PyObject **owner,
                           regard_tensor *tensor) {
    if (!request->call.given[arg]) return allocate_tokens(request, &input->shape, owner, tensor);
    *owner = Py_NewRef(request->args[arg]);
    return true;
}

/* Contiguous, in the bias's own shape, so that the library sums over the axes that the bias lacks. */
static bool allocate_d_bias(const rg_py_request *request, PyObject **owner, regard_tensor *d_bias) {
    if (request->args[ARG_WANT_D_BIAS] != Py_True || !request->call.bias.object) return true;
    rg_shaped view = request->call.bias;
    rg_make_contiguous(&view);
    return allocate(request, &view.shape, view.strides, view.dtype, owner, &view.data) &&
           rg_py_succeeded(rg_score_tensor(&view, d_bias));
}

static bool allocate_d_sinks(const rg_py_request *request, PyObject **owner, float **d_sinks) {
    if (request->args[ARG_WANT_D_SINKS] != Py_True || !request->call.problem.sinks) return true;
    void *data = NULL;
    if (!allocate_vector(request, request->call.problem.heads_q, REGARD_F32, owner, &data)) return false;
    *d_sinks = data;
    return true;
}

/* Whether dO's layout alone keeps the call from the kernels that it would otherwise get. */
static bool d_o_costs_speed(const regard_problem *problem, const regard_backward_args *args, regard_tensor dense) {
    regard_backward_args ideal = *args;
    ideal.d_o = dense;
    regard_key key, ideal_key;
    if (regard_backward_key(problem, args, &key) != REGARD_OK ||
        regard_backward_key(problem, &ideal, &ideal_key) != REGARD_OK || memcmp(&key, &ideal_key, sizeof key) == 0)
        return false;
    regard_route route = {.size = sizeof route}, ideal_route = {.size = sizeof route};
    if (regard_backward_explain(problem, &ideal, &ideal_route) != REGARD_OK) return false;
    return regard_backward_explain(problem, args, &route) != REGARD_OK ||
           strcmp(route.engine, ideal_route.engine) != 0 || strcmp(route.variants, ideal_route.variants) != 0;
}

/* Autograd chooses dO's layout, not the user: after sum().backward() all its strides are 0. */
static bool copy_slow_d_o(const rg_py_request *request, PyObject **owner, regard_backward_args *args) {
    regard_tensor dense = request->call.layout.o;
    if (!d_o_costs_speed(&request->call.problem, args, dense)) return true;
    if (!allocate_tokens(request, &request->call.o_shape, owner, &dense)) return false;
    args->d_o = dense;
    PyObject *copied = PyObject_CallMethod(*owner, "copy_", "O", request->args[ARG_D_O]);
    Py_XDECREF(copied);
    return copied != NULL;
}

PyObject *rg_py_backward(const rg_py_request *request, regard_backward_args args) {
    PyObject *owned[OWNED] = {NULL};
    bool done = place_gradient(request, ARG_DQ, &request->call.q, &owned[DQ], &args.dq) &&
                place_gradient(request, ARG_DK, &request->call.k, &owned[DK], &args.dk) &&
                place_gradient(request, ARG_DV, &request->call.v, &owned[DV], &args.dv) &&
                allocate_d_bias(request, &owned[D_BIAS], &args.d_bias) &&
                allocate_d_sinks(request, &owned[D_SINKS], &args.d_sinks) &&
                copy_slow_d_o(request, &owned[D_O_COPY], &args) &&
                run(request, (rg_pass_args){.backward = &args}, false) && mark_written(request, ARG_DQ, ARG_DV);
    PyObject *result =
        done ? PyTuple_Pack(GRADIENTS, owned[DQ], owned[DK], owned[DV], owned[D_BIAS] ? owned[D_BIAS] : Py_None,
                            owned[D_SINKS] ? owned[D_SINKS] : Py_None)
             : NULL;
    for (int i = 0; i < OWNED; i++) Py_XDECREF(owned[i]);
    return result;
}
