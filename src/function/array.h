/* Checks a regard_array. */
#ifndef RG_FUNCTION_ARRAY_H
#define RG_FUNCTION_ARRAY_H

#include "mask/array.h"
#include "problem/view.h"

/* Sets of the types that arrays and nodes may have. */
enum {
    RG_BOOLS = 1 << REGARD_BOOL,
    RG_INTEGERS = 1 << REGARD_I32 | 1 << REGARD_I64,
    RG_REALS = 1 << REGARD_F32,
    RG_ANY_TYPE = RG_BOOLS | RG_INTEGERS | RG_REALS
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

/* Describes the array where it lies, with a base of 0 and a stride of 0 on each axis of size 1, and notes its view.
 * `name` must outlive the views. */
regard_status rg_read_array(const char *name, const regard_array *given, unsigned types, rg_views *views, Array *array);

#endif
