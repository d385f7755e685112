/* Checks a regard_array. */
#ifndef RG_FUNCTION_ARRAY_H
#define RG_FUNCTION_ARRAY_H

#include "function/values.h"
#include "problem/view.h"

/* Sets of the types that arrays and nodes may have. */
enum {
    RG_BOOLS = 1 << REGARD_BOOL,
    RG_INTEGERS = 1 << REGARD_I32 | 1 << REGARD_I64,
    RG_REALS = 1 << REGARD_F32 | 1 << REGARD_F64,
    RG_ANY_TYPE = RG_BOOLS | RG_INTEGERS | RG_REALS,
    RG_ANY_BUT_F64 = RG_ANY_TYPE & ~(1 << REGARD_F64)
};

static inline bool rg_is_among(int dtype, unsigned types) {
    return (unsigned)dtype <= REGARD_I64 && types >> dtype & 1;
}

/* "bool, i32 or i64", and the like. */
typedef struct {
    char text[32];
} rg_type_names;

rg_type_names rg_name_types(unsigned types);
const char *rg_type_name(int dtype);

/* A checked array where it lies, with a base of 0 and a stride of 0 on each axis of size 1. */
Array rg_describe_array(const regard_array *given);

/* Checks and describes the array, and notes its view. `name` must outlive the views. */
regard_status rg_read_array(const char *name, const regard_array *given, unsigned types, rg_views *views, Array *array);

/* The contiguous gradient of a checked array. Its count stops at 2^56, which rg_add_array_gradient refuses. */
Array rg_describe_gradient(const regard_array *of, void *data);
regard_status rg_add_array_gradient(const char *name, const regard_array *of, void *data, rg_views *views);

#endif
