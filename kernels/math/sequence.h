/* Where each sequence of a dense, padded or packed batch lies on its tensor's token axis. */
#ifndef MATH_SEQUENCE_H
#define MATH_SEQUENCE_H

#include "math/language.h"

/* One side of a call: the queries, or the keys. */
typedef struct {
    const int *offsets; /* [batch + 1] if packed, else NULL */
    const int *used;    /* [batch], or NULL */
    int tokens;         /* the declared size of the token axis */
} Lengths;

/* Token i of sequence b is at b * batch_stride + (start + i) * token_stride. A packed tensor's batch_stride is 0. */
typedef struct {
    int start, length;
} Span;

/* How far a call's bad lengths and offsets reach. These are bits, and the last includes the second. */
enum { SPOILS_NOTHING = 0, SPOILS_SEQUENCE = 1, SPOILS_CALL = 3 };

/* A spoilt span has all the room between the sequence's offsets, and may leave the token axis. */
typedef struct {
    Span span;
    int spoils;
} Extent;

INLINE Extent sequence_extent(const Lengths *lengths, int sequence) {
    Extent extent = {{0, lengths->tokens}, SPOILS_NOTHING};
    if (lengths->offsets) {
        int first = lengths->offsets[sequence], last = lengths->offsets[sequence + 1];
        extent.span.start = first;
        extent.span.length = (int)((u32)last - (u32)first);
        extent.spoils = last < first ? SPOILS_CALL : first < 0 || last > lengths->tokens;
    }
    if (lengths->used) {
        int used = lengths->used[sequence], fits = (u32)used <= (u32)extent.span.length;
        extent.span.length = fits && !extent.spoils ? used : extent.span.length;
        extent.spoils |= fits ? SPOILS_NOTHING : SPOILS_SEQUENCE;
    }
    return extent;
}

/* Empty if the sequence's own length or offsets are bad. */
INLINE Span sequence_span(const Lengths *lengths, int sequence) {
    Extent extent = sequence_extent(lengths, sequence);
    Span empty = {0, 0};
    return extent.spoils ? empty : extent.span;
}

INLINE int sequence_is_bad(const Lengths *one_side, const Lengths *other_side, int sequence) {
    return (sequence_extent(one_side, sequence).spoils | sequence_extent(other_side, sequence).spoils) != 0;
}

/* The sequence whose extent holds the token, or -1 if it is padding. For a packed tensor, `sequence` is 0. */
INLINE int sequence_of_token(const Lengths *lengths, int batch, int sequence, int token) {
    if (lengths->offsets) {
        if (batch == 0) return -1;
        for (int end = batch; end - sequence > 1;) { /* the last sequence that starts at or before the token */
            int middle = (sequence + end) / 2;
            if (lengths->offsets[middle] <= token)
                sequence = middle;
            else
                end = middle;
        }
    }
    Span span = sequence_extent(lengths, sequence).span;
    return (u32)token - (u32)span.start < (u32)span.length ? sequence : -1;
}

enum { TOKEN_IN_USE, TOKEN_PADDING, TOKEN_SPOILT };

/* Of a token on the side of `lengths`. `spoils` has the bits of all the call's extents. */
INLINE int token_kind(const Lengths *lengths, const Lengths *other_side, int batch, int spoils, int sequence,
                      int token) {
    if (spoils == SPOILS_CALL) return TOKEN_SPOILT;
    if (!spoils && lengths->offsets && !lengths->used)
        return token < lengths->offsets[0] || token >= lengths->offsets[batch] ? TOKEN_PADDING : TOKEN_IN_USE;
    sequence = sequence_of_token(lengths, batch, sequence, token);
    if (sequence < 0) return TOKEN_PADDING;
    return spoils && sequence_is_bad(lengths, other_side, sequence) ? TOKEN_SPOILT : TOKEN_IN_USE;
}

#endif
