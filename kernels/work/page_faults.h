/* Finds a page id outside the cache. Only a call that has one runs these loops.
 *
 * Of a call's kernels, the one that has the sequence with the first bad page reports it. */
#ifndef WORK_PAGE_FAULTS_H
#define WORK_PAGE_FAULTS_H

#include "io/pages.h"
#include "math/band.h"
#include "math/fault.h"

/* The first bad page among some keys of a sequence. */
INLINE Fault first_page_fault(const Pages *pages, int sequence, Range keys) {
    const int *table = pages->table + sequence * pages->table_stride;
    Fault fault = {FAULT_NONE, 0, {sequence, 0, 0, pages->count - 1}};
    if (keys.end <= keys.begin) return fault;
    NO_UNROLL for (int slot = quotient(keys.begin, pages->size); slot <= quotient(keys.end - 1, pages->size); slot++) {
        if ((u32)table[slot] < (u32)pages->count) continue;
        fault.argument = FAULT_PAGE_TABLE;
        fault.value = table[slot];
        fault.place.slot = slot;
        break;
    }
    return fault;
}

/* Whether a key that some query sees is on a bad page: one before `key` in the sequence, or any of an earlier one. It
 * looks backwards, so that the searches of many bad sequences do not overlap. */
INLINE int has_earlier_page_fault(const Pages *pages, const Lengths *queries, const Lengths *keys, const Window *window,
                                  int sequence, int key) {
    NO_UNROLL for (int b = sequence; b >= 0; b--) {
        int rows = sequence_span(queries, b).length;
        Range seen = band_keys(band_make(*window, rows, sequence_span(keys, b).length), 0, rows);
        if (b == sequence) seen.end = key;
        if (rows > 0 && first_page_fault(pages, b, seen).argument) return 1;
    }
    return 0;
}

#endif
