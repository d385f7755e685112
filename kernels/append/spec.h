/* regard_append as a list of rows, and where each goes. The CPU and a GPU both work from this.
 *
 * A sequence's first row stands for its length. The heads of each token of q follow, and then those of k and of v. */
#ifndef APPEND_SPEC_H
#define APPEND_SPEC_H

#include "io/call.h"
#include "io/pages.h"

#define APPEND_THREADS 256 /* a warp takes a row */

enum { APPEND_Q, APPEND_K, APPEND_V, APPEND_PARTS };

typedef struct {
    View from, to;
    int dtype, element_bytes;
    int tokens, heads, dim;
    int pairs; /* that turn */
} AppendPart;

typedef struct {
    View view;
    int dtype;
} Angles;

typedef struct {
    AppendPart parts[APPEND_PARTS];
    Pages pages;
    int capacity; /* of a sequence */
    const int *lengths, *first_positions;
    int *new_lengths;
    Angles cos, sin;
    int last_first_position; /* that leaves cos a row for each token */
    int is_interleaved, q_advances;
    u32 rows, sequence_rows;
} AppendParams;

/* `to` is NULL if there is nothing to write. */
typedef struct {
    const AppendPart *part;
    const char *from;
    char *to;
    int pairs, position;
} AppendRow;

/* Writes the sequence's new length, if that is what the row stands for. */
INLINE AppendRow begin_row(const AppendParams *p, u32 index) {
    const AppendPart *keys = &p->parts[APPEND_K];
    int sequence = (int)(index / p->sequence_rows), place = (int)(index % p->sequence_rows) - 1;
    int length = p->lengths[sequence], first = p->first_positions ? p->first_positions[sequence] : length;
    int fits = length >= 0 && length <= p->capacity - keys->tokens;
    int can_turn = !keys->pairs || (first >= 0 && first <= p->last_first_position);
    AppendRow row = {p->parts, 0, 0, 0, first};
    if (place < 0) {
        int is_wild = length < 0 || length > p->capacity;
        p->new_lengths[sequence] = is_wild ? length : fits && !can_turn ? -1 : length + keys->tokens;
        return row;
    }
    NO_UNROLL for (; place >= row.part->tokens * row.part->heads; row.part++) place -=
        row.part->tokens * row.part->heads;

    int token = place / row.part->heads, head = place % row.part->heads, is_query = row.part == p->parts;
    row.from = view_row(&row.part->from, sequence, token, head);
    row.pairs = can_turn ? row.part->pairs : 0;
    if (row.pairs && (!is_query || p->q_advances)) row.position += token;
    if (is_query) row.to = view_row(&row.part->to, sequence, token, head);
    if (is_query || !fits || !can_turn) return row;
    const Pages *pages = &p->pages;
    int key = length + token;
    int page = pages->table ? pages->table[sequence * pages->table_stride + quotient(key, pages->size)] : sequence;
    if ((u32)page < (u32)pages->count) row.to = view_row(&row.part->to, page, rest(key, pages->size), head);
    return row;
}

/* A column that turns becomes itself times its pair's cosine, plus `sign` times the other column times the sine. */
typedef struct {
    int pair, other, sign;
} Turn;

INLINE Turn turn_of(const AppendParams *p, int pairs, int column) {
    int is_second = p->is_interleaved ? column % 2 : column >= pairs, sign = is_second ? 1 : -1;
    Turn turn = {p->is_interleaved ? column / 2 : column - is_second * pairs,
                 column - sign * (p->is_interleaved ? 1 : pairs), sign};
    return turn;
}

INLINE const char *angle_at(const Angles *angles, int position, int pair) {
    return view_row(&angles->view, 0, position, 0) + pair * angles->view.dim;
}

#endif
