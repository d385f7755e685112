/* Both passes must find the same logits to the bit. So how a node of the value is rewritten depends only on the value's
 * nodes, and every rounding is spelled out. */
#include "gpu/function/steps.h"

#include <stdlib.h>

#include "function/form.h"
#include "problem/error.h"

enum { STEPS_FOR_A_NODE = 4, MOST_COST = 1 << 20 };

int rg_own_cost(const rg_step *step) {
    const rg_node *node = &step->node;
    if (step->on_host || node->op < INDICES) return 0;
    switch (node->op) {
    case OP_SCORE:
    case OP_DETACH:
    case OP_NEGATE: return 0;
    case OP_LOAD: return 5 + 4 * node->arguments;
    case OP_FLOOR_DIVIDE:
    case OP_REMAINDER:
    case OP_SIN:
    case OP_COS:
    case OP_POW: return 80;
    case OP_EXPM1:
    case OP_LOG:
    case OP_LOG1P:
    case OP_ERF: return 25;
    case OP_SQRT: return 12;
    case OP_DIVIDE:
    case OP_EXP:
    case OP_TANH: return step->is_quick ? 2 : 15;
    case OP_CHAIN: return 3;
    default: return node->type == TYPE_I64 ? 2 : 1;
    }
}

/* ---- What is known of a step ---- */

static void find_line(const rg_steps *steps, rg_step *step) {
    const rg_node *node = &step->node;
    const rg_step *a = &steps->list[node->args[0]], *b = &steps->list[node->args[1]];
    if (node->type != TYPE_I32 && node->type != TYPE_I64) return;
    if (node->op < INDICES || node->op == OP_DIAGONAL || step->along == ALONG_NOTHING) {
        step->is_linear = true;
        step->by_query = node->op == OP_DIAGONAL ? ~0ull : node->op == OP_QUERY;
        step->by_key = node->op == OP_DIAGONAL || node->op == OP_KEY;
    } else if (node->op == OP_CONVERT) { /* widening keeps a line only if that has not wrapped */
        bool fits = a->node.op < INDICES || (steps->is_modest && a->node.reach < 0x1p31);
        step->is_linear = a->is_linear && (fits || a->node.type == TYPE_I64);
        step->by_query = a->by_query;
        step->by_key = a->by_key;
    } else if (node->op == OP_ADD || node->op == OP_SUBTRACT || node->op == OP_NEGATE) {
        u64 first = node->op == OP_NEGATE ? ~0ull : 1, second = node->op == OP_ADD ? 1 : ~0ull;
        step->is_linear = a->is_linear && (node->op == OP_NEGATE || b->is_linear);
        step->by_query = first * a->by_query + second * b->by_query;
        step->by_key = first * a->by_key + second * b->by_key;
    }
    if (step->is_linear && step->along == ALONG_PAIRS && step->by_query + step->by_key == 0)
        step->along = ALONG_DIAGONALS;
}

static bool is_tame(const rg_steps *steps, const rg_node *node) {
    bool all = true;
    for (int i = 0; i < node->arguments; i++) all &= steps->list[node->args[i]].is_tame;
    if (!rg_is_real(node->type)) return true;
    switch (node->op) {
    case OP_SCALAR: return node->scalar <= 0; /* a factor is found to be so where it is used */
    case OP_LOAD:
    case OP_DIVIDE:
    case OP_SQRT:
    case OP_EXP:
    case OP_EXPM1:
    case OP_LOG:
    case OP_LOG1P:
    case OP_POW: return false;
    default: return all;
    }
}

static int add_step(rg_steps *steps, rg_node node, bool may_be_quick) {
    int own = node.op == OP_QUERY ? ALONG_QUERIES : node.op == OP_KEY ? ALONG_KEYS : ALONG_NOTHING;
    rg_step step = {.node = node,
                    .along = node.op == OP_SCORE      ? ALONG_PAIRS
                             : node.op == OP_DIAGONAL ? ALONG_DIAGONALS
                                                      : own,
                    .on_host = node.op == OP_SCALAR || (node.arguments && node.op != OP_LOAD),
                    .is_tame = is_tame(steps, &node)};
    for (int i = 0; i < node.arguments; i++) {
        const rg_step *operand = &steps->list[node.args[i]];
        step.node.reads |= operand->node.reads;
        step.node.operand_type = operand->node.type;
        step.along = rg_along_both(step.along, operand->along);
        step.on_host &= operand->on_host;
    }
    step.is_quick = may_be_quick && step.node.reads & READS_SCORE;
    find_line(steps, &step);
    step.cost = rg_own_cost(&step);
    for (int i = 0; i < node.arguments; i++) {
        const rg_step *operand = &steps->list[node.args[i]];
        if (operand->along || !step.along) step.cost = min_int(step.cost + operand->cost, MOST_COST);
    }
    steps->list[steps->count] = step;
    return steps->count++;
}

