/* What a decode kernel does about bad lengths, offsets and page ids. A good call runs none of the loops here.
 *
 * No counter is zeroed before a decode, so the one thread that reports follows from the call alone. For a length it is
 * the first of the first launch. For a page it belongs to the split that meets the first bad one. */
#ifndef DECODE_FAULTS_H
#define DECODE_FAULTS_H

#include "decode/shares.h"
#include "work/page_faults.h"

/* ---- Lengths: no share holds a spoilt sequence ---- */

INLINE i64 index_of_row(const Call *call, int sequence, int token, int head) {
    return ((call->queries.offsets ? 0 : (i64)sequence * call->queries.tokens) + token) * call->heads_q + head;
}

INLINE void spoil_token(const DecodeParams *p, int sequence, int token) {
    const Call *call = &p->call;
    const u32 four[4] = {SPOILT_BITS, SPOILT_BITS, SPOILT_BITS, SPOILT_BITS};
    const RowPartials written = {0, 0, 1, 0};
    NO_UNROLL for (int head = 0; head < call->heads_q; head++) {
        NO_UNROLL for (int column = 0; column < call->dim_v; column += 8) {
            global_store_words(view_row(&call->o, sequence, token, head) + 2L * column, four);
        }
        if (call->lse.data) *(u32 *)view_row(&call->lse, sequence, token, head) = SPOILT_BITS;
        if (p->partials.rows) p->partials.rows[index_of_row(call, sequence, token, head)] = written;
    }
}

/* Every thread of the first launch calls this, if anything is spoilt. */
INLINE void answer_for_lengths(const DecodeParams *p, int spoils) {
    const Call *call = &p->call;
    int own = (int)(cta_index() * THREADS + thread_index());
    int is_packed = call->queries.offsets != 0, first = is_packed ? own : (int)thread_index();
    NO_UNROLL for (int b = is_packed ? 0 : (int)cta_index(); b < (is_packed ? 1 : call->batch); b += (int)cta_count()) {
        NO_UNROLL for (int token = first; token < call->queries.tokens;
                       token += THREADS * (is_packed ? (int)cta_count() : 1)) {
            if (token_kind(&call->queries, &call->keys, call->batch, spoils, b, token) == TOKEN_SPOILT)
                spoil_token(p, b, token);
        }
    }
    if (own == 0) report_fault(p->mailbox, first_length_fault(&call->queries, &call->keys, call->batch));
}

/* ---- Pages ---- */

INLINE int *mark_of(int worker) { return (int *)shared_memory() + MARKS_OFFSET / 4 + worker; }

/* spoils_of_call, once work has begun. A wide kernel has no room to keep the sums, and leaves it after its one mark. */
#ifdef RESULT
INLINE int spoils_later(void) { return *mark_of(1); }
#else
INLINE int spoils_later(void) { return spoils_of_call(); }
#endif

/* For the first warp of a worker, after a split of a marked sequence. Of all the splits that read a key, the one of
 * item 0 in the first tile of tokens answers for it. */
INLINE void answer_for_pages(const DecodeParams *p, const Split *split) {
    if (split->item > 0 || spoils_later()) return;
    Range keys = split->keys;
    if (split->token > 0) keys.begin = max_int(keys.begin, band_keys(split->sequence.band, 0, split->token).end);
    Fault fault = first_page_fault(&p->pages, split->sequence.index, keys);
    if (!fault.argument || has_earlier_page_fault(&p->pages, &p->call.queries, &p->call.keys, &p->call.window,
                                                  split->sequence.index, keys.begin))
        return;
    if (thread_index() % 32 == 0) report_fault(p->mailbox, fault);
}

#endif
