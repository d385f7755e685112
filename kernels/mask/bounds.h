/* Range arithmetic: bounds on a function's value over a box of queries and keys. They may be loose, never wrong. */
#ifndef MASK_BOUNDS_H
#define MASK_BOUNDS_H

#include "mask/source.h"

/* Both are inclusive. Real bounds that are not both finite say nothing, and the value may then be NaN too. */
typedef struct {
    Value low, high;
    u64 hashes; /* of an integer: the bit of each value that it may have, so that ids in no order still differ */
} Bounds;

enum {
    GROUP = 64,       /* a mask's copy of an array has the Bounds of each run of this many elements */
    MOST_GROUPS = 256 /* that one load looks through */
};

#define LARGEST_FLOAT (-LOWEST_FLOAT)

INLINE Bounds integer_bounds(i64 low, i64 high) {
    Bounds bounds = {integer_value(low), integer_value(high), ALL_BITS};
    return bounds;
}

INLINE Bounds exact_bounds(Value value) {
    Bounds bounds = {value, value, ALL_BITS};
    return bounds;
}

INLINE Bounds no_bounds(int type) {
    Value infinity = {0x7F800000};
    if (type == TYPE_F32) return exact_bounds(infinity);
    if (type == TYPE_BOOL) return integer_bounds(0, 1);
    return type == TYPE_I32 ? integer_bounds(-LARGEST_I32 - 1, LARGEST_I32)
                            : integer_bounds(-LARGEST_I64 - 1, LARGEST_I64);
}

INLINE int is_finite(Bounds x) {
    return real_abs(x.low.real) <= LARGEST_FLOAT && real_abs(x.high.real) <= LARGEST_FLOAT;
}
INLINE int is_exact(Bounds x) { return x.low.integer == x.high.integer; }
INLINE int is_within(Bounds x, i64 size) { return x.low.integer >= -size && x.high.integer <= size; }

INLINE Bounds join_bounds(Bounds a, Bounds b, int type) {
    int is_real = type == TYPE_F32;
    if (is_real && !(is_finite(a) && is_finite(b))) return no_bounds(type);
    int a_is_lower = is_real ? a.low.real < b.low.real : a.low.integer < b.low.integer;
    int a_is_higher = is_real ? a.high.real > b.high.real : a.high.integer > b.high.integer;
    Bounds both = {a_is_lower ? a.low : b.low, a_is_higher ? a.high : b.high, a.hashes | b.hashes};
    return both;
}

/* ---- Arrays ---- */

/* The hash is the top of a product with 2^64 over the golden ratio. */
INLINE Bounds value_bounds(Value value) {
    Bounds bounds = {value, value, 1ull << ((u64)value.integer * 0x9E3779B97F4A7C15ull >> 58)};
    return bounds;
}

INLINE Bounds element_bounds(const char *data, int type, i64 element) {
    return value_bounds(load_value(data, type, element));
}

/* Of array_index. */
INLINE Bounds index_bounds(Bounds index, int size) {
    if (index.low.integer < 0 && index.high.integer >= 0) return integer_bounds(0, size - 1);
    return integer_bounds(array_index(index.low.integer, size), array_index(index.high.integer, size));
}

INLINE Bounds bounds_of_elements(const char *base, const Array *array, i64 first, const int counts[ARRAY_RANK]) {
    const char *data = base + array->data;
    const i64 *strides = array->strides;
    Bounds bounds = element_bounds(data, array->type, first);
    NO_UNROLL for (int i = 0; i < counts[0]; i++) {
        NO_UNROLL for (int j = 0; j < counts[1]; j++) {
            NO_UNROLL for (int k = 0; k < counts[2]; k++) {
                NO_UNROLL for (int l = !(i | j | k); l < counts[3]; l++) {
                    i64 element = first + i * strides[0] + j * strides[1] + k * strides[2] + l * strides[3];
                    bounds = join_bounds(bounds, element_bounds(data, array->type, element), array->type);
                }
            }
        }
    }
    return bounds;
}

/* Several are read before any is used, so that a GPU waits for them together. */
INLINE Bounds bounds_of_groups(const Bounds *groups, int count, int type) {
    enum { AT_ONCE = 4 };
    Bounds bounds = groups[0], some[AT_ONCE];
    NO_UNROLL for (int first = 1; first < count; first += AT_ONCE) {
        UNROLL for (int i = 0; i < AT_ONCE; i++) some[i] = groups[min_int(first + i, count - 1)];
        if (type == TYPE_F32) {
            UNROLL for (int i = 0; i < AT_ONCE; i++) bounds = join_bounds(bounds, some[i], TYPE_F32);
        } else {
            UNROLL for (int i = 0; i < AT_ONCE; i++) bounds = join_bounds(bounds, some[i], TYPE_I64);
        }
    }
    return bounds;
}

