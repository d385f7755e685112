/* Constants and parameters of the kernel that packs a boolean bias into cells. The host includes this too.
 *
 * Every record has slots of its own for all of its cells, so nothing is counted first, and nothing can spill. Along a
 * token axis that the bias lacks, lines or records are alike. Only the first is made, and all share its bitmaps. */
#ifndef MASK_PACK_SPEC_H
#define MASK_PACK_SPEC_H

#include "io/call.h"
#include "mask/cells.h"

#define PACK_THREADS 512
#define PACK_SHARED (RECORD_CELLS * (CELL * 8 + 4)) /* a record's words, and what each cell has */

typedef struct {
    int cells;          /* of a line */
    int lines, records; /* that differ: in a plane, and in a line */
    int line_slots;
} PackedSide;

/* The strides are those of the bias, along the side's own tokens and along the others. */
INLINE PackedSide packed_side(int own_tokens, i64 own_stride, int other_tokens, i64 other_stride) {
    int cells = divide_up(other_tokens, CELL), lines = divide_up(own_tokens, CELL);
    int slots = other_stride ? cells : min_int(cells, RECORD_CELLS);
    PackedSide side = {cells, own_stride ? lines : min_int(lines, 1), divide_up(slots, RECORD_CELLS), slots};
    return side;
}

/* A CTA takes a record that differs, or with `totals` each warp a line. Those by query come first. */
typedef struct {
    BuiltMask mask;
    View bools;
    PackedSide by_query, by_key;
    i64 items[2]; /* by query and by key */
    int totals;
    int warps; /* of a CTA, which may have fewer threads than PACK_THREADS */
} PackParams;

#endif
