/* Builds a mask on a GPU, by the steps of build.h. A lane takes an item of the small steps. A warp takes a record, and
 * evaluates its cells one at a time, two queries in each lane. */
#include "mask/spec.h"
#include "ptx/ptx.h"

enum { LANE_ROWS = CELL / 32, SAMPLED_KEYS = 8 };

INLINE int own_lane(void) { return (int)thread_index(); }
INLINE u64 *cell_words(void) { return (u64 *)shared_memory(); }

INLINE Strips own_strips(const BuildParams *p) {
    Strips strips = {(Value *)(cell_words() + CELL) + (i64)own_lane() * BUILD_LANE_WORDS(p->nodes, p->width), p->width};
    return strips;
}

/* A node's bounds are three words, so with narrow strips so many lanes pool their room, and take turns. */
INLINE int pooled_lanes(const BuildParams *p) { return divide_up(4, p->width); }

INLINE MaskScratch pooled_scratch(const BuildParams *p) {
    Strips strips = own_strips(p);
    strips.values -= (i64)(own_lane() % pooled_lanes(p)) * BUILD_LANE_WORDS(p->nodes, p->width);
    MaskScratch scratch = {strips, (Bounds *)strips.values};
    return scratch;
}

/* ---- Guessing and classifying ---- */

/* The records of an undecided patch are left partial, for classify. */
INLINE void guess_patches(const BuildParams *p, i64 first) {
    NO_UNROLL for (int turn = 0; turn < pooled_lanes(p); turn++) {
        if (own_lane() % pooled_lanes(p) == turn && first + own_lane() < p->items) {
            Patch patch = patch_at(&p->mask, first + own_lane());
            int guess = guess_box(&p->mask.head->source, &patch.box, pooled_scratch(p));
            MaskRecord record = record_of_guess(&patch, guess);
            NO_UNROLL for (int row = patch.rows.begin; row < patch.rows.end; row++) {
                *record_of(&p->mask.by_query, patch.plane, row, patch.columns.begin) = record;
            }
        }
        sync_warp();
    }
}

/* Evaluates the lane's queries of a cell into cell_words, and returns what the whole warp has found. */
INLINE int evaluate(const BuildParams *p, MaskBox cell) {
    u64 *words = cell_words() + (i64)LANE_ROWS * own_lane(), all = bits_below(cell.keys.end - cell.keys.begin);
    cell.rows.begin += LANE_ROWS * own_lane();
    cell.rows.end = min_int(cell.rows.end, cell.rows.begin + LANE_ROWS);
    UNROLL for (int i = 0; i < LANE_ROWS; i++) words[i] = 0;
    if (cell.rows.begin < cell.rows.end) source_words(&p->mask.head->source, &cell, own_strips(p), words);
    int some_seen = 0, some_hidden = 0;
    NO_UNROLL for (int i = 0; i < cell.rows.end - cell.rows.begin; i++) {
        some_seen |= (words[i] & all) != 0;
        some_hidden |= (words[i] & all) != all;
    }
    sync_warp();
    return (warp_any(some_seen) ? SOME_SEEN : 0) | (warp_any(some_hidden) ? SOME_HIDDEN : 0);
}

/* Most partial cells show it in their first keys. */
INLINE int classify_by_warp(const BuildParams *p, MaskBox cell) {
    int end = cell.keys.end, found = 0;
    cell.keys.end = p->nodes ? min_int(cell.keys.begin + SAMPLED_KEYS, end) : end;
    NO_UNROLL for (;; cell.keys.end = end) {
        found = evaluate(p, cell);
        if (found == SOME_OF_EACH || cell.keys.end == end) return found;
    }
}

INLINE void classify(const BuildParams *p, MaskRecord *record, const MaskBox *box) {
    CellBits own = {0, 0};
    NO_UNROLL for (int turn = 0; turn < pooled_lanes(p); turn++) {
        MaskBox cell = cell_of_box(box, own_lane());
        if (own_lane() % pooled_lanes(p) == turn && own_lane() < cells_of_box(box))
            own = guess_cells(&p->mask.head->source, &cell, pooled_scratch(p));
        sync_warp();
    }
    CellBits bits = {warp_ballot((int)(own.some_seen & 1)), warp_ballot((int)(own.some_hidden & 1))};
    NO_UNROLL for (u32 undecided = bits.some_seen & bits.some_hidden; undecided; undecided &= undecided - 1) {
        int cell = first_bit(undecided);
        bits = with_cell(bits, cell, classify_by_warp(p, cell_of_box(box, cell)));
    }
    if (own_lane() == 0) *record = record_of_bits(bits);
}

/* ---- The side by key ---- */

INLINE void transpose_cell_words(void) {
    UNROLL for (int digit = 0; digit < 6; digit++) {
        sync_warp();
        transpose_pair(cell_words(), digit, own_lane());
    }
    sync_warp();
}

