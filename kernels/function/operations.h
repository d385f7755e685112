/* The operations of mask functions and score functions, on single values. Each has torch's meaning. */
#ifndef FUNCTION_OPERATIONS_H
#define FUNCTION_OPERATIONS_H

#include "function/values.h"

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
    OP_SCORE, /* this and the rest are only for score functions */
    OP_DETACH,
    OP_EXP,
    OP_EXPM1,
    OP_LOG,
    OP_LOG1P,
    OP_TANH,
    OP_ERF,
    OP_SIN,
    OP_COS,
    OP_POW,
    OP_COUNT
};

enum { INDICES = OP_KEY + 1, MOST_ARRAYS = 16 };
enum { READS_BATCH = 1 << OP_BATCH, READS_HEAD = 1 << OP_HEAD, READS_QUERY = 1 << OP_QUERY, READS_KEY = 1 << OP_KEY };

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

#endif
