/* The walks of walk.h under a built mask: of the cells that the band reaches, those that are not hidden.
 *
 * A walk goes down, and keeps no state but its last cell. What lies outside the mask's sizes counts as hidden, so a
 * sequence that the mask does not cover reads nothing out of bounds. */
#ifndef WORK_MASK_WALK_H
#define WORK_MASK_WALK_H

#include "mask/cells.h"
#include "ptx/ptx.h"
#include "work/walk.h"

#define MANY_CELLS 0x7fffffff
#define NO_KEY (BAND_UNBOUNDED + CELL) /* starts a cell beyond every sequence */

/* Some cells of one line, or of the union of two adjacent ones. */
typedef struct {
    const MaskRecord *records; /* of the first */
    u64 busy;                  /* as in MaskLine */
    int apart;                 /* records from the first line to the second; 0 if there is one */
    int grain;
    Range cells;
} Lines;

/* The lines of the tokens `own`, which span at most two, and their cells among the other side's tokens `others`. */
INLINE Lines lines_of(const MaskSide *side, i64 plane, Range own, Range others) {
    Lines lines = {side->records, 0, 0, side->grain, {0, 0}};
    int first = own.begin / CELL;
    if (own.end <= own.begin || others.end <= others.begin || first >= side->line_count) return lines;
    int has_two = own.end > (first + 1) * CELL && first + 1 < side->line_count;
    lines.records = record_of(side, plane, first, 0);
    lines.busy = line_of(side, plane, first)->busy | line_of(side, plane, first + has_two)->busy;
    lines.apart = has_two ? side->record_count : 0;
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

/* The highest seen cell in [begin, end), after `*skipped` others, or -1. That count falls by those that it passes. */
INLINE int seen_below(const Lines *lines, int begin, int end, int *skipped) {
    begin = max_int(begin, lines->cells.begin);
    end = min_int(end, lines->cells.end);
    NO_UNROLL while (end > begin) {
        int index = (int)((u32)(end - 1) / RECORD_CELLS), first = index * RECORD_CELLS;
        u32 seen = lines->records[index].seen | lines->records[index + lines->apart].seen;
        seen &= low_bits((u32)(end - first)) & ~low_bits((u32)max_int(begin - first, 0));
        if (count_bits(seen) > *skipped) {
            NO_UNROLL for (; *skipped > 0; --*skipped) seen ^= 1u << last_bit(seen);
            return first + last_bit(seen);
        }
        *skipped -= count_bits(seen);
        u64 busy = lines->busy & bits_below((index + (1 << lines->grain) - 1) >> lines->grain);
        end = busy ? min_int(index, (last_bit(busy) + 1) << lines->grain) * RECORD_CELLS : 0;
    }
    return -1;
}

INLINE int last_seen(const Lines *lines, int end) {
    int none = 0;
    return seen_below(lines, 0, end, &none);
}

INLINE int count_seen(const Lines *lines, int end) {
    int left = MANY_CELLS;
    seen_below(lines, 0, end, &left);
    return MANY_CELLS - left;
}

/* ---- Over keys, from the diagonal ----
 *
 * Most masks show a query its own key. A walk that starts there gives each row a reference for softmax in its first
 * step. It goes down, and then from the last cell down to where it began. */

typedef struct {
    Lines lines;
    int pivot; /* it begins below this cell */
} KeyWalk;

/* The first key of a cell, or NO_KEY. The walk has come down to the cell `end`. */
INLINE int key_below(const KeyWalk *walk, int end, int has_wrapped, int skipped) {
    int cell = -1;
    NO_UNROLL for (; cell < 0 && has_wrapped < 2; has_wrapped++, end = MANY_CELLS) {
        cell = seen_below(&walk->lines, has_wrapped ? walk->pivot : 0, end, &skipped);
    }
    return cell < 0 ? NO_KEY : cell * CELL;
}

INLINE int key_after(const KeyWalk *walk, int key) {
    return key == NO_KEY ? NO_KEY : key_below(walk, key / CELL, key / CELL >= walk->pivot, 0);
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
