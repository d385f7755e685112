#include "api/decline.h"

#include <stdio.h>
#include <string.h>

#include "problem/dtype.h"
#include "problem/words.h"

#define LACKS "it does not support "

/* Each of these says whether the engine declines, and if so appends the reason. */

static bool declines_device(const rg_engine *engine, const rg_request *request, char *reason) {
    int target = request->device.target;
    if ((int)engine->device_type != request->facts.device_type)
        rg_append_format(reason, RG_REASON_BYTES, "the device is %s, and it runs on %s",
                         rg_device_type_name(request->facts.device_type), rg_device_type_name(engine->device_type));
    else if (target < engine->min_target)
        rg_append_format(reason, RG_REASON_BYTES, "the GPU is sm_%d, and it needs sm_%d%s", target, engine->min_target,
                         engine->max_target == engine->min_target ? "" : " or later");
    else if (engine->max_target && target > engine->max_target)
        rg_append_format(reason, RG_REASON_BYTES, "the GPU is sm_%d, and it needs sm_%d%s", target, engine->max_target,
                         engine->max_target == engine->min_target ? "" : " or earlier");
    return reason[0];
}

static bool declines_dtype(const char *name, int dtype, uint32_t dtypes, char *reason) {
    if (dtypes & RG_DTYPE_BIT(dtype)) return false;
    rg_append_format(reason, RG_REASON_BYTES, "the dtype of %s is %s, and it takes ", name, rg_dtype_name(dtype));
    rg_append_dtypes(reason, RG_REASON_BYTES, dtypes);
    return true;
}

static bool declines_dim(const char *name, int dim, rg_dim_limits can, char *reason) {
    if (can.most && can.most == can.multiple && dim != can.most)
        rg_append_format(reason, RG_REASON_BYTES, "%s is %d, and it takes a head dim of %d", name, dim, can.most);
    else if (can.most && dim > can.most)
        rg_append_format(reason, RG_REASON_BYTES, "%s is %d, and it takes head dims up to %d", name, dim, can.most);
    else if (can.multiple > 1 && dim % can.multiple)
        rg_append_format(reason, RG_REASON_BYTES, "%s is %d, and it takes head dims that are multiples of %d", name,
                         dim, can.multiple);
    return reason[0];
}

static bool declines_features(uint32_t lacking, char *reason) {
    if (!lacking) return false;
    rg_append_format(reason, RG_REASON_BYTES, LACKS);
    rg_append_features(reason, RG_REASON_BYTES, lacking);
    return true;
}

static bool declines_by_capability(const rg_capabilities *can, const rg_facts *facts, const rg_call *call,
                                   char *reason) {
    if (!can->q_dtypes) {
        rg_append_format(reason, RG_REASON_BYTES, "it has no %s", rg_pass_name(facts->pass));
        return true;
    }
    if (declines_dtype("q", facts->q_dtype, can->q_dtypes, reason) ||
        declines_dtype("k and v", facts->kv_dtype, can->kv_dtypes, reason) ||
        declines_dim("dim_qk", facts->dim_qk, can->dim_qk, reason) ||
        declines_dim("dim_v", facts->dim_v, can->dim_v, reason) ||
        declines_features(facts->features & ~can->features, reason))
        return true;
    if (facts->layout_class > (int)can->layout_class)
        rg_append_format(reason, RG_REASON_BYTES, "the layout of %s is strided, and it needs " RG_ALIGNED_RULE,
                         rg_strided_tensor(call));
    return reason[0];
}

static bool path_declines(const rg_path *path, const rg_request *request, const rg_facts *facts, char *reason) {
    if (declines_by_capability(&path->capabilities[facts->pass], facts, &request->call, reason)) return true;
    const char *own = path->declines ? path->declines(facts, &request->device) : NULL;
    if (own) rg_append_format(reason, RG_REASON_BYTES, "%s", own);
    return own != NULL;
}

/* The first that accepts, or NULL with the first reason. `facts` are the request's, or those with fewer options. */
static const rg_path *first_path(const rg_engine *engine, const rg_request *request, const rg_facts *facts,
                                 char *reason) {
    char later[RG_REASON_BYTES];
    char *next_reason = reason;
    for (const rg_path *const *path = engine->paths; *path; path++) {
        if ((*path)->is_for && !(*path)->is_for(facts)) continue;
        next_reason[0] = '\0';
        if (!path_declines(*path, request, facts, next_reason)) return *path;
        next_reason = later;
    }
    return NULL;
}

/* ---- Which options are to blame ---- */

/* What a call asks for beyond plain 16-bit attention: the rg_feature bits, and then these. */
enum {
    STRIDED_LAYOUT = 1 << RG_FEATURE_COUNT,
    UNEVEN_DIM = STRIDED_LAYOUT << 1,
    FP8_KV = STRIDED_LAYOUT << 2, /* under a 16-bit q */
    FP8_Q = STRIDED_LAYOUT << 3
};

