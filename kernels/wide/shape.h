/* What follows from the constants of a variant of a wide kernel. */
#ifndef WIDE_SHAPE_H
#define WIDE_SHAPE_H

#include "ptx/ptx.h"
#include "wide/spec.h"

#define OWNS_KEYS WIDE_OWNS_KEYS(RESULT)
#define HAS_DP WIDE_HAS_DP(RESULT)

/* The two matrices of a side: Q and dO, or K and V. */
enum { FOR_S, FOR_DP };

enum {
    THREADS = WIDE_THREADS(WGMMA),
    ROWS = WIDE_ROWS(WGMMA),
    TILE = ROWS << PAIRED, /* of a ticket, and of the stats */
    STEP = WIDE_STEP(WGMMA),
    EACH = STEP / 2,                           /* scores of a thread */
    ADDED = HAS_DP || LATENT ? FOR_S : FOR_DP, /* the walked matrix that the weights multiply */
    PIECE = 128,                               /* columns */
    PANEL_BYTES = STEP * 128,                  /* of 64 columns of a step */
    PIECE_BYTES = 2 * PANEL_BYTES,
    MOST_PIECES = 5,

    /* In the words of kernels/decode. The scorers are the CTA's first warps. */
    KEYS = STEP,
    WORKER_WARPS = ROWS / 16,

    /* In shared memory. The sums of shares.h are done with before the first weights take their place. */
    ORDER_OFFSET = 0,
    NOTES_OFFSET = ORDER_OFFSET + 16 * ROWS,
    MARKS_OFFSET = NOTES_OFFSET + 8 * ROWS,
    RINGS_OFFSET = MARKS_OFFSET + 16,
    WEIGHTS_OFFSET = WIDE_CONTROL_BYTES,
    SUMS_OFFSET = WEIGHTS_OFFSET,
    MATRICES_OFFSET = WIDE_MATRICES_AT(WGMMA)
};

STATIC_ASSERT((DIM_QK == 512 || (DIM_QK == 576 && CACHED)) && DIM_V == 512, "unsupported head dim");
STATIC_ASSERT(CACHED ? RESULT == RESULT_O : !LATENT, "only a forward reads a cache, and only a cache holds latents");
STATIC_ASSERT(!PAIRED || (WGMMA && !CACHED && !MASKED), "a pair shares the loads of TMA, under a band alone");
STATIC_ASSERT(SUMS_OFFSET + 8 * THREADS <= MATRICES_OFFSET, "the sums of the shares have their room");

INLINE u32 shared_at(u32 offset) { return shared_address(shared_memory()) + offset; }

/* `which` is FOR_S or FOR_DP. */
INLINE int width_of(int which) { return which == FOR_S ? DIM_QK : DIM_V; }
INLINE int dim_of(const Call *call, int which) { return which == FOR_S ? call->dim_qk : call->dim_v; }

INLINE const View *view_of_side(const Call *call, int of_keys, int which) {
    return of_keys ? (which == FOR_S ? &call->k : &call->v) : which == FOR_S ? &call->q : &call->d_o;
}

INLINE const View *result_view(const Call *call) {
    return RESULT == RESULT_O    ? &call->o
           : RESULT == RESULT_DQ ? &call->dq
           : RESULT == RESULT_DK ? &call->dk
                                 : &call->dv;
}

/* A scorer's row r, among the CTA's. `first` is that of its warp's strip of 16. */
INLINE int row_in_strip(int first, int r) { return first + (int)(thread_index_anew() % 32 / 4) + 8 * r; }

/* Where a row of the result goes. */
typedef struct {
    char *to; /* NULL if the item lacks the row */
    float factor;
} RowEnd;

#endif
