/* The values that functions work on, and arrays of them. */
#ifndef FUNCTION_VALUES_H
#define FUNCTION_VALUES_H

#include "math/language.h"

/* The values of regard_dtype. */
enum { TYPE_F32 = 1, TYPE_BOOL = 6, TYPE_I32 = 8, TYPE_I64 = 9 };

enum { ARRAY_RANK = 4 };

#define LARGEST_I32 0x7FFFFFFFll
#define LARGEST_I64 0x7FFFFFFFFFFFFFFFll

/* A bool is the integer 0 or 1. */
typedef union {
    i64 integer;
    float real;
} Value;

INLINE Value integer_value(i64 integer) {
    Value value = {integer};
    return value;
}

INLINE Value real_value(float real) {
    Value value = {0};
    value.real = real;
    return value;
}

INLINE i64 min_i64(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 max_i64(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 clamp_i64(i64 x, i64 low, i64 high) { return min_i64(max_i64(x, low), high); }

INLINE int type_bytes(int type) { return type == TYPE_BOOL ? 1 : type == TYPE_I64 ? 8 : 4; }

/* It holds no address, so the memory around it can be moved. Its axes from `rank` on have size 1. */
typedef struct {
    i64 data;   /* in bytes from a base that goes with the array */
    i64 bounds; /* likewise; mask/bounds.h says what they are */
    i64 count;  /* of its distinct elements: an axis of stride 0 has one */
    i64 strides[ARRAY_RANK];
    int sizes[ARRAY_RANK];
    int type, rank;
} Array;

INLINE Value load_value(const char *data, int type, i64 element) {
    switch (type) {
    case TYPE_F32: return real_value(((const float *)data)[element]);
    case TYPE_I32: return integer_value(((const int *)data)[element]);
    case TYPE_I64: return integer_value(((const i64 *)data)[element]);
    default: return integer_value(data[element] != 0);
    }
}

/* An integer saturates. */
INLINE void store_value(char *data, int type, i64 element, Value value) {
    switch (type) {
    case TYPE_F32: ((float *)data)[element] = value.real; break;
    case TYPE_I32: ((int *)data)[element] = (int)clamp_i64(value.integer, -LARGEST_I32 - 1, LARGEST_I32); break;
    case TYPE_I64: ((i64 *)data)[element] = value.integer; break;
    default: data[element] = (char)value.integer; break;
    }
}

/* A negative index counts from the end. Pairs that no call uses are evaluated too, so one that is still outside takes
 * the nearest element. */
INLINE i64 array_index(i64 index, int size) { return clamp_i64(index < 0 ? index + size : index, 0, size - 1); }

#endif
