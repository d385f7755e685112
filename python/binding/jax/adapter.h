/* The adapter for JAX: the handlers that XLA calls, which never enter Python. It links no part of XLA.
 *
 * A custom call names everything in its attributes, by the names of the table of arguments. An option's attribute is
 * its value. An array's is its position among the operands, which the results continue. */
#ifndef RG_JAX_ADAPTER_H
#define RG_JAX_ADAPTER_H

#include "common/call.h"
#include "jax/xla.h"

/* Results that XLA allocates, and for which the table has no argument. */
enum { RG_JAX_D_BIAS = ALL_ARGS, RG_JAX_D_SINKS, RG_JAX_WORKSPACE, RG_JAX_ARRAYS };

typedef struct {
    rg_shaped_call call;
    int device;
    rg_xla_buffer *buffers[RG_JAX_ARRAYS];
    char engine[sizeof((regard_route *)0)->engine];
} rg_jax_request;

/* ---- frame.c ---- */

/* Reads the attributes and the inputs. call.view then also takes the three indices above. */
regard_status rg_jax_read_frame(const rg_xla_frame *frame, int device, rg_jax_request *request);

/* Views a buffer under this name. */
void rg_jax_view(rg_xla_buffer *buffer, const char *name, int device, rg_shaped *view);

/* NULL unless the attribute is an array of `count` int64. */
const int64_t *rg_jax_integers(int kind, const void *attribute, size_t count);

/* ---- mask.c ---- */

/* A mask's shape is its kind, flags, four sizes and bitmaps. A recipe is that, and then a block's rows and keys. */
enum { RG_JAX_MASK_SHAPE = 7, RG_JAX_MASK_RECIPE = RG_JAX_MASK_SHAPE + 2 };

void rg_jax_set_mask_shape(const int64_t *shape, regard_mask *mask);

/* For a source whose arrays have these sizes. */
regard_status rg_jax_size_mask(const int64_t *recipe, const rg_axes *sizes, size_t *bytes);

/* The operands are the source's arrays, the result is the mask's memory, and the one attribute is the recipe. */
regard_status rg_jax_build_mask(const rg_xla_frame *frame, int device, void *stream);

/* ---- handlers.c ---- */

/* Those of a GPU serve two stages: initialize makes the plan, and execute runs it. */
rg_xla_handler rg_jax_cpu_forward, rg_jax_cpu_backward, rg_jax_gpu_forward, rg_jax_gpu_backward;

/* These only execute. */
rg_xla_handler rg_jax_cpu_mask, rg_jax_gpu_mask;

#endif
