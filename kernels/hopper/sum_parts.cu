/* Adds up the records of splits.h, in a fixed order. A CTA takes one strip of 16 rows, and a warp 16 of its columns
 * at a time. Constant: MMA_DTYPE. */
#include "hopper/splits.h"
#include "score/softmax.h"

INLINE const SplitLane *own_lane(const char *record) { return (const SplitLane *)record + thread_index() % 32; }

KERNEL(regard_hopper_sum_parts, SUM_PARTS_THREADS, 1, SumPartsParams) {
    wait_for_previous_kernel();
    u32 item = cta_index() / (u32)params.strips, lane = thread_index() % 32;
    if (item >= (params.items ? *params.items : work_tickets(&params.list))) return;
    const char *record = split_record(params.records, item * params.splits, params.strips,
                                      (int)(cta_index() % (u32)params.strips), params.dim);
    u64 stride = (u64)params.strips * SPLIT_RECORD_BYTES(params.dim);
    SplitLane own = *own_lane(record);

    for (int column = (int)thread_index() / 32 * 16; column < own.columns; column += SUM_PARTS_THREADS / 2) {
        Rows rows = {{LOWEST_FLOAT, LOWEST_FLOAT}, {0, 0}}; /* of a softmax over all splits */
        for (u32 split = 0; split < params.splits; split++) {
            UNROLL for (int r = 0; r < 2; r++) rows.top[r] =
                max_float(rows.top[r], own_lane(record + split * stride)->top[r]);
        }
        float sums[8] = {0}, lse[2], factor[2] = {own.factor, own.factor};
        for (u32 split = 0; split < params.splits; split++) {
            const char *from = record + split * stride;
            u32 values[8];
            float weight[2];
            UNROLL for (int i = 0; i < 2; i++) {
                global_load_words(&values[4 * i], from + SPLIT_RECORD_BYTES(column + 8 * i) + (u64)(16 * lane));
                weight[i] = reference_factor(own_lane(from)->top[i], rows.top[i]);
                rows.sum[i] = multiply_add(own_lane(from)->sum[i], weight[i], rows.sum[i]);
            }
            UNROLL for (int i = 0; i < 8; i++) {
                sums[i] = multiply_add(float_of_bits(values[i]), weight[i / 2 % 2], sums[i]);
            }
        }

        if (params.is_softmax) {
            rows_finish(lse, factor, &rows, own.sink);
            UNROLL for (int r = 0; r < 2; r++) {
                factor[r] *= own.factor;
                if (own.lse[r] && thread_index() / 32 == 0 && lane % 4 == 0) *own.lse[r] = lse[r];
            }
        }
        UNROLL for (int i = 0; i < 8; i += 2) {
            int r = i / 2 % 2, at = column + i / 4 * 8 + 2 * (int)(lane % 4);
            if (own.row[r] && at < own.columns)
                *(u32 *)(own.row[r] + 2 * (i64)at) = pack_pair(sums[i] * factor[r], sums[i + 1] * factor[r]);
        }
    }
}
