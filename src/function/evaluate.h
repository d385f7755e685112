/* One node of a score function on single values, with reals in double. */
#ifndef RG_FUNCTION_EVALUATE_H
#define RG_FUNCTION_EVALUATE_H

#include "function/graph.h"

/* For any node but the score and an index. `args` are the values of its arguments. */
rg_number rg_evaluate(const rg_graph *graph, const rg_node *node, const rg_number args[ARRAY_RANK]);

/* Which element of an array, or of its gradient, these indices name. */
static inline i64 rg_element_at(const Array *array, const rg_number indices[ARRAY_RANK]) {
    i64 element = 0;
    for (int axis = 0; axis < array->rank; axis++)
        element += array_index(indices[axis].integer, array->sizes[axis]) * array->strides[axis];
    return element;
}

#endif
