/* How a kernel over a cache begins. The whole CTA calls these, in this order, around find_share. */
#ifndef DECODE_START_H
#define DECODE_START_H

#include "decode/faults.h"

INLINE u32 own_sector(void) { return cta_index() + thread_index() * cta_count(); }

INLINE void ask_for_inputs(const DecodeParams *p, u32 sector) {
    if (sector < p->table_sectors) prefetch_sector(p->pages.table + 8 * (u64)sector);
    if (sector < p->q_sectors) prefetch_sector(p->call.q.data + 32 * (u64)sector);
}

/* Returns what they spoil. */
INLINE int judge_lengths(const DecodeParams *p, u32 sector) {
    int spoils = spoils_of_call();
    global_store_word_if(p->partials.spoils && sector == 0, p->partials.spoils, (u32)spoils);
    return spoils;
}

/* So many of a worker's first blocks stay in L2 as usual: see Division. */
INLINE int kept_blocks_of(const Division *d, const Share *share) {
    return share->size < d->long_share ? 0 : d->kept_blocks;
}

#endif
