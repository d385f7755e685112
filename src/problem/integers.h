/* Arithmetic on sizes, for the engines' host code. */
#ifndef RG_INTEGERS_H
#define RG_INTEGERS_H

#include <stdint.h>

static inline int64_t rg_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t rg_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t rg_divide_up(int64_t count, int64_t step) { return (count + step - 1) / step; }
static inline int64_t rg_round_up(int64_t count, int64_t step) { return rg_divide_up(count, step) * step; }

#endif
