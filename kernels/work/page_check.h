/* Checks the page ids of the sequences that a prefill kernel will take, so that its loads need not. */
#ifndef WORK_PAGE_CHECK_H
#define WORK_PAGE_CHECK_H

#include "ptx/ptx.h"
#include "work/page_faults.h"
#include "work/schedule.h"

typedef struct {
    u32 count, has_bad_page;
    struct {
        int sequence;
        Range slots;
    } tables[SCHEDULE_THREADS];
} PageCheck;

STATIC_ASSERT(SCHEDULE_SHARED + sizeof(PageCheck) <= SCHEDULE_PAGED_SHARED, "the check has its room");

/* The keys that the prefill kernel reads of a sequence: none of one that it does not take. */
INLINE Range prefilled_keys(const ScheduleParams *p, int sequence) {
    int rows = sequence_span(&p->queries, sequence).length;
    Range keys = band_keys(band_make(p->paged.window, rows, sequence_span(&p->keys, sequence).length), 0, rows);
    if (rows < p->paged.least_queries) keys.end = keys.begin;
    return keys;
}

/* Of every step-th of the slots. Many loads are on their way at once. */
INLINE u32 largest_page(const int *table, Range slots, int step) {
    enum { AT_ONCE = 8 };
    u32 largest = 0;
    NO_UNROLL for (int slot = slots.begin; slot < slots.end; slot += AT_ONCE * step) {
        u32 pages[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++) pages[i] = (u32)table[min_int(slot + i * step, slots.end - 1)];
        UNROLL for (int i = 0; i < AT_ONCE; i++) largest = pages[i] > largest ? pages[i] : largest;
    }
    return largest;
}

/* For a whole CTA. Each thread looks at a sequence, and then all share out the tables of those that are prefilled. */
INLINE int prefills_a_bad_page(const ScheduleParams *p) {
    PageCheck *check = (PageCheck *)((char *)shared_memory() + SCHEDULE_SHARED);
    const Pages *pages = &p->paged.pages;
    int thread = (int)thread_index();
    if (thread == 0) check->has_bad_page = 0;
    NO_UNROLL for (int first = 0; first < max_int(p->batch, 1); first += p->threads) {
        if (thread == 0) check->count = 0;
        Range keys = {0, 0};
        if (first + thread < p->batch) keys = prefilled_keys(p, first + thread);
        sync_cta();
        if (keys.begin < keys.end) {
            u32 at = atomic_add(&check->count, 1);
            check->tables[at].sequence = first + thread;
            check->tables[at].slots.begin = quotient(keys.begin, pages->size);
            check->tables[at].slots.end = quotient(keys.end - 1, pages->size) + 1;
        }
        sync_cta();
        int count = (int)check->count, team = p->threads / max_int(count, 1), own = thread / team;
        if (own < count) {
            Range slots = {check->tables[own].slots.begin + thread % team, check->tables[own].slots.end};
            const int *table = pages->table + check->tables[own].sequence * pages->table_stride;
            if (largest_page(table, slots, team) >= (u32)pages->count) check->has_bad_page = 1;
        }
        sync_cta();
    }
    return (int)check->has_bad_page;
}

#endif
