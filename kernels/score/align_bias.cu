/* Copies a 16-bit bias into rows that staged_bias.h can move. A thread makes 16 bytes, with zeros past the last key. */
#include "ptx/ptx.h"
#include "score/spec.h"

KERNEL(regard_align_bias, ALIGN_BIAS_THREADS, 4, AlignBiasParams) {
    u32 chunk = cta_index() * ALIGN_BIAS_THREADS + thread_index(), row_chunks = (u32)divide_up(params.keys, 8);
    u32 line = chunk / row_chunks, plane = line / params.rows, words[4] = {0, 0, 0, 0};
    if (plane >= params.sequences * params.heads) return;
    int first = 8 * (int)(chunk % row_chunks);
    const char *row =
        view_row(&params.bias, (int)(plane / params.heads), (int)(line % params.rows), (int)(plane % params.heads));
    UNROLL for (int i = 0; i < 8; i++) {
        if (first + i < params.keys)
            words[i / 2] |= (u32) * (const u16 *)(row + (first + i) * params.bias.dim) << i % 2 * 16;
    }
    global_store_words(params.aligned + (u64)chunk * 16, words);
}
