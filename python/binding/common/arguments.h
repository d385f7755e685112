/* The one table of a call's arguments. C's indices, the reading of options and the schemas of torch's operators follow
 * from it. tests/python/test_arguments.py checks Python's `Call`, `BackwardArgs` and `attention` against it.
 *
 * A new row goes among those of its kind, since the kinds keep their order. It needs a default, and an `added` one
 * above the highest so far. An option then reaches the problem with no further C. An array is read in call.c. */
#ifndef RG_ARGUMENTS_H
#define RG_ARGUMENTS_H

#include <stddef.h>

#include "regard.h"

typedef enum {
    RG_DIFFERENTIABLE, /* an array that may have a gradient */
    RG_READ,           /* any other array that is read */
    RG_WRITTEN,        /* an array that receives a result */
    RG_FLAG,           /* this and the rest are options */
    RG_INTEGER,
    RG_REAL,
    RG_CHOICE, /* one of two words */
    RG_NAME,
    RG_DTYPE,
    RG_MASK_SHAPE /* the kind, flags, four sizes and bitmaps of a regard_mask */
} rg_argument_kind;

typedef struct {
    const char *name;
    rg_argument_kind kind;
    const char *initial; /* the default, as Python writes it; NULL if there is none */
    /* 0 if release 0.1.0 had it. The others follow all of those in an operator, by this number, so that an exported
     * program's positions never change. */
    int added;
    size_t field;         /* of an option: where regard_problem keeps its value, or 0 */
    uint32_t flag;        /* of an option: the regard_flag for a true flag, a given number or the second choice */
    const char *words[2]; /* of a choice */
    const char *label;    /* its name in messages, if that is another */
} rg_argument;

#define RG_FIELD(name) .field = offsetof(regard_problem, name)
#define RG_OPTIONAL .initial = "None"

