/* Constants and parameters of the Hopper kernels. The host includes this too.
 *
 * Shared memory holds a 16-bit matrix as panels of 64 columns: rows of 128 bytes, swizzled. A head dim is padded with
 * zeros to whole panels there, but the products run only over its compiled width, a multiple of 16. */
#ifndef HOPPER_SPEC_H
#define HOPPER_SPEC_H

#include "io/pages.h"
#include "math/tensor_map.h"
#include "score/spec.h"
#include "work/key_order.h"

#define HOPPER_SHARED_LIMIT (227 * 1024)
#define ROW_BYTES 128
#define PANELS(dim) (((dim) + 63) / 64)
#define MATRIX_BYTES(rows, dim) (PANELS(dim) * (rows)*ROW_BYTES)

/* ---- Kernels that take tiles of queries: see tiles.h ---- */

#define TILES_THREADS(consumers) (128 * (1 + (consumers)))
#define TILES_CONTROL_BYTES 3072
#define MOST_GQA_SHIFT 3 /* so that a thread's two rows belong to one head */

typedef struct {
    Call call;
    WorkList list;
    TicketCounter *counter; /* NULL gives the CTAs a static schedule */
    int first_rows_first;   /* the first rows see the most keys */
    int gqa_shift;
    u32 splits; /* of each tile's keys */
} TileWork;

/* ---- forward: IN_DTYPE, DIM_QK, DIM_V, CONSUMERS (warpgroups of 64 rows), BLOCK_N (keys), SKEW (0 or 1), SCORES ----
 */

#define FORWARD_KV_ROWS(consumers, block_n, skew, gqa_shift)                                                           \
    ((block_n) + (skew) * (64 >> (gqa_shift)) * ((consumers)-1))

/* Beside a wider o there is no shared memory to send it through, and there are no registers for Q. */
#define FORWARD_O_THROUGH_SHARED(dim_v) ((dim_v) <= 128)
#define FORWARD_Q_STAGES(dim_qk, consumers, skew) (PANELS(dim_qk) * (consumers) <= 4 && !(skew) ? 2 : 1)
#define FORWARD_KV_STAGES(dim_qk, skew) ((dim_qk) > 64 ? 2 : (skew) ? 3 : 4)

#define FORWARD_SHARED(dim_qk, dim_v, consumers, block_n, skew)                                                        \
    (FORWARD_Q_STAGES(dim_qk, consumers, skew) * MATRIX_BYTES(64 * (consumers), dim_qk) +                              \
     FORWARD_O_THROUGH_SHARED(dim_v) * MATRIX_BYTES(64 * (consumers), dim_v) +                                         \
     FORWARD_KV_STAGES(dim_qk, skew) * FORWARD_KV_ROWS(consumers, block_n, skew, 0) *                                  \
         (PANELS(dim_qk) + PANELS(dim_v)) * ROW_BYTES +                                                                \
     TILES_CONTROL_BYTES)

/* With STAGED_BIAS, a buffer for each consumer warp comes on top. */
#define FORWARD_BIAS_BYTES(consumers, block_n) (4 * (consumers)*STAGED_BIAS_BYTES(16, block_n))

#define LARGE_BOX 64

/* A box has LARGE_BOX or PAGED_KEYS rows, which divide the page size, BLOCK_N and each block's first key. */
typedef struct {
    Pages pages;
    int box_rows; /* 0 if neither will do */
    HeadValues k_descale, v_descale;
} PagedCache;

typedef struct {
    TensorMap q, k, v, o; /* boxes of 64 rows, and for K and V of FORWARD_KV_ROWS or the cache's box_rows */
    TileWork work;
    char *records;  /* with splits: one for each consumer warp */
    float scale;    /* of what softmax is given; positive */
    float q_factor; /* the sign that this has taken from the call's scale: 1, -1 or 0 */
    WITH_MASK_OR_PAGES(BuiltMask mask;)
    WITH_PAGES(PagedCache cache;)
} ForwardParams;

/* ---- sum_parts: IN_DTYPE ---- */

#define SUM_PARTS_WARPS 4
#define SUM_PARTS_COLUMNS 16 /* of a record, for each warp */

/* A record is a warp's 16 rows of an accumulator: one of these for each quad, then the lanes' values four at a time. */
typedef struct ALIGNED(16) {
    char *row[2];       /* where the quad's two rows go; NULL for a row outside the sequence */
    float *lse[2];      /* may be NULL */
    FourFloats softmax; /* their Rows: the two references, and the two sums over the quad */
    float sink, factor;
    int columns;
} SplitRows;

#define SPLIT_RECORD_BYTES(dim) (8 * sizeof(SplitRows) + 64 * (u64)(dim))

typedef struct {
    WorkList list;
    const u32 *items; /* if not NULL, their number, in place of the list's */
    char *records;
    u32 splits;
    int strips, dim; /* the records of a split, and their width */
    int is_softmax;
} SumPartsParams;

