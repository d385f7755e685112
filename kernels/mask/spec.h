/* Constants and parameters of the kernels that build and guard a mask. The host includes this too. */
#ifndef MASK_SPEC_H
#define MASK_SPEC_H

#include "io/call.h"
#include "mask/build.h"
#include "mask/program.h"
#include "math/fault.h"

/* ---- build_mask: one launch for each step, in CTAs of one warp ---- */

enum {
    STEP_HEAD,
    STEP_COPY,
    STEP_PACK,
    STEP_SORT,
    STEP_GUESS_PATCHES,
    STEP_GUESS_CELLS,
    STEP_SETTLE,
    STEP_PLACE,
    STEP_PLACE_LEADERS,
    STEP_FILL
};

enum {
    BUILD_CTAS_AN_SM = 16,
    HEAD_PIECE_WORDS = 384, /* the head arrives in parameters, which a graph keeps, and which have room for half */
    PACKED_AT_ONCE = 2,     /* cells, by each lane */
    SORTED_IN_SHARED = 2048 /* blocks of a list; a longer one is sorted where it lies */
};

/* A list of blocks is sorted as one of 2^digits. A warp takes enough short ones to give each lane an exchange. */
INLINE int sorted_digits(int length) { return last_bit((u64)(length - 1) | 1) + 1; }
INLINE int lists_at_once(int length) { return max_int(64 >> sorted_digits(length), 1); }

/* A lane takes a column of patches. Those are numbered through all planes. */
INLINE i64 patch_columns(const BuiltMask *mask) { return plane_count(&mask->shape) * mask->by_query.record_count; }
INLINE i64 patch_column_warps(const BuiltMask *mask) { return (patch_columns(mask) + 31) / 32; }

/* Values and bounds lie in shared memory. In local memory they would make the driver set aside gigabytes. A lane's
 * bounds are an odd number of words apart. */
#define LANE_BOUNDS_BYTES(nodes) (8 * ((nodes) * (int)sizeof(Bounds) / 8 | 1))
#define BUILD_SHARED PROGRAM_SHARED(MOST_NODES + 1, 32)

typedef struct {
    BuiltMask mask;
    i64 items;
    int step;
    int which;          /* the array, or the head's piece */
    int bounding_lanes; /* that have room for a function's bounds at once: 32, 16 or 8 */
    GivenArray given;
    Array array; /* that it is copied to */
    union {
        u64 piece[HEAD_PIECE_WORDS];
        CellProgram program;
    } with;
} BuildParams;

STATIC_ASSERT(sizeof(BuildParams) <= 4096, "a launch has room for the parameters");
STATIC_ASSERT(8 * LANE_BOUNDS_BYTES(MOST_NODES) <= BUILD_SHARED, "eight lanes can bound any function");

/* ---- guard ---- */

#define GUARD_THREADS 256

/* Every byte of its elements. An axis of stride 0 has the size 1. */
typedef struct {
    View view;
    int batch, tokens, heads, dim, element_bytes;
} Output;

typedef struct {
    BuiltMask mask;
    int batch;
    Lengths queries, keys;
    Mailbox *mailbox;
    int output_count;
    Output outputs[5];
} GuardParams;

#endif
