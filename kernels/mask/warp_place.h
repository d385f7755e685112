/* How a GPU's warps write the lines, their records and the bitmaps, from the notes that warp_classify.h leaves.
 *
 * A warp takes a line, and a lane a record. Until it is filled, a bitmap holds the place of its cell. */
#ifndef MASK_WARP_PLACE_H
#define MASK_WARP_PLACE_H

#include "mask/warp_classify.h"

/* A lane reads this many guesses at once, into two bits each. */
enum { LANE_GUESSES = 16, GUESSED_RECORDS = 32 * LANE_GUESSES };

typedef struct {
    const MaskSide *side;
    int is_by_key;
    i64 plane;
    int line;
} Line;

INLINE CellPlace place_in_line(Line line, int cell) {
    CellPlace at = {line.plane, line.is_by_key ? cell : line.line, line.is_by_key ? line.line : cell};
    return at;
}

INLINE MaskRecord *record_in_line(Line line, int record) {
    return record_of(line.side, line.plane, line.line, 0) + record;
}

INLINE CellPlace *noted_place(const MaskSide *side, u32 slot) {
    return (CellPlace *)(side->bitmaps + (i64)slot * CELL);
}

/* About the patches of the lane's records from `first` on. It is 0 past the line's end. */
INLINE u32 read_guesses(const BuiltMask *mask, Line line, int first) {
    CellPlace at = place_in_line(line, 0);
    at.row -= at.row % RECORD_CELLS;
    const MaskRecord *leaders = record_at(mask, at);
    i64 stride = line.is_by_key ? (i64)RECORD_CELLS * mask->by_query.record_count : 1;
    u32 each[LANE_GUESSES], guesses = 0;
    UNROLL for (int i = 0; i < LANE_GUESSES; i++) {
        int record = first + 32 * i + own_lane();
        each[i] = record < line.side->record_count ? leaders[record * stride].pairs_before : 0;
    }
    UNROLL for (int i = 0; i < LANE_GUESSES; i++) guesses |= each[i] << 2 * i;
    return guesses;
}

/* Each of `lanes` gets the record by key that is so far after `first`, from a bit of each of its patch's rows. */
INLINE MaskRecord gather_records(const BuiltMask *mask, Line line, int first, u32 lanes) {
    MaskRecord own = {0, 0, 0, 0};
    NO_UNROLL for (; lanes; lanes &= lanes - 1) {
        CellPlace at = place_in_line(line, (first + first_bit(lanes)) * RECORD_CELLS + own_lane());
        int is_there = at.row < mask->by_query.line_count;
        u32 seen = is_there ? record_at(mask, at)->seen : 0, partial = is_there ? record_at(mask, at)->partial : 0;
        seen = warp_ballot((seen & cell_bit(line.line)) != 0);
        partial = warp_ballot((partial & cell_bit(line.line)) != 0);
        if (own_lane() != first_bit(lanes)) continue;
        own.seen = seen;
        own.partial = partial;
    }
    return own;
}

/* Only undecided patches have partial cells. By key, their records are written here. */
INLINE u32 count_partial_cells(const BuiltMask *mask, Line line, u32 first_guesses) {
    u32 count = 0, guesses = first_guesses;
    NO_UNROLL for (int first = 0; first < line.side->record_count; first += 32, guesses >>= 2) {
        if (first && first % GUESSED_RECORDS == 0) guesses = read_guesses(mask, line, first);
        int is_undecided = (guesses & 3) == SOME_OF_EACH;
        if (line.is_by_key) {
            MaskRecord record = gather_records(mask, line, first, warp_ballot(is_undecided));
            if (is_undecided) *record_in_line(line, first + own_lane()) = record;
            count += (u32)count_bits(record.partial);
        } else if (is_undecided) {
            count += (u32)count_bits(record_in_line(line, first + own_lane())->partial);
        }
    }
    return warp_total(count);
}

/* Lines take their slots as they come, which spares a running sum. No result depends on that order. */
INLINE u32 take_slots(const BuiltMask *mask, Line line, u32 count) {
    u32 first = 0;
    if (own_lane() == 0 && count) {
        first = atomic_add(&mask->head->partial_cells[line.is_by_key], count);
        if ((i64)first + count > mask->shape.slots) mask->head->has_spilled = 1;
    }
    return slot_after(&mask->shape, warp_read(first, 0), 0);
}

INLINE void note_partial_cells(const BuiltMask *mask, Line line, int index, MaskRecord record) {
    NO_UNROLL for (; record.partial && record.slot < (u32)mask->shape.slots; record.partial &= record.partial - 1) {
        *noted_place(line.side, record.slot++) = place_in_line(line, index * RECORD_CELLS + first_bit(record.partial));
    }
}