/* ---- Rewriting ---- */

static int real_step(rg_steps *steps, int op, int arguments, int a, int b, int c) {
    return add_step(steps, (rg_node){.op = (u8)op, .type = TYPE_F32, .arguments = arguments, .args = {a, b, c}}, true);
}

static bool is_factor(const rg_steps *steps, int step) {
    return steps->list[step].on_host && steps->list[step].is_tame;
}

/* A factor comes last, and joins the one before it. */
static int multiply(rg_steps *steps, int a, int b) {
    int x = is_factor(steps, a) ? b : a, factor = a + b - x;
    const rg_step *inner = &steps->list[x];
    if (is_factor(steps, factor) && inner->node.op == OP_MULTIPLY && inner->is_quick &&
        is_factor(steps, inner->node.args[1])) {
        factor = real_step(steps, OP_MULTIPLY, 2, inner->node.args[1], factor, 0);
        x = inner->node.args[0];
    }
    return real_step(steps, OP_MULTIPLY, 2, x, factor, 0);
}

static int reciprocal(rg_steps *steps, int factor) {
    int result = real_step(steps, OP_DIVIDE, 2, RG_ONE_NODE, factor, 0);
    steps->list[result].is_tame = true;
    return result;
}

static bool can_fuse(const rg_steps *steps, int step) {
    return steps->list[step].node.op == OP_MULTIPLY && steps->list[step].node.reads & READS_SCORE;
}

static int fuse(rg_steps *steps, const rg_node *sum) {
    int which = !can_fuse(steps, sum->args[0]);
    const int *product = steps->list[sum->args[which]].node.args;
    int left = product[0], other = sum->args[!which];
    if (sum->op == OP_SUBTRACT && which) left = real_step(steps, OP_NEGATE, 1, left, 0, 0);
    if (sum->op == OP_SUBTRACT && !which) other = real_step(steps, OP_NEGATE, 1, other, 0, 0);
    return real_step(steps, OP_FUSED, 3, left, product[1], other);
}

/* Of a real that reads the score, and whose last bit does not matter. */
static int rewrite_quick(rg_steps *steps, rg_node node) {
    int a = node.args[0], b = node.args[1];
    if (node.op == OP_MULTIPLY) return multiply(steps, a, b);
    if (node.op == OP_DIVIDE && steps->list[b].is_divisor) return multiply(steps, a, reciprocal(steps, b));
    if ((node.op == OP_ADD || node.op == OP_SUBTRACT) && (can_fuse(steps, a) || can_fuse(steps, b)))
        return fuse(steps, &node);
    return add_step(steps, node, true);
}

/* 1 for the key less the query, and -1 for the reverse; otherwise 0. */
static int diagonal_sign(const rg_steps *steps, const rg_node *node) {
    int a = steps->list[node->args[0]].node.op, b = steps->list[node->args[1]].node.op;
    if (node->op == OP_NEGATE) return -(a == OP_DIAGONAL);
    if (node->op != OP_SUBTRACT) return node->op == OP_DIAGONAL;
    return (a == OP_KEY && b == OP_QUERY) - (a == OP_QUERY && b == OP_KEY);
}

static int diagonal(rg_steps *steps, int sign, int type) {
    rg_node node = {
        .op = OP_DIAGONAL, .type = (u8)type, .reads = READS_QUERY | READS_KEY, .reach = 2 * RG_MODEST_INTEGER};
    int step = add_step(steps, node, false);
    node.op = OP_NEGATE;
    node.arguments = 1;
    node.args[0] = step;
    return sign > 0 ? step : add_step(steps, node, false);
}

static int rewrite(rg_steps *steps, rg_node node, bool is_exact) {
    const rg_node *first = &steps->list[node.args[0]].node;
    if (steps->is_modest && diagonal_sign(steps, &node)) return diagonal(steps, diagonal_sign(steps, &node), node.type);
    if (steps->is_modest && node.op == OP_CONVERT && node.type == TYPE_F32) {
        int sign = diagonal_sign(steps, first->op == OP_ABS ? &steps->list[first->args[0]].node : first);
        if (sign && first->op == OP_ABS) return real_step(steps, OP_ABS, 1, diagonal(steps, 1, TYPE_F32), 0, 0);
        if (sign) return diagonal(steps, sign, TYPE_F32);
    }
    if (node.op == OP_DETACH) return node.args[0];
    if (node.op == OP_CHAIN && steps->list[node.args[0]].is_tame && steps->list[node.args[1]].is_tame)
        node.op = OP_MULTIPLY;
    if (node.op == OP_DIVIDE && node.args[0] == RG_ONE_NODE && steps->list[node.args[1]].is_divisor)
        return reciprocal(steps, node.args[1]);
    bool is_quick = node.type == TYPE_F32 && node.reads & READS_SCORE && !is_exact;
    return is_quick ? rewrite_quick(steps, node) : add_step(steps, node, false);
}

