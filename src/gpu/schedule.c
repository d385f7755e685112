#include "gpu/schedule.h"

#include "problem/dtype.h"
#include "problem/error.h"
#include "tile/schedule.h"

static bool schedule_block(const int *values, rg_block *block) {
    (void)values;
    *block = (rg_block){SCHEDULE_THREADS, SCHEDULE_SHARED};
    return true;
}

const rg_family rg_schedule_family = {"gpu", "schedule", "tile/schedule.cu", "regard_schedule", 80, 0,
                                      NULL,  0,          schedule_block};

static void add_padding(ScheduleParams *params, const regard_tensor *tensor, View view, bool on_keys, int heads,
                        int dim, u32 value) {
    if (!view.data) return;
    int bytes = (int)rg_dtype_bytes(tensor->dtype);
    Padding padding = {view, on_keys, heads, dim, bytes, value};
    if (view.dim == bytes &&
        ((u64)(uintptr_t)view.data | (u64)(view.batch | view.token | view.head | (i64)dim * bytes)) % 16 == 0) {
        padding.pieces = dim * bytes / 16;
        padding.view.dim = padding.piece_bytes = 16;
    }
    params->padding[params->paddings++] = padding;
}

static uint64_t padding_blocks(const Lengths *lengths, int batch) {
    uint64_t sequences = lengths->offsets ? 1 : lengths->used ? (uint64_t)batch : 0;
    return sequences * (uint64_t)divide_up(lengths->tokens, SCHEDULE_TOKENS);
}

regard_status rg_schedule_run(const rg_kernel *kernel, const rg_call *call, const Call *c, const rg_work *work) {
    const u32 minus_infinity = 0xff800000u;
    ScheduleParams params = {.batch = c->batch,
                             .queries = c->queries,
                             .keys = c->keys,
                             .query_list = work->query_list,
                             .key_list = work->key_list,
                             .first_query_tiles = work->first_query_tiles,
                             .ticket = work->ticket,
                             .out_amax = (u32 *)call->out_amax};
    uint64_t query_blocks = padding_blocks(&c->queries, c->batch), key_blocks = 0;
    if (call->pass == RG_FORWARD) {
        add_padding(&params, &call->o, c->o, false, c->heads_q, c->dim_v, 0);
        add_padding(&params, &call->lse, c->lse, false, c->heads_q, 1, minus_infinity);
    } else {
        add_padding(&params, &call->dq, c->dq, false, c->heads_q, c->dim_qk, 0);
        add_padding(&params, &call->dk, c->dk, true, c->heads_kv, c->dim_qk, 0);
        add_padding(&params, &call->dv, c->dv, true, c->heads_kv, c->dim_v, 0);
        key_blocks = padding_blocks(&c->keys, c->batch);
    }
    RG_TRY(rg_check_tile_count(query_blocks + key_blocks, c));
    params.query_blocks = (u32)query_blocks;
    return rg_kernel_launch(kernel, (uint32_t)(1 + query_blocks + key_blocks), false, call->run.stream, &params);
}
