/* Runs first in a call with lengths: checks them, lists each good sequence's tiles, and fills all other rows of the
 * outputs. The host never reads a length, so a captured graph replays with new ones.
 *
 * With PAGED it lists only the sequences that have many queries, and no bad page. */
#include "work/report.h"
#include "work/schedule.h"
#include "work/warp_sums.h"
#if PAGED
#include "work/page_check.h"
#endif

/* ---- The lists: a counting sort by length ---- */

INLINE u32 *query_buckets(void) { return (u32 *)shared_memory(); }
INLINE u32 *key_buckets(void) { return query_buckets() + SCHEDULE_BUCKETS; }

typedef struct {
    Span q, kv;
    int spoils;
    u32 query_tiles, key_tiles;
} Sequence;

/* Longer sequences get lower buckets. */
INLINE int bucket_of(Span q, Span kv) {
    u32 size = (u32)(q.length + kv.length) | 4;
    int power = 31 - leading_zeros(size);
    /* NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): size is at least 4. */
    return SCHEDULE_BUCKETS - 1 - (4 * power + (int)(size >> (power - 2)) % 4);
}

INLINE u32 tiles_of(const WorkList *list, Span span) {
    return list->entries ? (u32)divide_up(span.length, list->tile_size) : 0;
}

/* One warp turns the buckets' sizes into their starts. */
INLINE void accumulate(u32 *buckets, const WorkList *list, int lane, int spoils) {
    enum { EACH = SCHEDULE_BUCKETS / 32 };
    u32 sizes[EACH], own = 0;
    UNROLL for (int i = 0; i < EACH; i++) own += sizes[i] = buckets[EACH * lane + i];
    u32 end = warp_running_sum(own), start = end - own;
    UNROLL for (int i = 0; i < EACH; i++) {
        buckets[EACH * lane + i] = start;
        start += sizes[i];
    }
    if (lane == 31 && list->entries) *list->count = spoils == SPOILS_CALL ? 0 : end;
}

INLINE Sequence sequence_at(const ScheduleParams *p, int index, int is_spoilt WITH_PAGES(, int has_bad_page)) {
    Extent q = sequence_extent(&p->queries, index), kv = sequence_extent(&p->keys, index);
    Sequence sequence = {q.span, kv.span, q.spoils | kv.spoils | is_spoilt, 0, 0};
    if (sequence.spoils || q.span.length + kv.span.length == 0) return sequence;
#if PAGED
    if (q.span.length < p->paged.least_queries) return sequence;
    if (has_bad_page && first_page_fault(&p->paged.pages, index, prefilled_keys(p, index)).argument) return sequence;
#endif
    sequence.query_tiles = tiles_of(&p->query_list, q.span);
    sequence.key_tiles = tiles_of(&p->key_list, kv.span);
    return sequence;
}

/* Returns the tiles that the sequence's bucket had before. */
INLINE u32 add_to_bucket(u32 *buckets, const Sequence *sequence, u32 tiles) {
    return tiles ? atomic_add(&buckets[bucket_of(sequence->q, sequence->kv)], tiles) : 0;
}

/* Returns what the call's lengths spoil. Every CTA finds that out for itself, and CTA 0 counts tiles meanwhile. */
INLINE int survey(const ScheduleParams *p WITH_PAGES(, int has_bad_page)) {
    u32 *warp_spoils = key_buckets() + SCHEDULE_BUCKETS;
    int thread = (int)thread_index(), lane = thread % 32, spoils = SPOILS_NOTHING;
    if (thread < 2 * SCHEDULE_BUCKETS) query_buckets()[thread] = 0;
    sync_cta();
    NO_UNROLL for (int b = thread; b < p->batch; b += p->threads) {
        Sequence sequence = sequence_at(p, b, 0 WITH_PAGES(, has_bad_page));
        spoils |= sequence.spoils;
        if (cta_index() > 0) continue;
        add_to_bucket(query_buckets(), &sequence, sequence.query_tiles);
        add_to_bucket(key_buckets(), &sequence, sequence.key_tiles);
    }
    spoils = spoils_of_warp(spoils);
    if (lane == 0) warp_spoils[thread / 32] = (u32)spoils;
    sync_cta();
    return spoils_of_warp(32 * lane < p->threads ? (int)warp_spoils[lane] : SPOILS_NOTHING);
}

INLINE void write_entries(const WorkList *list, WorkEntry entry) {
    for (int i = 0; i < entry.tiles; i++) list->entries[entry.first + i] = entry;
}

INLINE void build_lists(const ScheduleParams *p, int spoils WITH_PAGES(, int has_bad_page)) {
    int thread = (int)thread_index();
    if (thread < 32)
        accumulate(query_buckets(), &p->query_list, thread, spoils);
    else if (thread < 64)
        accumulate(key_buckets(), &p->key_list, thread - 32, spoils);
    sync_cta();

    NO_UNROLL for (int b = thread; b < p->batch; b += p->threads) {
        Sequence sequence = sequence_at(p, b, spoils == SPOILS_CALL WITH_PAGES(, has_bad_page));
        u32 first = add_to_bucket(query_buckets(), &sequence, sequence.query_tiles);
        WorkEntry entry = {b, first, first, (int)sequence.query_tiles, sequence.q, sequence.kv};
        p->first_query_tiles[b] = sequence.spoils ? SPOILT_BITS : first;
        write_entries(&p->query_list, entry);
        entry.first = add_to_bucket(key_buckets(), &sequence, sequence.key_tiles);
        entry.tiles = (int)sequence.key_tiles;
        write_entries(&p->key_list, entry);
    }
}

