/* Constants and parameters of the decode kernels. The host includes this too.
 *
 * An item is a query tile, and a row is one query head of one token, so the heads of a group share a read of K and V.
 * A worker is one or more warps with 16 rows each, and a ring of key blocks in shared memory. It takes splits: runs of
 * an item's key blocks. The splits of an item that has several leave partial results, which `combine` blends. */
#ifndef DECODE_SPEC_H
#define DECODE_SPEC_H

#include "io/call.h"
#include "io/pages.h"
#include "math/dtypes.h"
#include "math/fault.h"
#include "math/tensor_map.h"
#if defined(WGMMA) && WGMMA
#include "mask/cells.h"
#endif

/* ---- decode: IN_DTYPE, DIM (both head dims), KV_DTYPE (0 for q's), WORKER_WARPS ---- */

#define DECODE_SHARED_LIMIT (99 * 1024)
#define DECODE_STAGES 3
#define DECODE_ROW_BYTES(dim, kv_dtype) ((kv_dtype) ? (dim) : 2 * (dim))

/* A lone warp's key block is small, so that many warps have blocks on their way. So is one beside the widest o. */
#define DECODE_KEYS(row_bytes, dim, worker_warps)                                                                      \
    ((worker_warps) > 1 && (dim) <= 128 ? 64 : (row_bytes) > 128 ? 16 : 32)
#define DECODE_WORKERS(row_bytes, worker_warps) ((worker_warps) > 1 ? 1 : (row_bytes) > 256 ? 2 : 4)
#define DECODE_THREADS(row_bytes, worker_warps) (32 * (worker_warps)*DECODE_WORKERS(row_bytes, worker_warps))
#define DECODE_RING_BYTES(row_bytes, dim, worker_warps)                                                                \
    (DECODE_STAGES * DECODE_KEYS(row_bytes, dim, worker_warps) * 2 * (row_bytes))

/* The rings, then for each four threads four words about their rows, for each thread a sum, for each warp its way
 * through its share, and for each worker a word about bad pages. */
#define DECODE_WAY_BYTES 40
#define DECODE_SHARED(row_bytes, dim, worker_warps)                                                                    \
    (DECODE_WORKERS(row_bytes, worker_warps) *                                                                         \
         (DECODE_RING_BYTES(row_bytes, dim, worker_warps) + (worker_warps)*DECODE_WAY_BYTES + 4) +                     \
     (4 + 8) * DECODE_THREADS(row_bytes, worker_warps))

/* Under a mask there follow each warp's walk, and at the widest dim some words of each thread's q. */
#define DECODE_WALK_BYTES 16
#define DECODE_WORDS_ASIDE(dim) ((dim) > 128 ? 16 : 0)
#define DECODE_WALKS_AT(row_bytes, dim, worker_warps) ((DECODE_SHARED(row_bytes, dim, worker_warps) + 15) / 16 * 16)
#define DECODE_MASKED_SHARED(row_bytes, dim, worker_warps)                                                             \
    (DECODE_WALKS_AT(row_bytes, dim, worker_warps) +                                                                   \
     DECODE_THREADS(row_bytes, worker_warps) / 32 * (DECODE_WALK_BYTES + 128 * DECODE_WORDS_ASIDE(dim)))

/* The CTAs that an SM's registers must hold. */
#define DECODE_CTAS(dim) ((dim) > 64 ? 2 : 3)

/* How one launch cuts its sequences into splits. */
typedef struct {
    int least_queries, most_queries; /* it leaves other sequences alone */
    int tile_tokens;                 /* of an item */
    Divisor tile_heads;
    Divisor head_tiles; /* items that a group's heads make */

    /* A team's workers take the same keys of neighbouring heads, which usually lie side by side in memory. A tile of
     * tokens has team * bundles items. */
    Divisor team;
    int bundles;
    int shares;       /* one for each team */
    u32 per_share;    /* 2^31 / shares, rounded up */
    int least_blocks; /* of a share, and of a fixed split */
    int item_cost;    /* of starting and ending an item, in key blocks */

    /* If 0, items are cut where shares end. Otherwise an item is cut by its own length into at most this many splits,
     * and a split goes to the share in which it starts. */
    int fixed_splits;

    /* Partials are numbered from first_partial. A row's number rises by head_step for the next head, by token_step for
     * the next token, and by split_step for its second split. Free splits have room for slot_tokens tokens in each
     * worker, and fixed splits for as many in each sequence. If slot_tokens is 0, each token of q has room. */
    u32 first_partial, head_step, token_step, split_step;
    int slot_tokens;

    /* With a share of long_share places or more, L2 keeps a worker's first kept_blocks as usual. It drops all others
     * first. */
    int long_share, kept_blocks;
} Division;

/* Of a partial result: the sum of exp(logit) over its keys is mass * exp(top). */
typedef struct ALIGNED(8) {
    float top, mass;
} Weight;

/* The partials of one row of o: number `first`, then count - 1 from number `rest` on. A count of 1 means that the row
 * has been written. */
typedef struct ALIGNED(16) {
    u32 first, rest;
    int count, unused;
} RowPartials;

typedef struct {
    float *o; /* [count, width] */
    Weight *weights;
    RowPartials *rows; /* by sequence, token and head; NULL if no combine follows */
    int *
        spoils; /* what the lengths spoil; NULL unless a combine follows, there are offsets, and no launch has set it */
    u32 count;
    int width; /* the decode kernels' DIM, or a wide kernel's DIM_V */
} Partials;

typedef struct {
    Call call;
    Pages pages;
    HeadValues k_descale, v_descale;
    Division division;
    Partials partials;
    u32 table_sectors, q_sectors; /* of 32 bytes; each thread asks for one while it waits for the lengths */
    Mailbox *mailbox;
    int runs_beside;         /* it needs nothing of the kernel before it, which is one of the same call's */
    int answers_for_lengths; /* of a call's two launches, the first fills spoilt rows and reports bad lengths */
#if !defined(TARGET) || (defined(WGMMA) && WGMMA)
    BuiltMask mask;
    int box_rows;       /* of TMA, for Hopper's wide kernel: they divide the page size, or else are 0 */
    TensorMap boxes[2]; /* K and V */
#elif MASKED
    BuiltMask mask;
#endif
} DecodeParams;

/* ---- combine: IN_DTYPE. Blends partial results, and fills the rows of o and lse that belong to no sequence. ---- */

#define COMBINE_THREADS 128
#define COMBINE_COLUMNS 128 /* of a warp whose spread is 1 */

typedef struct {
    Call call;
    Partials partials;
    u32 rows;
    int most_partials; /* of a row */
    int spread;        /* a power of two: so many lanes take the same four columns, of different partials */
    u32 row_warps;
    u32 row_step; /* between the rows of a warp; at least rows / 32 */
} CombineParams;

/* ---- merge: regard_merge ---- */

#define MERGE_THREADS 256
#define MERGE_LANE_COLUMNS 4 /* that a lane takes at a time */

typedef struct {
    View o, lse;
    int dtype;
    int is_aligned; /* every four columns can be moved at once */
} MergeResult;

typedef struct {
    MergeResult parts[2], whole;
    u32 rows, tokens, heads;
    int dim;
    int lanes_log2; /* of a row */
} MergeParams;

#endif