INLINE void place_line(const BuiltMask *mask, Line line) {
    const MaskSide *side = line.side;
    int cells = line.is_by_key ? mask->by_query.line_count : mask->by_key.line_count;
    u32 guesses = read_guesses(mask, line, 0);
    MaskLine total = {0, take_slots(mask, line, count_partial_cells(mask, line, guesses)), 0};
    u32 slot = total.slot, pairs = 0;
    NO_UNROLL for (int first = 0; first < side->record_count; first += 32, guesses >>= 2) {
        if (first && first % GUESSED_RECORDS == 0) guesses = read_guesses(mask, line, first);
        int index = first + own_lane(), guess = (int)(guesses & 3);
        MaskRecord record = record_of_guess(cells - index * RECORD_CELLS, guess);
        if (guess == SOME_OF_EACH) record = *record_in_line(line, index);
        record.slot = slot;
        record.pairs_before = pairs;
        if (warp_any(record.seen != 0)) {
            /* One running sum counts both the partial cells and, in its high half, the pairs. */
            u32 own = (u32)count_bits(record.partial) | count_pairs(record.seen) << 16;
            u32 through = warp_running_sum(own), all = warp_read(through, 31);
            record.slot = slot_after(&mask->shape, slot, (through - own) & 0xFFFF);
            record.pairs_before += (through - own) >> 16;
            slot = slot_after(&mask->shape, slot, all & 0xFFFF);
            pairs += all >> 16;
            total.seen += (u32)count_bits(record.seen);
            if (record.seen) total.busy |= 1ull << (index >> side->grain);
            note_partial_cells(mask, line, index, record);
        }
        if (index < side->record_count) *record_in_line(line, index) = record;
    }
    total.seen = warp_total(total.seen);
    u32 low = warp_or((u32)total.busy);
    total.busy = (u64)warp_or((u32)(total.busy >> 32)) << 32 | low;
    if (own_lane() == 0) *line_of(side, line.plane, line.line) = total;
}

/* Placing a line of leaders overwrites their guesses, so those lines have a later launch of their own. */
INLINE void place_item(const BuildParams *p, i64 item) {
    const BuiltMask *mask = &p->mask;
    int is_for_leaders = p->step == STEP_PLACE_LEADERS;
    int is_by_key = !is_for_leaders && item >= all_lines(mask, &mask->by_query);
    Line line = {is_by_key ? &mask->by_key : &mask->by_query, is_by_key,
                 is_by_key ? item - all_lines(mask, &mask->by_query) : item, 0};
    line.line = take_digit(&line.plane, is_for_leaders ? mask->by_key.record_count : line.side->line_count);
    if (is_for_leaders) line.line *= RECORD_CELLS;
    if (item == 0 && own_lane() == 0) *undecided_count(mask) = 0;
    if (is_for_leaders || is_by_key || line.line % RECORD_CELLS) place_line(mask, line);
}

/* ---- Bitmaps ---- */

INLINE void transpose_cell_words(void) {
    UNROLL for (int digit = 0; digit < 6; digit++) {
        sync_warp();
        transpose_pair(cell_words(), digit, own_lane());
    }
    sync_warp();
}

INLINE void store_own_words(const BuiltMask *mask, const MaskSide *side, u32 slot) {
    UNROLL for (int i = 0; i < LANE_ROWS; i++) store_word(mask, side, slot, cell_words(), own_lane() + 32 * i);
}

/* A side whose slot is shape.slots is left out. */
INLINE void fill_cell(const BuildParams *p, CellPlace at, u32 by_query, u32 by_key) {
    const BuiltMask *mask = &p->mask;
    Sample sample = {box_of_cells(&mask->shape, at.plane, at.row, 1, at.column, 1), CELL, 1};
    u64 words[LANE_ROWS], keys = bits_below(sample.box.keys.end - sample.box.keys.begin);
    evaluate_sample(p, &sample, words);
    sync_warp(); /* every lane has read the cell's place */
    UNROLL for (int i = 0; i < LANE_ROWS; i++) {
        int row = own_lane() + 32 * i;
        cell_words()[row] = sample.box.rows.begin + row < sample.box.rows.end ? words[i] & keys : 0;
    }
    store_own_words(mask, &mask->by_query, by_query);
    transpose_cell_words();
    store_own_words(mask, &mask->by_key, by_key);
}

/* A warp takes a slot by query, and fills its cell's bitmaps on both sides. If the mask has spilled, the sides have
 * room for different cells, and each is filled for itself. */
INLINE void fill_bitmaps(const BuildParams *p) {
    const BuiltMask *mask = &p->mask;
    u32 slots = (u32)mask->shape.slots;
    int has_spilled = mask->head->has_spilled;
    i64 items = has_spilled ? 2 * (i64)slots : mask->head->partial_cells[0];
    NO_UNROLL for (i64 item = cta_index(); item < items; item += cta_count()) {
        u32 by_query = (u32)min_i64(item, slots), by_key = item < slots ? slots : (u32)(item - slots);
        CellPlace at = *(item < slots ? noted_place(&mask->by_query, by_query) : noted_place(&mask->by_key, by_key));
        if (!has_spilled) by_key = cell_slot(record_of(&mask->by_key, at.plane, at.column, at.row), at.row);
        fill_cell(p, at, by_query, by_key);
    }
}

#endif
