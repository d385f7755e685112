/* Builds a mask from arrays. The library judges their dtypes and sizes. */
#include "jax/adapter.h"

enum { MOST_ARRAYS = 2 };

void rg_jax_set_mask_shape(const int64_t *shape, regard_mask *mask) {
    mask->kind = (int32_t)shape[0];
    mask->flags = (uint32_t)shape[1];
    mask->batch = shape[2];
    mask->heads = shape[3];
    mask->seq_q = shape[4];
    mask->seq_kv = shape[5];
    mask->bitmaps = shape[6];
}

/* The kind says which of the sources is read. */
static regard_mask_args args_of(const int64_t *recipe, const rg_shaped *first, const rg_shaped *last) {
    regard_mask_args args = {.size = sizeof args,
                             .seen = rg_array_of(first),
                             .begin = rg_array_of(first),
                             .end = rg_array_of(last),
                             .chosen = rg_array_of(first),
                             .block_rows = recipe[RG_JAX_MASK_SHAPE],
                             .block_keys = recipe[RG_JAX_MASK_SHAPE + 1]};
    rg_jax_set_mask_shape(recipe, &args.mask);
    return args;
}

/* A mask keeps all lists as int32, so their own width does not matter. */
regard_status rg_jax_size_mask(const int64_t *recipe, const rg_axes *sizes, size_t *bytes) {
    rg_shaped view = {.dtype = recipe[0] == REGARD_MASK_DENSE ? REGARD_BOOL : RG_INT32, .shape = *sizes};
    rg_make_contiguous(&view);
    regard_mask_args args = args_of(recipe, &view, &view);
    return regard_mask_size(&args, bytes);
}

regard_status rg_jax_build_mask(const rg_xla_frame *frame, int device, void *stream) {
    const rg_xla_attributes *named = &frame->attributes;
    const int64_t *recipe =
        named->count == 1 ? rg_jax_integers(named->kinds[0], named->values[0], RG_JAX_MASK_RECIPE) : NULL;
    int64_t arrays = frame->operands.count;
    if (!recipe || arrays < 1 || arrays > MOST_ARRAYS || frame->results.count != 1)
        return rg_fail(REGARD_INVALID, "the custom call builds a mask, but not as regard %s does", regard_version());

    rg_shaped first, last, memory;
    rg_jax_view(frame->operands.items[0], "the mask's source", device, &first);
    rg_jax_view(frame->operands.items[arrays - 1], "the mask's source", device, &last);
    rg_jax_view(frame->results.items[0], "mask", device, &memory);
    regard_mask_args args = args_of(recipe, &first, &last);
    RG_TRY(rg_mask_memory(&memory, &args.mask));
    args.device_type = device == RG_ON_CPU ? REGARD_CPU : REGARD_CUDA;
    args.device_index = device == RG_ON_CPU ? 0 : device;
    args.run.stream = stream;
    return regard_build_mask(&args);
}
