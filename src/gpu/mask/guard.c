#include "gpu/mask/guard.h"

#include "gpu/faults.h"
#include "gpu/gpu_call.h"
#include "gpu/mask/build.h"
#include "mask/spec.h"
#include "problem/built_mask.h"
#include "problem/dtype.h"
#include "problem/error.h"

enum { GUARD_CTAS = 16 }; /* each reads all the lengths, and filling is rare */

const rg_family rg_guard_mask_family = {.engine = "gpu",
                                        .name = "guard_mask",
                                        .source = "mask/guard.cu",
                                        .entry = "regard_guard_mask",
                                        .cta.threads = GUARD_THREADS};

regard_status rg_add_mask_guard(rg_gpu_plan *plan, const rg_facts *facts) {
    if (!(facts->features & RG_MASK) || plan->masked_path) return REGARD_OK; /* packed bools have no faults */
    /* No run launches the builder. A build has no plan of its own, so this lets a caller load its kernel in advance. */
    RG_TRY(rg_add_stages(plan, &rg_build_mask_family, facts));
    return rg_add_stages(plan, &rg_guard_mask_family, facts);
}

static int distinct(int64_t size, i64 stride) { return stride || size == 0 ? (int)size : 1; }

static void add_output(GuardParams *params, const regard_tensor *tensor, int64_t tokens, int64_t heads, int64_t dim) {
    View view = rg_gpu_view(tensor);
    if (!view.data) return;
    params->outputs[params->output_count++] = (Output){.view = view,
                                                       .batch = distinct(params->batch, view.batch),
                                                       .tokens = distinct(tokens, view.token),
                                                       .heads = distinct(heads, view.head),
                                                       .dim = distinct(dim, view.dim),
                                                       .element_bytes = (int)rg_dtype_bytes(tensor->dtype)};
}

static void add_outputs(GuardParams *params, const rg_call *call) {
    const regard_problem *p = &call->problem;
    if (call->pass == RG_FORWARD) {
        add_output(params, &call->o, p->seq_q, p->heads_q, p->dim_v);
        add_output(params, &call->lse, p->seq_q, p->heads_q, 1);
        add_output(params, &call->max_logit, p->seq_q, p->heads_q, 1);
        return;
    }
    add_output(params, &call->dq, p->seq_q, p->heads_q, p->dim_qk);
    add_output(params, &call->dk, p->seq_kv, p->heads_kv, p->dim_qk);
    add_output(params, &call->dv, p->seq_kv, p->heads_kv, p->dim_v);
    add_output(params, &call->d_bias, p->seq_q, p->heads_q, p->seq_kv);
    add_output(params, &(regard_tensor){.data = call->d_sinks, .dtype = REGARD_F32, .head_stride = 1}, 1, p->heads_q,
               1);
}

regard_status rg_guard_mask(const rg_gpu_plan *plan, const rg_call *call) {
    const regard_problem *p = &call->problem;
    if (!p->mask.kind || plan->masked_path) return REGARD_OK;
    BuiltMask mask = rg_built_mask(&p->mask);
    bool may_spill = mask.shape.slots < all_lines(&mask, &mask.by_query) * mask.by_key.line_count;
    if (!may_spill && rg_mask_covers_any_lengths(p)) return REGARD_OK;

    GuardParams params = {.mask = mask,
                          .batch = (int)p->batch,
                          .queries = {p->cu_seqlens_q, p->seqlens_q, (int)p->seq_q},
                          .keys = {p->cu_seqlens_kv, p->seqlens_kv, (int)p->seq_kv}};
    add_outputs(&params, call);
    RG_TRY(rg_gpu_mailbox(p->device_index, &params.mailbox));
    return rg_launch_stage(plan, rg_stage_of(plan, &rg_guard_mask_family), GUARD_CTAS, true, call->run.stream, &params);
}