enum { EVEN_DIM = 16 };

static uint32_t options_of(const rg_facts *facts) {
    uint32_t options = facts->features;
    if (facts->layout_class == RG_STRIDED) options |= STRIDED_LAYOUT;
    if ((facts->dim_qk | facts->dim_v) % EVEN_DIM) options |= UNEVEN_DIM;
    if (rg_is_fp8(facts->kv_dtype)) options |= rg_is_fp8(facts->q_dtype) ? FP8_Q : FP8_KV;
    return options;
}

static rg_facts with_only(rg_facts facts, uint32_t kept) {
    uint32_t dropped = options_of(&facts) & ~kept;
    facts.features &= kept;
    if (dropped & RG_BIAS) facts.bias_dtype = 0;
    if (dropped & STRIDED_LAYOUT) facts.layout_class = RG_ALIGNED;
    if (dropped & UNEVEN_DIM) {
        facts.dim_qk = (facts.dim_qk + EVEN_DIM - 1) / EVEN_DIM * EVEN_DIM;
        facts.dim_v = (facts.dim_v + EVEN_DIM - 1) / EVEN_DIM * EVEN_DIM;
    }
    if (dropped & FP8_Q) facts.q_dtype = facts.o_dtype = REGARD_BF16;
    if (dropped & (FP8_Q | FP8_KV)) facts.kv_dtype = facts.q_dtype;
    return facts;
}

static bool declines_options(const rg_engine *engine, const rg_request *request, uint32_t options, char *reason) {
    rg_facts facts = with_only(request->facts, options);
    return !first_path(engine, request, &facts, reason);
}

static void append_option(char *reason, uint32_t option) {
    const char *words = option == STRIDED_LAYOUT ? "a strided layout"
                        : option == UNEVEN_DIM   ? "this head dim"
                        : option == FP8_KV       ? "FP8 k and v"
                        : option == FP8_Q        ? "an FP8 q"
                                                 : NULL;
    if (words)
        rg_append_format(reason, RG_REASON_BYTES, "%s", words);
    else
        rg_append_features(reason, RG_REASON_BYTES, option);
}

static bool declines_pair(const rg_engine *engine, const rg_request *request, uint32_t first, uint32_t second,
                          char *reason) {
    char rule[RG_REASON_BYTES];
    if (!declines_options(engine, request, first | second, rule)) return false;
    (void)snprintf(reason, RG_REASON_BYTES, LACKS);
    append_option(reason, first);
    rg_append_format(reason, RG_REASON_BYTES, " together with ");
    append_option(reason, second);
    if (strncmp(rule, LACKS, strlen(LACKS)) != 0) rg_append_format(reason, RG_REASON_BYTES, ": %s", rule);
    return true;
}

/* One option may lead to a path that lacks another, which the engine has elsewhere. Its reason would blame that
 * one alone, so the engine is asked about each option, and then about each pair. */
static void blame_options(const rg_engine *engine, const rg_request *request, char *reason) {
    uint32_t options = options_of(&request->facts), lacking = 0;
    char other[RG_REASON_BYTES];
    if (__builtin_popcount(options) < 2 || declines_options(engine, request, 0, other)) return;
    for (uint32_t option = 1; option <= options; option <<= 1)
        if (options & option && declines_options(engine, request, option, other)) lacking |= option;
    if (lacking && declines_options(engine, request, lacking, other)) {
        (void)snprintf(reason, RG_REASON_BYTES, "%s", other);
        return;
    }
    /* The later options choose the path, so their pairs come first. */
    for (uint32_t second = FP8_Q; second; second >>= 1)
        for (uint32_t first = 1; first < second; first <<= 1)
            if (options & first && options & second && declines_pair(engine, request, first, second, reason)) return;
}

const rg_path *rg_ask_engine(const rg_engine *engine, const rg_request *request, char *reason) {
    reason[0] = '\0';
    if (declines_device(engine, request, reason)) return NULL;
    const rg_path *path = first_path(engine, request, &request->facts, reason);
    if (!path) {
        blame_options(engine, request, reason);
        return NULL;
    }
    /* Nothing but checking asks for f64, so it needs no pin to reach an engine that is made for checking. */
    if (!engine->only_when_pinned || request->pinned || request->facts.q_dtype == REGARD_F64) return path;
    if (engine->caveat)
        (void)snprintf(reason, RG_REASON_BYTES, "it runs only when pinned, since %s", engine->caveat);
    else
        (void)snprintf(reason, RG_REASON_BYTES, "it runs only when pinned, or for f64");
    return NULL;
}