INLINE void transpose_patch(const BuildParams *p, i64 index) {
    Patch patch = patch_at(&p->mask, index);
    u64 word = patch_word(&p->mask, &patch, own_lane());
    cell_words()[own_lane()] = word;
    cell_words()[RECORD_CELLS + own_lane()] = 0;
    if (warp_any(word != 0)) transpose_cell_words();
    store_patch_column(&p->mask, &patch, cell_words(), own_lane());
}

/* ---- Slots and bitmaps ---- */

/* Lines take their slots as they come, which spares a running sum. No result depends on that order. */
INLINE void place_line(const BuiltMask *mask, i64 line) {
    int is_by_key = line >= all_lines(mask, &mask->by_query);
    const MaskSide *side = is_by_key ? &mask->by_key : &mask->by_query;
    if (is_by_key) line -= all_lines(mask, &mask->by_query);
    count_line(side, line);
    u32 count = side->lines[line].slot, first = atomic_add(&mask->head->partial_cells[is_by_key], count);
    if ((i64)first + count > mask->shape.slots) mask->head->has_spilled = 1;
    side->lines[line].slot = slot_after(&mask->shape, first, 0);
    place_records(mask, side, line);
}

INLINE void store_own_words(const BuiltMask *mask, const MaskSide *side, u32 slot) {
    UNROLL for (int i = 0; i < LANE_ROWS; i++) store_word(mask, side, slot, cell_words(), LANE_ROWS * own_lane() + i);
}

INLINE void fill(const BuildParams *p, const MaskRecord *record, i64 plane, const MaskBox *box) {
    const BuiltMask *mask = &p->mask;
    NO_UNROLL for (u32 partial = record->partial; partial; partial &= partial - 1) {
        int row = box->rows.begin / CELL, column = box->keys.begin / CELL + first_bit(partial);
        evaluate(p, cell_of_box(box, first_bit(partial)));
        store_own_words(mask, &mask->by_query, cell_slot(record, column));
        transpose_cell_words();
        store_own_words(mask, &mask->by_key, cell_slot(record_of(&mask->by_key, plane, column, row), row));
    }
}

/* ---- The steps ---- */

/* Few records have partial cells, and those lie in stripes. So a warp looks at 32 that are far apart. */
INLINE void take_partial_records(const BuildParams *p) {
    const MaskSide *side = &p->mask.by_query;
    NO_UNROLL for (i64 first = cta_index(); first < p->items; first += 32 * (i64)cta_count()) {
        i64 own = first + own_lane() * (i64)cta_count();
        NO_UNROLL for (u32 found = warp_ballot(own < p->items && side->records[own].partial); found;
                       found &= found - 1) {
            i64 index = first + first_bit(found) * (i64)cta_count(), line = index / side->record_count;
            i64 plane = line / side->line_count;
            int column = (int)(index % side->record_count) * RECORD_CELLS;
            MaskBox box = cell_box(&p->mask.shape, plane, (int)(line % side->line_count), column);
            box.keys = cell_tokens(column, RECORD_CELLS, p->mask.shape.seq_kv);
            if (p->step == STEP_CLASSIFY)
                classify(p, &side->records[index], &box);
            else
                fill(p, &side->records[index], plane, &box);
        }
    }
}

INLINE void take_small_item(const BuildParams *p, i64 item) {
    MaskHead *head = p->mask.head;
    if (p->step == STEP_HEAD) {
        ((u64 *)head)[(i64)p->which * HEAD_PIECE_WORDS + item] = p->piece[item];
    } else if (p->step == STEP_COPY) {
        copy_group(&head->source, p->which, &p->given, item);
    } else if (p->step == STEP_PACK) {
        int cells = p->mask.by_key.line_count, cell = (int)(item % cells);
        pack_cells(head, &p->given, item / cells, cell, cell + 1);
    } else if (p->step == STEP_SORT) {
        sort_blocks(&head->source, item);
    } else {
        place_line(&p->mask, item);
    }
}

KERNEL(regard_build_mask_step, 32, 16, BuildParams) {
    const BuildParams *p = &params;
    if (p->step == STEP_CLASSIFY || p->step == STEP_FILL) {
        take_partial_records(p);
    } else if (p->step == STEP_TRANSPOSE) {
        NO_UNROLL for (i64 patch = cta_index(); patch < p->items; patch += cta_count()) transpose_patch(p, patch);
    } else {
        NO_UNROLL for (i64 first = 32 * (i64)cta_index(); first < p->items; first += 32 * (i64)cta_count()) {
            if (p->step == STEP_GUESS)
                guess_patches(p, first);
            else if (first + own_lane() < p->items)
                take_small_item(p, first + own_lane());
        }
    }
}
