/* A function of a batch entry, a head, a query and a key, as a list of nodes, and its interpreter. Each operation has
 * torch's meaning. A function is data, so a new one compiles nothing. */
#ifndef MASK_FUNCTION_H
#define MASK_FUNCTION_H

#include "mask/array.h"

/* The values of regard_op. */
enum {
    OP_BATCH,
    OP_HEAD,
    OP_QUERY,
    OP_KEY,
    OP_SCALAR,
    OP_LOAD,
    OP_CONVERT,
    OP_SELECT,
    OP_ADD,
    OP_SUBTRACT,
    OP_MULTIPLY,
    OP_MINIMUM,
    OP_MAXIMUM,
    OP_ABS,
    OP_LESS,
    OP_LESS_EQUAL,
    OP_EQUAL,
    OP_FLOOR_DIVIDE,
    OP_REMAINDER,
    OP_SHIFT_LEFT,
    OP_SHIFT_RIGHT,
    OP_AND,
    OP_OR,
    OP_XOR,
    OP_DIVIDE,
    OP_FLOOR,
    OP_SQRT,
    OP_COUNT
};

enum { INDICES = OP_KEY + 1, MOST_NODES = 256, MOST_ARRAYS = 16 };
enum { READS_BATCH = 1 << OP_BATCH, READS_HEAD = 1 << OP_HEAD, READS_QUERY = 1 << OP_QUERY, READS_KEY = 1 << OP_KEY };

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

/* ---- Operations ---- */

#ifdef __CUDACC_RTC__
INLINE float real_abs(float x) { return fabsf(x); }
INLINE float real_floor(float x) { return floorf(x); }
INLINE float real_sqrt(float x) { return sqrtf(x); }
#else
INLINE float real_abs(float x) { return __builtin_fabsf(x); }
INLINE float real_floor(float x) { return __builtin_floorf(x); }
INLINE float real_sqrt(float x) { return __builtin_sqrtf(x); }
#endif

INLINE int is_nan(float x) { return x != x; }

/* Rounds down. A divisor of 0 gives 0. */
INLINE i64 floor_divide(i64 a, i64 b) {
    if (b == 0) return 0;
    if (((u64)a | (u64)b) >> 32 == 0) return (u32)a / (u32)b; /* several times as fast */
    if (b == -1) return (i64)(0 - (u64)a);
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

/* Wraps at 64 bits. */
INLINE i64 integer_operation(int op, i64 a, i64 b) {
    switch (op) {
    case OP_ADD: return (i64)((u64)a + (u64)b);
    case OP_SUBTRACT: return (i64)((u64)a - (u64)b);
    case OP_MULTIPLY: return (i64)((u64)a * (u64)b);
    case OP_MINIMUM: return min_i64(a, b);
    case OP_MAXIMUM: return max_i64(a, b);
    case OP_ABS: return a < 0 ? (i64)(0 - (u64)a) : a;
    case OP_LESS: return a < b;
    case OP_LESS_EQUAL: return a <= b;
    case OP_EQUAL: return a == b;
    case OP_FLOOR_DIVIDE: return floor_divide(a, b);
    case OP_REMAINDER: return b == 0 ? 0 : (i64)((u64)a - (u64)floor_divide(a, b) * (u64)b);
    case OP_SHIFT_LEFT: return (u64)b < 64 ? (i64)((u64)a << b) : 0;
    case OP_SHIFT_RIGHT: return a >> ((u64)b < 64 ? b : 63);
    case OP_AND: return a & b;
    case OP_OR: return a | b;
    default: return a ^ b;
    }
}

INLINE Value real_operation(int op, float a, float b) {
    switch (op) {
    case OP_ADD: return real_value(a + b);
    case OP_SUBTRACT: return real_value(a - b);
    case OP_MULTIPLY: return real_value(a * b);
    case OP_MINIMUM: return real_value(a < b || is_nan(a) ? a : b);
    case OP_MAXIMUM: return real_value(a > b || is_nan(a) ? a : b);
    case OP_ABS: return real_value(real_abs(a));
    case OP_LESS: return integer_value(a < b);
    case OP_LESS_EQUAL: return integer_value(a <= b);
    case OP_EQUAL: return integer_value(a == b);
    case OP_DIVIDE: return real_value(a / b);
    case OP_FLOOR: return real_value(real_floor(a));
    default: return real_value(real_sqrt(a));
    }
}

/* To an integer it rounds towards 0 and saturates at 64 bits, and a NaN becomes 0. */
INLINE Value convert_value(Value x, int from, int to) {
    if (from != TYPE_F32) {
        return to == TYPE_F32 ? real_value((float)x.integer) : to == TYPE_BOOL ? integer_value(x.integer != 0) : x;
    }
    if (to == TYPE_F32) return x;
    if (to == TYPE_BOOL) return integer_value(x.real != 0);
    if (real_abs(x.real) < 9223372036854775808.0f) return integer_value((i64)x.real);
    return integer_value(is_nan(x.real) ? 0 : x.real > 0 ? LARGEST_I64 : -LARGEST_I64 - 1);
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
    for (int lane = 0; lane < lanes; lane++)
        out[lane].integer = integer_operation(op, a[lane].integer, b[lane].integer);
}

/* The operations that masks apply to every pair get loops of their own, with no choice inside. */
INLINE void integer_strip(int op, const Value *a, const Value *b, int lanes, Value *out) {
    switch (op) {
    case OP_ADD: integer_loop(OP_ADD, a, b, lanes, out); break;
    case OP_SUBTRACT: integer_loop(OP_SUBTRACT, a, b, lanes, out); break;
    case OP_ABS: integer_loop(OP_ABS, a, b, lanes, out); break;
    case OP_LESS: integer_loop(OP_LESS, a, b, lanes, out); break;
    case OP_LESS_EQUAL: integer_loop(OP_LESS_EQUAL, a, b, lanes, out); break;
    case OP_EQUAL: integer_loop(OP_EQUAL, a, b, lanes, out); break;
    case OP_AND: integer_loop(OP_AND, a, b, lanes, out); break;
    case OP_OR: integer_loop(OP_OR, a, b, lanes, out); break;
    case OP_XOR: integer_loop(OP_XOR, a, b, lanes, out); break;
    default: integer_loop(op, a, b, lanes, out); break;
    }
}

INLINE void run_node(const Function *function, const Node *node, const int at[INDICES], Strips strips, int lanes,
                     Value *out) {
    const Value *a = strip_of(strips, node->args[0]), *b = strip_of(strips, node->args[1]);
    const Value *c = strip_of(strips, node->args[2]);
    int op = node->op, type = node->type, operand_type = node->operand_type;
    if (op < INDICES) {
        for (int lane = 0; lane < lanes; lane++) out[lane].integer = at[op] + lane;
    } else if (op == OP_SCALAR) {
        out[0] = node->constant;
    } else if (op == OP_LOAD) {
        load_strip(function, node, strips, lanes, out);
    } else if (op == OP_CONVERT) {
        for (int lane = 0; lane < lanes; lane++) out[lane] = convert_value(a[lane], operand_type, type);
    } else if (op == OP_SELECT) {
        for (int lane = 0; lane < lanes; lane++) out[lane] = a[lane].integer ? b[lane] : c[lane];
    } else if (operand_type == TYPE_F32) {
        for (int lane = 0; lane < lanes; lane++) out[lane] = real_operation(op, a[lane].real, b[lane].real);
    } else {
        integer_strip(op, a, b, lanes, out);
    }
    if (type != TYPE_I32) return;
    for (int lane = 0; lane < lanes; lane++) out[lane].integer = (int)(u32)out[lane].integer;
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
