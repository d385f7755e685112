/* What a run gives a printed score function: words among the kernel's parameters, and tables in the workspace. The host
 * includes this too.
 *
 * A table holds a costly part of the function that depends on at most the sequence, the head and one position. */
#ifndef FUNCTION_TABLES_H
#define FUNCTION_TABLES_H

#include "function/operations.h"
#include "io/call.h"

/* Which position a value depends on. A diagonal is the key less the query. */
enum { ALONG_NOTHING, ALONG_QUERIES, ALONG_KEYS, ALONG_DIAGONALS, ALONG_PAIRS };

typedef struct {
    int number, along;
    int reads; /* READS_BATCH and READS_HEAD */
    int bytes; /* of an entry */
    int word;  /* that has its address */
} Table;

/* One of a thread's scores. Its distance from the first is usually a constant, and so becomes part of an address. */
typedef struct {
    int sequence, head;
    int query, key; /* of the thread's first score */
    int down, across;
    int has_key_pairs; /* a constant: `key` is even, and the thread has both keys of each pair */
    u32 known;         /* a constant: a bit for each of the first tables whose entry is loaded already */
    u32 entries[ASKED_TABLES];
} Pair;

#define TABULATE_THREADS 256

typedef struct {
    Call call;
} TabulateParams;

/* More than any `down` or `across`. Kernels evaluate pairs beyond the ends too, and then need no test for each. */
#define TABLE_MARGIN 128

INLINE int even_keys(const Call *call) { return (call->keys.tokens + 1) & -2; }

/* The entries for one sequence and head. */
INLINE int table_length(const Call *call, Table table) {
    if (table.along == ALONG_NOTHING) return 1;
    if (table.along == ALONG_DIAGONALS) return call->queries.tokens + call->keys.tokens + 4 * TABLE_MARGIN;
    return (table.along == ALONG_KEYS ? even_keys(call) : call->queries.tokens) + TABLE_MARGIN;
}

INLINE int table_heads(const Call *call, Table table) { return table.reads & READS_HEAD ? call->heads_q : 1; }

INLINE i64 table_rows(const Call *call, Table table) {
    return (i64)(table.reads & READS_BATCH ? call->batch : 1) * table_heads(call, table);
}

/* The entry of the thread's first score. If that lies too far outside, so do all its scores, and any entry will do. */
INLINE i64 first_entry(const Call *call, Table table, Pair at) {
    int queries = call->queries.tokens, position = 0;
    if (table.along == ALONG_QUERIES) position = clamp_int(at.query, 0, queries);
    if (table.along == ALONG_KEYS) position = min_int(at.key, even_keys(call));
    if (table.along == ALONG_DIAGONALS)
        position =
            clamp_int(at.key - at.query + queries + TABLE_MARGIN, 0, queries + call->keys.tokens + 2 * TABLE_MARGIN) +
            TABLE_MARGIN;
    i64 row = (table.reads & READS_BATCH ? (i64)at.sequence * table_heads(call, table) : 0) +
              (table.reads & READS_HEAD ? at.head : 0);
    return row * table_length(call, table) + position;
}

INLINE int entries_after_first(Table table, Pair at) {
    if (table.along == ALONG_DIAGONALS) return at.across - at.down;
    return table.along == ALONG_KEYS ? at.across : table.along == ALONG_QUERIES ? at.down : 0;
}

/* A pair that has this entry. */
INLINE Pair pair_of_entry(const Call *call, Table table, i64 entry) {
    i64 row = floor_divide(entry, table_length(call, table)), sequence = floor_divide(row, table_heads(call, table));
    int position = (int)(entry - row * table_length(call, table));
    Pair at = {(int)sequence, (int)(row - sequence * table_heads(call, table)), position, position, 0, 0, 0, 0, {0}};
    if (table.along != ALONG_DIAGONALS) return at;
    int diagonal = position - call->queries.tokens - 2 * TABLE_MARGIN;
    at.query = max_int(-diagonal, 0);
    at.key = max_int(diagonal, 0);
    return at;
}

#endif