/* ---- Padding, and spoilt rows ---- */

INLINE void fill_token(const Padding *padding, int sequence, int token, u32 value, int lane) {
    u32 four[4] = {value, value, value, value}, pieces = (u32)padding->pieces;
    NO_UNROLL for (u32 head = (u32)lane / pieces, piece = (u32)lane % pieces; head < (u32)padding->heads;
                   head += (piece + 32) / pieces, piece = (piece + 32) % pieces) {
        char *to = view_row(&padding->view, sequence, token, (int)head) + piece * padding->view.dim;
        if (padding->piece_bytes == 16)
            global_store_words(to, four);
        else if (padding->piece_bytes == 4)
            *(u32 *)to = value;
        else if (padding->piece_bytes == 2)
            *(u16 *)to = (u16)value;
        else
            *(u8 *)to = (u8)value;
    }
}

/* Each lane tests a token, and then the whole warp fills those that are not in use. */
INLINE void fill_side(const ScheduleParams *p, int on_keys, int spoils) {
    const Lengths *lengths = on_keys ? &p->keys : &p->queries, *other_side = on_keys ? &p->queries : &p->keys;
    if (!spoils && !lengths->offsets && !lengths->used) return;
    int lane = (int)thread_index() % 32;
    u32 warps = (u32)p->threads / 32, chunks = on_keys ? p->key_chunks : p->query_chunks;
    u32 chunks_each = (u32)divide_up(lengths->tokens, SCHEDULE_CHUNK);
    NO_UNROLL for (u32 chunk = (cta_index() - 1) * warps + thread_index() / 32; chunk < chunks;
                   chunk += (cta_count() - 1) * warps) {
        int sequence = (int)(chunk / chunks_each), token = (int)(chunk % chunks_each * SCHEDULE_CHUNK);
        int kind = TOKEN_IN_USE;
        if (lane < SCHEDULE_CHUNK && token + lane < lengths->tokens)
            kind = token_kind(lengths, other_side, p->batch, spoils, sequence, token + lane);
        u32 spoilt = warp_ballot(kind == TOKEN_SPOILT);
        for (u32 found = warp_ballot(kind != TOKEN_IN_USE); found; token++, found >>= 1, spoilt >>= 1)
            for (int i = 0; i < p->paddings; i++)
                if ((found & 1) && p->padding[i].on_keys == on_keys)
                    fill_token(&p->padding[i], sequence, token, spoilt & 1 ? SPOILT_BITS : p->padding[i].value, lane);
    }
}

#if PAGED
/* Each warp takes a sequence. If that has a bad page, its rows get NaN. A bad length is reported in its place. */
INLINE void answer_for_pages(const ScheduleParams *p, int spoils) {
    const PagedBatch *paged = &p->paged;
    int lane = (int)thread_index() % 32;
    NO_UNROLL for (int b = (int)thread_index() / 32; b < p->batch; b += p->threads / 32) {
        Range keys = prefilled_keys(p, b);
        Fault fault = first_page_fault(&paged->pages, b, keys);
        if (!fault.argument) continue;
        Span rows = sequence_span(&p->queries, b);
        NO_UNROLL for (int token = rows.start; token < rows.start + rows.length; token++) {
            NO_UNROLL for (int i = 0; i < p->paddings; i++) fill_token(&p->padding[i], b, token, SPOILT_BITS, lane);
        }
        if (lane == 0 && !spoils &&
            !has_earlier_page_fault(&paged->pages, &p->queries, &p->keys, &paged->window, b, keys.begin))
            report_fault(p->mailbox, fault);
    }
}

INLINE void mark_rows(const ScheduleParams *p) {
    const RowPartials written = {0, 0, 1, 0};
    u32 threads = (u32)p->threads;
    NO_UNROLL for (u32 row = (cta_index() - 1) * threads + thread_index(); row < p->paged.row_count;
                   row += (cta_count() - 1) * threads) {
        p->paged.rows[row] = written;
    }
}
#endif

KERNEL(regard_schedule, SCHEDULE_THREADS, 1, ScheduleParams) {
    let_next_kernel_start();
    WITH_PAGES(int has_bad_page = cta_index() == 0 && prefills_a_bad_page(&params);)
    int spoils = params.query_list.entries ? survey(&params WITH_PAGES(, has_bad_page)) : SPOILS_NOTHING;
    if (cta_index() > 0) {
        WITH_PAGES(mark_rows(&params);)
        NO_UNROLL for (int on_keys = 0; on_keys < 2; on_keys++) fill_side(&params, on_keys, spoils);
        return;
    }
    if (thread_index() == 0 && params.ticket) *params.ticket = 0;
    if (thread_index() == 0 && params.out_amax) *params.out_amax = spoils ? SPOILT_BITS : 0;
    int idles = params.condition && !*params.condition;
    if (params.query_list.entries) build_lists(&params, idles ? SPOILS_CALL : spoils WITH_PAGES(, has_bad_page));
    WITH_PAGES(if (has_bad_page) answer_for_pages(&params, spoils);)
    /* With no sequence, the one offset is in no extent. */
    if (thread_index() == 0 && (spoils || params.batch == 0))
        report_fault(params.mailbox, first_length_fault(&params.queries, &params.keys, params.batch));
}
