#include "function/check.h"

#include <inttypes.h>

#include "problem/error.h"

_Static_assert(MOST_NODES == REGARD_MAX_NODES && MOST_ARRAYS == REGARD_MAX_ARRAYS && OP_COUNT == REGARD_OP_SQRT + 1,
               "the kernels have the interface's limits and operations");

enum { NUMBERS = RG_INTEGERS | RG_REALS, BITS = RG_INTEGERS | RG_BOOLS };

typedef struct {
    const char *name;
    int op;         /* the kernels' */
    int arguments;  /* a load has its array's rank instead */
    unsigned types; /* of the node */
} operation;

#define OPERATION(name, arguments, types) [REGARD_OP_##name] = {#name, OP_##name, arguments, types}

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
};

/* A view keeps its name's address. */
#define FOUR_ARRAYS(a, b, c, d)                                                                                        \
    "function.arrays[" #a "]", "function.arrays[" #b "]", "function.arrays[" #c "]", "function.arrays[" #d "]"
static const char *const array_names[MOST_ARRAYS] = {FOUR_ARRAYS(0, 1, 2, 3), FOUR_ARRAYS(4, 5, 6, 7),
                                                     FOUR_ARRAYS(8, 9, 10, 11), FOUR_ARRAYS(12, 13, 14, 15)};

static regard_status check_list(const char *name, const void *list, int count, int least, int most) {
    if (count < least || count > most)
        return rg_fail(REGARD_INVALID, "function.%s_count is %d; it must be from %d to %d", name, count, least, most);
    if (count && !list) return rg_fail(REGARD_INVALID, "function.%ss is NULL; it must point to %d", name, count);
    return REGARD_OK;
}

static regard_status check_index(int number, int index, const char *list, int count) {
    if (index >= 0 && index < count) return REGARD_OK;
    return rg_fail(REGARD_INVALID, "function.nodes[%d].index is %d; it must name one of the %d %s", number, index,
                   count, list);
}

static regard_status read_scalar(const regard_function *given, int number, Node *node) {
    int index = given->nodes[number].index;
    RG_TRY(check_index(number, index, "scalars", given->scalar_count));
    regard_scalar scalar = given->scalars[index];
    node->constant = node->type == TYPE_F32 ? real_value((float)scalar.real) : integer_value(scalar.integer);
    bool fits = node->type == TYPE_BOOL  ? (uint64_t)scalar.integer <= 1
                : node->type == TYPE_I32 ? scalar.integer >= INT32_MIN && scalar.integer <= INT32_MAX
                                         : true;
    if (fits) return REGARD_OK;
    return rg_fail(REGARD_INVALID, "function.scalars[%d] is %" PRId64 "; it must fit its node's dtype, %s", index,
                   scalar.integer, rg_type_name(node->type));
}

static unsigned argument_types(const Function *function, const Node *node, int argument) {
    switch (node->op) {
    case OP_LOAD: return RG_INTEGERS;
    case OP_CONVERT: return RG_ANY_TYPE;
    case OP_SELECT: return argument ? 1u << node->type : RG_BOOLS;
    case OP_LESS:
    case OP_LESS_EQUAL:
    case OP_EQUAL: return argument ? 1u << function->nodes[node->args[0]].type : RG_ANY_TYPE;
    default: return 1u << node->type;
    }
}

static regard_status read_arguments(const regard_node *given, int number, int count, Function *function) {
    Node *node = &function->nodes[number];
    for (int i = 0; i < count; i++) {
        int argument = given->args[i];
        if (argument < 0 || argument >= number)
            return rg_fail(REGARD_INVALID, "function.nodes[%d].args[%d] is %d; it must name an earlier node", number, i,
                           argument);
        const Node *operand = &function->nodes[argument];
        unsigned types = argument_types(function, node, i);
        if (!rg_is_among(operand->type, types))
            return rg_fail(REGARD_INVALID, "function.nodes[%d].args[%d] has dtype %s; for this %s it must be %s",
                           number, i, rg_type_name(operand->type), operations[given->op].name,
                           rg_name_types(types).text);
        node->args[i] = (u8)argument;
        node->reads |= operand->reads;
        node->operand_type = operand->type;
    }
    for (int i = count; i < ARRAY_RANK; i++) node->args[i] = node->args[0];
    return REGARD_OK;
}

