/* Constants and parameters of the kernel that packs a bias into cells: bools, or with IN_DTYPE floats of that type.
 * The host includes this too.
 *
 * Every record has slots of its own for all of its cells, so nothing is counted first, and nothing can spill. Along a
 * token axis that the bias lacks, lines or records are alike. Only the first is made, and all share its bitmaps. */
#ifndef MASK_PACK_SPEC_H
#define MASK_PACK_SPEC_H

#include "io/call.h"
#include "mask/cells.h"

#define PACK_THREADS 512

/* Of some floats in one line by query: see floats.h. The first two have a bit for each of its queries. */
typedef struct {
    u64 shown, low;
    u32 has_others;
} Findings;

/* A record's words, what each cell has, and each warp's findings. */
#define PACK_SHARED (RECORD_CELLS * (CELL * 8 + 4) + PACK_THREADS / 32 * (int)sizeof(Findings))

enum { IS_MASK, IS_NO_MASK, VERDICTS };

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

/* A CTA takes a record that differs, or with `totals` each warp a line. Those by query come first. For floats, one
 * more CTA of the totals gives the verdict. */
typedef struct {
    BuiltMask mask;
    View bias;
    PackedSide by_query, by_key;
    i64 items[2]; /* by query and by key */
    int totals;
    int warps;          /* of a CTA, which may have fewer threads than PACK_THREADS */
    float highest_low;  /* this and the rest: for floats */
    Findings *findings; /* for each item by query */
    u32 *verdict;       /* [VERDICTS]: a 1 for the one that holds, and a 0 */
} PackParams;

#endif
