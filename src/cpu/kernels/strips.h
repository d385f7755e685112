/* Interprets a score function for one vector of queries and a few keys. Each node has a strip, with a row of lanes for
 * each key, or a single row if it is the same for all keys. A BOOL is an I32 of 0 or 1.
 *
 * The usual operations have loops over vectors. The others go value by value, and once for all lanes if those agree. */
#ifndef RG_CPU_KERNELS_STRIPS_H
#define RG_CPU_KERNELS_STRIPS_H

#include "cpu/kernels/math.h"
#include "function/evaluate.h"

_Static_assert(RG_STRIP_KEYS *LANES * sizeof(i64) <= RG_STRIP_BYTES, "a strip holds the widest type");

typedef struct {
    const rg_graph *graph;
    char *memory;
    const int *token, *head; /* of each lane */
    int sequence, first_key, keys;
    int lane_reads; /* the READS bits of what differs between the lanes */
} strips;

VECTOR_INLINE bool is_by_key(const rg_node *node) { return node->reads & (READS_KEY | READS_SCORE); }

/* Where a node's values lie. The step counts them, from one key to the next. */
typedef struct {
    void *values;
    ptrdiff_t step;
    int type;
} strip;

VECTOR_INLINE strip strip_at(const strips *s, int number) {
    const rg_node *node = &s->graph->nodes[number];
    return (strip){s->memory + (ptrdiff_t)number * RG_STRIP_BYTES, is_by_key(node) ? LANES : 0, node->type};
}

VECTOR_INLINE vec reals_of(strip of, int key) { return vec_load((const float *)of.values + key * of.step); }
VECTOR_INLINE ints ints_of(strip of, int key) { return ints_load((const int *)of.values + key * of.step); }
VECTOR_INLINE i64 *longs_of(strip of, int key) { return (i64 *)of.values + key * of.step; }

/* Sets each row of `out` to a vector of any 32-bit type. */
#define FILL(row)                                                                                                      \
    for (int key = 0; key < rows; key++) vec_store((float *)out.values + (ptrdiff_t)key * LANES, (vec)(row))

/* ---- Vectors. Each function returns whether it has the operation. ---- */

static bool run_reals(int op, strip a, strip b, int rows, strip out) {
#define A reals_of(a, key)
#define B reals_of(b, key)
    switch (op) {
    case OP_ADD: FILL(A + B); break;
    case OP_SUBTRACT: FILL(A - B); break;
    case OP_MULTIPLY: FILL(A * B); break;
    case OP_DIVIDE: FILL(A / B); break;
    case OP_MINIMUM: FILL(vec_select(A != A, A, vec_min(A, B))); break;
    case OP_MAXIMUM: FILL(vec_select(A != A, A, vec_max(A, B))); break;
    case OP_ABS: FILL(vec_abs(A)); break;
    case OP_LESS: FILL(-(A < B)); break;
    case OP_LESS_EQUAL: FILL(-(A <= B)); break;
    case OP_EQUAL: FILL(-(A == B)); break;
    case OP_DETACH: FILL(A); break;
    case OP_EXP: FILL(vec_any_exp(A)); break;
    case OP_LOG: FILL(vec_log(A)); break;
    case OP_TANH: FILL(vec_tanh(A)); break;
    case OP_CHAIN: FILL((ints)(A * B) & (A != 0.0f) & (B != 0.0f)); break;
    default: return false;
    }
#undef A
#undef B
    return true;
}

static bool run_ints(int op, strip a, strip b, int rows, strip out) {
#define A ints_of(a, key)
#define B ints_of(b, key)
    switch (op) {
    case OP_ADD: FILL((words)A + (words)B); break;
    case OP_SUBTRACT: FILL((words)A - (words)B); break;
    case OP_MULTIPLY: FILL((words)A * (words)B); break;
    case OP_MINIMUM: FILL(vec_select(A < B, (vec)A, (vec)B)); break;
    case OP_MAXIMUM: FILL(vec_select(A > B, (vec)A, (vec)B)); break;
    case OP_ABS: FILL(vec_select(A < 0, (vec)(0u - (words)A), (vec)A)); break;
    case OP_LESS: FILL(-(A < B)); break;
    case OP_LESS_EQUAL: FILL(-(A <= B)); break;
    case OP_EQUAL: FILL(-(A == B)); break;
    case OP_AND: FILL(A & B); break;
    case OP_OR: FILL(A | B); break;
    case OP_XOR: FILL(A ^ B); break;
    default: return false;
    }
#undef A
#undef B
    return true;
}