/* ---- The whole ---- */

typedef struct {
    int step;
    bool is_exact; /* a jump in the value depends on it */
} place;

static void mark_exact(const rg_graph *graph, place *places) {
    for (int at = graph->value; at >= RG_FIRST_NODES; at--) {
        const rg_node *node = &graph->nodes[at];
        bool jumps = node->op == OP_FLOOR || !rg_is_real(node->type);
        for (int i = 0; i < node->arguments && node->purposes & RG_FOR_VALUE; i++)
            places[node->args[i]].is_exact |= jumps || places[at].is_exact;
    }
}

/* In a modest call the factors of the function's own nodes are finite, and its divisors are not 0. */
static void note_factors(rg_steps *steps, const rg_node *node) {
    for (int i = 0; i < 2; i++) {
        rg_step *operand = &steps->list[node->args[i]];
        const rg_node *scalar =
            operand->node.op == OP_CONVERT ? &steps->list[operand->node.args[0]].node : &operand->node;
        if (!rg_has_factor_at(node->op, node->type, i) || scalar->op != OP_SCALAR) continue;
        operand->is_tame = true;
        operand->is_divisor |= node->op == OP_DIVIDE;
    }
}

/* Whether the step is the diagonal or its size, times what depends on no position. */
static bool is_proportional(const rg_steps *steps, int number) {
    for (;;) {
        const rg_node *node = &steps->list[number].node;
        if (node->type != TYPE_F32) return false;
        if (node->op == OP_NEGATE || node->op == OP_ABS ||
            (node->op == OP_MULTIPLY && !steps->list[node->args[1]].along))
            number = node->args[0];
        else if (node->op == OP_MULTIPLY && !steps->list[node->args[0]].along)
            number = node->args[1];
        else
            return node->op == OP_DIAGONAL;
    }
}

static void rewrite_graph(const rg_graph *graph, place *places, rg_steps *steps) {
    mark_exact(graph, places);
    for (int at = 0; at < RG_FIRST_NODES; at++) places[at].step = add_step(steps, graph->nodes[at], false);
    int factor = add_step(steps, (rg_node){.op = OP_SCALAR, .type = TYPE_F32, .scalar = RG_SCORE_FACTOR}, false);
    places[RG_SCORE_NODE].step = multiply(steps, RG_SCORE_NODE, factor);
    for (int at = RG_FIRST_NODES; at < graph->count; at++) {
        rg_node node = graph->nodes[at];
        if (!node.purposes) continue;
        for (int i = 0; i < node.arguments; i++) node.args[i] = places[node.args[i]].step;
        if (steps->is_modest && at <= graph->value) note_factors(steps, &node);
        places[at].step = rewrite(steps, node, places[at].is_exact);
    }
    steps->value = places[graph->value].step;
    steps->slope = places[graph->slope].step;
    const rg_node *value = &steps->list[steps->value].node;
    steps->is_ramp = value->op == OP_FUSED && value->args[0] == RG_SCORE_NODE && value->args[1] == factor &&
                     is_proportional(steps, value->args[2]);
    for (int at = 0; at < graph->count; at++) {
        const rg_node *node = &graph->nodes[at];
        if (rg_has_terms(node))
            steps->terms[steps->term_count++] = (rg_term){places[at].step, places[node->derivative].step};
    }
}

regard_status rg_make_steps(const rg_call *call, bool is_modest, rg_steps *steps) {
    size_t most = (size_t)rg_most_nodes(call);
    rg_graph graph = {.nodes = calloc(most, sizeof(rg_node))};
    place *places = calloc(most, sizeof *places);
    *steps = (rg_steps){.list = calloc(STEPS_FOR_A_NODE * most, sizeof(rg_step)),
                        .terms = calloc((size_t)call->problem.score.node_count, sizeof(rg_term)),
                        .is_modest = is_modest};
    bool has_memory = graph.nodes && places && steps->list && steps->terms;
    if (has_memory) {
        rg_make_graph(call, is_modest ? RG_MODEST_INTEGERS : RG_GIVEN_INTEGERS, &graph);
        rewrite_graph(&graph, places, steps);
    }
    free(graph.nodes);
    free(places);
    return has_memory ? REGARD_OK : rg_fail(REGARD_OUT_OF_MEMORY, "no memory is left to print the score function");
}

void rg_free_steps(rg_steps *steps) {
    free(steps->list);
    free(steps->terms);
}
