#include "gpu/fp8.h"

#include "gpu/gpu_call.h"
#include "problem/dtype.h"

bool rg_is_fp8_forward(const rg_facts *facts) { return facts->pass == RG_FORWARD && rg_is_fp8(facts->q_dtype); }

const char *rg_fp8_declines(const rg_facts *facts, const rg_device *device) {
    if (device->target < 89) return "an FP8 q needs sm_89 or later";
    return facts->kv_dtype != facts->q_dtype ? "an FP8 q needs k and v of the same type" : NULL;
}

Fp8Call rg_fp8_call(const rg_call *call) {
    const regard_problem *p = &call->problem;
    return (Fp8Call){.q_descale = rg_gpu_head_values(p->q_descale),
                     .k_descale = rg_gpu_head_values(p->k_descale),
                     .v_descale = rg_gpu_head_values(p->v_descale),
                     .out_scale = call->out_scale,
                     .out_amax = (u32 *)call->out_amax,
                     .out_dtype = call->o.dtype};
}
