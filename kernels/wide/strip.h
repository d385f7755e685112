/* A warp's strip of 16 owned rows: its arithmetic, by the variant's result, and its operands in registers. */
#ifndef WIDE_STRIP_H
#define WIDE_STRIP_H

#if RESULT == RESULT_O
#include "wide/softmax.h"
#else
#include "wide/gradients.h"
#endif

/* The first columns of an owned matrix, as an A operand for each 16. What the tensor lacks becomes zeros. */
INLINE void hold_rows(u32 *held, int columns, const Params *p, const Item *item, int which, int first) {
    i64 stride = STRIDED ? view_of_side(call_of(p), OWNS_KEYS, which)->dim : 2;
    UNROLL for (int r = 0; r < 2; r++) {
        const char *row = owned_row(p, item, which, row_in_strip(first, r));
        const char *own = row + thread_index_anew() % 4 * 2 * stride;
        int dim = row ? dim_of(call_of(p), which) : 0;
        UNROLL for (int j = 0; j < columns / 8; j++) {
            const char *from = own + 8 * stride * j;
            held[2 * j + r] = 8 * j >= dim ? 0
                              : STRIDED    ? *(const u16 *)from | (u32)(*(const u16 *)(from + stride)) << 16
                                           : *(const u32 *)from;
        }
    }
}

#endif
