#include "function/evaluate.h"

#include <math.h>

#include "problem/dtype.h"

static rg_number real(double x) { return (rg_number){.real = x}; }
static rg_number integer(int type, i64 x) { return (rg_number){type == TYPE_I32 ? (int)(u32)x : x}; }

static double arithmetic(int op, double a, double b) {
    switch (op) {
    case OP_ADD: return a + b;
    case OP_SUBTRACT: return a - b;
    case OP_MULTIPLY: return a * b;
    case OP_MINIMUM: return a < b || isnan(a) ? a : b;
    case OP_MAXIMUM: return a > b || isnan(a) ? a : b;
    case OP_ABS: return fabs(a);
    case OP_DIVIDE: return a / b;
    case OP_FLOOR: return floor(a);
    case OP_SQRT: return sqrt(a);
    case OP_EXP: return exp(a);
    case OP_EXPM1: return expm1(a);
    case OP_LOG: return log(a);
    case OP_LOG1P: return log1p(a);
    case OP_TANH: return tanh(a);
    case OP_ERF: return erf(a);
    case OP_SIN: return sin(a);
    case OP_COS: return cos(a);
    case OP_POW: return pow(a, b);
    case OP_CHAIN: return rg_chain(a, b);
    default: return a; /* a detach */
    }
}

static rg_number convert(rg_number x, int from, int to) {
    if (rg_is_real(to)) return rg_is_real(from) ? x : real((double)x.integer);
    if (to == TYPE_BOOL) return integer(to, rg_is_real(from) ? x.real != 0 : x.integer != 0);
    if (!rg_is_real(from)) return integer(to, x.integer);
    return integer(to, fabs(x.real) < 0x1p63 ? (i64)x.real
                                             : convert_value(real_value((float)x.real), TYPE_F32, to).integer);
}

static rg_number load(const Array *array, const rg_number indices[ARRAY_RANK]) {
    const char *data = (const char *)(intptr_t)array->data;
    i64 element = rg_element_at(array, indices);
    if (rg_is_real(array->type)) return real(rg_load(data, array->type, element));
    return integer(array->type, load_value(data, array->type, element).integer);
}

rg_number rg_evaluate(const rg_graph *graph, const rg_node *node, const rg_number args[ARRAY_RANK]) {
    rg_number a = args[0], b = args[1];
    switch (node->op) {
    case OP_SCALAR: return node->constant;
    case OP_LOAD: return load(&graph->arrays[node->array], args);
    case OP_CONVERT: return convert(a, node->operand_type, node->type);
    case OP_SELECT: return a.integer ? b : args[2];
    default: break;
    }
    if (!rg_is_real(node->operand_type)) return integer(node->type, integer_operation(node->op, a.integer, b.integer));
    if (node->type != TYPE_BOOL) return real(arithmetic(node->op, a.real, b.real));
    return integer(TYPE_BOOL, node->op == OP_LESS    ? a.real < b.real
                              : node->op == OP_EQUAL ? a.real == b.real
                                                     : a.real <= b.real);
}
