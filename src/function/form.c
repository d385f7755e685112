#include "function/form.h"

#include <math.h>

#include "function/check.h"
#include "function/graph.h"

rg_digest rg_digest_function(const regard_function *function) {
    rg_sha256 hash = rg_sha256_start();
    for (const regard_node *node = function->nodes; node < function->nodes + function->node_count; node++) {
        int count = rg_argument_count(function, node), has_index = node->op == OP_SCALAR || node->op == OP_LOAD;
        uint16_t fields[3 + ARRAY_RANK] = {(uint16_t)(node->op | node->dtype << 8), (uint16_t)count,
                                           (uint16_t)(has_index ? node->index : 0)};
        for (int i = 0; i < count; i++) fields[3 + i] = (uint16_t)node->args[i];
        rg_sha256_add(&hash, fields, (size_t)(3 + count) * sizeof *fields);
    }
    return rg_sha256_finish(&hash);
}

bool rg_has_factor_at(int op, int type, int argument) {
    return rg_is_real(type) && (op == OP_MULTIPLY || (op == OP_DIVIDE && argument == 1));
}

/* Its scalar's node, or NULL. */
static const regard_node *factor_of(const regard_function *function, const regard_node *node, int argument) {
    if (!rg_has_factor_at(node->op, node->dtype, argument)) return NULL;
    const regard_node *operand = &function->nodes[node->args[argument]];
    if (operand->op == OP_CONVERT) operand = &function->nodes[operand->args[0]];
    return operand->op == OP_SCALAR ? operand : NULL;
}

static double size_of_scalar(const regard_function *function, const regard_node *node) {
    regard_scalar scalar = function->scalars[node->index];
    return fabs(rg_is_real(node->dtype) ? scalar.real : (double)scalar.integer);
}

static bool is_modest_node(const regard_function *function, const regard_node *node) {
    if (node->op == OP_SCALAR) return rg_is_real(node->dtype) || size_of_scalar(function, node) <= RG_MODEST_INTEGER;
    for (int i = 0; i < 2; i++) {
        const regard_node *factor = factor_of(function, node, i);
        double size = factor ? size_of_scalar(function, factor) : 1;
        if (!(size >= 0x1p-40 && size <= 0x1p40) && (size != 0 || node->op == OP_DIVIDE)) return false;
    }
    return true;
}

static bool is_modest_array(const regard_array *array) {
    double span = 0;
    for (int axis = 0; axis < array->rank; axis++)
        if (array->sizes[axis] > 1) span += (double)(array->sizes[axis] - 1) * (double)array->strides[axis];
    return span < 0x1p31;
}

bool rg_is_modest(const regard_problem *p) {
    const regard_function *score = &p->score;
    bool is_modest = (double)max_i64(max_i64(p->batch, p->heads_q), max_i64(p->seq_q, p->seq_kv)) <= RG_MODEST_INTEGER;
    for (int i = 0; i < score->node_count; i++) is_modest &= is_modest_node(score, &score->nodes[i]);
    for (int i = 0; i < score->array_count; i++) is_modest &= is_modest_array(&score->arrays[i]);
    return is_modest;
}