/* Of the elements at these indices, which are named by their places in `found`. A few are read, and more are judged by
 * the groups that they lie among. */
INLINE Bounds array_bounds(const char *base, const Array *array, const Bounds *found, const u8 indices[ARRAY_RANK]) {
    int counts[ARRAY_RANK] = {1, 1, 1, 1};
    i64 first = 0, last = 0, count = 1;
    UNROLL for (int axis = 0; axis < ARRAY_RANK; axis++) {
        if (axis >= array->rank || !array->strides[axis]) continue;
        Bounds index = index_bounds(found[indices[axis]], array->sizes[axis]);
        first += index.low.integer * array->strides[axis];
        last += index.high.integer * array->strides[axis];
        counts[axis] = (int)(index.high.integer - index.low.integer) + 1;
        count *= counts[axis];
    }
    if (count == 1) return element_bounds(base + array->data, array->type, first);
    int is_group = count == GROUP && first / GROUP == last / GROUP;
    if (count <= GROUP && !is_group) return bounds_of_elements(base, array, first, counts);
    if (last / GROUP - first / GROUP >= MOST_GROUPS) return no_bounds(array->type);
    const Bounds *groups = (const Bounds *)(base + array->bounds);
    return bounds_of_groups(groups + first / GROUP, (int)(last / GROUP - first / GROUP) + 1, array->type);
}

/* ---- Operations ---- */

INLINE Bounds operation_at(int op, int is_real, Value a, Value b) {
    return exact_bounds(is_real ? real_operation(op, a.real, b.real)
                                : integer_value(integer_operation(op, a.integer, b.integer)));
}

/* For an operation that only rises or only falls with each operand while the other is held. Rounding keeps that. */
INLINE Bounds bounds_at_corners(const Node *node, Bounds a, Bounds b) {
    Bounds bounds = a;
    NO_UNROLL for (int corner = 0; corner < 4; corner++) {
        Bounds own = operation_at(node->op, node->operand_type == TYPE_F32, corner & 1 ? a.high : a.low,
                                  corner & 2 ? b.high : b.low);
        bounds = corner ? join_bounds(bounds, own, node->type) : own;
    }
    return bounds;
}

/* The same for an operation on integers that rises with `a`, and with `b` or against it. Two corners then do. */
INLINE Bounds rising_bounds(int op, Bounds a, Bounds b, int rises_with_b) {
    return integer_bounds(integer_operation(op, a.low.integer, rises_with_b ? b.low.integer : b.high.integer),
                          integer_operation(op, a.high.integer, rises_with_b ? b.high.integer : b.low.integer));
}

INLINE Bounds remainder_bounds(Bounds a, Bounds b) {
    i64 divisor = b.high.integer;
    if (b.low.integer <= 0) return no_bounds(TYPE_I64);
    i64 quotient = floor_divide(a.low.integer, divisor);
    if (!is_exact(b) || quotient != floor_divide(a.high.integer, divisor)) return integer_bounds(0, divisor - 1);
    u64 whole = (u64)quotient * (u64)divisor;
    return integer_bounds((i64)((u64)a.low.integer - whole), (i64)((u64)a.high.integer - whole));
}

/* Of AND, OR and XOR on integers that are too small for a sum to wrap. */
INLINE Bounds bitwise_bounds(int op, Bounds a, Bounds b) {
    int a_is_natural = a.low.integer >= 0, b_is_natural = b.low.integer >= 0;
    if (op == OP_AND && a_is_natural && b_is_natural) return integer_bounds(0, min_i64(a.high.integer, b.high.integer));
    if (op == OP_AND && (a_is_natural || b_is_natural)) return integer_bounds(0, (a_is_natural ? a : b).high.integer);
    return a_is_natural && b_is_natural ? integer_bounds(0, a.high.integer + b.high.integer) : no_bounds(TYPE_I64);
}

