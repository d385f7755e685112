#include "gpu/function/words.h"

#include <string.h>

#include "function/array.h"
#include "function/evaluate.h"
#include "gpu/scores.h"

typedef struct {
    char *spare; /* stands for an empty array, since kernels evaluate pairs that do not exist */
    char *tables[RG_MOST_TABLES];
} memory;

static int64_t table_entries(Table table, const regard_problem *p) {
    Call sizes = {.batch = (int)p->batch,
                  .heads_q = (int)p->heads_q,
                  .queries.tokens = (int)p->seq_q,
                  .keys.tokens = (int)p->seq_kv};
    int64_t entries = 0;
    return __builtin_mul_overflow(table_rows(&sizes, table), table_length(&sizes, table), &entries) ? INT64_MAX
                                                                                                    : entries;
}

static memory lay_out(const rg_printed *printed, const regard_problem *p, rg_arena *arena) {
    memory taken = {.spare = rg_arena_take(arena, 1, sizeof(i64))};
    for (int i = 0; i < printed->table_count; i++)
        taken.tables[i] =
            rg_arena_take(arena, (uint64_t)table_entries(printed->tables[i], p), (size_t)printed->tables[i].bytes);
    return taken;
}

void rg_take_function_memory(const rg_printed *printed, const regard_problem *p, rg_arena *arena) {
    if (printed->text) (void)lay_out(printed, p, arena);
}

int64_t rg_most_table_entries(const rg_printed *printed, const regard_problem *p) {
    int64_t most = 0;
    for (int i = 0; i < printed->table_count; i++) most = max_i64(most, table_entries(printed->tables[i], p));
    return most;
}

/* Each real is rounded to fp32, as a kernel's would be. */
static void evaluate_host_steps(const rg_printed *printed, const regard_problem *p, rg_number *values) {
    Call scores = {.scale = (float)p->scale};
    rg_describe_scores(p, &scores);
    for (int at = 0; at < printed->host_count; at++) {
        const rg_node *node = &printed->host_steps[at];
        rg_number args[ARRAY_RANK] = {{0}};
        for (int i = 0; i < node->arguments; i++) args[i] = values[node->args[i]];
        if (node->op == OP_SCALAR && node->scalar == RG_SCORE_FACTOR)
            values[at].real = p->softcap != 0 ? scores.softcap : scores.scale;
        else if (node->op == OP_SCALAR && node->scalar)
            memcpy(&values[at], &p->score.scalars[node->scalar - 1], sizeof values[at]);
        else if (node->op == OP_NEGATE)
            values[at].real = -args[0].real;
        else
            values[at] = rg_evaluate(NULL, node, args);
        if (rg_is_real(node->type)) values[at].real = (float)values[at].real;
    }
}

static FunctionWord word_of_array(const regard_array *given, rg_word_source source, char *spare) {
    Array array = rg_describe_array(given);
    bool is_empty = !(array.sizes[0] && array.sizes[1] && array.sizes[2] && array.sizes[3]);
    if (source.kind == RG_WORD_DATA) return (FunctionWord){.address = is_empty ? spare : (char *)(intptr_t)array.data};
    if (source.kind == RG_WORD_SIZE) return (FunctionWord){.integer = is_empty ? 1 : array.sizes[source.axis]};
    return (FunctionWord){.integer = array.strides[source.axis]};
}

void rg_fill_words(const rg_printed *printed, const rg_call *call, FunctionWord *words) {
    const regard_problem *p = &call->problem;
    rg_arena arena = rg_arena_over(call->run.workspace);
    memory taken = lay_out(printed, p, &arena);
    rg_number values[RG_MOST_HOST_STEPS];
    evaluate_host_steps(printed, p, values);
    memset(words, 0, (size_t)rg_padded_words(printed) * sizeof *words);
    for (int i = 0; i < printed->word_count; i++) {
        rg_word_source source = printed->words[i];
        if (source.kind == RG_WORD_TABLE)
            words[i].address = taken.tables[source.number];
        else if (source.kind == RG_WORD_GRADIENT)
            words[i].address = rg_gradient_elements(call, source.number) ? call->d_arrays[source.number] : taken.spare;
        else if (source.kind != RG_WORD_STEP)
            words[i] = word_of_array(&p->score.arrays[source.number], source, taken.spare);
        else if (rg_is_real(printed->host_steps[source.number].type))
            words[i].real = (float)values[source.number].real;
        else
            words[i].integer = values[source.number].integer;
    }
}
