/* A mask's function of a batch entry, a head, a query and a key, as a list of nodes, and its interpreter. A function is
 * data, so a new one compiles nothing. */
#ifndef MASK_FUNCTION_H
#define MASK_FUNCTION_H

#include "function/operations.h"

enum { MOST_NODES = 256 };

typedef struct {
    u8 op, type;
    u8 operand_type;     /* of the last argument */
    u8 reads;            /* the indices that its value depends on */
    u8 args[ARRAY_RANK]; /* earlier nodes; those that the operation lacks repeat the first */
    Value constant;      /* a scalar's value, or the number of a load's array */
} Node;

/* The last node is the result. The arrays' base is the function's own address. */
typedef struct {
    int node_count, array_count;
    Node nodes[MOST_NODES];
    Array arrays[MOST_ARRAYS];
} Function;

INLINE void load_loop(const char *data, int type, const i64 *elements, int count, Value *out) {
    UNROLL for (int i = 0; i < count; i++) out[i] = load_value(data, type, elements[i]);
}

/* With no choice between the loads, so that a GPU waits for them together. */
INLINE void load_values(const char *data, int type, const i64 *elements, int count, Value *out) {
    switch (type) {
    case TYPE_F32: load_loop(data, TYPE_F32, elements, count, out); break;
    case TYPE_I32: load_loop(data, TYPE_I32, elements, count, out); break;
    case TYPE_I64: load_loop(data, TYPE_I64, elements, count, out); break;
    default: load_loop(data, TYPE_BOOL, elements, count, out); break;
    }
}

/* ---- The interpreter ---- */

/* Each node has a strip of `width` values, one for each of some neighbouring keys. */
typedef struct {
    Value *values; /* [node][width] */
    int width;
} Strips;

INLINE Value *strip_of(Strips strips, int node) { return strips.values + (i64)node * strips.width; }

INLINE void load_strip(const Function *function, const Node *node, Strips strips, int lanes, Value *out) {
    const Array *array = &function->arrays[node->constant.integer];
    for (int lane = 0; lane < lanes; lane++) {
        i64 element = 0;
        for (int axis = 0; axis < array->rank; axis++) {
            i64 index = strip_of(strips, node->args[axis])[lane].integer;
            element += array_index(index, array->sizes[axis]) * array->strides[axis];
        }
        out[lane] = load_value((const char *)function + array->data, array->type, element);
    }
}

INLINE void integer_loop(int op, const Value *a, const Value *b, int lanes, Value *out) {
    UNROLL for (int lane = 0; lane < lanes; lane++) {
        out[lane].integer = integer_operation(op, a[lane].integer, b[lane].integer);
    }
}

/* The operations that masks apply to every pair get loops of their own, with no choice inside. */
INLINE void integer_strip(int op, const Value *a, const Value *b, int lanes, Value *out) {
    switch (op) {
    case OP_ADD: integer_loop(OP_ADD, a, b, lanes, out); break;
    case OP_SUBTRACT: integer_loop(OP_SUBTRACT, a, b, lanes, out); break;
    case OP_MULTIPLY: integer_loop(OP_MULTIPLY, a, b, lanes, out); break;
    case OP_MINIMUM: integer_loop(OP_MINIMUM, a, b, lanes, out); break;
    case OP_MAXIMUM: integer_loop(OP_MAXIMUM, a, b, lanes, out); break;
    case OP_ABS: integer_loop(OP_ABS, a, b, lanes, out); break;
    case OP_LESS: integer_loop(OP_LESS, a, b, lanes, out); break;
    case OP_LESS_EQUAL: integer_loop(OP_LESS_EQUAL, a, b, lanes, out); break;
    case OP_EQUAL: integer_loop(OP_EQUAL, a, b, lanes, out); break;
    case OP_FLOOR_DIVIDE: integer_loop(OP_FLOOR_DIVIDE, a, b, lanes, out); break;
    case OP_REMAINDER: integer_loop(OP_REMAINDER, a, b, lanes, out); break;
    case OP_SHIFT_LEFT: integer_loop(OP_SHIFT_LEFT, a, b, lanes, out); break;
    case OP_SHIFT_RIGHT: integer_loop(OP_SHIFT_RIGHT, a, b, lanes, out); break;
    case OP_AND: integer_loop(OP_AND, a, b, lanes, out); break;
    case OP_OR: integer_loop(OP_OR, a, b, lanes, out); break;
    default: integer_loop(OP_XOR, a, b, lanes, out); break;
    }
}

/* Any operation on values, which is all but an index, a scalar and a load. */
INLINE void operate(int op, int type, int operand_type, const Value *a, const Value *b, const Value *c, int lanes,
                    Value *out) {
    if (op == OP_CONVERT) {
        UNROLL for (int lane = 0; lane < lanes; lane++) out[lane] = convert_value(a[lane], operand_type, type);
    } else if (op == OP_SELECT) {
        UNROLL for (int lane = 0; lane < lanes; lane++) {
            out[lane].integer = a[lane].integer ? b[lane].integer : c[lane].integer;
        }
    } else if (operand_type == TYPE_F32) {
        UNROLL for (int lane = 0; lane < lanes; lane++) out[lane] = real_operation(op, a[lane].real, b[lane].real);
    } else {
        integer_strip(op, a, b, lanes, out);
    }
    if (type != TYPE_I32) return;
    UNROLL for (int lane = 0; lane < lanes; lane++) out[lane].integer = (int)(u32)out[lane].integer;
}

INLINE void run_node(const Function *function, const Node *node, const int at[INDICES], Strips strips, int lanes,
                     Value *out) {
    if (node->op < INDICES) {
        int first = at[node->op];
        for (int lane = 0; lane < lanes; lane++) out[lane].integer = first + lane;
    } else if (node->op == OP_SCALAR) {
        out[0] = node->constant;
    } else if (node->op == OP_LOAD) {
        load_strip(function, node, strips, lanes, out);
    } else {
        operate(node->op, node->type, node->operand_type, strip_of(strips, node->args[0]),
                strip_of(strips, node->args[1]), strip_of(strips, node->args[2]), lanes, out);
    }
}

/* Evaluates the keys from at[OP_KEY] on, and returns the result's strip. If the strips hold an earlier evaluation,
 * `changed` may have the READS bits of the indices that differ from it, and the other nodes are kept. Else it is 0. */
INLINE const Value *function_run(const Function *function, const int at[INDICES], int changed, Strips strips) {
    for (int i = 0; i < function->node_count; i++) {
        const Node *node = &function->nodes[i];
        if (changed && !(node->reads & changed)) continue;
        Value *out = strip_of(strips, i);
        int lanes = node->reads & READS_KEY ? strips.width : 1;
        run_node(function, node, at, strips, lanes, out);
        Value same = out[0];
        for (int lane = lanes; lane < strips.width; lane++) out[lane] = same;
    }
    return strip_of(strips, function->node_count - 1);
}

#endif
