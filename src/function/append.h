/* Adds nodes to a graph. Each function returns the new node's number. */
#ifndef RG_FUNCTION_APPEND_H
#define RG_FUNCTION_APPEND_H

#include "function/graph.h"

/* Fills in what follows from the node's arguments. */
static inline int rg_append_node(rg_graph *graph, rg_node node) {
    bool passes_gradient = rg_is_real(node.type) && node.op != OP_FLOOR && node.op != OP_DETACH;
    for (int i = 0; i < node.arguments; i++) {
        const rg_node *operand = &graph->nodes[node.args[i]];
        node.reads |= operand->reads;
        node.is_active |= passes_gradient && operand->is_active;
        node.operand_type = operand->type;
    }
    node.derivative = RG_ZERO_NODE;
    graph->nodes[graph->count] = node;
    return graph->count++;
}

/* In the score's dtype. */
static inline int rg_append_real(rg_graph *graph, double real) {
    return rg_append_node(graph,
                          (rg_node){.op = OP_SCALAR, .type = graph->nodes[RG_SCORE_NODE].type, .constant.real = real});
}

#endif
