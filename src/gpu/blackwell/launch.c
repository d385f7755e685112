/* Lays out a run's workspace, fills the kernel's parameters, and launches. */
#include "gpu/blackwell/blackwell.h"
#include "gpu/fp8.h"
#include "problem/dtype.h"
#include "problem/error.h"

size_t rg_blackwell_workspace_size(const void *plan, const rg_call *call) {
    return rg_arena_bytes(rg_start_run(plan, call).arena);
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
    rg_run run = rg_start_run(plan, call);
    BlackwellParams p = {.fp8 = rg_fp8_call(call),
                         .list = rg_query_sections(&run, 3, 1),
                         .first_rows_first = rg_first_rows_first(&call->problem, BAND_UNBOUNDED)};
    rg_gpu_call(call, &p.call);

    /* A pair of CTAs takes each query tile. */
    uint32_t pairs = rg_persistent_ctas(&run, 2 * rg_count_items(&p.list)) / 2;
    if (pairs) RG_TRY(make_maps(&p));
    RG_TRY(rg_run_prologue(&run, &p.call));
    return rg_run_stage(&run, &plan->stages[0], 2 * pairs, false, &p);
}
