/* Kernel families and their variants. A variant is one value for each of its family's compile-time constants.
 *
 * A family has one table of shapes. Which variant a call gets, which variants exist, their names and their constants
 * all follow from that table and the family's axes. */
#ifndef RG_GPU_VARIANT_H
#define RG_GPU_VARIANT_H

#include "cuda/cuda.h"
#include "gpu/function/printed.h"

enum { RG_MOST_AXES = 12, RG_NAME_BYTES = 160, RG_PARAMETER_BYTES = 4096 };

#define RG_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

/* Classes of calls that a shape may be meant for. The third has a bias of q's dtype. The last is in neither of the
 * first two, and its bits may depend on that. */
enum {
    RG_NARROW_BAND = 1,
    RG_FEW_QUERIES = 2,
    RG_HALF_BIAS = 4,
    RG_EVERY_TUNING = 7,
    RG_BACKWARD_CALL = 8,
    RG_LONG_WALKS = 16
};

typedef struct rg_family rg_family;

/* Also a row of a table of shapes, which leaves the first group out. */
typedef struct {
    /* From the call. kv_dtype is that of an FP8 cache, or 0. */
    const rg_family *family;
    int in_dtype, kv_dtype, out_dtype, scores, strided, one_product, paged;
    const rg_printed *function; /* the plan's, if it has one and the family takes one; `scores` lacks its bits */
    int masked;                 /* in a table, a shape that only a call with a mask gets */

    /* The shape. It serves calls that need no more than its first four, where it has them. */
    int dim_qk, dim_v, query_rows, tokens;
    int block_n, stages, consumers, skew, makes_dq, qk_form, warp_rows, worker_warps, product_k, k_dim, staged_bias;
    int sums_gradients, wgmma, cached, latent, held, paired;
    int result;    /* of a wide kernel; only a call that asks for the same gets the shape */
    int invariant; /* only a batch-invariant call with no mask gets such a shape */

    /* What else a call must be to get the shape. It gets the first in the table that serves it. */
    int without;         /* it has none of these score features; SCORE_ANY stands for a function too */
    int only_for;        /* it is in these classes */
    uint32_t out_dtypes; /* if there are any, the RG_DTYPE_BIT of its o is among them */
    bool widens;         /* it has an FP8 cache */
    bool second;         /* it got the shape above, and gets this one as well; each run launches what it needs */
} rg_variant;

/* `token` is this value's part of a variant's name; an empty one is left out. */
typedef struct {
    int value;
    const char *token;
} rg_choice;

#define RG_CHOICES(...) ((const rg_choice[]){__VA_ARGS__, {0, NULL}})

/* A constant that the compiler is given. Its values are the choices, or without those what the table has. Its token is
 * then the prefix and the value times the unit, or with no prefix nothing. With a unit of 0 it is the prefix alone,
 * unless the value is 0. */
typedef struct {
    const char *macro;
    size_t field; /* of rg_variant */
    const rg_choice *choices;
    const char *prefix;
    int unit;
} rg_axis;

#define RG_NAMED_AXIS(name, member, ...)                                                                               \
    { .macro = #name, .field = offsetof(rg_variant, member), .choices = RG_CHOICES(__VA_ARGS__) }
#define RG_NUMBER_AXIS(name, member, letters, times)                                                                   \
    { .macro = #name, .field = offsetof(rg_variant, member), .prefix = (letters), .unit = (times) }

/* Those that several families have. With rg_scores_axis one feature has a variant of its own, and several share the one
 * that asks the call. rg_logit_scores_axis is for kernels that take no bias or dropout, and rg_any_scores_axis for
 * those that always ask the call. With a score function, a variant has exactly the call's features on any of them. */
extern const rg_axis rg_half_axis, rg_fp8_axis, rg_f32_axis, rg_kv_dtype_axis, rg_dim_qk_axis, rg_dim_v_axis,
    rg_block_n_axis, rg_scores_axis, rg_logit_scores_axis, rg_any_scores_axis, rg_strided_axis, rg_mask_axis,
    rg_tf32_axis;

/* The first is for a family that has variants with pages and without, and the second for one whose name says that it
 * has them. */
extern const rg_axis rg_paged_axis, rg_only_paged_axis;

typedef struct {
    int threads, shared_bytes;
} rg_cta;

struct rg_family {
    const char *engine, *name; /* a variant is called engine.name.token.token... */
    const char *source, *entry;
    int min_target, max_target;            /* inclusive; 0 means no limit */
    const rg_axis *axes[RG_MOST_AXES + 1]; /* then NULL */
    const rg_variant *shapes;              /* optional */
    int shape_count;
    rg_cta cta, (*cta_of)(const rg_variant *variant); /* the one or the other */
    unsigned cluster;                                 /* as in rg_launch */
    size_t call_end, parameter_bytes;                 /* from RG_TAKES_FUNCTION, or 0 */
};

/* The names of any kernel, of one in an engine's own folder of kernels/, and of one that engines share. */
#define RG_KERNEL(owner, kernel, file, function)                                                                       \
    .engine = #owner, .name = #kernel, .source = (file), .entry = (function)
#define RG_ENGINE_KERNEL(owner, kernel) RG_KERNEL(owner, kernel, #owner "/" #kernel ".cu", "regard_" #owner "_" #kernel)
#define RG_GPU_KERNEL(folder, kernel) RG_KERNEL(gpu, kernel, folder "/" #kernel ".cu", "regard_" #kernel)
/* For a kernel that can be compiled with a score function: its parameters, and their Call. */
#define RG_TAKES_FUNCTION(Params, call)                                                                                \
    .call_end = offsetof(Params, call) + sizeof(Call),                                                                 \
    .parameter_bytes = sizeof(struct {                                                                                 \
        Params all;                                                                                                    \
        _Static_assert(sizeof(Params) + RG_MOST_WORDS * sizeof(FunctionWord) <= RG_PARAMETER_BYTES,                    \
                       "no room for the words");                                                                       \
    })
#define RG_DIMS(qk, v) .dim_qk = (qk), .dim_v = (v)
#define RG_SHAPES(table) .shapes = (table), .shape_count = RG_COUNT(table)

/* `wanted` has a family, the call's values, and the least shape; its only_for has the call's classes. Returns whether
 * the family has a variant for that, or with wanted.second, a second one. */
bool rg_choose_variant(rg_variant wanted, rg_variant *chosen);

/* Its constant SCORES. */
int rg_all_scores(const rg_variant *variant);

/* Visits all that some call would get. */
void rg_each_variant(const rg_family *family, void (*visit)(void *context, const rg_variant *), void *context);

typedef struct {
    char name[RG_NAME_BYTES];
    rg_constant constants[RG_MOST_AXES + 1];
    rg_cta cta;
    rg_program program; /* points into the fields above */
} rg_description;

void rg_describe_variant(const rg_variant *variant, rg_description *description);

#endif
