/* How a GPU's warps classify cells: patches by bounds, then the cells of the undecided ones, then by evaluation.
 *
 * Until the lines are placed, a build keeps its notes in the mask itself:
 *
 *   - A patch's leader, its first record by query, has the guess about the patch in `pairs_before`.
 *   - Only the records by query of undecided patches are written. Their `slot` has the cells that need evaluation.
 *   - The records by key, of which there is at least one for each patch, hold a list of the undecided patches.
 *   - The head's `reserved` counts those. */
#ifndef MASK_WARP_CLASSIFY_H
#define MASK_WARP_CLASSIFY_H

#include "mask/warp_cell.h"

enum { PATCH_CELLS = RECORD_CELLS * RECORD_CELLS };

/* A cell, or the first of a patch. */
typedef struct ALIGNED(16) {
    i64 plane;
    int row, column;
} CellPlace;

STATIC_ASSERT(sizeof(CellPlace) == sizeof(MaskRecord), "a patch is listed in a record's room");

INLINE CellPlace *undecided_patches(const BuiltMask *mask) { return (CellPlace *)mask->by_key.records; }
INLINE u32 *undecided_count(const BuiltMask *mask) { return (u32 *)&mask->head->reserved; }

INLINE MaskRecord *record_at(const BuiltMask *mask, CellPlace at) {
    return record_of(&mask->by_query, at.plane, at.row, at.column);
}

/* ---- Bounds. A lane goes down a column of boxes, and bounds the nodes that do not read the query once. ---- */

/* How far down it goes, out of `most`, if there are so many steps for all warps together. */
INLINE int depth_of(i64 steps, int most) { return (int)clamp_i64(floor_divide(steps, cta_count()) + 1, 1, most); }

/* For a long function the lanes share their room, and take turns. */
INLINE int guess_by_lanes(const BuildParams *p, const MaskBox *box, int is_wanted, int is_first) {
    const MaskSource *source = &p->mask.head->source;
    int lanes = p->bounding_lanes, guess = 0, changed = is_first || lanes < 32 ? 0 : READS_QUERY;
    int room = (own_lane() & (lanes - 1)) * LANE_BOUNDS_BYTES(source->function.node_count);
    NO_UNROLL for (int turn = 0; turn < 32; turn += lanes) {
        if (is_wanted && (own_lane() & -lanes) == turn)
            guess = guess_box(source, box, changed, (Bounds *)((char *)shared_memory() + room));
        sync_warp();
    }
    return guess;
}

INLINE void note_patch(const BuiltMask *mask, CellPlace at, int guess) {
    if (guess) record_at(mask, at)->pairs_before = (u32)guess;
    u32 undecided = warp_ballot(guess == SOME_OF_EACH), first = 0;
    if (!undecided) return;
    if (own_lane() == 0) first = atomic_add(undecided_count(mask), (u32)count_bits(undecided));
    first = warp_read(first, 0) + (u32)count_bits(undecided & bits_below(own_lane()));
    if (guess == SOME_OF_EACH) undecided_patches(mask)[first] = at;
}

INLINE void guess_patches(const BuildParams *p) {
    const BuiltMask *mask = &p->mask;
    int down = mask->by_key.record_count;
    i64 columns = patch_columns(mask), warps = patch_column_warps(mask);
    int depth = depth_of(warps * down, down), parts = divide_up(down, depth);
    NO_UNROLL for (i64 item = cta_index(); item < warps * parts; item += cta_count()) {
        i64 own = item;
        int first = take_digit(&own, parts) * depth;
        own = 32 * own + own_lane();
        CellPlace at = {own, 0, 0};
        at.column = take_digit(&at.plane, mask->by_query.record_count) * RECORD_CELLS;
        NO_UNROLL for (int patch = first; patch < min_int(first + depth, down); patch++) {
            at.row = patch * RECORD_CELLS;
            MaskBox box = box_of_cells(&mask->shape, at.plane, at.row, RECORD_CELLS, at.column, RECORD_CELLS);
            note_patch(mask, at, guess_by_lanes(p, &box, own < columns, patch == first));
        }
    }
}

/* Exact. Neighbouring lanes read neighbouring words. */
INLINE int classify_dense(const MaskSource *source, const MaskBox *cell) {
    enum { AT_ONCE = 16 };
    const u64 *words = (const u64 *)source_row(source, 0, cell, cell->rows.begin) + cell->keys.begin / CELL;
    i64 stride = source->function.arrays[0].strides[2];
    int rows = cell->rows.end - cell->rows.begin;
    u64 in_any = 0, in_each = ALL_BITS, all = bits_below(cell->keys.end - cell->keys.begin);
    NO_UNROLL for (int first = 0; first < rows; first += AT_ONCE) {
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            u64 word = words[min_int(first + i, rows - 1) * stride];
            in_any |= word;
            in_each &= word;
        }
    }
    return found_in_word(in_any, all) | found_in_word(in_each, all);
}

