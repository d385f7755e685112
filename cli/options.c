#include "options.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "problem/dtype.h"
#include "support.h"

typedef enum { SWITCH, SIZE, INTEGER, REAL, DTYPE, TARGET, TEXT } option_kind;

typedef struct {
    const char *name, *placeholder;
    option_kind kind;
    size_t offset;
    unsigned commands;
    const char *help;
} option_rule;

enum { PROBLEM = EXPLAIN | COMPILE | BENCH };

#define AT(field) offsetof(options, field)

static const option_rule rules[] = {
    {"--device", "DEVICE", TEXT, AT(device), EXPLAIN | BENCH, "cpu, cuda or cuda:N (the first GPU, else the CPU)"},
    {"--target", "N", TARGET, AT(target), VARIANTS | EXPLAIN | COMPILE,
     "a compute capability, such as 90; needs no GPU"},
    {"--threads", "N", SIZE, AT(threads), BENCH, "CPU threads (one for each core)"},
    {"--jobs", "N", SIZE, AT(jobs), COMPILE, "compilations at once (one for each core)"},
    {"--verbose", "", SWITCH, AT(verbose), COMPILE, "print each cache entry's path and the compiler's log"},

    {"--forward", "", SWITCH, AT(forward), PROBLEM, "the forward pass"},
    {"--backward", "", SWITCH, AT(backward), PROBLEM, "the backward pass"},
    {"--engine", "NAME", TEXT, AT(engine), PROBLEM, "pin an engine"},
    {"--batch", "N", SIZE, AT(batch), PROBLEM, "sequences (GPU 2, CPU 1)"},
    {"--seq", "N", SIZE, AT(seq), PROBLEM, "tokens in a sequence (GPU 8192, CPU 1024)"},
    {"--seq-q", "N", SIZE, AT(seq_q), PROBLEM, "queries in a sequence (--seq)"},
    {"--seq-kv", "N", SIZE, AT(seq_kv), PROBLEM, "keys in a sequence (--seq)"},
    {"--heads", "N", SIZE, AT(heads), PROBLEM, "query heads (GPU 16, CPU 8)"},
    {"--heads-kv", "N", SIZE, AT(heads_kv), PROBLEM, "key and value heads (--heads)"},
    {"--dim", "N", SIZE, AT(dim), PROBLEM, "head dim of q and k (GPU 128, CPU 64)"},
    {"--dim-v", "N", SIZE, AT(dim_v), PROBLEM, "head dim of v (--dim)"},
    {"--dtype", "DTYPE", DTYPE, AT(dtype), PROBLEM, "of q: f32, f16, bf16, e4m3, e5m2 or f64 (GPU bf16, CPU f32)"},
    {"--kv-dtype", "DTYPE", DTYPE, AT(kv_dtype), PROBLEM, "of k and v (--dtype)"},
    {"--out-dtype", "DTYPE", DTYPE, AT(out_dtype), PROBLEM, "of o, for an FP8 q (bf16)"},
    {"--bhsd", "", SWITCH, AT(head_major), PROBLEM, "store heads outside tokens, in place of BSHD"},
    {"--causal", "", SWITCH, AT(causal), PROBLEM, "see no key right of the diagonal"},
    {"--window-left", "N", INTEGER, AT(window_left), PROBLEM, "see N keys left of the diagonal (all)"},
    {"--window-right", "N", INTEGER, AT(window_right), PROBLEM, "see N keys right of the diagonal (all)"},
    {"--top-left", "", SWITCH, AT(top_left), PROBLEM, "start the diagonal at the first key; else it ends at the last"},
    {"--scale", "X", REAL, AT(scale), PROBLEM, "of the scores (1 / sqrt(dim))"},
    {"--softcap", "X", REAL, AT(softcap), PROBLEM, "cap the scores at X with tanh"},
    {"--bias", "DTYPE", DTYPE, AT(bias), PROBLEM, "add a [queries, keys] bias: f32, q's dtype or bool"},
    {"--alibi", "", SWITCH, AT(alibi), PROBLEM, "subtract ALiBi slopes"},
    {"--sinks", "", SWITCH, AT(sinks), PROBLEM, "give each head a sink logit"},
    {"--dropout", "P", REAL, AT(dropout), PROBLEM, "drop probabilities at this rate"},
    {"--packed", "", SWITCH, AT(packed), PROBLEM, "pack the sequences, with cu_seqlens"},
    {"--padded", "", SWITCH, AT(padded), PROBLEM, "pass the lengths as seqlens"},
    {"--page-size", "N", SIZE, AT(page_size), PROBLEM, "keep k and v in pages of N tokens"},
    {"--deterministic", "", SWITCH, AT(deterministic), PROBLEM, "a backward with the same bits on every run"},
    {"--batch-invariant", "", SWITCH, AT(batch_invariant), PROBLEM, "a forward whose bits do not depend on the batch"},
    {"--sm-margin", "N", INTEGER, AT(sm_margin), PROBLEM, "leave N SMs of a GPU free (0)"},
    {"--d-lse", "", SWITCH, AT(d_lse), PROBLEM, "give the backward a gradient of lse"},
    {"--d-bias", "", SWITCH, AT(d_bias), PROBLEM, "ask the backward for the gradient of the bias"},
    {"--d-sinks", "", SWITCH, AT(d_sinks), PROBLEM, "ask the backward for the gradient of the sinks"},
    {0}};

