#include "gpu/variant.h"

#include "io/call.h"
#include "problem/words.h"

_Static_assert(DTYPE_F32 == REGARD_F32 && DTYPE_F16 == REGARD_F16 && DTYPE_BF16 == REGARD_BF16 &&
                   DTYPE_E4M3 == REGARD_E4M3 && DTYPE_E5M2 == REGARD_E5M2 && DTYPE_BOOL == REGARD_BOOL,
               "kernels and host must agree on dtypes");

const rg_axis rg_half_axis = RG_NAMED_AXIS(IN_DTYPE, in_dtype, {DTYPE_BF16, "bf16"}, {DTYPE_F16, "f16"});
const rg_axis rg_fp8_axis = RG_NAMED_AXIS(IN_DTYPE, in_dtype, {DTYPE_E4M3, "e4m3"}, {DTYPE_E5M2, "e5m2"});
const rg_axis rg_f32_axis = RG_NAMED_AXIS(IN_DTYPE, in_dtype, {DTYPE_F32, ""});
const rg_axis rg_kv_dtype_axis = RG_NAMED_AXIS(KV_DTYPE, kv_dtype, {0, ""}, {DTYPE_E4M3, "e4m3"}, {DTYPE_E5M2, "e5m2"});
const rg_axis rg_dim_qk_axis = RG_NUMBER_AXIS(DIM_QK, dim_qk, "d", 1);
const rg_axis rg_dim_v_axis = RG_NUMBER_AXIS(DIM_V, dim_v, "v", 1);
const rg_axis rg_block_n_axis = RG_NUMBER_AXIS(BLOCK_N, block_n, "n", 1);
const rg_axis rg_strided_axis = RG_NAMED_AXIS(STRIDED, strided, {0, ""}, {1, "strided"});
const rg_axis rg_mask_axis = RG_NAMED_AXIS(MASKED, masked, {0, ""}, {1, "mask"});
const rg_axis rg_tf32_axis = RG_NAMED_AXIS(ONE_PRODUCT, one_product, {0, ""}, {1, "tf32"});
const rg_axis rg_paged_axis = RG_NAMED_AXIS(PAGED, paged, {0, ""}, {1, "paged"});
const rg_axis rg_only_paged_axis = RG_NAMED_AXIS(PAGED, paged, {1, ""});
const rg_axis rg_scores_axis = RG_NAMED_AXIS(SCORES, scores, {0, ""}, {SCORE_SOFTCAP, "softcap"}, {SCORE_BIAS, "bias"},
                                             {SCORE_ALIBI, "alibi"}, {SCORE_DROPOUT, "dropout"}, {SCORE_ANY, "any"});
const rg_axis rg_logit_scores_axis =
    RG_NAMED_AXIS(SCORES, scores, {0, ""}, {SCORE_SOFTCAP, "softcap"}, {SCORE_ALIBI, "alibi"},
                  {SCORE_SOFTCAP | SCORE_ALIBI, "softcap.alibi"});
const rg_axis rg_any_scores_axis = RG_NAMED_AXIS(SCORES, scores, {SCORE_ANY, ""});

static bool is_scores_axis(const rg_axis *axis) { return axis->field == offsetof(rg_variant, scores); }

int rg_all_scores(const rg_variant *variant) {
    return variant->scores | (variant->function ? variant->function->scores : 0);
}

static int value_of(const rg_variant *variant, const rg_axis *axis) {
    return *(const int *)((const char *)variant + axis->field);
}

/* NULL if the value is not among the axis's choices. */
static const char *token_of(const rg_variant *variant, const rg_axis *axis) {
    const rg_choice *choice = axis->choices;
    while (choice->token && choice->value != value_of(variant, axis)) choice++;
    return choice->token;
}

/* With a function, any set of features has a variant, whose name lists them. */
static void name_features(int scores, rg_description *d) {
    for (const rg_choice *choice = rg_scores_axis.choices; choice->token; choice++)
        if (choice->value != SCORE_ANY && choice->value & scores)
            rg_append_format(d->name, sizeof d->name, ".%s", choice->token);
}

void rg_describe_variant(const rg_variant *variant, rg_description *d) {
    const rg_family *family = variant->family;
    int count = 0;
    d->name[0] = '\0';
    rg_append_format(d->name, sizeof d->name, "%s.%s", family->engine, family->name);
    for (const rg_axis *const *each = family->axes; *each; each++) {
        const rg_axis *axis = *each;
        bool is_free = variant->function && is_scores_axis(axis);
        int value = is_free ? rg_all_scores(variant) : value_of(variant, axis);
        if (is_free) name_features(value, d);
        const char *token = axis->choices && !is_free ? token_of(variant, axis) : "";
        if (*token) rg_append_format(d->name, sizeof d->name, ".%s", token);
        if (axis->prefix && (axis->unit || value)) rg_append_format(d->name, sizeof d->name, ".%s", axis->prefix);
        if (axis->prefix && axis->unit) rg_append_format(d->name, sizeof d->name, "%d", value * axis->unit);
        d->constants[count++] = (rg_constant){axis->macro, value};
    }
    if (variant->function) {
        rg_append_format(d->name, sizeof d->name, ".function%08x", variant->function->mark);
        d->constants[count++] = (rg_constant){"FUNCTION_WORDS", rg_padded_words(variant->function)};
    }
    d->cta = family->cta_of ? family->cta_of(variant) : family->cta;
    d->program = (rg_program){.name = d->name,
                              .path = family->source,
                              .entry = family->entry,
                              .constants = d->constants,
                              .constant_count = count,
                              .shared_bytes = d->cta.shared_bytes,
                              .printed = {"function/printed.h", variant->function ? variant->function->text : NULL}};
}

