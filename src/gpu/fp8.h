/* The host side of io/fp8.h, for every path that is a forward with an FP8 q. The prologue zeroes out_amax. */
#ifndef RG_GPU_FP8_H
#define RG_GPU_FP8_H

#include "gpu/variant.h"
#include "io/call.h"
#include "problem/engine.h"

enum { RG_FP8_FEATURES = RG_SOFTCAP | RG_ALIBI | RG_SINKS | RG_PADDED | RG_PACKED };

/* The fields of rg_capabilities that these paths have in common. */
#define RG_FP8_INPUTS .q_dtypes = RG_FP8_DTYPES, .kv_dtypes = RG_FP8_DTYPES, .layout_class = RG_ALIGNED

/* The fields of rg_path for one that takes all of those features, at any head dim. */
#define RG_FP8_PATH                                                                                                    \
    .name = "FP8", .is_for = rg_is_fp8_forward, .declines = rg_fp8_declines,                                           \
    .capabilities[RG_FORWARD] = {RG_FP8_INPUTS, .features = RG_FP8_FEATURES, .dim_qk = {16, 256}, .dim_v = {16, 256}}

bool rg_is_fp8_forward(const rg_facts *facts);

/* The rules that FP8 forwards have beyond their capabilities. */
const char *rg_fp8_declines(const rg_facts *facts, const rg_device *device);

Fp8Call rg_fp8_call(const rg_call *call);

#endif