// clang-format off
#define RG_CALL_ARGUMENTS(X) \
    X(Q,               "q",               .kind = RG_DIFFERENTIABLE) \
    X(K,               "k",               .kind = RG_DIFFERENTIABLE) \
    X(V,               "v",               .kind = RG_DIFFERENTIABLE) \
    X(BIAS,            "bias",            .kind = RG_DIFFERENTIABLE, RG_OPTIONAL) \
    X(SINKS,           "sinks",           .kind = RG_DIFFERENTIABLE, RG_OPTIONAL) \
    X(ALIBI_SLOPES,    "alibi_slopes",    .kind = RG_READ, RG_OPTIONAL) \
    X(SEQLENS_Q,       "seqlens_q",       .kind = RG_READ, RG_OPTIONAL) \
    X(SEQLENS_KV,      "seqlens_kv",      .kind = RG_READ, RG_OPTIONAL) \
    X(CU_SEQLENS_Q,    "cu_seqlens_q",    .kind = RG_READ, RG_OPTIONAL) \
    X(CU_SEQLENS_KV,   "cu_seqlens_kv",   .kind = RG_READ, RG_OPTIONAL) \
    X(PAGE_TABLE,      "page_table",      .kind = RG_READ, RG_OPTIONAL) \
    X(Q_DESCALE,       "q_descale",       .kind = RG_READ, RG_OPTIONAL) \
    X(K_DESCALE,       "k_descale",       .kind = RG_READ, RG_OPTIONAL) \
    X(V_DESCALE,       "v_descale",       .kind = RG_READ, RG_OPTIONAL) \
    X(OUT_SCALE,       "out_scale",       .kind = RG_READ, RG_OPTIONAL) \
    X(DROPOUT_STATE,   "dropout_state",   .kind = RG_READ, RG_OPTIONAL) \
    X(MASK,            "mask",            .kind = RG_READ, RG_OPTIONAL, .added = 1) \
    X(CAUSAL,          "causal",          .kind = RG_FLAG, .initial = "False", .flag = REGARD_CAUSAL) \
    X(WINDOW_LEFT,     "window_left",     .kind = RG_INTEGER, RG_OPTIONAL, RG_FIELD(window_left), \
                                          .flag = REGARD_HAS_WINDOW_LEFT, .label = "window[0]") \
    X(WINDOW_RIGHT,    "window_right",    .kind = RG_INTEGER, RG_OPTIONAL, RG_FIELD(window_right), \
                                          .flag = REGARD_HAS_WINDOW_RIGHT, .label = "window[1]") \
    X(ALIGN,           "align",           .kind = RG_CHOICE, .initial = "'bottom_right'", \
                                          .words = {"bottom_right", "top_left"}, .flag = REGARD_TOP_LEFT) \
    X(SCALE,           "scale",           .kind = RG_REAL, RG_OPTIONAL, RG_FIELD(scale), .flag = REGARD_HAS_SCALE) \
    X(SOFTCAP,         "softcap",         .kind = RG_REAL, RG_OPTIONAL, RG_FIELD(softcap)) \
    X(DROPOUT_P,       "dropout_p",       .kind = RG_REAL, .initial = "0.0", RG_FIELD(dropout_p)) \
    X(MAX_SEQLEN_Q,    "max_seqlen_q",    .kind = RG_INTEGER, RG_OPTIONAL, RG_FIELD(max_seqlen_q)) \
    X(MAX_SEQLEN_KV,   "max_seqlen_kv",   .kind = RG_INTEGER, RG_OPTIONAL, RG_FIELD(max_seqlen_kv)) \
    X(OUT_DTYPE,       "out_dtype",       .kind = RG_DTYPE, RG_OPTIONAL) \
    X(DETERMINISTIC,   "deterministic",   .kind = RG_FLAG, RG_OPTIONAL, .flag = REGARD_DETERMINISTIC) \
    X(BATCH_INVARIANT, "batch_invariant", .kind = RG_FLAG, .initial = "False", .flag = REGARD_BATCH_INVARIANT) \
    X(ALLOW_TF32,      "allow_tf32",      .kind = RG_FLAG, RG_OPTIONAL, .flag = REGARD_ALLOW_TF32, .added = 3) \
    X(SM_MARGIN,       "sm_margin",       .kind = RG_INTEGER, RG_OPTIONAL, RG_FIELD(sm_margin), .added = 4) \
    X(ENGINE,          "engine",          .kind = RG_NAME, RG_OPTIONAL, RG_FIELD(engine)) \
    X(MASK_SHAPE,      "mask_shape",      .kind = RG_MASK_SHAPE, RG_OPTIONAL, .added = 2) \
    /* The inputs end here. */ \
    X(RETURN_LSE,      "return_lse",      .kind = RG_FLAG, .initial = "False") \
    X(OUT,             "out",             .kind = RG_WRITTEN, RG_OPTIONAL) \
    X(OUT_AMAX,        "out_amax",        .kind = RG_WRITTEN, RG_OPTIONAL)

/* What a backward takes after its forward's call. */
#define RG_BACKWARD_ARGUMENTS(X) \
    X(WANT_D_BIAS,     "want_d_bias",     .kind = RG_FLAG) \
    X(WANT_D_SINKS,    "want_d_sinks",    .kind = RG_FLAG) \
    X(O,               "o",               .kind = RG_READ) \
    X(LSE,             "lse",             .kind = RG_READ) \
    X(D_O,             "d_o",             .kind = RG_READ) \
    X(D_LSE,           "d_lse",           .kind = RG_READ, RG_OPTIONAL) \
    X(DQ,              "dq",              .kind = RG_WRITTEN, RG_OPTIONAL) \
    X(DK,              "dk",              .kind = RG_WRITTEN, RG_OPTIONAL) \
    X(DV,              "dv",              .kind = RG_WRITTEN, RG_OPTIONAL)

#define RG_INDEX(id, ...) ARG_##id,
enum { RG_CALL_ARGUMENTS(RG_INDEX) RG_BACKWARD_ARGUMENTS(RG_INDEX) ALL_ARGS };
// clang-format on

enum { FIRST_OPTION = ARG_CAUSAL, INPUT_ARGS = ARG_RETURN_LSE, CALL_ARGS = ARG_WANT_D_BIAS };

extern const rg_argument rg_arguments[ALL_ARGS];

#endif