/* An index that is computed may leave its array where no call looks. One that is used as it is must not. */
static regard_status check_reach(const Function *function, const Node *load, const int sizes[INDICES]) {
    static const char *const tokens[INDICES] = {"batch entries", "heads", "queries", "keys"};
    const Array *array = &function->arrays[load->constant.integer];
    if (!(sizes[OP_BATCH] && sizes[OP_QUERY] && sizes[OP_KEY])) return REGARD_OK; /* nothing is evaluated */
    for (int axis = 0; axis < array->rank; axis++) {
        const Node *index = &function->nodes[load->args[axis]];
        int size = array->sizes[axis];
        if (index->op < INDICES && size < sizes[index->op])
            return rg_fail(REGARD_INVALID, "the function indexes axis %d of an array, of size %d, by each of the %d %s",
                           axis, size, sizes[index->op], tokens[index->op]);
        if (index->op == OP_SCALAR && (index->constant.integer < -size || index->constant.integer >= size))
            return rg_fail(REGARD_INVALID, "the function indexes axis %d of an array, of size %d, by %lld", axis, size,
                           index->constant.integer);
        if (size == 0) return rg_fail(REGARD_INVALID, "the function indexes axis %d of an array, which is empty", axis);
    }
    return REGARD_OK;
}

static regard_status read_load(const regard_node *given, int number, const int sizes[INDICES], Function *function) {
    Node *node = &function->nodes[number];
    RG_TRY(check_index(number, given->index, "arrays", function->array_count));
    const Array *array = &function->arrays[given->index];
    if (array->type != node->type)
        return rg_fail(REGARD_INVALID, "function.nodes[%d].dtype is %s; it must be its array's, %s", number,
                       rg_type_name(node->type), rg_type_name(array->type));
    node->constant = integer_value(given->index);
    RG_TRY(read_arguments(given, number, array->rank, function));
    return check_reach(function, node, sizes);
}

static regard_status check_divisor(const Function *function, const Node *node) {
    const Node *divisor = &function->nodes[node->args[1]];
    bool divides = node->op == OP_FLOOR_DIVIDE || node->op == OP_REMAINDER;
    if (!divides || divisor->op != OP_SCALAR || divisor->constant.integer) return REGARD_OK;
    return rg_fail(REGARD_INVALID, "the function divides an integer by 0");
}

static regard_status read_node(const regard_function *whole, int number, const int sizes[INDICES], Function *function) {
    const regard_node *given = &whole->nodes[number];
    if (given->op < 0 || given->op >= OP_COUNT)
        return rg_fail(REGARD_INVALID, "function.nodes[%d].op is %d; it must be a regard_op", number, given->op);
    const operation *rule = &operations[given->op];
    if (!rg_is_among(given->dtype, rule->types))
        return rg_fail(REGARD_INVALID, "function.nodes[%d].dtype is %s (%d); for %s it must be %s", number,
                       rg_type_name(given->dtype), given->dtype, rule->name, rg_name_types(rule->types).text);
    Node *node = &function->nodes[number];
    *node = (Node){.op = (u8)rule->op, .type = (u8)given->dtype, .reads = (u8)(rule->op < INDICES ? 1 << rule->op : 0)};
    if (node->op == OP_SCALAR) return read_scalar(whole, number, node);
    if (node->op == OP_LOAD) return read_load(given, number, sizes, function);
    RG_TRY(read_arguments(given, number, rule->arguments, function));
    return check_divisor(function, node);
}

regard_status rg_read_function(const regard_function *given, const int sizes[INDICES], rg_views *views,
                               Function *function) {
    if (given->reserved) return rg_fail(REGARD_INVALID, "function.reserved is %d; it must be 0", given->reserved);
    RG_TRY(check_list("node", given->nodes, given->node_count, 1, MOST_NODES));
    RG_TRY(check_list("scalar", given->scalars, given->scalar_count, 0, MOST_NODES));
    RG_TRY(check_list("array", given->arrays, given->array_count, 0, MOST_ARRAYS));
    function->node_count = given->node_count;
    function->array_count = given->array_count;
    for (int i = 0; i < given->array_count; i++)
        RG_TRY(rg_read_array(array_names[i], &given->arrays[i], RG_ANY_TYPE, views, &function->arrays[i]));
    for (int i = 0; i < given->node_count; i++) RG_TRY(read_node(given, i, sizes, function));
    return REGARD_OK;
}
