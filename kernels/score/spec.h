/* Constants and parameters of the small kernels that all GPU engines share. The host includes this too. */
#ifndef SCORE_SPEC_H
#define SCORE_SPEC_H

#include "mask/parameter.h"
#include "math/dtypes.h"
#include "score/stats.h"

/* A buffer of staged_bias.h. Each row has a spare chunk, so that eight rows lie in different banks. */
#define STAGED_BIAS_BYTES(queries, keys) ((queries) * (2 * (keys) + 16))

/* ---- ograd_dot_o: what the backward needs of each query row ---- */

#define OGRAD_THREADS(rows) (2 * (rows))

/* Beyond this size, a product of score and scale must be rounded before the row's maximum or lse is taken from it, as
 * it was when they were found. A fused multiply-add would leave the rounding error in the exponent. Results in fp32
 * notice that sooner. */
#define LARGE_LOGIT (IN_IS_F32 ? 64.0f : 4096.0f)

/* Under a mask, of the key blocks' turns at a query tile's dQ. */
typedef struct {
    u32 made, turns;
} Claims;

/* The CTAs share out the list of query tiles, and write the stats of stats.h. It also zeroes dQ in tiles that see no
 * key. */
typedef struct {
    Call call;
    WorkList list;
    char *stats;
    float *excess;                /* by entry_of_tile */
    u32 *turns;                   /* one counter for each tile of stats; set to 0 */
    u32 *ticket;                  /* set to 0 */
    float *sink_terms;            /* with d_sinks: a tile's part of it, for each 16 rows */
    const u32 *first_query_tiles; /* with lengths */
    char *zeroed;                 /* an engine's own `zeroed_bytes` for each entry_of_tile; set to 0 */
    u32 zeroed_bytes;
    WITH_MASK(BuiltMask mask; Claims * claims;) /* NULL, or as `turns`, for a backward whose key blocks are two cells */
} OgradParams;

/* ---- sum_sinks: one CTA for each head adds up sink_terms in a fixed order. It takes OgradParams. ---- */

#define SUM_SINKS_THREADS 256
#define SUM_SINKS_SHARED (SUM_SINKS_THREADS / 32 * 4)

/* ---- align_bias. The copy is dense, with `keys` rounded up to a multiple of 8. ---- */

#define ALIGN_BIAS_THREADS 256

typedef struct {
    View bias;
    char *aligned;
    u32 sequences, heads, rows; /* that differ */
    int keys;
} AlignBiasParams;

#endif
