/* Turns a validated call into what kernels take. */
#ifndef RG_GPU_CALL_H
#define RG_GPU_CALL_H

#include <stdbool.h>

#include "io/call.h"
#include "io/pages.h"
#include "math/tensor_map.h"
#include "problem/call.h"

View rg_gpu_view(const regard_tensor *tensor);
HeadValues rg_gpu_head_values(regard_head_values values);
Pages rg_gpu_pages(const regard_problem *p);
void rg_gpu_call(const rg_call *call, Call *out);

/* Refuses more tiles than a grid or a ticket can number. */
regard_status rg_check_tile_count(uint64_t count, const Call *c);

static inline bool rg_has_query_lengths(const regard_problem *p) { return p->cu_seqlens_q || p->seqlens_q; }

/* Whether only the device knows the work. */
static inline bool rg_has_lengths(const regard_problem *p) {
    return rg_has_query_lengths(p) || p->cu_seqlens_kv || p->seqlens_kv || p->flags & RG_CONDITIONAL;
}

/* The map of io/ragged.h, for boxes that are `width` bytes wide, 64 or 128, and swizzled over that. They have `rows`
 * rows, in which each token has 2^gqa_shift heads. */
regard_status rg_ragged_map(const View *view, int heads, int dim, int element_bytes, int width, int rows, int gqa_shift,
                            TensorMap *map);

/* For a paged tensor, with the axes (column, head, slot, page) and columns of 16 bits. Its boxes have `rows` slots, and
 * 128 swizzled bytes of each. */
regard_status rg_paged_map(const View *view, Pages pages, int heads, int row_bytes, int rows, TensorMap *map);

/* Hands out aligned pieces of a workspace. With no base it only counts. */
typedef struct {
    char *base;
    size_t used; /* SIZE_MAX after an overflow */
} rg_arena;

rg_arena rg_arena_over(void *workspace);
void *rg_arena_take(rg_arena *arena, uint64_t count, size_t item_bytes);

/* The workspace that all that was taken needs, wherever it starts. */
size_t rg_arena_bytes(rg_arena arena);

#endif
