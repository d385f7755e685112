/* How a call is cut into work items, and in which order they are taken. The host includes this too.
 *
 * An item is one tile of one head of one sequence, and a ticket is its place in the order. Without lengths, a ticket
 * is decoded by arithmetic. With them, the `schedule` kernel first lists the tiles, longest sequence first. */
#ifndef WORK_TICKETS_H
#define WORK_TICKETS_H

#include "io/call.h"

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

/* See counter.h. */
typedef struct {
    u32 mark[2], draws;
} TicketCounter;

INLINE Band band_of_work(const Call *call, const Work *work) {
    return band_make(call->window, work->q.length, work->kv.length);
}

/* The number of the item's tile within its sequence. */
INLINE int tile_of_work(const Work *work, int ascends) { return ascends ? work->rank : work->tiles - 1 - work->rank; }

/* A static schedule goes back and forth over the takers, which evens out tiles that come longest first. */
INLINE u32 static_ticket_after(u32 ticket, u32 takers) { return ticket + 2 * (takers - ticket % takers) - 1; }

INLINE u32 work_tickets(const WorkList *list) { return (list->entries ? *list->count : list->capacity) * list->heads; }

/* The tickets that are ordered together: with lengths those of one sequence, and otherwise all. */
typedef struct {
    Work work; /* all but its head and rank; without lengths, also its sequence */
    u32 heads, place;
} Queue;

INLINE Queue queue_of_ticket(const Call *call, const WorkList *list, u32 ticket) {
    Work dense = {0, 0, 0, (int)list->tiles, 0, {0, call->queries.tokens}, {0, call->keys.tokens}};
    Queue queue = {dense, list->heads * (u32)call->batch, ticket};
    if (!list->entries) return queue;
    WorkEntry entry = list->entries[ticket / list->heads];
    queue.work.sequence = entry.sequence;
    queue.work.tiles = entry.tiles;
    queue.work.first_query_tile = entry.first_query_tile;
    queue.work.q = entry.q;
    queue.work.kv = entry.kv;
    queue.heads = list->heads;
    queue.place -= entry.first * list->heads;
    return queue;
}

/* The heads of a section, if each has so many keys. */
INLINE u64 section_of(const WorkList *list, int keys) {
    u64 heads = list->section_heads;
    return list->section_keys > (u32)keys ? heads * (list->section_keys / (u32)max_int(keys, 1)) : heads;
}

/* The item at the queue's place, if each head has `tiles` of them and a section should have `wanted` heads. */
INLINE Work work_in_queue(const WorkList *list, Queue queue, u32 tiles, u64 wanted) {
    Work work = queue.work;
    u32 section = wanted < queue.heads ? (u32)wanted : queue.heads;
    u32 first_head = queue.place / (section * tiles) * section;
    if (queue.heads - first_head < section) first_head -= section;
    if (queue.heads - first_head < 2 * section) section = queue.heads - first_head;
    u32 index = queue.place - first_head * tiles;
    work.rank = (int)(index / section);
    work.head = (int)(first_head + index % section);
    if (!list->entries) {
        work.sequence = (int)((u32)work.head / list->heads);
        work.head = (int)((u32)work.head % list->heads);
        work.first_query_tile = (u32)work.sequence * list->query_tiles;
    }
    return work;
}

INLINE Work work_of_ticket(const Call *call, const WorkList *list, u32 ticket) {
    Queue queue = queue_of_ticket(call, list, ticket);
    return work_in_queue(list, queue, (u32)queue.work.tiles, section_of(list, queue.work.kv.length));
}

#endif
