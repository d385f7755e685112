/* Decides where each step is computed, and prints the file that kernels/function/printed.h describes.
 *
 * A step is a word if the host can compute it, a table's entry if it is costly and depends on at most one position, and
 * otherwise is computed for each score. The compiler then shares what scores have in common. */
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/sha256.h"
#include "gpu/function/printed.h"
#include "gpu/function/spell.h"
#include "problem/error.h"

enum {
    MOST_INLINE_COST = 4, /* a step of one position that costs more is worth a table's load */
    HEAVY_COST = 24,      /* for each score; with more, or with a load, a kernel needs registers to spare */
    LONG_COST = 64,       /* with more, unrolled code takes too long to compile */
    MOST_UNROLLED_TERMS = 4
};

/* Numbers count from 1 here, and 0 means none yet. */
typedef struct {
    int word, table, host_step;
    bool is_needed; /* by what is being printed */
} home;

typedef struct {
    const rg_steps *steps;
    rg_printed *printed;
    home *homes;
    int array_words[MOST_ARRAYS], table_steps[RG_MOST_TABLES];
    bool tabulates_sequences;
    FILE *out;
} printer;

/* For each score, of what has been printed. */
typedef struct {
    int cost, loads;
} burden;

__attribute__((format(printf, 2, 3))) static void put(const printer *p, const char *format, ...) {
    va_list values;
    va_start(values, format);
    (void)vfprintf(p->out, format, values);
    va_end(values);
}

/* ---- Words and tables ---- */

/* Counts on beyond the limit, which is checked at the end. */
static int add_word(printer *p, rg_word_kind kind, int number, int axis) {
    if (p->printed->word_count < RG_MOST_WORDS)
        p->printed->words[p->printed->word_count] = (rg_word_source){kind, number, axis};
    return p->printed->word_count++;
}

static int word_of_step(printer *p, int step) {
    home *own = &p->homes[step];
    if (!own->word) own->word = 1 + add_word(p, RG_WORD_STEP, own->host_step - 1, 0);
    return own->word - 1;
}

/* That of its data. The size and the stride of each axis follow. */
static int word_of_array(printer *p, const rg_node *load) {
    int *first = &p->array_words[load->array];
    if (*first) return *first - 1;
    *first = 1 + add_word(p, RG_WORD_DATA, load->array, 0);
    for (int axis = 0; axis < load->arguments; axis++) {
        add_word(p, RG_WORD_SIZE, load->array, axis);
        add_word(p, RG_WORD_STRIDE, load->array, axis);
    }
    return *first - 1;
}

/* Gives the step a table if it deserves one, and there is one left. */
static bool takes_table(printer *p, int number) {
    const rg_step *step = &p->steps->list[number];
    rg_printed *printed = p->printed;
    if (p->homes[number].table) return true;
    if (step->along == ALONG_PAIRS || step->cost <= MOST_INLINE_COST || printed->table_count == RG_MOST_TABLES)
        return false;
    if (step->along && step->node.reads & READS_BATCH && !p->tabulates_sequences) return false;
    int table = printed->table_count++;
    printed->tables[table] = (Table){table, step->along, step->node.reads & (READS_BATCH | READS_HEAD),
                                     step->node.type == TYPE_I64 ? 8 : 4, add_word(p, RG_WORD_TABLE, table, 0)};
    p->table_steps[table] = number;
    p->homes[number].table = table + 1;
    return true;
}

static void list_host_steps(printer *p) {
    for (int at = 0; at < p->steps->count; at++) {
        rg_node node = p->steps->list[at].node;
        if (!p->steps->list[at].on_host) continue;
        for (int i = 0; i < node.arguments; i++) node.args[i] = p->homes[node.args[i]].host_step - 1;
        p->printed->host_steps[p->printed->host_count] = node;
        p->homes[at].host_step = ++p->printed->host_count;
    }
}

/* ---- Steps ---- */

/* The index along one axis of a load. */
static void print_index(printer *p, const rg_node *load, int axis) {
    int size = word_of_array(p, load) + 1 + 2 * axis, index = load->args[axis];
    bool is_narrow = p->steps->list[index].node.type == TYPE_I32;
    put(p, "(int)%s_index(v%d, (int)w[%d].integer)", is_narrow ? "narrow" : "array", index, size);
}

static void print_load(printer *p, const rg_node *load) {
    int first = word_of_array(p, load);
    rg_spell_read(p->out, load->type, "array");
    put(p, "w[%d].address, 0", first);
    for (int axis = 0; axis < load->arguments; axis++) {
        put(p, " + ");
        print_index(p, load, axis);
        put(p, " * %sw[%d].integer", p->steps->is_modest ? "(int)" : "", first + 2 + 2 * axis);
    }
    put(p, "))");
}

