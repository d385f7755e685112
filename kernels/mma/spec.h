/* Constants and parameters of the mma kernels. The host includes this too.
 *
 * Every variant fits sm_120's shared memory, the smallest of any chip, so all chips run the same ones. A head dim is
 * padded with zeros to its compiled width, a multiple of 32. All kernels take IN_DTYPE, and STRIDED if some tensor
 * cannot be moved 16 bytes at a time; those that make scores take SCORES. */
#ifndef MMA_SPEC_H
#define MMA_SPEC_H

#include "io/pages.h"
#include "score/spec.h"

#define MMA_SHARED_LIMIT (99 * 1024)
#define MMA_BOX_BYTES 1024 /* through which a warp writes its results */
#define MMA_LARGER(a, b) ((a) > (b) ? (a) : (b))

/* Whether a CTA's own tile is in shared memory. Wide heads of fp32 have no room for it, and read it for each step. */
#define MMA_SHARES_TILE(dtype, dim) ((dtype) != DTYPE_F32 || (dim) <= 128)

/* ---- forward: DIM_QK, DIM_V, WARP_ROWS (queries), BLOCK_N (keys), STAGES (buffers of K and of V) ---- */

#define MMA_FORWARD_WARPS(dtype) (DTYPE_IS_FP8(dtype) ? 8 : 4)
#define MMA_FORWARD_SHARED(dtype, dim_qk, dim_v, warp_rows, block_n, stages)                                           \
    (DTYPE_BYTES(dtype) * (MMA_SHARES_TILE(dtype, dim_qk) * MMA_FORWARD_WARPS(dtype) * (warp_rows) * (dim_qk) +        \
                           (stages) * (block_n) * ((dim_qk) + (dim_v))))

/* A CTA takes one ticket, and more only in a packed batch of very short sequences. */
typedef struct {
    Call call;
    WorkList list;
    int first_rows_first; /* the first rows see the most keys */
    float scale;          /* positive; with an FP8 q the kernel makes this and the next itself */
    float q_factor;       /* the sign of the call's scale: 1, -1 or 0 */
    Fp8Call fp8;
    WITH_MASK_OR_PAGES(BuiltMask mask;)
    WITH_PAGES(Pages pages;)
} MmaForwardParams;

/* ---- dqdkdv: DIM_QK, DIM_V, PAIR_KEYS (of two warps), QUERIES (of a step), STAGES (buffers of Q and of dO) ---- */

#define DQDKDV_PAIRS 4
#define DQDKDV_STAGE_BYTES(dim_qk, dim_v, queries) (2 * (queries) * ((dim_qk) + (dim_v)))
#define DQDKDV_STATS_BYTES (16 * 32 * DQDKDV_PAIRS) /* room for a chunk from each thread that loads */

/* The stats of each stage, the ticket, and with two stages a box for each warp. A single stage serves as the boxes. */
#define DQDKDV_CONTROL_BYTES(stages)                                                                                   \
    ((stages)*DQDKDV_STATS_BYTES + 128 + ((stages)-1) * 2 * DQDKDV_PAIRS * MMA_BOX_BYTES)

/* Of V, which stay in shared memory where the registers are full and it has room. */
#define DQDKDV_ASIDE_COLUMNS(dim_qk, keys, stages) ((keys) * (dim_qk) == 4096 * DQDKDV_PAIRS && (stages) == 2 ? 16 : 0)

/* K and one stage; then either V on its way to the registers, or the other stage and two buffers of dS; then those. */
#define DQDKDV_SHARED(dim_qk, dim_v, keys, queries, stages)                                                            \
    (DQDKDV_CONTROL_BYTES(stages) + 2 * (keys) * (dim_qk) + DQDKDV_STAGE_BYTES(dim_qk, dim_v, queries) +               \
     MMA_LARGER(2 * (keys) * (dim_v),                                                                                  \
                ((stages)-1) * DQDKDV_STAGE_BYTES(dim_qk, dim_v, queries) + 4 * (keys) * (queries)) +                  \
     2 * (keys)*DQDKDV_ASIDE_COLUMNS(dim_qk, keys, stages))

typedef struct {
    Call call;
    WorkList list; /* of key blocks */
    const char *stats;
    float *sums; /* dQ before its scale, by entry_of_tile and as in sums.h; zero at first */
    u32 *turns;  /* for each tile of stats, how many key blocks have added to its sum */
    u32 *ticket;
    int deterministic;
    int last_keys_first; /* the last keys are seen by the most rows; never when deterministic */
    int by_head;         /* an item walks down its tiles once for each head, and not through the heads at each tile */

    /* A key block with its group's heads cut into several splits makes as many items, with adjacent tickets. Each then
     * leaves a record: dK and dV before their scales, each DIM_QK wide and laid out like the sums. */
    u32 splits;
    float *records;
    WITH_MASK(BuiltMask mask;)
} DqdkdvParams;

/* ---- convert_dq: DIM_QK, QUERIES. It takes DqdkdvParams, and adds up their records. With no records the list is of
 * query tiles, and it rounds the sums into dQ. ---- */

#define CONVERT_THREADS 128

/* ---- gradients_f32: DIM (both head dims), STAGES (buffers for a step), MAKES_DQ ---- */

#define GRADIENTS_F32_TILE 64
#define GRADIENTS_F32_THREADS (2 * GRADIENTS_F32_TILE)
#define GRADIENTS_F32_SHARED(dim, stages)                                                                              \
    (8 * (dim) * (MMA_SHARES_TILE(DTYPE_F32, dim) * GRADIENTS_F32_TILE + 32 * (stages)))

typedef struct {
    WorkList list; /* of the side that the CTAs own */
    int ascends;
    OgradParams stats;
} GradientsF32Params;

#endif
