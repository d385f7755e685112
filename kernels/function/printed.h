/* The score function of a call that has none. For any other call, src/gpu/function/print.c prints a file of this form,
 * and the compiler is given that one in this one's place. */
#ifndef FUNCTION_PRINTED_H
#define FUNCTION_PRINTED_H

#include "function/vocabulary.h"

/* The value and the slope read only the first VALUE_TABLES. Long terms are evaluated in loops that stay rolled. */
enum { TABLES = 0, VALUE_TABLES = 0, TERMS = 0, TERMS_ARE_LONG = 0 };

INLINE Table function_table(int table) { return table_of(table, ALONG_NOTHING, 0, 4, 0); }
INLINE Term function_term(int term) { return term_of(term, ALONG_PAIRS, 0); }

/* Stores the table's entry for this pair. */
PRINTED void tabulate(const Call *call, Pair at, int table, char *entry) {
    (void)call, (void)at, (void)table, (void)entry;
}

/* `s` is the score before its scale or, with a softcap, before the cap's. The slope is the derivative by the score. */
PRINTED float function_value(const Call *call, Pair at, float s, float *slope) {
    (void)at;
    *slope = 1;
    return multiply_rounded(s, call->scores & SCORE_SOFTCAP ? call->softcap : call->scale);
}

/* The derivative by a term's load, and the element of the gradient that it belongs to. */
PRINTED float term_derivative(const Call *call, Pair at, float s, int term) {
    return (void)call, (void)at, (void)s, (void)term, 0;
}
PRINTED i64 term_element(const Call *call, Pair at, float s, int term) {
    return (void)call, (void)at, (void)s, (void)term, 0;
}

#endif
