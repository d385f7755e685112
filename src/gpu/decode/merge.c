/* regard_merge on a GPU. */
#include <inttypes.h>

#include "gpu/decode/decode.h"
#include "problem/dtype.h"
#include "problem/error.h"

const rg_family rg_merge_family = {RG_KERNEL(gpu, merge, "decode/merge.cu", "regard_merge_two"),
                                   .cta.threads = MERGE_THREADS};

static MergeResult result_of(const regard_tensor *o, const regard_tensor *lse, int64_t dim) {
    MergeResult result = {rg_gpu_view(o), rg_gpu_view(lse), o->dtype, 0};
    u64 steps = (u64)(uintptr_t)result.o.data | (u64)(result.o.batch | result.o.token | result.o.head);
    result.is_aligned = o->dim_stride == 1 && dim % 4 == 0 && steps % (4 * (u64)rg_dtype_bytes(o->dtype)) == 0;
    return result;
}

regard_status rg_gpu_merge(const regard_merge_args *args) {
    int64_t rows = args->batch * args->seq_q * args->heads_q;
    if (args->o.dtype == REGARD_F64)
        return rg_fail(REGARD_UNSUPPORTED, "o.dtype is f64; a merge on a GPU takes f32, f16 or bf16");
    if (rows >= RG_DECODE_MOST_ROWS)
        return rg_fail(REGARD_UNSUPPORTED, "o has %" PRId64 " rows; a GPU call must have fewer than 2^30", rows);

    MergeParams params = {
        .parts = {result_of(&args->o_a, &args->lse_a, args->dim_v), result_of(&args->o_b, &args->lse_b, args->dim_v)},
        .whole = result_of(&args->o, &args->lse, args->dim_v),
        .rows = (u32)rows,
        .tokens = (u32)args->seq_q,
        .heads = (u32)args->heads_q,
        .dim = (int)args->dim_v};
    while (params.lanes_log2 < 5 && MERGE_LANE_COLUMNS << params.lanes_log2 < params.dim) params.lanes_log2++;
    uint32_t ctas = (uint32_t)divide_up((int)rows, MERGE_THREADS >> params.lanes_log2);
    return rg_launch_alone(&rg_merge_family, args->device_index, ctas, args->run.stream, &params);
}