/* Sets each lane of each row of `out`, in a loop that the compiler can make a vector. */
#define FILL_LANES(type, value)                                                                                        \
    for (int key = 0; key < rows; key++)                                                                               \
        for (int lane = 0; lane < LANES; lane++) ((type *)out.values)[key * LANES + lane] = (type)(value)
#define LONG_CASE(op, type)                                                                                            \
    case op: FILL_LANES(type, integer_operation(op, longs_of(a, key)[lane], longs_of(b, key)[lane])); break

static bool run_longs(int op, strip a, strip b, int rows, strip out) {
    switch (op) {
        LONG_CASE(OP_ADD, i64);
        LONG_CASE(OP_SUBTRACT, i64);
        LONG_CASE(OP_MINIMUM, i64);
        LONG_CASE(OP_MAXIMUM, i64);
        LONG_CASE(OP_LESS, int);
        LONG_CASE(OP_LESS_EQUAL, int);
        LONG_CASE(OP_EQUAL, int);
    case OP_ABS: FILL_LANES(i64, integer_operation(OP_ABS, longs_of(a, key)[lane], 0)); break;
    default: return false;
    }
    return true;
}

static bool run_conversion(strip a, int rows, strip out) {
    bool from_ints = a.type == TYPE_I32 || a.type == TYPE_BOOL;
    if (from_ints && out.type == TYPE_F32) {
        FILL(__builtin_convertvector(ints_of(a, key), vec));
    } else if (from_ints && out.type == TYPE_I32) {
        FILL(ints_of(a, key));
    } else if (from_ints && out.type == TYPE_I64) {
        FILL_LANES(i64, ((const int *)a.values)[key * a.step + lane]);
    } else if (a.type == TYPE_I64 && out.type == TYPE_F32) {
        FILL_LANES(float, longs_of(a, key)[lane]);
    } else if (a.type == TYPE_F32 && out.type == TYPE_I64) {
        FILL_LANES(
            i64, convert_value(real_value(((const float *)a.values)[key * a.step + lane]), TYPE_F32, TYPE_I64).integer);
    } else {
        return false;
    }
    return true;
}

static void run_select(strip where, strip yes, strip no, int rows, strip out) {
    if (out.type == TYPE_I64) {
        FILL_LANES(i64, ((const int *)where.values)[key * where.step + lane] ? longs_of(yes, key)[lane]
                                                                             : longs_of(no, key)[lane]);
    } else {
        FILL(vec_select(ints_of(where, key) != 0, reals_of(yes, key), reals_of(no, key)));
    }
}

/* ---- Loads ---- */

/* Adds what the axes that go by key, or else the others, give to each lane's element. */
VECTOR_INLINE void add_axes(const strips *s, const rg_node *load, const Array *array, bool by_key, int key,
                            i64 elements[LANES]) {
    for (int axis = 0; axis < array->rank; axis++) {
        strip index = strip_at(s, load->args[axis]);
        if ((index.step != 0) != by_key) continue;
        int size = array->sizes[axis];
        i64 stride = array->strides[axis];
        if (index.type == TYPE_I64) {
            for (int lane = 0; lane < LANES; lane++)
                elements[lane] += array_index(longs_of(index, key)[lane], size) * stride;
            continue;
        }
        ints at = ints_of(index, key);
        at += (at < 0) & size;
        at = (at >= 0) & (((at < size) & at) | ((at >= size) & (size - 1)));
        for (int lane = 0; lane < LANES; lane++) elements[lane] += (i64)(u32)at[lane] * stride;
    }
}

static void run_load(const strips *s, const rg_node *load, int rows, strip out) {
    const Array *array = &s->graph->arrays[load->array];
    const char *data = (const char *)(intptr_t)array->data;
    i64 common[LANES] = {0}, elements[LANES];
    add_axes(s, load, array, false, 0, common);
    for (int key = 0; key < rows; key++) {
        memcpy(elements, common, sizeof common);
        add_axes(s, load, array, true, key, elements);
        float *reals = (float *)out.values + (ptrdiff_t)key * LANES;
        int *integers = (int *)out.values + (ptrdiff_t)key * LANES;
        if (out.type == TYPE_F32) {
            for (int lane = 0; lane < LANES; lane++) reals[lane] = ((const float *)data)[elements[lane]];
        } else if (out.type == TYPE_I64) {
            for (int lane = 0; lane < LANES; lane++) longs_of(out, key)[lane] = ((const i64 *)data)[elements[lane]];
        } else {
            for (int lane = 0; lane < LANES; lane++)
                integers[lane] = (int)load_value(data, out.type, elements[lane]).integer;
        }
    }
}

/* ---- Single values ---- */

