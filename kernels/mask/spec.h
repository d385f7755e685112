/* Constants and parameters of the kernels that build and guard a mask. The host includes this too. */
#ifndef MASK_SPEC_H
#define MASK_SPEC_H

#include "io/call.h"
#include "mask/build.h"
#include "math/fault.h"

/* ---- build_mask: one launch for each step, in CTAs of one warp ---- */

enum { STEP_HEAD, STEP_COPY, STEP_PACK, STEP_SORT, STEP_GUESS, STEP_CLASSIFY, STEP_TRANSPOSE, STEP_PLACE, STEP_FILL };

/* The head arrives in parameters, which a graph keeps, and which have room for half of it. */
enum { HEAD_PIECE_WORDS = 384 };

/* A lane's strips lie in shared memory, an odd number of words apart, after the words of a cell. In local memory they
 * would make the driver set aside gigabytes. */
#define BUILD_LANE_WORDS(nodes, width) ((nodes) * (width) | 1)
#define BUILD_SHARED(nodes, width) (8 * (CELL + 32 * BUILD_LANE_WORDS(nodes, width)))

typedef struct {
    BuiltMask mask;
    i64 items;
    int step;
    int nodes, width; /* of the function, and of its strips */
    int which;        /* the array, or the head's piece */
    GivenArray given;
    u64 piece[HEAD_PIECE_WORDS];
} BuildParams;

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
