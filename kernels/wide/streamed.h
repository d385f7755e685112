/* The products of score/pass.h above head dim 256, where neither side's rows fit on the chip. */
#ifndef WIDE_STREAMED_H
#define WIDE_STREAMED_H

#include "mma/matrix.h"
#include "score/pass_spec.h"
#include "score/row_stats.h"

/* out += a warp's rows of Q times K^T, or with `of_dp` of dO times V^T. Both come through `room`, a part at a time. The
 * whole CTA calls this. */
INLINE void multiply_streamed(float *out, Matrix room, const Call *call, const Place *at, int of_dp, int row) {
    int dim = of_dp ? call->dim_v : call->dim_qk, part = room.dim / 2;
    Matrix left = matrix_at(room.address, room.rows, part),
           right = matrix_at(room.address + (u32)(2 * room.rows * part), room.rows, part);
    NO_UNROLL for (int column = 0; column < dim; column += part) {
        GlobalRows queries = global_rows(of_dp ? &call->d_o : &call->q, at->sequence, at->q, at->row, at->head, dim);
        GlobalRows keys =
            global_rows(of_dp ? &call->v : &call->k, at->sequence, at->kv, at->key, kv_head_of(call, at->head), dim);
        matrix_load(left, rows_from(queries, 0, column), PASS_THREADS);
        matrix_load(right, rows_from(keys, 0, column), PASS_THREADS);
        finish_loads(PASS_THREADS);
        UNROLL for (int k = 0; k < part / 16; k++) {
            u32 a[4];
            fragment_load(a, left, row, k);
            multiply_across(out, PASS_TILE, a, 1, right, 0, k, 0);
        }
        sync_cta();
    }
}

#endif
