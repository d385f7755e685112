/* What a printed score function is written in, beside operations.h. */
#ifndef FUNCTION_VOCABULARY_H
#define FUNCTION_VOCABULARY_H

#include "function/tables.h"
#include "math/variant.h"
#include "ptx/ptx.h"

#ifdef __CUDACC_RTC__
#define PRECISE(name) name##f
#define PRINTED INLINE
#else
#define PRINTED static __attribute__((noinline, unused)) /* copies of a long one would fill a small stack */
#define PRECISE(name) __builtin_##name##f
#endif

/* A load that gets a gradient. `along` is what its indices depend on. */
typedef struct {
    int array, along;
    int word; /* with SCORE_FUNCTION_KEY_SUMS, the one that has the gradient's address */
} Term;

INLINE Term term_of(int array, int along, int word) {
    Term term = {array, along, word};
    return term;
}

INLINE Table table_of(int number, int along, int reads, int bytes, int word) {
    Table table = {number, along, reads, bytes, word};
    return table;
}

INLINE const FunctionWord *words_of_call(const Call *call) {
#ifdef FUNCTION_WORDS
    return call->function;
#else
    return (const FunctionWord *)(call + 1); /* there are none */
#endif
}

/* ---- Arithmetic ---- */

INLINE float quick_exp(float x) { return fast_exp2(multiply_rounded(x, LOG2_E)); }
INLINE float quick_tanh(float x) { return IN_IS_F32 ? PRECISE(tanh)(x) : fast_tanh(x); }
INLINE float quick_divide(float a, float b) { return multiply_rounded(a, fast_reciprocal(b)); }

/* The GPU's own may be off in the last bit, and functions test whether a number is a power of 2 or 10. */
INLINE float power(float base, float exponent) {
    float rough = PRECISE(pow)(base, exponent);
    if (exponent != real_floor(exponent) || !(abs_float(exponent) < 256)) return rough;
    double result = 1, square = base;
    NO_UNROLL for (int bits = (int)abs_float(exponent); bits; bits >>= 1, square *= square) result *=
        bits & 1 ? square : 1;
    return (float)(exponent < 0 ? 1 / result : result);
}

/* As rg_chain. */
INLINE float chain(float a, float b) { return a == 0 || b == 0 ? 0 : multiply_rounded(a, b); }

/* The key less the query. Scores on one diagonal share the result. */
INLINE int diagonal_of(Pair at) { return (at.key - at.query) + (at.across - at.down); }
INLINE float real_diagonal_of(Pair at) { return (float)(at.key - at.query) + (float)(at.across - at.down); }

/* ---- Arrays ---- */

/* array_index, in 32 bits. */
INLINE int narrow_index(int index, int size) { return clamp_int(index < 0 ? index + size : index, 0, size - 1); }

INLINE int byte_in_array(const char *data, i64 element) { return data[element] != 0; }
INLINE u32 word_in_array(const char *data, i64 element) { return global_load_constant(data + 4 * element); }
INLINE i64 wide_in_array(const char *data, i64 element) { return (i64)global_load_constant_pair(data + 8 * element); }

/* ---- Tables ---- */

INLINE char *table_entry(const Call *call, Table table, i64 entry) {
    return words_of_call(call)[table.word].address + entry * table.bytes;
}

INLINE const char *own_entry(const Call *call, Table table, Pair at) {
    return table_entry(call, table, first_entry(call, table, at)) + (i64)entries_after_first(table, at) * table.bytes;
}

INLINE u32 word_in_table(const Call *call, Table table, Pair at) {
    if (table.number < ASKED_TABLES && at.known >> table.number & 1) return at.entries[table.number];
    if (table.along != ALONG_KEYS || !at.has_key_pairs) return global_load_constant(own_entry(call, table, at));
    int is_odd = at.across & 1;
    at.across -= is_odd;
    return (u32)(global_load_constant_pair(own_entry(call, table, at)) >> 32 * is_odd);
}

INLINE i64 wide_in_table(const Call *call, Table table, Pair at) {
    return (i64)global_load_constant_pair(own_entry(call, table, at));
}

#endif
