/* One tensor map that serves every sequence of a tensor, and ends where that sequence ends. The host includes this too.
 *
 * TMA fills with zeros and clips only at the end of an axis. So the map's row axis is RAGGED_SIZE long, and a sequence
 * is laid against its end. Two more axes add any multiple of 16 bytes, modulo 2^64, to bring that place back onto the
 * sequence. The base stays the tensor's own address: with a shifted one, a load wholly out of bounds can fault.
 *
 * Nothing guards the rows before a sequence's start, so no box may begin at a negative row. */
#ifndef IO_RAGGED_H
#define IO_RAGGED_H

#include "io/call.h"

/* The axes are (column, head, row, low, high). The last three have this size, and the last two these strides. */
#define RAGGED_SIZE (1 << 30)
#define RAGGED_LOW_SHIFT 4
#define RAGGED_HIGH_SHIFT 34

/* The coordinates of a sequence's row 0. */
typedef struct ALIGNED(16) {
    int head, row, low, high;
} Origin;

INLINE Origin origin_of(const View *view, int sequence, Span span, int head) {
    int row = RAGGED_SIZE - span.length;
    u64 offset = (u64)sequence * (u64)view->batch + (u64)(i64)(span.start - row) * (u64)view->token;
    Origin origin = {head, row, (int)(offset >> RAGGED_LOW_SHIFT) & (RAGGED_SIZE - 1),
                     (int)(offset >> RAGGED_HIGH_SHIFT)};
    return origin;
}

#endif