static void print_help(const command *chosen) {
    printf("usage: regard %s%s\n\n%s.\n%s", chosen->name, chosen->usage, chosen->summary, chosen->details);
    unsigned section = 0;
    for (const option_rule *rule = rules; rule->name; rule++) {
        if (!(rule->commands & chosen->bit)) continue;
        if (!section) puts("\nOptions:");
        if (rule->commands == PROBLEM && section != PROBLEM) puts("\nThe problem (defaults in brackets):");
        section = rule->commands;
        printf("  %s %-*s %s\n", rule->name, 19 - (int)strlen(rule->name), rule->placeholder, rule->help);
    }
}

static int64_t parse_integer(const char *name, const char *text) {
    char *end = NULL;
    errno = 0;
    int64_t value = strtoll(text, &end, 10);
    if (end == text || *end || errno) quit(BAD_USAGE, "%s is '%s', but must be a 64-bit integer", name, text);
    return value;
}

static int64_t parse_size(const char *name, const char *text) {
    int64_t value = parse_integer(name, text);
    if (value < 1 || value > REGARD_MAX_SIZE)
        quit(BAD_USAGE, "%s is %s, but must be from 1 to %" PRId64, name, text, REGARD_MAX_SIZE);
    return value;
}

static double parse_real(const char *name, const char *text) {
    char *end = NULL;
    double value = strtod(text, &end);
    if (end == text || *end) quit(BAD_USAGE, "%s is '%s', but must be a number", name, text);
    return value;
}

static int parse_dtype(const char *name, const char *text) {
    for (int dtype = REGARD_F32; dtype < RG_DTYPE_COUNT; dtype++)
        if (strcmp(text, rg_dtype_name(dtype)) == 0) return dtype;
    quit(BAD_USAGE, "%s is '%s', but must be f32, f16, bf16, e4m3, e5m2, f64 or, for a bias, bool", name, text);
}

static option_value parse_value(const option_rule *rule, const char *text) {
    option_value value = {.given = true, .text = text};
    switch (rule->kind) {
    case SIZE: value.integer = parse_size(rule->name, text); break;
    case INTEGER: value.integer = parse_integer(rule->name, text); break;
    case REAL: value.real = parse_real(rule->name, text); break;
    case DTYPE: value.integer = parse_dtype(rule->name, text); break;
    case TARGET: value.integer = parse_size(rule->name, strncmp(text, "sm_", 3) == 0 ? text + 3 : text); break;
    default: break;
    }
    return value;
}

static const option_rule *find_rule(const command *chosen, const char *word) {
    size_t length = strcspn(word, "=");
    for (const option_rule *rule = rules; rule->name; rule++)
        if ((rule->commands & chosen->bit) && strlen(rule->name) == length && strncmp(rule->name, word, length) == 0)
            return rule;
    quit(BAD_USAGE, "%s has no option %.*s; see regard %s --help", chosen->name, (int)length, word, chosen->name);
}

/* Returns the option's last word. */
static char **parse_option(const command *chosen, char **word, options *parsed) {
    const option_rule *rule = find_rule(chosen, *word);
    const char *equals = strchr(*word, '=');
    const char *text = "";
    if (rule->kind != SWITCH)
        text = equals ? equals + 1 : *++word;
    else if (equals)
        quit(BAD_USAGE, "%s takes no value", rule->name);
    if (!text) quit(BAD_USAGE, "%s needs a value: %s %s", rule->name, rule->name, rule->placeholder);
    *(option_value *)((char *)parsed + rule->offset) = parse_value(rule, text);
    if (rule->commands == PROBLEM) parsed->has_problem = true;
    return word;
}

options parse_options(const command *chosen, char **words) {
    options parsed = {0};
    for (char **word = words; *word; word++) {
        if (strcmp(*word, "--help") == 0 || strcmp(*word, "-h") == 0) {
            print_help(chosen);
            exit(0);
        }
        if (**word == '-')
            word = parse_option(chosen, word, &parsed);
        else if ((chosen->bit & (VARIANTS | COMPILE)) && !parsed.filter)
            parsed.filter = *word;
        else
            quit(BAD_USAGE, "unexpected argument '%s'; see regard %s --help", *word, chosen->name);
    }
    return parsed;
}
