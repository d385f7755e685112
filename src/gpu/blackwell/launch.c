/* Lays out a run's workspace, fills the kernel's parameters, and launches. */
#include "gpu/blackwell/blackwell.h"
#include "gpu/fp8.h"
#include "problem/dtype.h"
#include "problem/error.h"

size_t rg_blackwell_workspace_size(const void *plan, const rg_call *call) {
    rg_arena arena = rg_arena_over(NULL);
    rg_work work;
    rg_work_lay_out(&((const rg_gpu_plan *)plan)->prologue, call, &arena, &work);
    return rg_arena_bytes(&arena);
}

/* The driver sets bit 85 of a map whose sizes come to 128 KiB, and these chips then answer a load that is out of bounds
 * by reading anywhere in the 128 KiB from the base. A ragged map is always that large, but its tensor need not be. */
static regard_status make_map(const View *view, int heads, int bytes, int width, int rows, TensorMap *map) {
    RG_TRY(rg_ragged_byte_map(view, heads, bytes, width, rows, map));
    map->opaque[85 / 64] &= ~(1ULL << 85 % 64);
    return REGARD_OK;
}

/* With no keys the kernel loads nothing, but it still prefetches their maps, so those borrow the address of q. */
static regard_status make_maps(BlackwellParams *p) {
    const Call *c = &p->call;
    int o_bytes = BLACKWELL_DIM * (int)rg_dtype_bytes(p->fp8.out_dtype);
    const View *k = c->k.data ? &c->k : &c->q, *v = c->v.data ? &c->v : &c->q;
    RG_TRY(make_map(&c->q, c->heads_q, BLACKWELL_DIM, 128, BLACKWELL_GROUP_ROWS, &p->q));
    RG_TRY(make_map(k, c->heads_kv, BLACKWELL_DIM, 128, BLACKWELL_KEYS / 2, &p->k));
    RG_TRY(make_map(v, c->heads_kv, BLACKWELL_DIM, 64, BLACKWELL_KEYS, &p->v));
    return make_map(&c->o, c->heads_q, o_bytes, 128, 32, &p->o);
}

regard_status rg_blackwell_run(const void *state, const rg_call *call) {
    const rg_gpu_plan *plan = state;
    rg_arena arena = rg_arena_over(call->run.workspace);
    rg_work work;
    rg_work_lay_out(&plan->prologue, call, &arena, &work);
    BlackwellParams p = {.fp8 = rg_fp8_call(call), .list = work.query_list};
    rg_gpu_call(call, &p.call);
    p.first_rows_first = rg_bounds_left_only(&call->problem);

    /* The K and V of a section of heads stay in L2 while it is worked on; they get a third of it. */
    p.list.section_heads = (u32)p.call.group;
    p.list.section_keys = (u32)(plan->device.l2_bytes / 3 / (2 * BLACKWELL_DIM));

    uint64_t tiles = (uint64_t)p.list.capacity * p.list.heads, most = (uint64_t)plan->device.multiprocessors / 2;
    if (tiles) RG_TRY(make_maps(&p));
    RG_TRY(rg_prologue_run(&plan->prologue, call, &p.call, &work));
    if (!tiles) return REGARD_OK;
    rg_launch launch = {.function = plan->kernels[0].function,
                        .stream = call->run.stream,
                        .grid = {2 * (unsigned)(tiles < most ? tiles : most), 1, 1},
                        .threads = (unsigned)plan->kernels[0].block.threads,
                        .shared_bytes = (unsigned)plan->kernels[0].block.shared_bytes,
                        .cluster = 2};
    return rg_cuda_launch(&launch, &p);
}
