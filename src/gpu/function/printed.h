/* A score function as a plan keeps it: its text, and what a run must give that text. */
#ifndef RG_GPU_FUNCTION_PRINTED_H
#define RG_GPU_FUNCTION_PRINTED_H

#include "gpu/function/steps.h"
#include "problem/facts.h"

/* A kernel's parameters may have 4 KiB, and these take half. */
enum { RG_MOST_WORDS = 256, RG_WORD_MULTIPLE = 8, RG_MOST_TABLES = 32, RG_MOST_HOST_STEPS = 2048 };

typedef enum { RG_WORD_STEP, RG_WORD_TABLE, RG_WORD_DATA, RG_WORD_SIZE, RG_WORD_STRIDE, RG_WORD_GRADIENT } rg_word_kind;

typedef struct {
    rg_word_kind kind;
    int number; /* of the host step, the table or the array */
    int axis;
} rg_word_source;

typedef struct {
    char *text;    /* takes the place of kernels/function/printed.h */
    uint32_t mark; /* of the text, for the names of variants */
    int scores;    /* SCORE_FUNCTION, and the bits that describe it */
    int term_count;
    bool adds_for_keys; /* an engine may add SCORE_FUNCTION_KEY_SUMS to `scores` */

    int word_count, table_count, host_count;
    rg_word_source words[RG_MOST_WORDS];
    Table tables[RG_MOST_TABLES];
    rg_node *host_steps; /* their arguments count among themselves */
} rg_printed;

/* Whether it succeeds or not, the result needs rg_free_printed. */
regard_status rg_print_function(const rg_call *call, const rg_facts *facts, rg_printed *printed);
void rg_free_printed(rg_printed *printed);

/* A multiple that keeps the alignment of the parameters after them. */
static inline int rg_padded_words(const rg_printed *printed) {
    return divide_up(max_int(printed->word_count, 1), RG_WORD_MULTIPLE) * RG_WORD_MULTIPLE;
}

#endif
