#include "mask/recipe.h"

#include <inttypes.h>
#include <string.h>

#include "function/check.h"
#include "problem/error.h"
#include "problem/mask.h"
#include "problem/sized.h"
#include "problem/validate.h"

static regard_status read_function(rg_recipe *recipe, rg_views *views) {
    const MaskShape *shape = &recipe->head.shape;
    Function *function = &recipe->head.source.function;
    const int sizes[INDICES] = {shape->batch, shape->heads, shape->seq_q, shape->seq_kv};
    RG_TRY(rg_read_function(&recipe->args.function, sizes, views, function));
    const Node *result = &function->nodes[function->node_count - 1];
    if (result->type != TYPE_BOOL)
        return rg_fail(REGARD_INVALID, "the function's last node has dtype %s; a mask's must be bool",
                       rg_type_name(result->type));
    if (result->reads & READS_BATCH && !(shape->flags & MASK_BY_BATCH))
        return rg_fail(REGARD_INVALID, "the function reads the batch index; mask.flags must have REGARD_MASK_BY_BATCH");
    if (result->reads & READS_HEAD && !(shape->flags & MASK_BY_HEAD))
        return rg_fail(REGARD_INVALID, "the function reads the head index; mask.flags must have REGARD_MASK_BY_HEAD");
    return REGARD_OK;
}

/* Adds an array of [batch, heads, rows, length] to the source. */
static regard_status read_table(const char *name, const regard_array *given, unsigned types, int64_t rows,
                                int64_t length, rg_recipe *recipe, rg_views *views) {
    const MaskShape *shape = &recipe->head.shape;
    Function *function = &recipe->head.source.function;
    Array *array = &function->arrays[function->array_count++];
    RG_TRY(rg_read_array(name, given, types, views, array));
    if (given->rank != ARRAY_RANK)
        return rg_fail(REGARD_INVALID, "%s.rank is %d; it must be %d", name, given->rank, ARRAY_RANK);
    const int64_t *sizes = given->sizes;
    const int64_t wanted[ARRAY_RANK] = {shape->flags & MASK_BY_BATCH ? shape->batch : 1, plane_heads(shape), rows,
                                        length};
    if (memcmp(sizes, wanted, sizeof wanted) == 0) return REGARD_OK;
    return rg_fail(REGARD_INVALID,
                   "%s has sizes [%" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64 "]; for this mask they must be "
                   "[%" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64 "]",
                   name, sizes[0], sizes[1], sizes[2], sizes[3], wanted[0], wanted[1], wanted[2], wanted[3]);
}

static regard_status read_intervals(rg_recipe *recipe, rg_views *views) {
    const regard_mask_args *args = &recipe->args;
    int64_t rows = args->mask.seq_q, length = args->begin.sizes[3];
    RG_TRY(read_table("begin", &args->begin, RG_INTEGERS, rows, length, recipe, views));
    return read_table("end", &args->end, RG_INTEGERS, rows, length, recipe, views);
}

static regard_status read_blocks(rg_recipe *recipe, rg_views *views) {
    const regard_mask_args *args = &recipe->args;
    RG_TRY(rg_check_size("block_rows", args->block_rows, 1));
    RG_TRY(rg_check_size("block_keys", args->block_keys, 1));
    recipe->head.source.block_rows = (int)args->block_rows;
    recipe->head.source.block_keys = (int)args->block_keys;
    int rows = divide_up((int)args->mask.seq_q, (int)args->block_rows);
    return read_table("chosen", &args->chosen, RG_INTEGERS, rows, args->chosen.sizes[3], recipe, views);
}

static regard_status read_source(rg_recipe *recipe, rg_views *views) {
    const regard_mask_args *args = &recipe->args;
    switch (args->mask.kind) {
    case REGARD_MASK_FUNCTION: return read_function(recipe, views);
    case REGARD_MASK_INTERVALS: return read_intervals(recipe, views);
    case REGARD_MASK_BLOCKS: return read_blocks(recipe, views);
    default: return read_table("seen", &args->seen, RG_BOOLS, args->mask.seq_q, args->mask.seq_kv, recipe, views);
    }
}

/* Notes where the caller's array lies, and makes `array` describe its copy: the distinct elements, with no gaps. */
static GivenArray describe_copy(int kind, Array *array) {
    GivenArray given = {.data = (const char *)(intptr_t)array->data, .type = array->type};
    memcpy(given.strides, array->strides, sizeof given.strides);
    if (kind == MASK_DENSE) {
        array->type = TYPE_I64;
        array->sizes[3] = divide_up(array->sizes[3], CELL);
        array->strides[3] = array->sizes[3] > 1;
    } else if (kind != MASK_FUNCTION) {
        array->type = TYPE_I32;
    }
    i64 stride = array->count != 0;
    for (int axis = ARRAY_RANK - 1; axis >= 0; axis--) {
        if (!array->strides[axis]) continue;
        array->strides[axis] = stride;
        stride *= array->sizes[axis];
    }
    array->count = stride;
    return given;
}

/* python/regard/_mask/size.py gives the same total. */
static regard_status place_arrays(rg_recipe *recipe) {
    MaskHead *head = &recipe->head;
    head->bytes = cells_bytes(&head->shape);
    for (int i = 0; i < head->source.function.array_count; i++) {
        Array *array = &head->source.function.arrays[i];
        recipe->given[i] = describe_copy(head->shape.kind, array);
        i64 groups = group_count(array);
        array->data = head->bytes - (i64)offsetof(MaskHead, source);
        array->bounds = array->data + groups * GROUP * type_bytes(array->type);
        head->bytes += groups * (GROUP * type_bytes(array->type) + (i64)sizeof(Bounds));
        if (head->bytes > RG_MAX_SPAN)
            return rg_fail(REGARD_INVALID, "the size of the mask overflows; it must be at most 2^60 bytes");
    }
    return REGARD_OK;
}

regard_status rg_read_recipe(const regard_mask_args *given, rg_recipe *recipe, rg_views *views) {
    regard_mask_args *args = &recipe->args;
    RG_TRY(rg_read_sized("args", given, RG_SIZE_THROUGH(regard_mask_args, block_keys), sizeof *args, args));
    RG_TRY(rg_read_device(args->device_type, &args->device_index));
    RG_TRY(rg_read_mask_shape(&args->mask));
    views->count = 0;
    recipe->head = (MaskHead){.seal = MASK_SEAL,
                              .shape = rg_mask_shape(&args->mask),
                              .source = {.kind = args->mask.kind, .block_rows = 1, .block_keys = 1}};
    RG_TRY(read_source(recipe, views));
    return place_arrays(recipe);
}
