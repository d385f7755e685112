/* Constants and parameters of the kernel that checks the lengths, lists the tiles, and fills the rows of the outputs
 * that no tile has. The host includes this too. */
#ifndef WORK_SCHEDULE_H
#define WORK_SCHEDULE_H

#include "decode/spec.h"
#include "math/fault.h"
#include "work/tickets.h"

#define SCHEDULE_THREADS 1024 /* at most */
#define SCHEDULE_BUCKETS 128  /* of length: four for each power of two */
#define SCHEDULE_SHARED ((2 * SCHEDULE_BUCKETS + SCHEDULE_THREADS / 32) * 4)
#define SCHEDULE_CHUNK 8 /* tokens that a warp fills at a time */

/* An output whose rows outside every sequence get one value, and whose spoilt rows get NaN. */
typedef struct {
    View view;
    int on_keys; /* its tokens are the keys, not the queries */
    int heads;
    int pieces, piece_bytes; /* of one head's row, view.dim bytes apart; a piece has 1, 2, 4 or 16 bytes */
    u32 value;
} Padding;

/* With PAGED, CTA 0 then has three words for each thread's sequence, and two more. */
#define SCHEDULE_PAGED_SHARED (SCHEDULE_SHARED + (3 * SCHEDULE_THREADS + 2) * 4)

/* A call over a paged cache. The decode kernels take the sequences with few queries, and check their pages. */
typedef struct {
    Pages pages;
    Window window;
    int least_queries; /* of a listed sequence */
    RowPartials *rows; /* each is marked as written, so that the combine passes those that no decode kernel has */
    u32 row_count;
} PagedBatch;

/* CTA 0 lists, and the others fill. The lists hold no spoilt sequence, so their spans are valid, and those of a
 * packed side are disjoint and ascend with the sequence. */
typedef struct {
    int batch;
    int threads; /* of a CTA; at least 2 * SCHEDULE_BUCKETS */
    Lengths queries, keys;
    WorkList query_list, key_list; /* key_list.entries is NULL in a forward */
    u32 *first_query_tiles;        /* [batch]; SPOILT_BITS for a spoilt sequence */
    u32 *ticket;                   /* set to 0 */
    u32 *out_amax;                 /* the same, or to NaN if anything is spoilt; either may be NULL */
    const u32 *condition;          /* optional: if it holds 0, the lists stay empty */
    Mailbox *mailbox;
    u32 query_chunks, key_chunks; /* of all sequences; 0 for a side without outputs */
    int paddings;
    Padding padding[3];
    WITH_PAGES(PagedBatch paged;)
} ScheduleParams;

#endif