/* ---- Choosing ---- */

static bool is_enough(int size, int needed) { return size == 0 || size >= needed; }

static bool serves(const rg_variant *shape, const rg_variant *wanted) {
    if (shape->result != wanted->result) return false;
    int unwanted = shape->without == SCORE_ANY ? ~0 : shape->without;
    return is_enough(shape->dim_qk, wanted->dim_qk) && is_enough(shape->dim_v, wanted->dim_v) &&
           is_enough(shape->query_rows, wanted->query_rows) && is_enough(shape->tokens, wanted->tokens) &&
           !(unwanted & rg_all_scores(wanted)) && !(shape->only_for & ~wanted->only_for) &&
           shape->masked <= wanted->masked && (!shape->widens || wanted->kv_dtype) &&
           (!shape->invariant || (wanted->invariant && !wanted->masked)) &&
           (!shape->out_dtypes || shape->out_dtypes & RG_DTYPE_BIT(wanted->out_dtype));
}

static const rg_variant shapeless; /* stands for the table of a family that has none */

static const rg_variant *find_shape(const rg_variant *wanted) {
    if (!wanted->family->shapes) return wanted->second ? NULL : &shapeless;
    const rg_variant *shape = wanted->family->shapes, *end = shape + wanted->family->shape_count;
    while (shape < end && (shape->second || !serves(shape, wanted))) shape++;
    if (wanted->second && shape < end) shape++;
    return shape < end && shape->second == wanted->second && serves(shape, wanted) ? shape : NULL;
}

bool rg_choose_variant(rg_variant wanted, rg_variant *chosen) {
    /* A set of features that is not among the choices takes SCORE_ANY. So do strided tensors, which are slow anyway. */
    const rg_axis *const *axes = wanted.family->axes;
    for (const rg_axis *const *axis = axes; *axis; axis++)
        if (is_scores_axis(*axis) && !wanted.function && (wanted.strided || !token_of(&wanted, *axis)))
            wanted.scores = SCORE_ANY;

    const rg_variant *shape = find_shape(&wanted);
    if (!shape) return false;
    *chosen = *shape;
    chosen->family = wanted.family;
    chosen->in_dtype = wanted.in_dtype;
    chosen->kv_dtype = wanted.kv_dtype;
    chosen->out_dtype = wanted.out_dtype;
    chosen->scores = wanted.scores;
    chosen->function = wanted.function;
    chosen->strided = wanted.strided;
    chosen->one_product = wanted.one_product;
    chosen->masked = wanted.masked;
    chosen->paged = wanted.paged;
    for (const rg_axis *const *axis = axes; *axis; axis++)
        if ((*axis)->choices && !(chosen->function && is_scores_axis(*axis)) && !token_of(chosen, *axis)) return false;
    return true;
}

/* ---- Listing ---- */

/* Whether a call with these choices gets the shape, and keeps them. It needs no more of the shape than the axes show,
 * so of several shapes that differ in no axis only the first counts. */
static bool gets_shape(rg_variant wanted, const rg_variant *shape, rg_variant *chosen) {
    wanted.second = shape->second;
    wanted.only_for = shape->only_for | (shape->second ? shape[-1].only_for : 0);
    for (const rg_axis *const *axis = wanted.family->axes; *axis; axis++)
        if (!(*axis)->choices) *(int *)((char *)&wanted + (*axis)->field) = value_of(shape, *axis);
    bool gets = find_shape(&wanted) == shape && rg_choose_variant(wanted, chosen);
    for (const rg_axis *const *axis = wanted.family->axes; gets && *axis; axis++)
        gets = value_of(chosen, *axis) == value_of(&wanted, *axis);
    return gets;
}

/* Tries every mix of choices for the axes from `axis` on, the last one fastest, with every shape. */
// NOLINTNEXTLINE(misc-no-recursion): at most RG_MOST_AXES deep
static void visit_from(rg_variant wanted, const rg_axis *const *axis, void (*visit)(void *, const rg_variant *),
                       void *context) {
    const rg_variant *shapes = wanted.family->shapes ? wanted.family->shapes : &shapeless;
    rg_variant chosen;
    while (*axis && !(*axis)->choices) axis++;
    for (int i = 0; !*axis && i < max_int(wanted.family->shape_count, 1); i++)
        if (gets_shape(wanted, &shapes[i], &chosen)) visit(context, &chosen);
    for (int i = 0; *axis && (*axis)->choices[i].token; i++) {
        *(int *)((char *)&wanted + (*axis)->field) = (*axis)->choices[i].value;
        visit_from(wanted, axis + 1, visit, context);
    }
}

void rg_each_variant(const rg_family *family, void (*visit)(void *, const rg_variant *), void *context) {
    visit_from((rg_variant){.family = family}, family->axes, visit, context);
}
