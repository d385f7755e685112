/* Packs a bias into the cells of a built mask, ahead of the kernels that walk those.
 *
 * One launch writes all that a forward reads. Where a line has several records, it is marked busy throughout and its
 * counts are left out. A backward needs those, and has a second launch for them. Floats always have that, since it
 * also tells whether they were a mask at all. */
#include "mask/bools.h"
#include "mask/pack_spec.h"
#include "work/warp_sums.h"
#if IN_DTYPE
#include "mask/floats.h"
#endif

enum { LANE_WORDS = CELL / 32 };

INLINE int own_lane(void) { return (int)(thread_index() % 32); }
INLINE int own_warp(void) { return (int)(thread_index() / 32); }

INLINE u64 *words_of(int cell) { return (u64 *)shared_memory() + (u32)(cell * CELL); }
INLINE u32 *cell_kinds(void) { return (u32 *)words_of(RECORD_CELLS); }

/* ---- Whether floats are a mask ---- */

#if IN_DTYPE
INLINE u64 warp_or_long(u64 x) { return (u64)warp_or((u32)(x >> 32)) << 32 | warp_or((u32)x); }

/* Every thread of the CTA gives its own, and gets all. */
INLINE Findings gather_findings(Findings own, int warps) {
    Findings *of_warps = (Findings *)(cell_kinds() + RECORD_CELLS);
    Findings all = {warp_or_long(own.shown), warp_or_long(own.low), warp_or(own.has_others)};
    if (own_lane() == 0) of_warps[own_warp()] = all;
    sync_cta();
    NO_UNROLL for (int i = 0; i < warps; i++) all = join_findings(all, of_warps[i]);
    return all;
}

INLINE void give_verdict(const PackParams *p) {
    Findings own = {0, 0, 0};
    i64 lines = plane_count(&p->mask.shape) * p->by_query.lines;
    NO_UNROLL for (i64 line = thread_index(); line < lines; line += (i64)32 * p->warps) {
        Findings whole = {0, 0, 0};
        for (int i = 0; i < p->by_query.records; i++)
            whole = join_findings(whole, p->findings[line * p->by_query.records + i]);
        own.has_others |= (u32)is_no_mask(whole);
    }
    u32 verdict = gather_findings(own, p->warps).has_others ? IS_NO_MASK : IS_MASK;
    if (thread_index() < VERDICTS) p->verdict[thread_index()] = thread_index() == verdict;
}
#endif

/* ---- Records ---- */

typedef struct {
    const MaskSide *side;
    const PackedSide *packed;
    int is_by_key;
    u32 plane;
    int line, record;
} Item;

INLINE Item own_item(const PackParams *p) {
    int is_by_key = cta_index() >= p->items[0];
    const PackedSide *packed = is_by_key ? &p->by_key : &p->by_query;
    u32 index = cta_index() - (is_by_key ? (u32)p->items[0] : 0), line = index / (u32)packed->records;
    Item item = {is_by_key ? &p->mask.by_key : &p->mask.by_query,
                 packed,
                 is_by_key,
                 line / (u32)packed->lines,
                 (int)(line % (u32)packed->lines),
                 (int)(index % (u32)packed->records)};
    return item;
}

/* Each lane gets the words of the cell's queries `lane` and `lane` + 32. Those past the end repeat the last one. */
INLINE void read_bools(u64 *own_words, const PackParams *p, u32 plane, int row, int column) {
    const MaskShape *shape = &p->mask.shape;
    u32 heads = (u32)plane_heads(shape);
    CellBools bools[LANE_WORDS];
    UNROLL for (int i = 0; i < LANE_WORDS; i++) {
        int query = min_int(row * CELL + own_lane() + 32 * i, shape->seq_q - 1);
        BoolRow own = {(const u8 *)view_row(&p->bias, (int)(plane / heads), query, (int)(plane % heads)), p->bias.dim,
                       shape->seq_kv};
        fetch_bools(&bools[i], own, column);
    }
    UNROLL for (int i = 0; i < LANE_WORDS; i++) own_words[i] = pack_bools(&bools[i]);
}

/* A warp leaves a word for each of the cell's queries, and returns its SOME_SEEN and SOME_HIDDEN. */
INLINE u32 read_cell(u64 *words, Findings *of_floats, const PackParams *p, u32 plane, int row, int column) {
    const MaskShape *shape = &p->mask.shape;
    u64 own_words[LANE_WORDS] = {0, 0};
    u32 found = 0;
#if IN_DTYPE
    read_floats(own_words, of_floats, p, plane, row, column, own_lane());
#else
    (void)of_floats;
    read_bools(own_words, p, plane, row, column);
#endif
    UNROLL for (int i = 0; i < LANE_WORDS; i++) {
        u64 word = own_words[i];
        found |= (word ? SOME_SEEN : 0) | (word != bits_below(shape->seq_kv - column * CELL) ? SOME_HIDDEN : 0);
        words[own_lane() + 32 * i] = row * CELL + own_lane() + 32 * i < shape->seq_q ? word : 0;
    }
    return warp_or(found);
}

