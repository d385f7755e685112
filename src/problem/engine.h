/* What an engine offers to routing and to plans. */
#ifndef RG_ENGINE_H
#define RG_ENGINE_H

#include <stdbool.h>

#include "problem/facts.h"

/* All zeros for the CPU. */
typedef struct {
    int target;          /* compute capability, such as 90 */
    int multiprocessors; /* in a request or a plan, those that sm_margin leaves to the call */
    int shared_bytes;    /* the most that one CTA may ask for */
    int l2_bytes;
} rg_device;

#define RG_DTYPE_BIT(dtype) (1u << (dtype))

enum {
    RG_HALF_DTYPES = RG_DTYPE_BIT(REGARD_F16) | RG_DTYPE_BIT(REGARD_BF16),
    RG_FP8_DTYPES = RG_DTYPE_BIT(REGARD_E4M3) | RG_DTYPE_BIT(REGARD_E5M2)
};

/* Of a head dim. 0 means no limit. */
typedef struct {
    int multiple, most;
} rg_dim_limits;

/* Routing declines, in words, whatever lies outside these. */
typedef struct {
    uint32_t q_dtypes; /* RG_DTYPE_BITs; none if the path lacks this pass */
    uint32_t kv_dtypes;
    uint32_t features; /* rg_feature bits */
    rg_layout_class layout_class;
    rg_dim_limits dim_qk, dim_v;
} rg_capabilities;

/* One set of kernels, with what it can do. Several engines may list the same path. */
typedef struct {
    const char *name;                /* optional: follows the engine's name in docs/reference/support.md */
    rg_capabilities capabilities[2]; /* by rg_pass */

    /* Optional: whether the path is meant for such calls. Others go past it, and it gives them no reason. */
    bool (*is_for)(const rg_facts *facts);

    /* Optional: a rule that the capabilities cannot state. Returns the reason for declining, or NULL. */
    const char *(*declines)(const rg_facts *facts, const rg_device *device);

    /* Optional: fills a plan's zeroed state with the kernels for these facts. Compiles nothing, and needs no GPU. */
    regard_status (*choose)(const rg_facts *facts, const rg_device *device, void *state);

    /* Only call->pass, call->problem and call->wanted_arrays are set. Returns SIZE_MAX if the size overflows. */
    size_t (*workspace_size)(const void *state, const rg_call *call);

    /* The call fits the plan's facts, the workspace is large enough, and on the CPU the lengths and page ids have been
     * checked. On a GPU its context is current. The batch or either token axis may be empty, and outputs that are not
     * empty must still be written. */
    regard_status (*run)(const void *state, const rg_call *call);
} rg_path;

#define RG_PATHS(...) ((const rg_path *const[]){__VA_ARGS__, NULL})

typedef struct {
    const char *name;
    regard_device_type device_type;
    int min_target, max_target; /* compute capabilities, inclusive; a max_target of 0 means no limit */
    bool only_when_pinned;
    const char *caveat; /* optional: what a route says of it beside "chosen" or the need for a pin */

    /* From RG_PATHS. The first that accepts a call gets it. If none does, the reason is that of the first that is meant
     * for the call, so the special ones come first, and the last is meant for all. */
    const rg_path *const *paths;

    /* What its paths' plans have in common; each is optional. `state` is what a path's `choose` has filled. */
    size_t state_bytes;
    regard_status (*prepare)(const rg_call *call, const rg_facts *facts, void *state); /* before `choose` */
    void (*release)(void *state); /* frees what that has allocated, even if it failed */
    void (*name_variants)(const void *state, char *names, size_t capacity);             /* with spaces between them */
    regard_status (*load)(const rg_facts *facts, const rg_device *device, void *state); /* compiles, if it must */
} rg_engine;

#endif
