/* What an engine offers to routing and to plans. */
#ifndef RG_ENGINE_H
#define RG_ENGINE_H

#include <stdbool.h>

#include "problem/facts.h"

/* All zeros for the CPU. */
typedef struct {
    int target; /* compute capability, such as 90 */
    int multiprocessors;
    int shared_bytes; /* the most that one block may ask for */
    int l2_bytes;
} rg_device;

#define RG_DTYPE_BIT(dtype) (1u << (dtype))

enum {
    RG_HALF_DTYPES = RG_DTYPE_BIT(REGARD_F16) | RG_DTYPE_BIT(REGARD_BF16),
    RG_FP8_DTYPES = RG_DTYPE_BIT(REGARD_E4M3) | RG_DTYPE_BIT(REGARD_E5M2)
};

/* Routing declines, in words, whatever lies outside these. */
typedef struct {
    uint32_t q_dtypes; /* RG_DTYPE_BITs; none if the engine lacks this pass */
    uint32_t kv_dtypes;
    uint32_t features; /* rg_feature bits */
    rg_layout_class layout_class;
    int dim_multiple, max_dim; /* of both head dims; a max_dim of 0 means no limit */
} rg_capabilities;

typedef struct rg_engine {
    const char *name;
    regard_device_type device_type;
    int min_target, max_target; /* compute capabilities, inclusive; a max_target of 0 means no limit */
    bool only_when_pinned;
    const char *caveat;              /* optional: what a route says of it beside "chosen" or the need for a pin */
    rg_capabilities capabilities[2]; /* by rg_pass */

    /* Optional: kernels that several engines share. A call that they take keeps this engine's name and devices; its
     * capabilities and all that follows are then theirs. */
    const struct rg_engine *shared;
    const struct rg_engine *fp8;          /* optional: likewise, kernels of its own for an FP8 q; asked first */
    bool (*takes)(const rg_facts *facts); /* only for such kernels */

    /* Optional: a rule that the capabilities cannot state. Returns the reason for declining, or NULL. */
    const char *(*declines)(const rg_facts *facts, const rg_device *device);

    /* Optional: writes the names of the variants that `prepare` would load, separated by spaces. Needs no device. */
    void (*name_variants)(const rg_facts *facts, const rg_device *device, char *names, size_t capacity);

    /* Optional: compiles and loads. `state` is one block from malloc, which the plan frees. */
    regard_status (*prepare)(const rg_facts *facts, const rg_device *device, void **state);

    /* Optional; without it no workspace is needed. Only call->pass and call->problem are set. Returns SIZE_MAX if the
     * size overflows. */
    size_t (*workspace_size)(const void *state, const rg_call *call);

    /* The call fits the plan's facts, the workspace is large enough, and on the CPU the lengths and page ids have been
     * checked. On a GPU its context is current. The batch or either token axis may be empty, and outputs that are not
     * empty must still be written. */
    regard_status (*run)(const void *state, const rg_call *call);
} rg_engine;

static inline const rg_engine *rg_engine_part(const rg_engine *engine, const rg_facts *facts) {
    if (engine->fp8 && engine->fp8->takes(facts)) return engine->fp8;
    return engine->shared && engine->shared->takes(facts) ? engine->shared : engine;
}

#endif
