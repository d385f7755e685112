#include "problem/words.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "problem/dtype.h"
#include "problem/engine.h"

_Static_assert(RG_D_ALIBI_SLOPES == 1 << (RG_FEATURE_COUNT - 1), "every feature has a name");
static const char *const feature_names[RG_FEATURE_COUNT] = {"softcap",
                                                            "bias",
                                                            "alibi_slopes",
                                                            "sinks",
                                                            "dropout",
                                                            "padded (seqlens)",
                                                            "packed (cu_seqlens)",
                                                            "paged (page_table)",
                                                            "mask",
                                                            "score (a function)",
                                                            "batch_invariant",
                                                            "max_logit",
                                                            "deterministic",
                                                            "d_lse",
                                                            "d_bias",
                                                            "d_sinks",
                                                            "d_alibi_slopes"};

void rg_append_format(char *text, size_t capacity, const char *format, ...) {
    size_t length = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text + length, capacity - length, format, arguments);
    va_end(arguments);
}

void rg_append_dtypes(char *text, size_t capacity, uint32_t dtypes) {
    const char *separator = "";
    for (int dtype = 0; dtype < RG_DTYPE_COUNT; dtype++) {
        if (!(dtypes & RG_DTYPE_BIT(dtype))) continue;
        rg_append_format(text, capacity, "%s%s", separator, rg_dtype_name(dtype));
        separator = __builtin_popcount(dtypes >> (dtype + 1)) == 1 ? " or " : ", ";
    }
}

void rg_append_features(char *text, size_t capacity, uint32_t features) {
    const char *separator = "";
    for (int bit = 0; bit < RG_FEATURE_COUNT; bit++) {
        if (!(features >> bit & 1)) continue;
        rg_append_format(text, capacity, "%s%s", separator, feature_names[bit]);
        separator = ", ";
    }
    if (!features) rg_append_format(text, capacity, "none");
}

void rg_append_facts(char *text, size_t capacity, const rg_facts *facts) {
    static const char *const layouts[] = {"aligned", "strided"};
    static const char *const sizes[] = {"decode", "short", "long"};
    static const char *const bands[] = {"full", "wide", "narrow"};
    rg_append_format(text, capacity, "dtypes: q %s, k and v %s, o %s", rg_dtype_name(facts->q_dtype),
                     rg_dtype_name(facts->kv_dtype), rg_dtype_name(facts->o_dtype));
    if (facts->bias_dtype) rg_append_format(text, capacity, ", bias %s", rg_dtype_name(facts->bias_dtype));
    rg_append_format(text, capacity, "\nshape: heads_q %d, heads_kv %d, dim_qk %d, dim_v %d\n", facts->heads_q,
                     facts->heads_kv, facts->dim_qk, facts->dim_v);
    rg_append_format(text, capacity, "classes: layout %s, size %s, band %s\nfeatures: ", layouts[facts->layout_class],
                     sizes[facts->size_class], bands[facts->band_class]);
    rg_append_features(text, capacity, facts->features);
    rg_append_format(text, capacity, "\n");
}

const char *rg_pass_name(int pass) { return pass == RG_FORWARD ? "forward" : "backward"; }

const char *rg_device_type_name(int device_type) { return device_type == REGARD_CPU ? "the CPU" : "CUDA"; }
