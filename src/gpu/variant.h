/* Kernel families and their variants. A variant is one value for each of its family's compile-time constants. */
#ifndef RG_GPU_VARIANT_H
#define RG_GPU_VARIANT_H

#include "cuda/cuda.h"

enum { RG_MAX_AXES = 16, RG_NAME_BYTES = 160 };

#define RG_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

/* `token` is this value's part of a variant's name; an empty one is left out. A list ends with a NULL token. */
typedef struct {
    int value;
    const char *token;
} rg_choice;

#define RG_CHOICES(...) ((const rg_choice[]){__VA_ARGS__, {0, NULL}})

typedef struct {
    const char *macro;
    const rg_choice *choices;
} rg_axis;

typedef struct {
    int threads, shared_bytes;
} rg_block;

typedef struct {
    const char *engine, *name; /* a variant is called engine.name.token.token... */
    const char *path, *entry;
    int min_target, max_target; /* inclusive; a max_target of 0 means no limit */
    const rg_axis *axes;
    int axis_count;

    /* Gives the block of a variant, from a value for each axis. False if these values make no variant. */
    bool (*block)(const int *values, rg_block *block);
} rg_family;

typedef struct {
    const rg_family *family;
    int values[RG_MAX_AXES];
} rg_variant;

typedef struct {
    void *function;
    rg_block block;
} rg_kernel;

/* Every family, then NULL. */
extern const rg_family *const rg_families[];

extern const rg_choice rg_dtype_choices[]; /* bf16 and f16 */

/* Appends the name to the string in `names`, after a space unless that is empty. */
void rg_variant_append_name(const rg_variant *variant, char *names, size_t capacity);

regard_status rg_variant_load(const rg_variant *variant, int device_index, rg_kernel *kernel);

/* `overlap` is as in rg_launch. */
regard_status rg_kernel_launch(const rg_kernel *kernel, uint32_t blocks, bool overlap, void *stream,
                               const void *parameters);

#endif
