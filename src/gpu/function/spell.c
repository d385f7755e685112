#include "gpu/function/spell.h"

/* In these, A, B and C after a $ are the arguments. */
static const char *const of_any_type[OP_STEP_COUNT] = {
    [OP_BATCH] = "at.sequence",
    [OP_HEAD] = "at.head",
    [OP_QUERY] = "at.query + at.down",
    [OP_KEY] = "at.key + at.across",
    [OP_SELECT] = "$A ? $B : $C",
    [OP_LESS] = "$A < $B",
    [OP_LESS_EQUAL] = "$A <= $B",
    [OP_EQUAL] = "$A == $B",
    [OP_SCORE] = "s",
    [OP_NEGATE] = "-$A",
};

static const char *const of_reals[OP_STEP_COUNT] = {
    [OP_ADD] = "$A + $B",
    [OP_SUBTRACT] = "$A - $B",
    [OP_MULTIPLY] = "multiply_rounded($A, $B)",
    [OP_MINIMUM] = "real_operation(OP_MINIMUM, $A, $B).real",
    [OP_MAXIMUM] = "real_operation(OP_MAXIMUM, $A, $B).real",
    [OP_ABS] = "abs_float($A)",
    [OP_DIVIDE] = "$A / $B",
    [OP_FLOOR] = "real_floor($A)",
    [OP_SQRT] = "real_sqrt($A)",
    [OP_EXP] = "PRECISE(exp)($A)",
    [OP_EXPM1] = "PRECISE(expm1)($A)",
    [OP_LOG] = "PRECISE(log)($A)",
    [OP_LOG1P] = "PRECISE(log1p)($A)",
    [OP_TANH] = "PRECISE(tanh)($A)",
    [OP_ERF] = "PRECISE(erf)($A)",
    [OP_SIN] = "PRECISE(sin)($A)",
    [OP_COS] = "PRECISE(cos)($A)",
    [OP_POW] = "power($A, $B)",
    [OP_CHAIN] = "chain($A, $B)",
    [OP_FUSED] = "multiply_add($A, $B, $C)",
    [OP_DIAGONAL] = "real_diagonal_of(at)",
};

static const char *const quickly[OP_STEP_COUNT] = {
    [OP_DIVIDE] = "quick_divide($A, $B)", [OP_EXP] = "quick_exp($A)", [OP_TANH] = "quick_tanh($A)"};

const char *rg_c_type(int type) { return type == TYPE_F32 ? "float" : type == TYPE_I64 ? "i64" : "int"; }

static const char *conversion(int from, int to) {
    if (to == TYPE_BOOL) return "$A != 0";
    if (from == TYPE_F32 && to != TYPE_F32) return "convert_value(real_value($A), TYPE_F32, TYPE_I64).integer";
    return "$A";
}

static const char *pattern_of(const rg_step *step) {
    const rg_node *node = &step->node;
    if (of_any_type[node->op]) return of_any_type[node->op];
    if (node->op == OP_CONVERT) return conversion(node->operand_type, node->type);
    if (node->type == TYPE_F32) return step->is_quick && quickly[node->op] ? quickly[node->op] : of_reals[node->op];
    if (node->op == OP_DIAGONAL) return "diagonal_of(at)";
    return node->arguments == 1 ? "integer_operation($O, $A, 0)" : "integer_operation($O, $A, $B)";
}

void rg_spell_operation(FILE *out, const rg_step *step) {
    (void)fprintf(out, "(%s)(", rg_c_type(step->node.type));
    for (const char *at = pattern_of(step); *at; at++) {
        if (*at != '$')
            (void)fputc(*at, out);
        else if (*++at == 'O')
            (void)fprintf(out, "%d", step->node.op);
        else
            (void)fprintf(out, "v%d", step->node.args[*at - 'A']);
    }
    (void)fputc(')', out);
}

void rg_spell_read(FILE *out, int type, const char *source) {
    const char *width = type == TYPE_I64 ? "wide" : type == TYPE_BOOL ? "byte" : "word";
    (void)fprintf(out, "%s(%s_in_%s(",
                  type == TYPE_F32   ? "float_of_bits"
                  : type == TYPE_I64 ? ""
                                     : "(int)",
                  width, source);
}
