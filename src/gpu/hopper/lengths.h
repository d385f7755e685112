/* What the host can tell of a problem's sequences, whose lengths may be on the device. */
#ifndef RG_HOPPER_LENGTHS_H
#define RG_HOPPER_LENGTHS_H

#include "math/band.h"
#include "problem/call.h"
#include "problem/integers.h"

static inline int64_t usual_length(const regard_problem *p, bool of_keys) {
    int64_t tokens = of_keys ? p->seq_kv : p->seq_q;
    if (of_keys && p->page_table && p->max_seqlen_kv) return rg_min(p->max_seqlen_kv, tokens);
    return (of_keys ? p->cu_seqlens_kv : p->cu_seqlens_q) && p->batch > 0 ? tokens / p->batch : tokens;
}

static inline int longest_length(const regard_problem *p, bool of_keys) {
    int64_t tokens = of_keys ? p->seq_kv : p->seq_q, hint = of_keys ? p->max_seqlen_kv : p->max_seqlen_q;
    return (int)((of_keys ? p->cu_seqlens_kv : p->cu_seqlens_q) && hint ? rg_min(hint, tokens) : tokens);
}

/* The least bound that hides nothing. Models pass their window at any length. */
static inline int64_t no_bound(const regard_problem *p) { return rg_max(p->seq_q, p->seq_kv) - 1; }

static inline bool hides_nothing(const regard_problem *p, int64_t bound) { return bound >= no_bound(p); }

static inline bool hides_no_key(const regard_problem *p) {
    return hides_nothing(p, p->window_left) && hides_nothing(p, p->window_right);
}

/* Whether items range evenly from none of the longest one's work to all of it, as under a causal mask. */
static inline bool is_triangular(const regard_problem *p) {
    return hides_nothing(p, p->window_left) != hides_nothing(p, p->window_right) && 2 * p->seq_q > p->seq_kv &&
           2 * p->seq_kv > p->seq_q;
}

static inline Band band_of_lengths(const regard_problem *p, int queries, int keys) {
    Window window = {(int)p->window_left, (int)p->window_right, (p->flags & REGARD_TOP_LEFT) != 0};
    return band_make(window, queries, keys);
}

#endif
