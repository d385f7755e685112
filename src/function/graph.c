#include "function/graph.h"

#include <math.h>
#include <string.h>

#include "function/append.h"
#include "function/check.h"
#include "function/derive.h"
#include "function/form.h"

/* An integer node may need both its operands widened. */
enum { NODES_FOR_A_VALUE = 3 };

int rg_most_nodes(const rg_call *call) {
    int given = call->problem.score.node_count;
    return given
               ? RG_FIRST_NODES + given * (call->pass == RG_FORWARD ? NODES_FOR_A_VALUE : 1 + RG_NODES_FOR_A_DERIVATIVE)
               : 0;
}

int64_t rg_gradient_elements(const rg_call *call, int array) {
    const regard_function *score = &call->problem.score;
    bool is_wanted = array < score->array_count && call->wanted_arrays >> array & 1;
    return is_wanted ? rg_describe_gradient(&score->arrays[array], NULL).count : 0;
}

/* ---- Narrowing ---- */

/* `least` is the least reach of an index or a scalar. */
static double reach_of(const regard_problem *p, double least, const rg_graph *graph, const rg_node *node) {
    const int64_t sizes[INDICES] = {p->batch, p->heads_q, p->seq_q, p->seq_kv};
    const rg_node *first = &graph->nodes[node->args[0]];
    double a = first->reach, b = graph->nodes[node->args[1]].reach;
    if (node->type == TYPE_BOOL) return 1;
    if (node->op < INDICES) return fmax((double)sizes[node->op], least);
    switch (node->op) {
    case OP_SCALAR: return fmax(fabs((double)node->constant.integer), least);
    case OP_CONVERT: return rg_is_real(first->type) ? INFINITY : a;
    case OP_SELECT: return fmax(b, graph->nodes[node->args[2]].reach);
    case OP_ADD:
    case OP_SUBTRACT: return a + b;
    case OP_MULTIPLY: return a * b;
    case OP_MINIMUM:
    case OP_MAXIMUM: return fmax(a, b);
    case OP_ABS:
    case OP_FLOOR_DIVIDE:
    case OP_SHIFT_RIGHT: return a;
    case OP_REMAINDER: return b;
    case OP_AND:
    case OP_OR:
    case OP_XOR: return 2 * fmax(a, b) + 1;
    default: return INFINITY;
    }
}

/* An operation on I64 either becomes one on I32, or gets back the width of any operand that has lost it. */
static void narrow(const regard_problem *p, double least, rg_graph *graph, rg_node *node) {
    if (rg_is_real(node->type)) return;
    node->reach = fmin(reach_of(p, least, graph, node), node->type == TYPE_I32 ? 0x1p31 : 0x1p63);
    if (node->op == OP_LOAD) return;
    bool has_wide_operand = false;
    for (int i = 0; i < node->arguments; i++) has_wide_operand |= graph->nodes[node->args[i]].type == TYPE_I64;
    if (node->type == TYPE_I64 && node->reach < 0x1p31 && !has_wide_operand) node->type = TYPE_I32;
    if (node->op == OP_CONVERT || !(node->type == TYPE_I64 || has_wide_operand)) return;
    for (int i = 0; i < node->arguments; i++) {
        const rg_node *operand = &graph->nodes[node->args[i]];
        rg_node widened = {
            .op = OP_CONVERT, .type = TYPE_I64, .arguments = 1, .args = {node->args[i]}, .reach = operand->reach};
        if (operand->type == TYPE_I32) node->args[i] = rg_append_node(graph, widened);
    }
}

/* ---- The graph ---- */

/* `places` has the graph's number for each earlier node of the function. */
static rg_node read_node(const rg_call *call, const regard_node *given, const int *places) {
    const regard_function *score = &call->problem.score;
    rg_node node = {.op = (u8)given->op,
                    .type = (u8)given->dtype,
                    .reads = (u8)(given->op < INDICES ? 1 << given->op : 0),
                    .arguments = rg_argument_count(score, given)};
    for (int i = 0; i < node.arguments; i++) node.args[i] = places[given->args[i]];
    if (node.op == OP_SCALAR) {
        memcpy(&node.constant, &score->scalars[given->index], sizeof node.constant);
        node.scalar = given->index + 1;
    }
    if (node.op == OP_LOAD) {
        node.array = given->index;
        node.is_active = call->wanted_arrays >> given->index & 1;
    }
    return node;
}

static void mark_purposes(rg_graph *graph) {
    rg_node *nodes = graph->nodes;
    nodes[graph->value].purposes |= RG_FOR_VALUE;
    nodes[graph->slope].purposes |= RG_FOR_SLOPE;
    for (const rg_node *load = nodes; load < nodes + graph->count; load++) {
        if (!rg_has_terms(load)) continue;
        nodes[load->derivative].purposes |= RG_FOR_ARRAYS;
        for (int i = 0; i < load->arguments; i++) nodes[load->args[i]].purposes |= RG_FOR_ARRAYS;
    }
    for (int at = graph->count - 1; at >= 0; at--)
        for (int i = 0; i < nodes[at].arguments; i++) nodes[nodes[at].args[i]].purposes |= nodes[at].purposes;
}

void rg_make_graph(const rg_call *call, rg_integers integers, rg_graph *graph) {
    const regard_function *score = &call->problem.score;
    *graph = (rg_graph){.nodes = graph->nodes, .slope = RG_ONE_NODE};
    for (int i = 0; i < score->array_count; i++) {
        graph->arrays[i] = rg_describe_array(&score->arrays[i]);
        if (call->wanted_arrays >> i & 1)
            graph->gradients[i] = rg_describe_gradient(&score->arrays[i], call->d_arrays[i]);
    }
    rg_append_node(
        graph,
        (rg_node){.op = OP_SCORE, .type = (u8)rg_score_dtype(&call->problem), .reads = READS_SCORE, .is_active = true});
    rg_append_real(graph, 0);
    rg_append_real(graph, 1);
    int places[REGARD_MAX_SCORE_NODES] = {0};
    for (int i = 0; i < score->node_count; i++) {
        rg_node node = read_node(call, &score->nodes[i], places);
        if (integers != RG_GIVEN_INTEGERS)
            narrow(&call->problem, integers == RG_MODEST_INTEGERS ? RG_MODEST_INTEGER : 0, graph, &node);
        graph->value = places[i] = node.op == OP_SCORE ? RG_SCORE_NODE : rg_append_node(graph, node);
    }
    if (call->pass == RG_BACKWARD) rg_derive(graph);
    mark_purposes(graph);
}