VECTOR_INLINE rg_number number_of(strip of, int key, int lane) {
    ptrdiff_t at = key * of.step + lane;
    if (of.type == TYPE_F32) return (rg_number){.real = ((const float *)of.values)[at]};
    return (rg_number){of.type == TYPE_I64 ? ((const i64 *)of.values)[at] : ((const int *)of.values)[at]};
}

/* Sets `count` values from `at` on. */
VECTOR_INLINE void set_numbers(strip out, int at, int count, rg_number x) {
    if (out.type == TYPE_F32) {
        for (int i = 0; i < count; i++) ((float *)out.values)[at + i] = (float)x.real;
    } else if (out.type == TYPE_I64) {
        for (int i = 0; i < count; i++) ((i64 *)out.values)[at + i] = x.integer;
    } else {
        for (int i = 0; i < count; i++) ((int *)out.values)[at + i] = (int)x.integer;
    }
}

/* For indices that are the same in all lanes. */
VECTOR_INLINE i64 common_element(const strips *s, const rg_node *load, const Array *array, int key) {
    rg_number indices[ARRAY_RANK] = {{0}};
    for (int axis = 0; axis < array->rank; axis++) indices[axis] = number_of(strip_at(s, load->args[axis]), key, 0);
    return rg_element_at(array, indices);
}

static void run_common_load(const strips *s, const rg_node *load, int rows, strip out) {
    const Array *array = &s->graph->arrays[load->array];
    FILL(vec_splat(((const float *)(intptr_t)array->data)[common_element(s, load, array, key)]));
}

static void run_values(const strips *s, const rg_node *node, int rows, strip out) {
    strip operands[ARRAY_RANK];
    for (int i = 0; i < node->arguments; i++) operands[i] = strip_at(s, node->args[i]);
    int lanes = node->reads & s->lane_reads ? LANES : 1;
    for (int key = 0; key < rows; key++)
        for (int lane = 0; lane < lanes; lane++) {
            rg_number args[ARRAY_RANK] = {{0}};
            for (int i = 0; i < node->arguments; i++) args[i] = number_of(operands[i], key, lane);
            rg_number x = rg_evaluate(s->graph, node, args);
            if (lanes == 1) {
                set_numbers(out, key * LANES, LANES, x);
            } else {
                set_numbers(out, key * LANES + lane, 1, x);
            }
        }
}

/* ---- Nodes ---- */

/* Narrowing has made every index an I32. */
static void run_index(const strips *s, int op, int rows, strip out) {
    switch (op) {
    case OP_BATCH: FILL((ints){0} + s->sequence); break;
    case OP_HEAD: FILL(ints_load(s->head)); break;
    case OP_QUERY: FILL(ints_load(s->token)); break;
    default: FILL((ints){0} + (s->first_key + key)); break;
    }
}

static void run_strip(const strips *s, int number) {
    const rg_node *node = &s->graph->nodes[number];
    strip a = strip_at(s, node->args[0]), b = strip_at(s, node->args[1]), out = strip_at(s, number);
    int rows = is_by_key(node) ? s->keys : 1;
    bool done = true;
    if (node->op < INDICES) {
        run_index(s, node->op, rows, out);
    } else if (node->op == OP_SCALAR) {
        set_numbers(out, 0, LANES, node->constant);
    } else if (node->op == OP_LOAD && node->reads & s->lane_reads) {
        run_load(s, node, rows, out);
    } else if (node->op == OP_LOAD) {
        done = out.type == TYPE_F32;
        if (done) run_common_load(s, node, rows, out);
    } else if (node->op == OP_SELECT) {
        run_select(a, b, strip_at(s, node->args[2]), rows, out);
    } else if (node->op == OP_CONVERT) {
        done = run_conversion(a, rows, out);
    } else {
        done = (a.type == TYPE_F32 ? run_reals : a.type == TYPE_I64 ? run_longs : run_ints)(node->op, a, b, rows, out);
    }
    if (!done) run_values(s, node, rows, out);
}

/* The nodes that have any of the purposes, for scores that are `pitch` apart. After the first keys of some lanes, the
 * nodes that are the same for all keys are kept. */
static void run_strips(const strips *s, const float *scores, ptrdiff_t pitch, int purposes, bool is_first) {
    strip out = strip_at(s, RG_SCORE_NODE);
    int rows = s->keys;
    FILL(vec_load(scores + key * pitch));
    for (int number = RG_SCORE_NODE + 1; number < s->graph->count; number++) {
        const rg_node *node = &s->graph->nodes[number];
        if (node->purposes & purposes && (is_first || is_by_key(node))) run_strip(s, number);
    }
}

#undef FILL
#undef FILL_LANES
#undef LONG_CASE

#endif