/* ---- backward, and key_gradients if the head dim is wide: IN_DTYPE, DIM_QK, DIM_V, SCORES. See items.h. ---- */

#define BACKWARD_IS_WIDE(dim_qk) ((dim_qk) > 128)
#define BACKWARD_THREADS(dim_qk) (BACKWARD_IS_WIDE(dim_qk) ? 384 : 512)
#define BACKWARD_KEYS(dim_qk) (BACKWARD_IS_WIDE(dim_qk) ? 64 : 128)       /* of an item */
#define BACKWARD_STATS_ROWS(dim_qk) (BACKWARD_IS_WIDE(dim_qk) ? 128 : 64) /* wide, a tile of query_gradients */
#define BACKWARD_STAGES(dim_qk) ((dim_qk) <= 64 ? 4 : (dim_qk) <= 192 ? 3 : 2)
#define BACKWARD_BOX_SETS(dim_qk) ((dim_qk) <= 64 ? 2 : 1)
#define BACKWARD_HELD_SETS(dim_qk) ((dim_qk) <= 64 ? 2 : 1)
#define BACKWARD_PAIR_BYTES(dim) (8 * (dim)) /* of dQ in fp32, for two queries */
#define BACKWARD_CONTROL_BYTES(dim_qk) ((dim_qk) <= 64 ? 4096 : 3072)

/* K and V; Q and dO; two stages of dS or P; the boxes of dQ. */
#define BACKWARD_SHARED(dim_qk, dim_v)                                                                                 \
    (2 * BACKWARD_HELD_SETS(dim_qk) * MATRIX_BYTES(BACKWARD_KEYS(dim_qk), dim_qk) +                                    \
     BACKWARD_STAGES(dim_qk) * (MATRIX_BYTES(64, dim_qk) + MATRIX_BYTES(64, dim_v)) +                                  \
     2 * MATRIX_BYTES(BACKWARD_KEYS(dim_qk), 64) +                                                                     \
     !BACKWARD_IS_WIDE(dim_qk) * BACKWARD_BOX_SETS(dim_qk) * 32 * BACKWARD_PAIR_BYTES(64 * PANELS(dim_qk)) +           \
     BACKWARD_CONTROL_BYTES(dim_qk))

/* With STAGED_BIAS, a buffer for each consumer warp comes on top. */
#define BACKWARD_BIAS_BYTES (8 * STAGED_BIAS_BYTES(64, 16))

/* The sums of dQ are kept by pairs of rows, 8 apart, since a thread holds such a pair. These cover so many rows. */
INLINE u32 sum_pairs(int rows) { return (u32)(rows / 16 * 8 + min_int(rows % 16, 8)); }

/* The pairs that each head has before this sequence. Only a sequence with several key blocks has any, and at most four
 * more than half its rows, so short and empty ones cost nothing. For the end of the batch, this is the total. */
INLINE u64 sum_pairs_before(const Lengths *queries, const Lengths *keys, int sequence, int q_start, int kv_start) {
    if (!queries->offsets) return (u64)sequence * sum_pairs(queries->tokens);
    int summed = keys->offsets ? min_int(sequence, kv_start / BACKWARD_KEYS(128)) : sequence;
    return (u64)q_start / 2 + 4 * (u64)summed;
}

typedef struct {
    TensorMap q, d_o, dq, k, v, dk, dv; /* boxes of 64 rows */
    Call call;
    WorkList list; /* of key blocks */
    const char *stats;
    char *sums; /* of dQ, in fp32 */
    u32 *turns; /* for each tile of stats, how many key blocks have added to its sum */
    u32 *ticket;
    char *records; /* with splits: one for each 16 keys of dK and of dV */
    u32 splits;
    KeyOrder order;
    int deterministic;
    int pairs_turns; /* a writer counts two at a time */
    u32 stagger;     /* clocks of delay for each ticket of the first wave, so that the CTAs do not all load at once */
    WITH_MASK(BuiltMask mask; Claims * claims;)    /* for each tile of stats */
    WITH_MASK(const Draw *draws; u32 extra_draws;) /* from order_items, or else NULL and 0 */
} BackwardParams;

/* ---- query_gradients: IN_DTYPE, DIM_QK, DIM_V, BLOCK_N, SCORES ---- */

#define QUERY_GRADIENTS_V_STAGES(dim_v) ((dim_v) <= 192 ? 2 : 1)
#define QUERY_GRADIENTS_SHARED(dim_qk, dim_v, block_n)                                                                 \
    (MATRIX_BYTES(128 + 2 * (block_n), dim_qk) +                                                                       \
     MATRIX_BYTES(128 + QUERY_GRADIENTS_V_STAGES(dim_v) * (block_n), dim_v) + TILES_CONTROL_BYTES)

typedef struct {
    TensorMap q, d_o, k, v; /* boxes of 64 rows, and of BLOCK_N */
    TileWork work;
    const char *stats;
    char *records; /* with splits: one for each consumer warp */
    WITH_MASK(BuiltMask mask;)
} QueryGradientsParams;

#endif
