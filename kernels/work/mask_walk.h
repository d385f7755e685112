/* The walks of walk.h under a built mask: of the cells that the band reaches, those that are not hidden.
 *
 * A walk goes down. What lies outside the mask's sizes counts as hidden, so a
 * sequence that the mask does not cover reads nothing out of bounds. */
#ifndef WORK_MASK_WALK_H
#define WORK_MASK_WALK_H

#include "mask/cells.h"
#include "ptx/ptx.h"
#include "work/walk.h"

#define MANY_CELLS 0x7fffffff
#define NO_KEY (BAND_UNBOUNDED + CELL) /* starts a cell beyond every sequence */

/* Some cells of one line, or of the union of up to three adjacent ones. */
typedef struct {
    const MaskRecord *records; /* of the first */
    u64 busy;                  /* as in MaskLine */
    int middle, last;          /* records from the first line to the others; a line may stand for several */
    int grain;
    Range cells;
} Lines;

/* The lines of the tokens `own`, which span at most three, and their cells among the other side's tokens `others`. */
INLINE Lines lines_of(const MaskSide *side, i64 plane, Range own, Range others) {
    Lines lines = {side->records, 0, 0, 0, side->grain, {0, 0}};
    int first = own.begin / CELL;
    if (own.end <= own.begin || others.end <= others.begin || first >= side->line_count) return lines;
    int more = min_int((own.end - 1) / CELL, side->line_count - 1) - first;
    const MaskLine *line = line_of(side, plane, first);
    lines.records = record_of(side, plane, first, 0);
    lines.busy = line->busy | line[more / 2].busy | line[more].busy;
    lines.middle = more / 2 * side->record_count;
    lines.last = more * side->record_count;
    lines.cells.begin = others.begin / CELL;
    lines.cells.end = min_int(divide_up(others.end, CELL), side->record_count * RECORD_CELLS);
    return lines;
}

/* The keys that the queries [row, row + rows) see by the band. `row` must be a row of the sequence. */
INLINE Lines lines_of_queries(const BuiltMask *mask, i64 plane, Band band, int row, int rows) {
    Range own = {row, min_int(row + rows, band.rows)};
    return lines_of(&mask->by_query, plane, own, band_keys(band, row, row + rows));
}

/* The queries that see the keys [key, key + keys). Lines past the sequence's end count, as they do in pairs_below. */
INLINE Lines lines_of_keys(const BuiltMask *mask, i64 plane, Band band, int key, int keys) {
    Range own = {key, key + keys};
    return lines_of(&mask->by_key, plane, own, band_rows(band, key, key + keys));
}

/* Some seen cells of one record. A walk keeps those that it has yet to visit, so most of its steps load nothing. */
typedef struct {
    int first; /* the cell of bit 0 */
    u32 bits;
} Seen;

/* Those below the cell `end`, of the highest record that has any. */
INLINE Seen seen_below(const Lines *lines, int end) {
    Seen seen = {0, 0};
    NO_UNROLL for (end = min_int(end, lines->cells.end); !seen.bits && end > lines->cells.begin;) {
        int index = (int)((u32)(end - 1) / RECORD_CELLS);
        const MaskRecord *record = &lines->records[index];
        seen.first = index * RECORD_CELLS;
        seen.bits = (record->seen | record[lines->middle].seen | record[lines->last].seen) &
                    low_bits((u32)(end - seen.first)) & ~low_bits((u32)max_int(lines->cells.begin - seen.first, 0));
        u64 busy = lines->busy & bits_below((index + (1 << lines->grain) - 1) >> lines->grain);
        end = busy ? min_int(index, (last_bit(busy) + 1) << lines->grain) * RECORD_CELLS : 0;
    }
    return seen;
}

/* Takes out the highest cell, and returns it; -1 if there is none. */
INLINE int take_cell(Seen *seen) {
    if (!seen->bits) return -1;
    int bit = 31 - leading_zeros(seen->bits);
    seen->bits ^= 1u << bit;
    return seen->first + bit;
}

INLINE int last_seen(const Lines *lines, int end) {
    Seen seen = seen_below(lines, end);
    return take_cell(&seen);
}

/* For a walk in blocks of `size` tokens, a constant that divides CELL. The first token of the highest block that lies
 * in a seen cell and starts below both `token`, which starts a block, and `end`. Negative if there is none. */
INLINE int seen_block_below(const Lines *lines, int token, int end, int size) {
    if (token % CELL) return token - size;
    return min_int((last_seen(lines, token / CELL) + 1) * CELL - size, (end - 1) & -size);
}

INLINE int count_seen(const Lines *lines, int end) {
    int count = 0;
    NO_UNROLL for (Seen seen = {end, 1}; seen.bits; count += count_bits(seen.bits)) seen =
        seen_below(lines, seen.first);
    return count;
}

/* ---- Over keys, from the diagonal ----
 *
 * Most masks show a query its own key. A walk that starts there gives each row a reference for softmax in its first
 * step. It goes down, and then from the last cell down to where it began. */

typedef struct {
    Seen seen; /* at first no bits, and the cell below which it begins */
    int left;  /* cells */
} KeyWalk;

/* The first key of the next cell, or NO_KEY. */
INLINE int walk_on(KeyWalk *walk, const Lines *lines) {
    if (walk->left-- <= 0) return NO_KEY;
    NO_UNROLL for (int has_wrapped = 0; !walk->seen.bits && has_wrapped < 2; has_wrapped++) {
        walk->seen = seen_below(lines, has_wrapped ? MANY_CELLS : walk->seen.first);
    }
    return take_cell(&walk->seen) * CELL;
}

/* ---- The order of dQ ---- */

/* Of a line's pairs of cells 2 i and 2 i + 1, those with a seen one before the cell `end`, which is even. */
INLINE u32 pairs_below(const MaskSide *side, i64 plane, int line, int end) {
    end = min_int(end, side->record_count * RECORD_CELLS);
    if (end == 0 || line >= side->line_count) return 0;
    MaskRecord record = *record_of(side, plane, line, end - 1);
    return record.pairs_before + count_pairs(record.seen & low_bits((u32)(end - 1) % RECORD_CELLS + 1));
}

/* How many blocks of `keys` keys, one cell or two, visit the tile of `rows` queries at `row` and start before `key`. */
INLINE u32 blocks_before_key(const BuiltMask *mask, i64 plane, Band band, int row, int rows, int keys, int key) {
    Range reach = band_keys(band, row, row + rows);
    if (reach.end <= reach.begin) return 0;
    if (keys == CELL) {
        Lines lines = lines_of_queries(mask, plane, band, row, rows);
        return (u32)count_seen(&lines, key / CELL);
    }
    int begin = reach.begin / keys, end = divide_up(min_int(key, reach.end), keys);
    return pairs_below(&mask->by_query, plane, row / CELL, 2 * end) -
           pairs_below(&mask->by_query, plane, row / CELL, 2 * begin);
}

#endif
