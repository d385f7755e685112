#include "gpu/variant.h"

#include <limits.h>

#include "io/call.h"
#include "problem/words.h"

_Static_assert(DTYPE_F32 == REGARD_F32 && DTYPE_F16 == REGARD_F16 && DTYPE_BF16 == REGARD_BF16 &&
                   DTYPE_E4M3 == REGARD_E4M3 && DTYPE_E5M2 == REGARD_E5M2 && DTYPE_BOOL == REGARD_BOOL,
               "kernels and host must agree on dtypes");

const rg_axis rg_half_axis = RG_NAMED_AXIS(IN_DTYPE, in_dtype, {DTYPE_BF16, "bf16"}, {DTYPE_F16, "f16"});
const rg_axis rg_fp8_axis = RG_NAMED_AXIS(IN_DTYPE, in_dtype, {DTYPE_E4M3, "e4m3"}, {DTYPE_E5M2, "e5m2"});
const rg_axis rg_dim_qk_axis = RG_NUMBER_AXIS(DIM_QK, dim_qk, "d", 1);
const rg_axis rg_dim_v_axis = RG_NUMBER_AXIS(DIM_V, dim_v, "v", 1);
const rg_axis rg_block_n_axis = RG_NUMBER_AXIS(BLOCK_N, block_n, "n", 1);
const rg_axis rg_strided_axis = RG_NAMED_AXIS(STRIDED, strided, {0, ""}, {1, "strided"});
const rg_axis rg_mask_axis = RG_NAMED_AXIS(MASKED, masked, {0, ""}, {1, "mask"});
const rg_axis rg_scores_axis = RG_NAMED_AXIS(SCORES, scores, {0, ""}, {SCORE_SOFTCAP, "softcap"}, {SCORE_BIAS, "bias"},
                                             {SCORE_ALIBI, "alibi"}, {SCORE_DROPOUT, "dropout"}, {SCORE_ANY, "any"});

static int value_of(const rg_variant *variant, const rg_axis *axis) {
    return *(const int *)((const char *)variant + axis->field);
}

/* NULL if the value is not among the axis's choices. */
static const char *token_of(const rg_variant *variant, const rg_axis *axis) {
    const rg_choice *choice = axis->choices;
    while (choice->token && choice->value != value_of(variant, axis)) choice++;
    return choice->token;
}

void rg_describe_variant(const rg_variant *variant, rg_description *d) {
    const rg_family *family = variant->family;
    int count = 0;
    d->name[0] = '\0';
    rg_append_format(d->name, sizeof d->name, "%s.%s", family->engine, family->name);
    for (const rg_axis *const *each = family->axes; *each; each++) {
        const rg_axis *axis = *each;
        int value = value_of(variant, axis);
        const char *token = axis->choices ? token_of(variant, axis) : "";
        if (*token) rg_append_format(d->name, sizeof d->name, ".%s", token);
        if (axis->prefix) rg_append_format(d->name, sizeof d->name, ".%s%d", axis->prefix, value * axis->unit);
        d->constants[count++] = (rg_constant){axis->macro, value};
    }
    d->cta = family->cta_of ? family->cta_of(variant) : family->cta;
    d->program = (rg_program){.name = d->name,
                              .path = family->source,
                              .entry = family->entry,
                              .constants = d->constants,
                              .constant_count = count,
                              .shared_bytes = d->cta.shared_bytes};
}

/* ---- Choosing ---- */

static bool is_enough(int size, int needed) { return size == 0 || size >= needed; }

static bool serves(const rg_variant *shape, const rg_variant *wanted) {
    return is_enough(shape->dim_qk, wanted->dim_qk) && is_enough(shape->dim_v, wanted->dim_v) &&
           is_enough(shape->query_rows, wanted->query_rows) && !(shape->without & wanted->scores) &&
           !(shape->only_for & ~wanted->only_for) && shape->masked <= wanted->masked &&
           (!shape->out_dtypes || shape->out_dtypes & RG_DTYPE_BIT(wanted->out_dtype));
}

static const rg_variant *find_shape(const rg_variant *wanted) {
    static const rg_variant shapeless;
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
        if ((*axis)->field == offsetof(rg_variant, scores) && (wanted.strided || !token_of(&wanted, *axis)))
            wanted.scores = SCORE_ANY;

    const rg_variant *shape = find_shape(&wanted);
    if (!shape) return false;
    *chosen = *shape;
    chosen->family = wanted.family;
    chosen->in_dtype = wanted.in_dtype;
    chosen->kv_dtype = wanted.kv_dtype;
    chosen->out_dtype = wanted.out_dtype;
    chosen->scores = wanted.scores;
    chosen->strided = wanted.strided;
    chosen->masked = wanted.masked;
    for (const rg_axis *const *axis = axes; *axis; axis++)
        if ((*axis)->choices && !token_of(chosen, *axis)) return false;
    return true;
}

/* ---- Listing ---- */

/* Whether a call that wants just these values gets them. */
static bool gets_itself(const rg_variant *wanted) {
    rg_variant chosen;
    if (!rg_choose_variant(*wanted, &chosen)) return false;
    for (const rg_axis *const *axis = wanted->family->axes; *axis; axis++)
        if (value_of(&chosen, *axis) != value_of(wanted, *axis)) return false;
    return true;
}

static bool exists(rg_variant variant) {
    for (int second = 0; second < 2; second++) {
        variant.second = second;
        for (variant.only_for = 0; variant.only_for <= RG_EVERY_TUNING; variant.only_for++)
            if (gets_itself(&variant)) return true;
    }
    return false;
}

/* An axis's choices in their order, or the table's values from the least up; then INT_MAX. */
static int nth_value(const rg_family *family, const rg_axis *axis, int n) {
    if (axis->choices) return axis->choices[n].token ? axis->choices[n].value : INT_MAX;
    int value = -1;
    for (; n >= 0; n--) {
        int next = INT_MAX;
        for (const rg_variant *shape = family->shapes; shape < family->shapes + family->shape_count; shape++)
            if (value_of(shape, axis) > value) next = min_int(next, value_of(shape, axis));
        value = next;
    }
    return value;
}

/* Tries every mix of values for the axes from `axis` on, the last one fastest. */
// NOLINTNEXTLINE(misc-no-recursion): at most RG_MOST_AXES deep
static void visit_from(rg_variant *variant, const rg_axis *const *axis, void (*visit)(void *, const rg_variant *),
                       void *context) {
    if (!*axis) {
        if (exists(*variant)) visit(context, variant);
        return;
    }
    for (int n = 0; nth_value(variant->family, *axis, n) != INT_MAX; n++) {
        *(int *)((char *)variant + (*axis)->field) = nth_value(variant->family, *axis, n);
        visit_from(variant, axis + 1, visit, context);
    }
}

void rg_each_variant(const rg_family *family, void (*visit)(void *, const rg_variant *), void *context) {
    visit_from(&(rg_variant){.family = family}, family->axes, visit, context);
}
