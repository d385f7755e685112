/* The rules are torch's, at ties and at 0 too. Products are chained, so a branch that a select does not take may have a
 * derivative that is not finite. */
#include "function/derive.h"

#include <math.h>

#include "function/append.h"

static int append(rg_graph *graph, int op, int arguments, int a, int b, int c) {
    int type = op == OP_LESS || op == OP_EQUAL ? TYPE_BOOL : graph->nodes[RG_SCORE_NODE].type;
    return rg_append_node(graph, (rg_node){.op = (u8)op, .type = (u8)type, .arguments = arguments, .args = {a, b, c}});
}

static int unary(rg_graph *graph, int op, int a) { return append(graph, op, 1, a, 0, 0); }
static int binary(rg_graph *graph, int op, int a, int b) { return append(graph, op, 2, a, b, 0); }
static int choose(rg_graph *graph, int where, int yes, int no) { return append(graph, OP_SELECT, 3, where, yes, no); }
static int negate(rg_graph *graph, int a) { return binary(graph, OP_SUBTRACT, RG_ZERO_NODE, a); }
static int invert(rg_graph *graph, int a) { return binary(graph, OP_DIVIDE, RG_ONE_NODE, a); }

static int chain(rg_graph *graph, int a, int b) {
    return a == RG_ONE_NODE ? b : b == RG_ONE_NODE ? a : binary(graph, OP_CHAIN, a, b);
}

static void add_to(rg_graph *graph, int node, int term) {
    rg_node *to = &graph->nodes[node];
    if (to->is_active)
        to->derivative = to->derivative == RG_ZERO_NODE ? term : binary(graph, OP_ADD, to->derivative, term);
}

/* A tie gives each half. */
static void derive_extreme(rg_graph *graph, const rg_node *node) {
    int low = node->args[node->op == OP_MAXIMUM], high = node->args[node->op != OP_MAXIMUM];
    int half = rg_append_real(graph, 0.5), ties = binary(graph, OP_EQUAL, low, high);
    int otherwise = choose(graph, ties, half, RG_ZERO_NODE);
    int share = choose(graph, binary(graph, OP_LESS, low, high), RG_ONE_NODE, otherwise);
    add_to(graph, node->args[0], chain(graph, node->derivative, share));
    add_to(graph, node->args[1], chain(graph, node->derivative, binary(graph, OP_SUBTRACT, RG_ONE_NODE, share)));
}

static int sign_of(rg_graph *graph, int a) {
    int minus_one = rg_append_real(graph, -1);
    int otherwise = choose(graph, binary(graph, OP_LESS, a, RG_ZERO_NODE), minus_one, RG_ZERO_NODE);
    return choose(graph, binary(graph, OP_LESS, RG_ZERO_NODE, a), RG_ONE_NODE, otherwise);
}

/* The derivative of the node `y` by one of its arguments. */
static int partial(rg_graph *graph, int y, int argument) {
    const rg_node *node = &graph->nodes[y];
    int a = node->args[0], b = node->args[1];
    switch (node->op) {
    case OP_SUBTRACT: return argument ? rg_append_real(graph, -1) : RG_ONE_NODE;
    case OP_MULTIPLY: return argument ? a : b;
    case OP_DIVIDE: return argument ? negate(graph, binary(graph, OP_DIVIDE, y, b)) : invert(graph, b);
    case OP_ABS: return sign_of(graph, a);
    case OP_SQRT: return binary(graph, OP_DIVIDE, rg_append_real(graph, 0.5), y);
    case OP_EXP: return y;
    case OP_EXPM1: return unary(graph, OP_EXP, a);
    case OP_LOG: return invert(graph, a);
    case OP_LOG1P: return invert(graph, binary(graph, OP_ADD, a, RG_ONE_NODE));
    case OP_TANH: return binary(graph, OP_SUBTRACT, RG_ONE_NODE, binary(graph, OP_MULTIPLY, y, y));
    case OP_ERF: {
        int bell = unary(graph, OP_EXP, negate(graph, binary(graph, OP_MULTIPLY, a, a)));
        return binary(graph, OP_MULTIPLY, bell, rg_append_real(graph, M_2_SQRTPI));
    }
    case OP_SIN: return unary(graph, OP_COS, a);
    case OP_COS: return negate(graph, unary(graph, OP_SIN, a));
    case OP_POW:
        if (argument) return chain(graph, y, unary(graph, OP_LOG, a));
        return chain(graph, b, binary(graph, OP_POW, a, binary(graph, OP_SUBTRACT, b, RG_ONE_NODE)));
    default: return RG_ONE_NODE; /* a sum or a conversion */
    }
}

static void derive_argument(rg_graph *graph, int y, int argument) {
    const rg_node *node = &graph->nodes[y];
    int outer = node->derivative, term;
    if (node->op == OP_SELECT)
        term = choose(graph, node->args[0], argument == 1 ? outer : RG_ZERO_NODE, argument == 1 ? RG_ZERO_NODE : outer);
    else
        term = chain(graph, outer, partial(graph, y, argument));
    add_to(graph, node->args[argument], term);
}

void rg_derive(rg_graph *graph) {
    add_to(graph, graph->value, RG_ONE_NODE);
    for (int y = graph->value; y >= RG_FIRST_NODES; y--) {
        const rg_node *node = &graph->nodes[y];
        if (node->derivative == RG_ZERO_NODE) continue;
        if (node->op == OP_MINIMUM || node->op == OP_MAXIMUM) {
            derive_extreme(graph, node);
            continue;
        }
        for (int i = 0; i < node->arguments; i++)
            if (graph->nodes[node->args[i]].is_active) derive_argument(graph, y, i);
    }
    graph->slope = graph->nodes[RG_SCORE_NODE].derivative;
}