/* Every thread gets the record. One of floats that are no mask hides all, so that a walk over it costs nothing. */
INLINE MaskRecord read_record(const PackParams *p, Item item) {
    int first = item.record * RECORD_CELLS, cells = min_int(item.packed->cells - first, RECORD_CELLS);
    Findings of_floats = {0, 0, 0};
#if IN_DTYPE
    of_floats.has_others = (u32)sample_has_others(p, item.plane, own_lane());
    if (of_floats.has_others) cells = 0;
#endif
    NO_UNROLL for (int i = own_warp(); i < cells; i += p->warps) {
        u32 found = read_cell(words_of(i), &of_floats, p, item.plane, item.is_by_key ? first + i : item.line,
                              item.is_by_key ? item.line : first + i);
        if (own_lane() == 0) cell_kinds()[i] = found;
    }
#if IN_DTYPE
    of_floats = gather_findings(of_floats, p->warps);
    if (of_floats.has_others) cells = 0;
    if (thread_index() == 0 && !item.is_by_key) p->findings[cta_index()] = of_floats;
#else
    sync_cta();
#endif
    u32 found = own_lane() < cells ? cell_kinds()[own_lane()] : 0;
    CellBits bits = {warp_ballot((found & SOME_SEEN) != 0), warp_ballot((found & SOME_HIDDEN) != 0)};
    MaskRecord record = record_of_bits(bits);
    record.slot = (item.plane * (u32)item.packed->lines + (u32)item.line) * (u32)item.packed->line_slots + (u32)first;
    return record;
}

INLINE void write_bitmaps(const PackParams *p, Item item, MaskRecord record) {
    NO_UNROLL for (int i = own_warp(); i < RECORD_CELLS; i += p->warps) {
        if (!(record.partial & cell_bit(i))) continue;
        UNROLL for (int digit = 0; item.is_by_key && digit < 6; digit++) {
            transpose_pair(words_of(i), digit, own_lane());
            sync_warp();
        }
        UNROLL for (int j = 0; j < LANE_WORDS; j++) {
            store_word(&p->mask, item.side, cell_slot(&record, i), words_of(i), own_lane() + 32 * j);
        }
    }
}

/* Writes the record, and all that are like it. A line's first record brings the line. */
INLINE void write_records(Item item, MaskRecord record, int warps) {
    const MaskSide *side = item.side;
    int lines = side->line_count - item.packed->lines + 1, records = side->record_count - item.packed->records + 1;
    MaskLine whole = {(u32)count_bits(record.seen), record.slot, ALL_BITS};
    NO_UNROLL for (int line = item.line + own_warp(); line < item.line + lines; line += warps) {
        if (item.record == 0 && own_lane() == 0) *line_of(side, item.plane, line) = whole;
        NO_UNROLL for (int i = item.record + own_lane(); i < item.record + records; i += 32) {
            u32 cells = (u32)bits_below(item.packed->cells - i * RECORD_CELLS);
            MaskRecord like = {record.seen & cells, record.partial & cells, record.slot, 0};
            *record_of(side, item.plane, line, i * RECORD_CELLS) = like;
        }
    }
}

/* ---- Totals. Here lines are numbered through all planes. ---- */

INLINE void count_line(const MaskSide *side, i64 line) {
    MaskRecord *records = side->records + line * side->record_count;
    u32 seen = 0, pairs = 0;
    NO_UNROLL for (int first = 0; first < side->record_count; first += 32) {
        int index = first + own_lane();
        u32 cells = index < side->record_count ? records[index].seen : 0,
            through = warp_running_sum(count_pairs(cells));
        if (index < side->record_count) records[index].pairs_before = pairs + through - count_pairs(cells);
        pairs += warp_read(through, 31);
        seen += (u32)count_bits(cells);
    }
    seen = warp_running_sum(seen);
    if (own_lane() == 31) side->lines[line].seen = seen;
}

KERNEL(regard_pack_mask, PACK_THREADS, 1, PackParams) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (params.totals) {
        i64 line = (i64)cta_index() * params.warps + own_warp();
        int is_by_key = line >= params.items[0];
        if (line < params.items[0] + params.items[1])
            count_line(is_by_key ? &params.mask.by_key : &params.mask.by_query, line - is_by_key * params.items[0]);
#if IN_DTYPE
        if (cta_index() == cta_count() - 1) give_verdict(&params);
#endif
        return;
    }
    Item item = own_item(&params);
    MaskRecord record = read_record(&params, item);
    write_bitmaps(&params, item, record);
    write_records(item, record, params.warps);
}
