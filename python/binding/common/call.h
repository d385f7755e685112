/* A call of any framework, as a problem and the arguments of a pass. Nothing in this folder knows Python.
 *
 * An adapter starts a call, marks the arrays that are given and sets the options that are. Then it reads the call, and
 * the arguments of one pass. */
#ifndef RG_SHAPED_CALL_H
#define RG_SHAPED_CALL_H

#include <string.h>

#include "common/arguments.h"
#include "common/shaped.h"

/* A GPU kernel takes only head dims that are multiples of this. Each adapter pads the others with its own operations.
 */
enum { RG_GPU_DIM_MULTIPLE = 8 };

typedef struct rg_shaped_call rg_shaped_call;

/* Fills in all of `view`. It is also asked for a q, k or v that is not given, and refuses that in its own words. */
typedef regard_status (*rg_viewer)(const rg_shaped_call *call, int arg, rg_shaped *view);

struct rg_shaped_call {
    rg_viewer view;
    const void *arguments; /* the adapter's own, for `view` */
    bool stand_ins;        /* the arrays have made-up addresses, so the call is never run */
    bool given[ALL_ARGS];  /* of the arrays */
    int out_dtype;         /* REGARD_ABSENT if it is not given */
    regard_problem problem;

    rg_shaped q, k, v, bias;
    rg_axes o_shape, lse_shape;
    regard_layout layout; /* with out_dtype applied */
};

static inline void rg_start_call(rg_shaped_call *call, rg_viewer view, const void *arguments, bool stand_ins) {
    call->view = view;
    call->arguments = arguments;
    call->stand_ins = stand_ins;
    memset(call->given, 0, sizeof call->given);
    call->out_dtype = REGARD_ABSENT;
    call->problem = (regard_problem){.size = sizeof call->problem};
}

/* ---- Options. The library judges their ranges. ---- */

typedef union {
    int64_t integer;
    double real;
    const char *name; /* must outlive the call */
} rg_option_value;

/* For an integer, a real or a name. */
static inline void rg_set_option(rg_shaped_call *call, const rg_argument *option, rg_option_value value) {
    _Static_assert(sizeof value == sizeof value.name, "each member fills the union");
    memcpy((char *)&call->problem + option->field, &value, sizeof value);
    call->problem.flags |= option->flag;
}

/* For a flag, or for whether a choice is its second word. */
static inline void rg_set_flag(rg_shaped_call *call, const rg_argument *option, bool value) {
    if (value) call->problem.flags |= option->flag;
}

/* ---- call.c: the inputs ---- */

/* Checks the inputs, and completes the problem and the layout. */
regard_status rg_read_shaped_call(rg_shaped_call *call);

/* These view an optional argument, which must be on q's device. The second takes only one dtype. */
regard_status rg_read_optional(const rg_shaped_call *call, int arg, rg_shaped *view);
regard_status rg_read_typed(const rg_shaped_call *call, int arg, int dtype, rg_shaped *view);

/* Points the mask at these bytes. */
regard_status rg_mask_memory(const rg_shaped *view, regard_mask *mask);

/* ---- passes.c: the results ---- */

/* Reads out, out_scale and out_amax. o has the layout's strides and no data if `out` is not given. */
regard_status rg_read_forward_args(const rg_shaped_call *call, regard_forward_args *args);

/* Reads o, lse and their gradients, and dq, dk and dv. Each of those three has the layout's strides and no data if it
 * is not given. */
regard_status rg_read_backward_args(const rg_shaped_call *call, regard_backward_args *args);

/* For routing or planning a backward whose arrays do not exist yet. They have the layout's strides, and no d_lse. */
regard_backward_args rg_foresee_backward(const rg_shaped_call *call, bool want_d_bias, bool want_d_sinks);

#endif
