#include "gpu/gpu_call.h"

#include "cuda/cuda.h"
#include "gpu/scores.h"
#include "io/ragged.h"
#include "problem/byte_view.h"
#include "problem/error.h"

View rg_gpu_view(const regard_tensor *tensor) { return rg_byte_view(tensor); }

HeadValues rg_gpu_head_values(regard_head_values values) {
    return (HeadValues){values.data, values.batch_stride, values.head_stride};
}

Pages rg_gpu_pages(const regard_problem *p) {
    if (!p->page_table) return (Pages){.count = (int)p->batch};
    return (Pages){p->page_table, p->page_table_stride, (int)p->page_count, divisor_of((int)p->page_size)};
}

void rg_gpu_call(const rg_call *call, Call *out) {
    const regard_problem *p = &call->problem;
    *out = (Call){
        .batch = (int)p->batch,
        .heads_q = (int)p->heads_q,
        .heads_kv = (int)p->heads_kv,
        .group = (int)(p->heads_q / p->heads_kv),
        .dim_qk = (int)p->dim_qk,
        .dim_v = (int)p->dim_v,
        .queries = {p->cu_seqlens_q, p->seqlens_q, (int)p->seq_q},
        .keys = {p->cu_seqlens_kv, p->seqlens_kv, (int)p->seq_kv},
        .window = {(int)p->window_left, (int)p->window_right, (p->flags & REGARD_TOP_LEFT) != 0},
        .scale = (float)p->scale,
        .alibi_slopes = rg_gpu_head_values(p->alibi_slopes),
        .sinks = p->sinks,
        .q = rg_gpu_view(&p->q),
        .k = rg_gpu_view(&p->k),
        .v = rg_gpu_view(&p->v),
        .o = rg_gpu_view(&call->o),
        .lse = rg_gpu_view(&call->lse),
        .bias = rg_gpu_view(&p->bias),
        .d_o = rg_gpu_view(&call->d_o),
        .d_lse = rg_gpu_view(&call->d_lse),
        .dq = rg_gpu_view(&call->dq),
        .dk = rg_gpu_view(&call->dk),
        .dv = rg_gpu_view(&call->dv),
        .d_bias = rg_gpu_view(&call->d_bias),
        .d_sinks = call->d_sinks,
    };
    rg_describe_scores(p, out);
}

regard_status rg_check_tile_count(uint64_t count, const Call *c) {
    if (count < INT32_MAX / 2) return REGARD_OK;
    return rg_fail(REGARD_UNSUPPORTED,
                   "batch is %d with %d heads, which makes %llu tiles; a GPU call must have fewer than 2^30", c->batch,
                   c->heads_q, (unsigned long long)count);
}

regard_status rg_ragged_map(const View *view, int heads, int dim, int element_bytes, int width, int rows, int gqa_shift,
                            TensorMap *map) {
    rg_map_shape shape = {
        .base = view->data,
        .element_bytes = element_bytes,
        .rank = 5,
        .sizes = {(uint64_t)dim, (uint64_t)heads, RAGGED_SIZE, RAGGED_SIZE, RAGGED_SIZE},
        .strides = {0, (uint64_t)view->head, (uint64_t)view->token, 1ull << RAGGED_LOW_SHIFT,
                    1ull << RAGGED_HIGH_SHIFT},
        .box = {(uint32_t)(width / element_bytes), 1u << gqa_shift, (uint32_t)rows >> gqa_shift, 1, 1},
        .swizzle_bytes = width,
    };
    return rg_cuda_encode_map(&shape, map);
}

regard_status rg_paged_map(const View *view, Pages pages, int heads, int row_bytes, int rows, TensorMap *map) {
    enum { WIDTH = 128 };
    rg_map_shape shape = {
        .base = view->data,
        .element_bytes = 2,
        .rank = 5,
        .sizes = {(uint64_t)row_bytes / 2, (uint64_t)heads, (uint64_t)pages.size.value, (uint64_t)pages.count, 1},
        .strides = {0, (uint64_t)view->head, (uint64_t)view->token, (uint64_t)view->batch, 1ull << RAGGED_LOW_SHIFT},
        .box = {WIDTH / 2, 1, (uint32_t)rows, 1, 1},
        .swizzle_bytes = WIDTH,
    };
    return rg_cuda_encode_map(&shape, map);
}

enum { LINE_BYTES = 128 };

rg_arena rg_arena_over(void *workspace) {
    return (rg_arena){workspace ? (char *)workspace + (-(uintptr_t)workspace % LINE_BYTES) : NULL, 0};
}

void *rg_arena_take(rg_arena *arena, uint64_t count, size_t item_bytes) {
    size_t start = arena->used, bytes = 0;
    if (__builtin_mul_overflow(count, item_bytes, &bytes) || bytes > SIZE_MAX / 4 || start > SIZE_MAX / 4) {
        arena->used = SIZE_MAX;
        return NULL;
    }
    arena->used += (bytes + LINE_BYTES - 1) / LINE_BYTES * LINE_BYTES;
    return arena->base ? arena->base + start : NULL;
}

size_t rg_arena_bytes(rg_arena arena) {
    return arena.used == 0 || arena.used == SIZE_MAX ? arena.used : arena.used + LINE_BYTES;
}
