/* Constants and parameters of the kernels for head dims above 256. The host includes this too.
 *
 * A CTA owns some rows of one side, walks over the other side in steps, and makes one result:
 *
 *     result   owns      S          dP          adds up
 *     o        queries   Q K^T                  P V
 *     dQ       queries   Q K^T      dO V^T      dS K
 *     dK       keys      K Q^T      V dO^T      dS Q
 *     dV       keys      K Q^T                  P dO
 *
 * The result fills half of an SM's registers, so its columns are shared out. The scorers make each step's weights, P or
 * dS, and hand them to the adders through shared memory.
 *
 * Constants: IN_DTYPE, DIM_QK, DIM_V, RESULT, SCORES, MASKED, and
 *
 *     WGMMA    the kernel is hopper.cu, and not mma.cu
 *     CACHED   its items are the splits of decode/shares.h, and it takes DecodeParams
 *     LATENT   v is the first columns of k, so a key is loaded once
 *     PAIRED   with WGMMA, two CTAs own the halves of a tile, and each loads half of every step for both
 *     HELD     with WGMMA, so many pieces of the owned Q or K stay in registers */
#ifndef WIDE_SPEC_H
#define WIDE_SPEC_H

#include "math/tensor_map.h"
#include "score/spec.h"

#define RESULT_O 0
#define RESULT_DQ 1
#define RESULT_DK 2
#define RESULT_DV 3

#define WIDE_OWNS_KEYS(result) ((result) == RESULT_DK || (result) == RESULT_DV)
#define WIDE_HAS_DP(result) ((result) == RESULT_DQ || (result) == RESULT_DK)

#define WIDE_THREADS(wgmma) ((wgmma) ? 384 : 256)
#define WIDE_ROWS(wgmma) ((wgmma) ? 64 : 32) /* that a CTA owns */
#define WIDE_STEP(wgmma) ((wgmma) ? 64 : 16) /* tokens of the other side */

/* Shared memory begins with small things. Then come the weights, and in mma.cu dP, and then the matrices. */
#define WIDE_CONTROL_BYTES 3072
#define WIDE_MATRICES_AT(wgmma) (WIDE_CONTROL_BYTES + ((wgmma) ? 8192 : 3072))

/* ---- mma.cu. A matrix has a stage for each step that is loaded ahead and for the scorers' step. The one that is added
 * has another, for the adders' step. ---- */

#define WIDE_MMA_AHEAD(latent) ((latent) ? 3 : 1)
#define WIDE_MMA_S_STAGES(result, latent) (WIDE_MMA_AHEAD(latent) + 1 + (WIDE_HAS_DP(result) || (latent)))
#define WIDE_MMA_DP_STAGES(result, latent) ((latent) ? 0 : 3 - WIDE_HAS_DP(result))
#define WIDE_MMA_SHARED(dim_qk, dim_v, result, latent)                                                                 \
    (WIDE_MATRICES_AT(0) +                                                                                             \
     2 * WIDE_STEP(0) * (WIDE_MMA_S_STAGES(result, latent) * (dim_qk) + WIDE_MMA_DP_STAGES(result, latent) * (dim_v)))

/* ---- hopper.cu takes all of shared memory, which has room for so many panels of 64 rows ---- */

#define WIDE_HOPPER_PANELS 27
#define WIDE_HOPPER_SHARED (WIDE_MATRICES_AT(1) + WIDE_HOPPER_PANELS * 8192)

/* Unless CACHED. With WGMMA the grid is persistent. Otherwise a CTA takes one ticket, and more only in a packed batch
 * of very short sequences. */
typedef struct {
    TensorMap walked[2];    /* with WGMMA: K and V, or Q and dO, in boxes of 64 rows */
    WorkList list;          /* of the side that the CTAs own */
    TicketCounter *counter; /* with WGMMA */
    int ascends;            /* the first tiles are the longest */
    int leads;              /* it is the run's first wide kernel. The others need only what came before that one. */
    OgradParams stats;      /* a forward has only the call and the mask */
} WideParams;

#endif
