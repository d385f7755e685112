#include "function/check.h"

#include <inttypes.h>

#include "problem/error.h"

_Static_assert(MOST_NODES == REGARD_MAX_NODES && MOST_ARRAYS == REGARD_MAX_ARRAYS && OP_COUNT == REGARD_OP_POW + 1,
               "the kernels have the interface's limits and operations");

enum { NUMBERS = RG_INTEGERS | RG_REALS, BITS = RG_INTEGERS | RG_BOOLS };

typedef struct {
    const char *name;
    int arguments;  /* a load has its array's rank instead */
    unsigned types; /* of the node */
} operation;

/* An operation that the kernels number differently would get an index that does not compile. */
#define OPERATION(name, arguments, types)                                                                              \
    [(int)REGARD_OP_##name == (int)OP_##name ? OP_##name : -1] = {#name, arguments, types}

static const operation operations[OP_COUNT] = {
    OPERATION(BATCH, 0, RG_INTEGERS),
    OPERATION(HEAD, 0, RG_INTEGERS),
    OPERATION(QUERY, 0, RG_INTEGERS),
    OPERATION(KEY, 0, RG_INTEGERS),
    OPERATION(SCALAR, 0, RG_ANY_TYPE),
    OPERATION(LOAD, 0, RG_ANY_TYPE),
    OPERATION(CONVERT, 1, RG_ANY_TYPE),
    OPERATION(SELECT, 3, RG_ANY_TYPE),
    OPERATION(ADD, 2, NUMBERS),
    OPERATION(SUBTRACT, 2, NUMBERS),
    OPERATION(MULTIPLY, 2, NUMBERS),
    OPERATION(MINIMUM, 2, NUMBERS),
    OPERATION(MAXIMUM, 2, NUMBERS),
    OPERATION(ABS, 1, NUMBERS),
    OPERATION(LESS, 2, RG_BOOLS),
    OPERATION(LESS_EQUAL, 2, RG_BOOLS),
    OPERATION(EQUAL, 2, RG_BOOLS),
    OPERATION(FLOOR_DIVIDE, 2, RG_INTEGERS),
    OPERATION(REMAINDER, 2, RG_INTEGERS),
    OPERATION(SHIFT_LEFT, 2, RG_INTEGERS),
    OPERATION(SHIFT_RIGHT, 2, RG_INTEGERS),
    OPERATION(AND, 2, BITS),
    OPERATION(OR, 2, BITS),
    OPERATION(XOR, 2, BITS),
    OPERATION(DIVIDE, 2, RG_REALS),
    OPERATION(FLOOR, 1, RG_REALS),
    OPERATION(SQRT, 1, RG_REALS),
    OPERATION(SCORE, 0, RG_REALS),
    OPERATION(DETACH, 1, RG_REALS),
    OPERATION(EXP, 1, RG_REALS),
    OPERATION(EXPM1, 1, RG_REALS),
    OPERATION(LOG, 1, RG_REALS),
    OPERATION(LOG1P, 1, RG_REALS),
    OPERATION(TANH, 1, RG_REALS),
    OPERATION(ERF, 1, RG_REALS),
    OPERATION(SIN, 1, RG_REALS),
    OPERATION(COS, 1, RG_REALS),
    OPERATION(POW, 2, RG_REALS),
};

/* A view keeps its name's address. */
#define FOUR_NAMES(list, a, b, c, d) list "[" #a "]", list "[" #b "]", list "[" #c "]", list "[" #d "]"
#define NAMES(list)                                                                                                    \
    {                                                                                                                  \
        FOUR_NAMES(list, 0, 1, 2, 3), FOUR_NAMES(list, 4, 5, 6, 7), FOUR_NAMES(list, 8, 9, 10, 11),                    \
            FOUR_NAMES(list, 12, 13, 14, 15)                                                                           \
    }
static const char *const mask_arrays[MOST_ARRAYS] = NAMES("function.arrays");
static const char *const score_arrays[MOST_ARRAYS] = NAMES("score.arrays");
static const char *const gradients[MOST_ARRAYS] = NAMES("d_arrays");

/* A function, and what its use allows. */
typedef struct {
    const regard_function *function;
    const char *name, *const *array_names;
    int most_nodes, ops;
    unsigned types;
} use;

int rg_argument_count(const regard_function *function, const regard_node *node) {
    return node->op == OP_LOAD ? function->arrays[node->index].rank : operations[node->op].arguments;
}

static regard_status check_list(const use *of, const char *name, const void *list, int count, int least, int most) {
    if (count < least || count > most)
        return rg_fail(REGARD_INVALID, "%s.%s_count is %d; it must be from %d to %d", of->name, name, count, least,
                       most);
    if (count && !list) return rg_fail(REGARD_INVALID, "%s.%ss is NULL; it must point to %d", of->name, name, count);
    return REGARD_OK;
}

static regard_status check_index(const use *of, int number, const char *list, int count) {
    int index = of->function->nodes[number].index;
    if (index >= 0 && index < count) return REGARD_OK;
    return rg_fail(REGARD_INVALID, "%s.nodes[%d].index is %d; it must name one of the %d %s", of->name, number, index,
                   count, list);
}

static regard_status check_scalar(const use *of, int number) {
    const regard_node *node = &of->function->nodes[number];
    RG_TRY(check_index(of, number, "scalars", of->function->scalar_count));
    int64_t integer = of->function->scalars[node->index].integer;
    bool fits = node->dtype == TYPE_BOOL  ? (uint64_t)integer <= 1
                : node->dtype == TYPE_I32 ? integer >= INT32_MIN && integer <= INT32_MAX
                                          : true;
    if (fits) return REGARD_OK;
    return rg_fail(REGARD_INVALID, "%s.scalars[%d] is %" PRId64 "; it must fit its node's dtype, %s", of->name,
                   node->index, integer, rg_type_name(node->dtype));
}

static regard_status check_load(const use *of, int number) {
    const regard_node *node = &of->function->nodes[number];
    RG_TRY(check_index(of, number, "arrays", of->function->array_count));
    int dtype = of->function->arrays[node->index].dtype;
    if (dtype == node->dtype) return REGARD_OK;
    return rg_fail(REGARD_INVALID, "%s.nodes[%d].dtype is %s; it must be its array's, %s", of->name, number,
                   rg_type_name(node->dtype), rg_type_name(dtype));
}

static unsigned argument_types(const regard_function *function, const regard_node *node, int argument) {
    switch (node->op) {
    case OP_LOAD: return RG_INTEGERS;
    case OP_CONVERT: return RG_ANY_TYPE;
    case OP_SELECT: return argument ? 1u << node->dtype : RG_BOOLS;
    case OP_LESS:
    case OP_LESS_EQUAL:
    case OP_EQUAL: return argument ? 1u << function->nodes[node->args[0]].dtype : RG_ANY_TYPE;
    default: return 1u << node->dtype;
    }
}

static regard_status check_arguments(const use *of, int number) {
    const regard_node *nodes = of->function->nodes, *node = &nodes[number];
    for (int i = 0; i < rg_argument_count(of->function, node); i++) {
        int argument = node->args[i];
        if (argument < 0 || argument >= number)
            return rg_fail(REGARD_INVALID, "%s.nodes[%d].args[%d] is %d; it must name an earlier node", of->name,
                           number, i, argument);
        unsigned types = argument_types(of->function, node, i);
        if (!rg_is_among(nodes[argument].dtype, types))
            return rg_fail(REGARD_INVALID, "%s.nodes[%d].args[%d] has dtype %s; for this %s it must be %s", of->name,
                           number, i, rg_type_name(nodes[argument].dtype), operations[node->op].name,
                           rg_name_types(types).text);
    }
    return REGARD_OK;
}

static regard_status check_divisor(const regard_function *function, const regard_node *node) {
    if (node->op != OP_FLOOR_DIVIDE && node->op != OP_REMAINDER) return REGARD_OK;
    const regard_node *divisor = &function->nodes[node->args[1]];
    if (divisor->op != OP_SCALAR || function->scalars[divisor->index].integer) return REGARD_OK;
    return rg_fail(REGARD_INVALID, "the function divides an integer by 0");
}

static regard_status check_node(const use *of, int number) {
    const regard_node *node = &of->function->nodes[number];
    if (node->op < 0 || node->op >= OP_COUNT)
        return rg_fail(REGARD_INVALID, "%s.nodes[%d].op is %d; it must be a regard_op", of->name, number, node->op);
    const operation *rule = &operations[node->op];
    if (node->op >= of->ops)
        return rg_fail(REGARD_INVALID, "%s.nodes[%d].op is %s; only a score function may use it", of->name, number,
                       rule->name);
    if (!rg_is_among(node->dtype, rule->types & of->types))
        return rg_fail(REGARD_INVALID, "%s.nodes[%d].dtype is %s (%d); for %s it must be %s", of->name, number,
                       rg_type_name(node->dtype), node->dtype, rule->name, rg_name_types(rule->types & of->types).text);
    if (node->op == OP_SCALAR) RG_TRY(check_scalar(of, number));
    if (node->op == OP_LOAD) RG_TRY(check_load(of, number));
    RG_TRY(check_arguments(of, number));
    return check_divisor(of->function, node);
}

static regard_status check_function(const use *of, rg_views *views, Array arrays[MOST_ARRAYS]) {
    const regard_function *given = of->function;
    if (given->reserved) return rg_fail(REGARD_INVALID, "%s.reserved is %d; it must be 0", of->name, given->reserved);
    RG_TRY(check_list(of, "node", given->nodes, given->node_count, 1, of->most_nodes));
    RG_TRY(check_list(of, "scalar", given->scalars, given->scalar_count, 0, of->most_nodes));
    RG_TRY(check_list(of, "array", given->arrays, given->array_count, 0, MOST_ARRAYS));
    for (int i = 0; i < given->array_count; i++)
        RG_TRY(rg_read_array(of->array_names[i], &given->arrays[i], of->types, views, &arrays[i]));
    for (int i = 0; i < given->node_count; i++) RG_TRY(check_node(of, i));
    return REGARD_OK;
}

static regard_status check_load_reach(const regard_function *function, const regard_node *load,
                                      const int sizes[INDICES]) {
    static const char *const tokens[INDICES] = {"batch entries", "heads", "queries", "keys"};
    const regard_array *array = &function->arrays[load->index];
    for (int axis = 0; axis < array->rank; axis++) {
        const regard_node *index = &function->nodes[load->args[axis]];
        int size = (int)array->sizes[axis];
        if (index->op < INDICES && size < sizes[index->op])
            return rg_fail(REGARD_INVALID, "the function indexes axis %d of an array, of size %d, by each of the %d %s",
                           axis, size, sizes[index->op], tokens[index->op]);
        if (size == 0) return rg_fail(REGARD_INVALID, "the function indexes axis %d of an array, which is empty", axis);
        int64_t fixed = index->op == OP_SCALAR ? function->scalars[index->index].integer : 0;
        if (fixed < -size || fixed >= size)
            return rg_fail(REGARD_INVALID, "the function indexes axis %d of an array, of size %d, by %" PRId64, axis,
                           size, fixed);
    }
    return REGARD_OK;
}

regard_status rg_check_reach(const regard_function *function, const int sizes[INDICES]) {
    if (!(sizes[OP_BATCH] && sizes[OP_QUERY] && sizes[OP_KEY])) return REGARD_OK; /* nothing is evaluated */
    for (int i = 0; i < function->node_count; i++)
        if (function->nodes[i].op == OP_LOAD) RG_TRY(check_load_reach(function, &function->nodes[i], sizes));
    return REGARD_OK;
}

/* ---- Masks ---- */

static Node pack_node(const regard_function *whole, const regard_node *given, const Node *earlier) {
    Node node = {
        .op = (u8)given->op, .type = (u8)given->dtype, .reads = (u8)(given->op < INDICES ? 1 << given->op : 0)};
    if (node.op == OP_LOAD) node.constant = integer_value(given->index);
    if (node.op == OP_SCALAR) {
        regard_scalar scalar = whole->scalars[given->index];
        node.constant = node.type == TYPE_F32 ? real_value((float)scalar.real) : integer_value(scalar.integer);
    }
    int count = rg_argument_count(whole, given);
    for (int i = 0; count && i < ARRAY_RANK; i++) node.args[i] = (u8)given->args[i < count ? i : 0];
    for (int i = 0; i < count; i++) {
        node.reads |= earlier[node.args[i]].reads;
        node.operand_type = earlier[node.args[i]].type;
    }
    return node;
}

regard_status rg_read_function(const regard_function *given, const int sizes[INDICES], rg_views *views,
                               Function *function) {
    RG_TRY(check_function(&(use){given, "function", mask_arrays, MOST_NODES, OP_SCORE, RG_ANY_BUT_F64}, views,
                          function->arrays));
    RG_TRY(rg_check_reach(given, sizes));
    function->node_count = given->node_count;
    function->array_count = given->array_count;
    for (int i = 0; i < given->node_count; i++)
        function->nodes[i] = pack_node(given, &given->nodes[i], function->nodes);
    return REGARD_OK;
}

/* ---- Score functions ---- */

regard_status rg_check_score(const regard_problem *p, rg_views *views) {
    const regard_function *score = &p->score;
    int real = rg_score_dtype(p);
    unsigned types = real == REGARD_F64 ? RG_ANY_TYPE : RG_ANY_BUT_F64;
    Array arrays[MOST_ARRAYS];
    RG_TRY(
        check_function(&(use){score, "score", score_arrays, REGARD_MAX_SCORE_NODES, OP_COUNT, types}, views, arrays));
    for (int i = 0; i < score->node_count; i++) {
        const regard_node *node = &score->nodes[i];
        if ((node->op == OP_SCORE || i == score->node_count - 1) && node->dtype != real)
            return rg_fail(REGARD_INVALID, "score.nodes[%d].dtype is %s; the score and the result must be %s", i,
                           rg_type_name(node->dtype), rg_type_name(real));
    }
    /* Lengths that lie in arrays are known only to a run. */
    int queries = p->cu_seqlens_q || p->seqlens_q ? 0 : (int)p->seq_q;
    int keys = p->cu_seqlens_kv || p->seqlens_kv ? 0 : (int)p->seq_kv;
    return rg_check_reach(score, (const int[INDICES]){(int)p->batch, (int)p->heads_q, queries, keys});
}

regard_status rg_check_array_gradients(const regard_function *score, void *const *d_arrays, rg_views *views,
                                       uint32_t *wanted) {
    if (!score->node_count)
        return rg_fail(REGARD_INVALID, "d_arrays is given, but score has no nodes; it needs a score function");
    for (int i = 0; i < score->array_count; i++) {
        if (!d_arrays[i]) continue;
        RG_TRY(rg_add_array_gradient(gradients[i], &score->arrays[i], d_arrays[i], views));
        *wanted |= 1u << i;
    }
    return REGARD_OK;
}
