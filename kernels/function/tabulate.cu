/* Fills a score function's tables, before any kernel that reads them. */
#include "function/printed.h"

KERNEL(regard_tabulate, TABULATE_THREADS, 1, TabulateParams) {
    const Call *call = &params.call;
    let_next_kernel_start();
    UNROLL for (int number = 0; number < TABLES; number++) {
        Table table = function_table(number);
        i64 entries = table_rows(call, table) * table_length(call, table);
        NO_UNROLL for (i64 entry = cta_index() * TABULATE_THREADS + thread_index(); entry < entries;
                       entry += (i64)cta_count() * TABULATE_THREADS) {
            tabulate(call, pair_of_entry(call, table, entry), number, table_entry(call, table, entry));
        }
    }
}