static void print_step(printer *p, int number, bool reads_tables) {
    const rg_step *step = &p->steps->list[number];
    const rg_node *node = &step->node;
    put(p, "    const %s v%d = ", rg_c_type(node->type), number);
    if (node->op == OP_SCALAR && !node->scalar) {
        put(p, "float_of_bits(%#xu)", (unsigned)real_value((float)node->constant.real).integer);
    } else if (step->on_host) {
        put(p, "(%s)w[%d].%s", rg_c_type(node->type), word_of_step(p, number),
            node->type == TYPE_F32 ? "real" : "integer");
    } else if (reads_tables && p->homes[number].table) {
        rg_spell_read(p->out, node->type == TYPE_BOOL ? TYPE_I32 : node->type, "table");
        put(p, "call, function_table(%d), at))", p->homes[number].table - 1);
    } else if (node->op == OP_LOAD) {
        print_load(p, node);
    } else {
        rg_spell_operation(p->out, step);
    }
    put(p, ";\n");
}

/* Prints these steps, and all that they need. */
static burden print_steps(printer *p, const int *wanted, int count, bool reads_tables) {
    burden total = {0, 0};
    for (int i = 0; i < count; i++) p->homes[wanted[i]].is_needed = true;
    for (int at = p->steps->count - 1; at >= 0; at--) {
        const rg_step *step = &p->steps->list[at];
        if (!p->homes[at].is_needed || step->on_host) continue;
        bool is_read = reads_tables && takes_table(p, at);
        total.cost += is_read ? 4 * (step->along != ALONG_NOTHING) : rg_own_cost(step);
        total.loads += !is_read && step->node.op == OP_LOAD;
        for (int i = 0; i < step->node.arguments && !is_read; i++) p->homes[step->node.args[i]].is_needed = true;
    }
    for (int at = 0; at < p->steps->count; at++) {
        if (p->homes[at].is_needed) print_step(p, at, reads_tables);
        p->homes[at].is_needed = false;
    }
    return total;
}

/* ---- Functions ---- */

static void begin_function(const printer *p, const char *start, const char *more_parameters) {
    put(p,
        "\nPRINTED %s(const Call *call, Pair at, %s) {\n    const FunctionWord *w = words_of_call(call);\n    "
        "(void)w;\n",
        start, more_parameters);
}

static burden print_value(printer *p) {
    const rg_steps *steps = p->steps;
    begin_function(p, "float function_value", "float s, float *slope");
    burden total = print_steps(p, (const int[]){steps->value, steps->slope}, 2, true);
    put(p, "    *slope = v%d;\n    return v%d;\n}\n", steps->slope, steps->value);
    return total;
}

/* Returns the cost of all. */
static int print_derivatives(printer *p) {
    int cost = 0;
    begin_function(p, "float term_derivative", "float s, int term");
    for (int i = 0; i < p->steps->term_count; i++) {
        put(p, "if (term == %d) {\n", i);
        cost += print_steps(p, &p->steps->terms[i].derivative, 1, true).cost;
        put(p, "    return v%d;\n}\n", p->steps->terms[i].derivative);
    }
    put(p, "    return 0;\n}\n");
    return cost;
}

static void print_elements(printer *p) {
    begin_function(p, "i64 term_element", "float s, int term");
    for (int i = 0; i < p->steps->term_count; i++) {
        const rg_node *load = &p->steps->list[p->steps->terms[i].load].node;
        put(p, "if (term == %d) {\n", i);
        print_steps(p, load->args, load->arguments, true);
        put(p, "    i64 element = 0;\n");
        for (int axis = 0; axis < load->arguments; axis++) {
            put(p, "    element = element * w[%d].integer + ", word_of_array(p, load) + 1 + 2 * axis);
            print_index(p, load, axis);
            put(p, ";\n");
        }
        put(p, "    return element;\n}\n");
    }
    put(p, "    return 0;\n}\n");
}

/* Whether each term is dS itself, and each key has an element of its own. */
static bool adds_for_keys(const rg_steps *steps) {
    bool all = steps->term_count > 0 && steps->term_count <= MOST_UNROLLED_TERMS && steps->slope == RG_ONE_NODE;
    for (const rg_term *term = steps->terms; term < steps->terms + steps->term_count; term++) {
        const rg_step *load = &steps->list[term->load];
        bool has_key = false;
        for (int i = 0; i < load->node.arguments; i++) has_key |= steps->list[load->node.args[i]].node.op == OP_KEY;
        all &= has_key && load->along == ALONG_KEYS && term->derivative == RG_ONE_NODE;
    }
    return all;
}

