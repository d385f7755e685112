/* What follows from the constants of a variant of the decode kernel, or of a wide kernel over a cache. */
#ifndef DECODE_SHAPE_H
#define DECODE_SHAPE_H

#include "decode/spec.h"
#include "ptx/ptx.h"

#ifdef RESULT
#include "wide/shape.h"
#else
enum {
    ROW_BYTES = DECODE_ROW_BYTES(DIM, KV_DTYPE),
    KEYS = DECODE_KEYS(ROW_BYTES, DIM, WORKER_WARPS),
    WORKERS = DECODE_WORKERS(ROW_BYTES, WORKER_WARPS),
    THREADS = DECODE_THREADS(ROW_BYTES, WORKER_WARPS),
    RING_BYTES = DECODE_RING_BYTES(ROW_BYTES, DIM, WORKER_WARPS),
    BLOCK_BYTES = RING_BYTES / DECODE_STAGES,

    /* In shared memory. */
    NOTES_OFFSET = WORKERS * RING_BYTES,
    SUMS_OFFSET = NOTES_OFFSET + 4 * THREADS,
    WAYS_OFFSET = SUMS_OFFSET + 8 * THREADS,
    MARKS_OFFSET = WAYS_OFFSET + THREADS / 32 * DECODE_WAY_BYTES,
    WALKS_OFFSET = DECODE_WALKS_AT(ROW_BYTES, DIM, WORKER_WARPS),
    ASIDE_OFFSET = WALKS_OFFSET + THREADS / 32 * DECODE_WALK_BYTES
};

STATIC_ASSERT(DIM == 64 || DIM == 128 || DIM == 256, "unsupported head dim");
STATIC_ASSERT(KEYS / WORKER_WARPS <= 32, "a lane looks up the page of at most one key of a block");
STATIC_ASSERT((MASKED ? DECODE_MASKED_SHARED(ROW_BYTES, DIM, WORKER_WARPS)
                      : DECODE_SHARED(ROW_BYTES, DIM, WORKER_WARPS)) <= DECODE_SHARED_LIMIT,
              "too much shared memory");
#endif

#endif
