/* How a call is cut into work items, and in which order they are taken. The host includes this too.
 *
 * An item is one tile of one head of one sequence, and a ticket is its place in the order. Without lengths, a ticket
 * is decoded by arithmetic. With them, the `schedule` kernel first lists the tiles, longest sequence first. */
#ifndef TILE_WORK_H
#define TILE_WORK_H

#include "tile/call.h"

/* One for each tile of a sequence. Those of one sequence are adjacent and equal. */
typedef struct ALIGNED(16) {
    int sequence;
    u32 first;            /* index of the sequence's first entry */
    u32 first_query_tile; /* the same in the list of query tiles */
    int tiles;
    Span q, kv;
} WorkEntry;

typedef struct {
    WorkEntry *entries; /* NULL for a call without lengths */
    u32 *count;         /* of entries */
    u32 capacity;       /* the most tiles that valid lengths can give; without lengths, the exact number */
    u32 tiles;          /* of a sequence that fills the token axis */
    u32 query_tiles;    /* the same in the list of query tiles */
    int tile_size;
    u32 heads;

    /* Heads are taken a section at a time, and a section's tiles in turn, each for all of its heads. A section has
     * section_heads * max(section_keys / keys, 1) heads. Without lengths it runs on across sequences. The last
     * one takes the remainder too: a small one would start its longest tiles when the chip is running dry. */
    u32 section_heads, section_keys;
} WorkList;

typedef struct {
    int sequence, head;
    int rank, tiles;      /* the item is its head's rank-th to be taken, of `tiles` */
    u32 first_query_tile; /* numbers the query tiles of all sequences without gaps */
    Span q, kv;
} Work;

/* Fixed turns go back and forth over the takers, which evens out tiles that come longest first. */
INLINE u32 fixed_turn_after(u32 ticket, u32 takers) { return ticket + 2 * (takers - ticket % takers) - 1; }

INLINE u32 work_tickets(const WorkList *list) { return (list->entries ? *list->count : list->capacity) * list->heads; }

INLINE Work work_of_ticket(const Call *call, const WorkList *list, u32 ticket) {
    Work work = {0, 0, 0, (int)list->tiles, 0, {0, call->queries.tokens}, {0, call->keys.tokens}};
    u32 heads = list->heads * (u32)call->batch;
    if (list->entries) {
        WorkEntry entry = list->entries[ticket / list->heads];
        work.sequence = entry.sequence;
        work.tiles = entry.tiles;
        work.first_query_tile = entry.first_query_tile;
        work.q = entry.q;
        work.kv = entry.kv;
        ticket -= entry.first * list->heads;
        heads = list->heads;
    }

    u64 wanted = list->section_heads;
    if (list->section_keys > (u32)work.kv.length) wanted *= list->section_keys / (u32)max_int(work.kv.length, 1);
    u32 section = wanted < heads ? (u32)wanted : heads;
    u32 first_head = ticket / (section * (u32)work.tiles) * section;
    if (heads - first_head < section) first_head -= section;
    if (heads - first_head < 2 * section) section = heads - first_head;
    u32 index = ticket - first_head * (u32)work.tiles;
    work.rank = (int)(index / section);
    work.head = (int)(first_head + index % section);
    if (!list->entries) {
        work.sequence = (int)((u32)work.head / list->heads);
        work.head = (int)((u32)work.head % list->heads);
        work.first_query_tile = (u32)work.sequence * list->query_tiles;
    }
    return work;
}

#endif
