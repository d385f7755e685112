/* One array argument of any framework, with its shape, and the words for what is wrong with it. */
#ifndef RG_SHAPED_H
#define RG_SHAPED_H

#include <stdbool.h>

#include "problem/error.h"

/* The dtypes that no regard_tensor has. The last two continue regard_dtype. */
enum { RG_INT32 = REGARD_I32, RG_INT64 = REGARD_I64, RG_UINT8, RG_OTHER_DTYPE };

/* A device is a CUDA ordinal or one of these. */
enum { RG_ON_CPU = -1, RG_ON_META = -2, RG_ON_OTHER = -3 };

enum { RG_MAX_RANK = 4, RG_PHRASE_BYTES = 256 };

typedef struct {
    int rank;
    int64_t at[RG_MAX_RANK];
} rg_axes;

typedef enum { RG_ITS_SHAPE, RG_ITS_STRIDES, RG_ITS_DTYPE, RG_ITS_DEVICE } rg_property;

typedef struct {
    char text[RG_PHRASE_BYTES];
} rg_phrase;

typedef struct rg_shaped rg_shaped;

/* How a framework writes things, for messages. */
typedef struct rg_spelling {
    rg_phrase (*property)(const rg_shaped *view, rg_property property); /* never asked for the strides */
    rg_phrase (*dtype)(const struct rg_spelling *spelling, int dtype);
} rg_spelling;

struct rg_shaped {
    void *object; /* the framework's own; NULL if the argument is absent */
    const rg_spelling *spelling;
    const char *name;
    void *data; /* never NULL, even for an empty array, since NULL tells the library that an array is absent */
    int dtype, device;
    int64_t count;
    rg_axes shape, strides; /* of a rank above RG_MAX_RANK, only the first axes */
};

/* The address of every empty array. Nothing reads or writes it. */
extern char rg_nowhere[1];

/* A view starts with no axes and a count of 1. */
static inline void rg_add_axis(rg_shaped *view, int64_t size, int64_t stride) {
    int axis = view->shape.rank++;
    view->strides.rank++;
    view->count = (int64_t)((uint64_t)view->count * (uint64_t)size);
    if (axis >= RG_MAX_RANK) return;
    view->shape.at[axis] = size;
    view->strides.at[axis] = stride;
}

void rg_make_contiguous(rg_shaped *view);

/* As Python writes a tuple. */
rg_phrase rg_spell_axes(const rg_axes *axes);

/* Fails with "NAME has PROPERTY VALUE, but RULE". */
regard_status rg_refuse(const rg_shaped *view, rg_property property, const char *rule, ...)
    __attribute__((format(printf, 3, 4)));

regard_status rg_expect_shape(const rg_shaped *view, const rg_axes *shape, const char *axes);
regard_status rg_expect_dense_rows(const rg_shaped *view);

/* [batch, token, head, dim] or [token, head, dim], and back. */
regard_status rg_token_tensor(const rg_shaped *view, regard_tensor *tensor);
rg_axes rg_token_strides(const regard_tensor *tensor, int rank);

/* [batch, head, token] or [head, token], and back. */
regard_status rg_row_tensor(const rg_shaped *view, regard_tensor *tensor);
rg_axes rg_row_strides(const regard_tensor *tensor, int rank);

/* For a function or a mask's source. */
regard_array rg_array_of(const rg_shaped *view);

/* Anything that broadcasts to [batch, head, query, key]. */
regard_status rg_score_tensor(const rg_shaped *view, regard_tensor *tensor);

#endif