/* A lane takes some queries of lists, and a cell of any other source. */
INLINE CellBits guess_record(const BuildParams *p, MaskBox box, int is_first) {
    const MaskSource *source = &p->mask.head->source;
    int kind = p->mask.shape.kind, cells = cells_of_box(&box), guess = 0;
    if (kind == MASK_INTERVALS || kind == MASK_BLOCKS) {
        box.rows.begin += LANE_ROWS * own_lane();
        box.rows.end = min_int(box.rows.end, box.rows.begin + LANE_ROWS);
        CellBits bits = guess_lists(source, &box);
        bits.some_seen = warp_or(bits.some_seen);
        bits.some_hidden = warp_or(bits.some_hidden);
        return bits;
    }
    MaskBox cell = cell_of_box(&box, own_lane());
    if (kind == MASK_FUNCTION)
        guess = guess_by_lanes(p, &cell, own_lane() < cells, is_first);
    else if (own_lane() < cells)
        guess = classify_dense(source, &cell);
    CellBits bits = {warp_ballot(guess & SOME_SEEN), warp_ballot(guess & SOME_HIDDEN)};
    return bits;
}

INLINE void guess_records(const BuildParams *p) {
    const BuiltMask *mask = &p->mask;
    i64 patches = *undecided_count(mask);
    int depth = depth_of(patches * RECORD_CELLS, RECORD_CELLS / 4), parts = divide_up(RECORD_CELLS, depth);
    NO_UNROLL for (i64 item = cta_index(); item < patches * parts; item += cta_count()) {
        i64 patch = item;
        int skipped = take_digit(&patch, parts) * depth;
        CellPlace at = undecided_patches(mask)[patch];
        int first = at.row + skipped;
        int end = min_int(at.row + min_int(skipped + depth, RECORD_CELLS), mask->by_query.line_count);
        NO_UNROLL for (at.row = first; at.row < end; at.row++) {
            MaskBox box = box_of_cells(&mask->shape, at.plane, at.row, 1, at.column, RECORD_CELLS);
            MaskRecord record = record_of_bits(guess_record(p, box, at.row == first));
            record.slot = record.partial;
            record.pairs_before = SOME_OF_EACH;
            if (own_lane() == 0) *record_at(mask, at) = record;
        }
    }
}

/* ---- Evaluation ---- */

/* Most partial cells show it in a few keys, from the first to the last. */
INLINE int classify_by_warp(const BuildParams *p, CellPlace at) {
    int is_sampled = p->mask.shape.kind == MASK_FUNCTION;
    Sample sample = {box_of_cells(&p->mask.shape, at.plane, at.row, 1, at.column, 1), 0, 0};
    NO_UNROLL for (;; is_sampled = 0) {
        sample.keys = is_sampled ? COMPARED_KEYS : CELL;
        sample.key_step = is_sampled ? (CELL - 1) / (COMPARED_KEYS - 1) : 1;
        u64 words[LANE_ROWS], all = evaluate_sample(p, &sample, words);
        int own = found_in_word(words[0], all) | found_in_word(words[1], all);
        int found = warp_any(own & SOME_SEEN) ? SOME_SEEN : 0;
        found |= warp_any(own & SOME_HIDDEN) ? SOME_HIDDEN : 0;
        if (found == SOME_OF_EACH || !is_sampled) return found;
    }
}

/* It passes for partial so far. Other warps settle its neighbours. */
INLINE void settle_cell(const BuildParams *p, CellPlace at) {
    int found = classify_by_warp(p, at);
    if (own_lane() != 0 || found == SOME_OF_EACH) return;
    MaskRecord *record = record_at(&p->mask, at);
    atomic_add(&record->partial, 0 - cell_bit(at.column));
    if (found == SOME_HIDDEN) atomic_add(&record->seen, 0 - cell_bit(at.column));
}

/* The undecided cells lie in stripes. So a warp looks at 32 that are far apart, and evaluates them in turn. */
INLINE void settle_cells(const BuildParams *p) {
    const BuiltMask *mask = &p->mask;
    i64 cells = (i64)*undecided_count(mask) * PATCH_CELLS;
    NO_UNROLL for (i64 first = cta_index(); first < cells; first += 32 * (i64)cta_count()) {
        i64 own = first + own_lane() * (i64)cta_count();
        CellPlace at = undecided_patches(mask)[min_i64(own, cells - 1) / PATCH_CELLS];
        at.row += (int)(own % PATCH_CELLS) / RECORD_CELLS;
        at.column += (int)(own % RECORD_CELLS);
        int is_undecided =
            own < cells && at.row < mask->by_query.line_count && record_at(mask, at)->slot & cell_bit(at.column);
        NO_UNROLL for (u32 lanes = warp_ballot(is_undecided); lanes; lanes &= lanes - 1) {
            CellPlace next;
            next.plane = (i64)warp_read_wide((u64)at.plane, first_bit(lanes));
            next.row = (int)warp_read((u32)at.row, first_bit(lanes));
            next.column = (int)warp_read((u32)at.column, first_bit(lanes));
            settle_cell(p, next);
        }
    }
}

#endif
