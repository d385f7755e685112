/* Brings a 16-bit bias to a warp ahead of its use, 16 bytes at a time, through a buffer of the warp's own.
 *
 * It is for variants with STAGED_BIAS, whose runs have a bias that rg_can_stage_bias approves of, no pack GQA, and
 * places that begin at a multiple of 8 keys. A buffer has a row for each query, in either layout of quads. */
#ifndef SCORE_STAGED_BIAS_H
#define SCORE_STAGED_BIAS_H

#include "score/head.h"
#include "score/spec.h"

INLINE int staged_queries(ScorePlace at) { return at.layout == QUAD_ROWS ? 16 : at.columns; }
INLINE int staged_keys(ScorePlace at) { return at.layout == QUAD_ROWS ? at.columns : 16; }

INLINE u32 staged_chunk(u32 buffer, ScorePlace at, int row, int chunk) {
    return buffer + (u32)(STAGED_BIAS_BYTES(row, staged_keys(at)) + 16 * chunk);
}

/* Starts to fill the buffer, with zeros outside the sequence. No earlier request for it may be on its way. */
INLINE void request_bias(u32 buffer, const Call *call, const ScoreHead *head, ScorePlace at) {
    int chunks = staged_keys(at) / 8, wide = chunks % 8 == 0 ? 8 : chunks % 4 == 0 ? 4 : 2;
    int lane = (int)(thread_index_anew() % 32), row = lane / wide, chunk = lane % wide;
    int query = at.query + row, keys_left = head->keys - at.key - 8 * chunk;
    const char *from = view_row(&call->bias, head->sequence, query, head->head) + 2 * (i64)(at.key + 8 * chunk);
    u32 to = staged_chunk(buffer, at, row, chunk);
    sync_warp();
    UNROLL for (int down = 0; down < staged_queries(at); down += 32 / wide, from += 32 / wide * call->bias.token) {
        UNROLL for (int across = 0; across < chunks; across += wide) {
            copy_async(staged_chunk(to, at, down, across), from + (u32)(16 * across),
                       (u32)(query + down) < (u32)head->rows && 8 * across < keys_left);
        }
    }
    copy_commit();
}

/* Waits for all of the thread's copies, and gives a word for each two of its scores: ScorePlace's `bias`. */
INLINE void take_bias(u32 *words, u32 buffer, ScorePlace at) {
    int lane = (int)(thread_index_anew() % 32);
    u32 own = at.layout == QUAD_ROWS ? staged_chunk(buffer, at, lane % 16, lane / 16)
                                     : staged_chunk(buffer, at, lane % 8 + lane / 16 * 8, lane / 8 % 2);
    COPY_WAIT(0);
    sync_warp();
    UNROLL for (int i = 0; i < at.columns / 16; i++) {
        if (at.layout == QUAD_ROWS)
            load_matrices(&words[4 * i], staged_chunk(own, at, 0, 2 * i));
        else
            load_matrices_transposed(&words[4 * i], staged_chunk(own, at, 16 * i, 0));
    }
}

#endif
