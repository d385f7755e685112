/* The host side of io/fp8.h, for every engine's forward with an FP8 q. The prologue zeroes out_amax. */
#ifndef RG_GPU_FP8_H
#define RG_GPU_FP8_H

#include "gpu/variant.h"
#include "io/call.h"
#include "problem/engine.h"

enum { RG_FP8_FEATURES = RG_SINKS | RG_PADDED | RG_PACKED };

extern const rg_choice rg_fp8_dtype_choices[], rg_fp8_qk_choices[], rg_fp8_v_choices[];

/* Whether the facts are those of a forward with an FP8 q. */
bool rg_is_fp8_forward(const rg_facts *facts);

/* The rules that all FP8 forwards have beyond their capabilities. */
const char *rg_fp8_declines(const rg_facts *facts, const rg_device *device);

Fp8Call rg_fp8_call(const rg_call *call);

#endif
