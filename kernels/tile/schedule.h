/* Constants and parameters of the kernel that lists the tiles, and fills the outputs' padding. The host includes this
 * too. */
#ifndef TILE_SCHEDULE_H
#define TILE_SCHEDULE_H

#include "tile/work.h"

#define SCHEDULE_THREADS 256
#define SCHEDULE_BUCKETS 128 /* of length: four for each power of two */
#define SCHEDULE_SHARED ((2 * SCHEDULE_BUCKETS + 3) * 4)
#define SCHEDULE_TOKENS 64 /* whose padding one block fills */

/* An output whose rows outside every sequence get one value. */
typedef struct {
    View view;
    int on_keys; /* its tokens are the keys, not the queries */
    int heads;
    int pieces, piece_bytes; /* of one head's row, view.dim bytes apart; a piece has 1, 2, 4 or 16 bytes */
    u32 value;
} Padding;

/* Block 0 lists. The others fill: first `query_blocks` for the queries, then those for the keys. */
typedef struct {
    int batch;
    Lengths queries, keys;
    WorkList query_list, key_list; /* key_list.entries is NULL in a forward */
    u32 *first_query_tiles;        /* [batch] */
    u32 *ticket;                   /* set to 0 */
    u32 *out_amax;                 /* the same; either may be NULL */
    u32 query_blocks;
    int paddings;
    Padding padding[3];
} ScheduleParams;

#endif