static void print_terms(printer *p) {
    p->printed->adds_for_keys = adds_for_keys(p->steps);
    put(p, "\nINLINE Term function_term(int term) {\n");
    for (int i = 0; i < p->steps->term_count; i++) {
        const rg_step *load = &p->steps->list[p->steps->terms[i].load];
        int word = p->printed->adds_for_keys ? add_word(p, RG_WORD_GRADIENT, load->node.array, 0) : 0;
        put(p, "    if (term == %d) return term_of(%d, %d, %d);\n", i, load->node.array, load->along, word);
    }
    put(p, "    return term_of(0, 0, 0);\n}\n");
}

static void print_tables(printer *p) {
    begin_function(p, "void tabulate", "int table, char *entry");
    for (int i = 0; i < p->printed->table_count; i++) {
        int step = p->table_steps[i];
        put(p, "if (table == %d) {\n", i);
        print_steps(p, &step, 1, false);
        put(p, "    *(%s *)entry = v%d;\n}\n", rg_c_type(p->steps->list[step].node.type), step);
    }
    put(p, "}\n\nINLINE Table function_table(int table) {\n");
    for (const Table *t = p->printed->tables; t < p->printed->tables + p->printed->table_count; t++)
        put(p, "    if (table == %d) return table_of(table, %d, %d, %d, %d);\n", t->number, t->along, t->reads,
            t->bytes, t->word);
    put(p, "    return table_of(table, 0, 0, 4, 0);\n}\n");
}

static void print_file(printer *p) {
    const rg_steps *steps = p->steps;
    put(p, "#ifndef FUNCTION_PRINTED_H\n#define FUNCTION_PRINTED_H\n\n#include \"function/vocabulary.h\"\n\n"
           "INLINE Table function_table(int table);\n");
    burden value = print_value(p);
    int value_tables = p->printed->table_count, terms_cost = print_derivatives(p);
    print_elements(p);
    print_terms(p);
    print_tables(p);
    put(p, "\nenum { TABLES = %d, VALUE_TABLES = %d, TERMS = %d, TERMS_ARE_LONG = %d };\n\n#endif\n",
        p->printed->table_count, value_tables, steps->term_count,
        terms_cost > LONG_COST || steps->term_count > MOST_UNROLLED_TERMS);

    p->printed->term_count = steps->term_count;
    p->printed->scores = SCORE_FUNCTION | (value.loads || value.cost > HEAVY_COST ? SCORE_FUNCTION_IS_HEAVY : 0) |
                         (value.cost > LONG_COST ? SCORE_FUNCTION_IS_LONG : 0) |
                         (steps->is_ramp ? SCORE_FUNCTION_RAMP : 0) |
                         (steps->slope != RG_ONE_NODE ? SCORE_FUNCTION_SLOPE : 0) |
                         (steps->list[steps->slope].is_tame ? 0 : SCORE_FUNCTION_WILD);
}

/* ---- The whole ---- */

static regard_status print_text(const rg_steps *steps, const rg_facts *facts, rg_printed *printed) {
    size_t bytes = 0;

    /* A packed or paged batch declares far more positions for each sequence than it uses. */
    printer p = {.steps = steps,
                 .printed = printed,
                 .homes = calloc((size_t)steps->count, sizeof(home)),
                 .tabulates_sequences = !(facts->features & (RG_PACKED | RG_PAGED)),
                 .out = open_memstream(&printed->text, &bytes)};
    printed->host_steps = calloc((size_t)steps->count, sizeof(rg_node));
    bool has_memory = p.homes && p.out && printed->host_steps;
    if (has_memory) {
        list_host_steps(&p);
        print_file(&p);
        has_memory = !ferror(p.out);
    }
    if (p.out) has_memory &= fclose(p.out) == 0;
    free(p.homes);
    if (!has_memory) return rg_fail(REGARD_OUT_OF_MEMORY, "no memory is left to print the score function");

    rg_sha256 hash = rg_sha256_start();
    rg_sha256_add(&hash, printed->text, bytes);
    memcpy(&printed->mark, rg_sha256_finish(&hash).bytes, sizeof printed->mark);
    return REGARD_OK;
}

regard_status rg_print_function(const rg_call *call, const rg_facts *facts, rg_printed *printed) {
    rg_steps steps;
    regard_status status = rg_make_steps(call, !facts->is_extreme, &steps);
    if (status == REGARD_OK) status = print_text(&steps, facts, printed);
    rg_free_steps(&steps);
    RG_TRY(status);
    if (printed->word_count <= RG_MOST_WORDS && printed->host_count <= RG_MOST_HOST_STEPS) return REGARD_OK;
    return rg_fail(
        REGARD_UNSUPPORTED,
        "the score function takes %d numbers and addresses from a run, made in %d steps; on a GPU it may take %d, "
        "made in %d: put its numbers into an array",
        printed->word_count, printed->host_count, RG_MOST_WORDS, RG_MOST_HOST_STEPS);
}

void rg_free_printed(rg_printed *printed) {
    free(printed->text);
    free(printed->host_steps);
}