/* Before any wrapping to 32 bits. */
INLINE Bounds integer_operation_bounds(const Node *node, Bounds a, Bounds b) {
    if (is_exact(a) && is_exact(b)) return operation_at(node->op, 0, a.low, b.low);
    int sums_fit = is_within(a, LARGEST_I64 / 2) && is_within(b, LARGEST_I64 / 2), is_monotone = 1;
    switch (node->op) {
    case OP_ADD: return sums_fit ? rising_bounds(OP_ADD, a, b, 1) : no_bounds(node->type);
    case OP_SUBTRACT: return sums_fit ? rising_bounds(OP_SUBTRACT, a, b, 0) : no_bounds(node->type);
    case OP_LESS: return integer_bounds(a.high.integer < b.low.integer, a.low.integer < b.high.integer);
    case OP_LESS_EQUAL: return integer_bounds(a.high.integer <= b.low.integer, a.low.integer <= b.high.integer);
    case OP_MULTIPLY: is_monotone = is_within(a, LARGEST_I32 + 1) && is_within(b, LARGEST_I32 + 1); break;
    case OP_FLOOR_DIVIDE:
        if (is_exact(b) && b.low.integer > 0) return rising_bounds(OP_FLOOR_DIVIDE, a, b, 1);
        is_monotone = sums_fit && (b.low.integer > 0 || b.high.integer < 0);
        break;
    case OP_SHIFT_LEFT: is_monotone = is_within(a, LARGEST_I32) && b.low.integer >= 0 && b.high.integer < 32; break;
    case OP_SHIFT_RIGHT: is_monotone = b.low.integer >= 0; break;
    case OP_REMAINDER: return remainder_bounds(a, b);
    case OP_EQUAL:
        return integer_bounds(0, (a.hashes & b.hashes) && a.low.integer <= b.high.integer &&
                                     b.low.integer <= a.high.integer);
    case OP_ABS:
        if (sums_fit && a.low.integer < 0 && a.high.integer > 0)
            return integer_bounds(0, max_i64(-a.low.integer, a.high.integer));
        is_monotone = sums_fit;
        break;
    case OP_AND:
    case OP_OR:
    case OP_XOR:
        if (node->type != TYPE_BOOL) return sums_fit ? bitwise_bounds(node->op, a, b) : no_bounds(node->type);
        if (node->op == OP_AND) return rising_bounds(OP_AND, a, b, 1);
        if (node->op == OP_OR) return rising_bounds(OP_OR, a, b, 1);
        break; /* a bool has only corners */
    default: break;
    }
    return is_monotone ? bounds_at_corners(node, a, b) : no_bounds(node->type);
}

INLINE int holds_zero(Bounds x) { return x.low.real <= 0 && x.high.real >= 0; }

INLINE Bounds real_operation_bounds(const Node *node, Bounds a, Bounds b) {
    if (!is_finite(a) || !is_finite(b) || (node->op == OP_DIVIDE && holds_zero(b))) return no_bounds(node->type);
    if (node->op == OP_EQUAL) {
        int overlap = a.low.real <= b.high.real && b.low.real <= a.high.real;
        return integer_bounds(overlap && a.low.real == a.high.real && b.low.real == b.high.real, overlap);
    }
    Bounds bounds = bounds_at_corners(node, a, b);
    return node->op == OP_ABS && holds_zero(a) ? join_bounds(bounds, exact_bounds(real_value(0)), TYPE_F32) : bounds;
}

INLINE Bounds conversion_bounds(Bounds x, int from, int to) {
    if (from == TYPE_F32 && !is_finite(x)) return no_bounds(to);
    Bounds ends =
        join_bounds(exact_bounds(convert_value(x.low, from, to)), exact_bounds(convert_value(x.high, from, to)), to);
    int has_zero = from == TYPE_F32 ? holds_zero(x) : x.low.integer <= 0 && x.high.integer >= 0;
    return to == TYPE_BOOL && has_zero ? integer_bounds(0, ends.high.integer) : ends;
}

INLINE Bounds range_bounds(Range range) { return integer_bounds(range.begin, range.end - 1); }

INLINE Bounds box_bounds(const MaskBox *box, int op) {
    if (op >= OP_QUERY) return range_bounds(op == OP_QUERY ? box->rows : box->keys);
    return exact_bounds(integer_value(op == OP_BATCH ? box->batch : box->head));
}

INLINE Bounds node_bounds(const Function *function, const Node *node, const MaskBox *box, const Bounds *found) {
    if (node->op < INDICES) return box_bounds(box, node->op);
    if (node->op == OP_SCALAR) return exact_bounds(node->constant);
    if (node->op == OP_LOAD)
        return array_bounds((const char *)function, &function->arrays[node->constant.integer], found, node->args);
    Bounds a = found[node->args[0]], b = found[node->args[1]], c = found[node->args[2]];
    if (node->op == OP_CONVERT) return conversion_bounds(a, node->operand_type, node->type);
    if (node->op == OP_SELECT) return !is_exact(a) ? join_bounds(b, c, node->type) : a.low.integer ? b : c;
    return node->operand_type == TYPE_F32 ? real_operation_bounds(node, a, b) : integer_operation_bounds(node, a, b);
}

/* `found` has room for the bounds of each node. `changed` is as for function_run. */
INLINE Bounds function_bounds(const Function *function, const MaskBox *box, int changed, Bounds *found) {
    NO_UNROLL for (int i = 0; i < function->node_count; i++) {
        const Node *node = &function->nodes[i];
        if (changed && !(node->reads & changed)) continue;
        Bounds bounds = node_bounds(function, node, box, found);
        int wraps =
            node->type == TYPE_I32 && (bounds.low.integer < -LARGEST_I32 - 1 || bounds.high.integer > LARGEST_I32);
        found[i] = wraps ? no_bounds(TYPE_I32) : bounds;
    }
    return found[function->node_count - 1];
}

#endif
