/* The command line. */
#ifndef CLI_OPTIONS_H
#define CLI_OPTIONS_H

#include <stdbool.h>
#include <stdint.h>

typedef enum { INFO = 1 << 0, VARIANTS = 1 << 1, EXPLAIN = 1 << 2, COMPILE = 1 << 3, BENCH = 1 << 4 } command_bit;

typedef struct {
    bool given;
    int64_t integer; /* also a dtype, or the index of a choice */
    double real;
    const char *text;
} option_value;

typedef struct {
    const char *filter;
    bool has_problem; /* one of the problem's options was given */
    option_value batch, seq, seq_q, seq_kv, heads, heads_kv, dim, dim_v, dtype, kv_dtype, out_dtype, head_major;
    option_value causal, window_left, window_right, top_left, scale, softcap, bias, alibi, sinks, dropout;
    option_value packed, padded, page_size, deterministic, batch_invariant, d_lse, d_bias, d_sinks;
    option_value sm_margin, engine, forward, backward, device, target, threads, jobs, verbose;
} options;

typedef struct {
    const char *name;
    command_bit bit;
    int (*run)(const options *given);
    const char *usage, *summary, *details;
} command;

/* Ends the process after --help or a mistake. `words` ends with NULL. */
options parse_options(const command *chosen, char **words);

static inline int64_t integer_or(option_value value, int64_t fallback) {
    return value.given ? value.integer : fallback;
}

#endif
