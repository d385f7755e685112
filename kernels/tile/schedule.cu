/* Runs first in a call with lengths: lists each sequence's tiles, and fills the rows of the outputs that belong to no
 * sequence. The host never reads a length, so a captured graph replays with new ones. */
#include "ptx/ptx.h"
#include "tile/schedule.h"

/* ---- The lists: a counting sort by length ---- */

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
INLINE void accumulate(u32 *buckets, const WorkList *list, int lane) {
    enum { EACH = SCHEDULE_BUCKETS / 32 };
    u32 sizes[EACH], own = 0;
    UNROLL for (int i = 0; i < EACH; i++) own += sizes[i] = buckets[EACH * lane + i];
    u32 end = own;
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        u32 before = warp_read(end, max_int(lane - distance, 0));
        if (lane >= distance) end += before;
    }
    u32 start = end - own;
    UNROLL for (int i = 0; i < EACH; i++) {
        buckets[EACH * lane + i] = start;
        start += sizes[i];
    }
    if (lane == 31 && list->entries) *list->count = end;
}

INLINE void write_entries(const WorkList *list, WorkEntry entry) {
    for (int i = 0; i < entry.tiles; i++) list->entries[entry.first + i] = entry;
}

INLINE void build_lists(const ScheduleParams *p) {
    u32 *query_buckets = (u32 *)shared_memory(), *key_buckets = query_buckets + SCHEDULE_BUCKETS;
    int thread = (int)thread_index();
    for (int i = thread; i < SCHEDULE_SHARED / 4; i += SCHEDULE_THREADS) query_buckets[i] = 0;
    sync_block();

    /* Offsets that fall can let sequences overlap. A call whose lists would then overflow gets no work. */
    u32 *totals = key_buckets + SCHEDULE_BUCKETS, *overflows = totals + 2;
    for (int b = thread; b < p->batch; b += SCHEDULE_THREADS) {
        Span q = sequence_span(&p->queries, b), kv = sequence_span(&p->keys, b);
        u32 query_tiles = tiles_of(&p->query_list, q), key_tiles = tiles_of(&p->key_list, kv);
        atomic_add(&query_buckets[bucket_of(q, kv)], query_tiles);
        atomic_add(&key_buckets[bucket_of(q, kv)], key_tiles);
        if (atomic_add(&totals[0], query_tiles) + query_tiles > p->query_list.capacity ||
            atomic_add(&totals[1], key_tiles) + key_tiles > p->key_list.capacity)
            atomic_add(overflows, 1);
    }
    sync_block();
    if (*overflows) {
        for (int b = thread; b < p->batch; b += SCHEDULE_THREADS) p->first_query_tiles[b] = ~0u;
        if (thread == 0) *p->query_list.count = 0;
        if (thread == 0 && p->key_list.entries) *p->key_list.count = 0;
        return;
    }
    if (thread < 32)
        accumulate(query_buckets, &p->query_list, thread);
    else if (thread < 64)
        accumulate(key_buckets, &p->key_list, thread - 32);
    sync_block();

    for (int b = thread; b < p->batch; b += SCHEDULE_THREADS) {
        Span q = sequence_span(&p->queries, b), kv = sequence_span(&p->keys, b);
        u32 query_tiles = tiles_of(&p->query_list, q), key_tiles = tiles_of(&p->key_list, kv);
        u32 first = atomic_add(&query_buckets[bucket_of(q, kv)], query_tiles);
        WorkEntry entry = {b, first, first, (int)query_tiles, q, kv};
        p->first_query_tiles[b] = first;
        write_entries(&p->query_list, entry);
        entry.first = atomic_add(&key_buckets[bucket_of(q, kv)], key_tiles);
        entry.tiles = (int)key_tiles;
        write_entries(&p->key_list, entry);
    }
}

/* ---- Padding ---- */

INLINE void fill_token(const Padding *padding, int sequence, int token, int lane) {
    u32 four[4] = {padding->value, padding->value, padding->value, padding->value};
    u32 head = (u32)lane / (u32)padding->pieces, piece = (u32)lane % (u32)padding->pieces;
    u32 heads_on = 32 / (u32)padding->pieces, pieces_on = 32 % (u32)padding->pieces;
    while (head < (u32)padding->heads) {
        char *to = view_row(&padding->view, sequence, token, (int)head) + piece * padding->view.dim;
        if (padding->piece_bytes == 16)
            global_store_words(to, four);
        else if (padding->piece_bytes == 4)
            *(u32 *)to = padding->value;
        else if (padding->piece_bytes == 2)
            *(u16 *)to = (u16)padding->value;
        else
            *(u8 *)to = (u8)padding->value;
        head += heads_on;
        piece += pieces_on;
        if (piece >= (u32)padding->pieces) {
            piece -= (u32)padding->pieces;
            head++;
        }
    }
}

/* Each lane tests a token, and then the whole warp fills those that are padding. */
INLINE void fill_padding(const ScheduleParams *p, u32 block) {
    enum { WARP_TOKENS = SCHEDULE_TOKENS / (SCHEDULE_THREADS / 32) };
    int on_keys = block >= p->query_blocks, lane = (int)thread_index() % 32;
    const Lengths *lengths = on_keys ? &p->keys : &p->queries;
    if (on_keys) block -= p->query_blocks;
    u32 blocks_each = (u32)divide_up(lengths->tokens, SCHEDULE_TOKENS);
    int sequence = (int)(block / blocks_each);
    int first = (int)(block % blocks_each * SCHEDULE_TOKENS + thread_index() / 32 * WARP_TOKENS);

    int tested = lane < WARP_TOKENS && first + lane < lengths->tokens;
    u32 found = warp_ballot(tested && is_padding(lengths, p->batch, sequence, first + lane));
    for (int token = first; found; token++, found >>= 1)
        for (int i = 0; i < p->paddings; i++)
            if ((found & 1) && p->padding[i].on_keys == on_keys) fill_token(&p->padding[i], sequence, token, lane);
}

KERNEL(regard_schedule, SCHEDULE_THREADS, 1, ScheduleParams) {
    let_next_kernel_start();
    if (block_index() > 0) {
        fill_padding(&params, block_index() - 1);
        return;
    }
    if (thread_index() == 0 && params.ticket) *params.ticket = 0;
    if (thread_index() == 0 && params.out_amax) *params.out_amax = 0;
    if (params.query_list.entries) build_lists(&params);
}
