/* From the scores of a split's block to masked logits. */
#ifndef DECODE_LOGITS_H
#define DECODE_LOGITS_H

#include "decode/rows.h"
#include "decode/widen.h"
#include "score/hook.h"

/* Only the hook and masked blocks need a thread's two head values and two tokens, so those wait here and not in
 * registers. */
INLINE u32 row_notes(void) { return shared_address(shared_memory()) + NOTES_OFFSET + thread_index() / 4 * 16; }

/* Of an FP8 cache. */
INLINE float scale_of_keys(const DecodeParams *p, const Sequence *sequence, int head_kv) {
    return head_value(&p->k_descale, sequence->index, head_kv, 1) * WIDEN_FACTOR;
}

/* A thread's two rows differ in head, and may share a token. So each goes through the hook by itself. If MAKES_LOGITS,
 * `scales` are the hook's descales, and otherwise the factors from a score to its logit. */
INLINE void make_row_logits(float *s, const DecodeParams *p, const Split *split, const float *scales, int key,
                            int lane) {
    const Call *call = &p->call;
    Band band = split->sequence.band;
    float notes[4] = {0, 0, 0, 0};
    if (MAKES_LOGITS) shared_load_floats(notes, row_notes());
    UNROLL for (int r = 0; r < 2; r++) {
        int index = (int)(thread_index() / 32 % WORKER_WARPS) * 16 + lane / 4 + 8 * r;
        ScoreHead head = {
            split->sequence.index, row_of(p, split, index).head, band.rows, band.keys, notes[r], scales[r]};
        if (SCORES & SCORE_FUNCTION) head.head = min_int(head.head, call->heads_q - 1); /* of a row that is not real */
        float row[KEYS / 4], scale = MAKES_LOGITS ? logit_scale(call) : scales[r];
        UNROLL for (int j = 0; j < KEYS / 4; j++) row[j] = s[score_index(r, j)];
        make_logits(row, row, call, &head, place_of(QUAD_ROW, (int)bits_of_float(notes[2 + r]), key, KEYS, lane));
        UNROLL for (int j = 0; j < KEYS / 4; j++) s[score_index(r, j)] = multiply_rounded(row[j], scale);
    }
    if (band_covers(band, split->token, min_int(p->division.tile_tokens, band.rows - split->token), key, KEYS)) return;
    shared_load_floats(notes, row_notes());
    UNROLL for (int r = 0; r < 2; r++) {
        keep_scores(s, KEYS, r, visible_keys(band, (int)bits_of_float(notes[2 + r]), key, lane), MINUS_INFINITY);
    }
}

#endif
