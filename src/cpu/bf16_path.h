/* A bf16 path is the inner loops for a processor that multiplies bf16 itself. It adds to a path of fp32, which still
 * does everything between the products.
 *
 * All such instructions take pairs: two bf16 in the place of one float, the first in the low half. The two are terms of
 * the same sum. So a product of pairs is an rg_product of half the depth, and pairs are kept in arrays of float. */
#ifndef RG_CPU_BF16_PATH_H
#define RG_CPU_BF16_PATH_H

#include "cpu/path.h"

enum { RG_MAX_GRAIN = 32, RG_TILE_PAIRS = RG_KEY_TILE / 2 };

/* Where a panel's weights, or their gradients, go once they are rounded to bf16. */
typedef struct {
    float *by_keys;            /* [RG_TILE_PAIRS][panel], for a sum over keys; counts from the tile's multiple of 64 */
    float *weights, *d_scores; /* the backward's, for sums over queries: a row of half a panel for each key */
    ptrdiff_t pitch;
    const rg_product *beside; /* optional: an unrelated product, to be done meanwhile */
} rg_paired_scores;

typedef struct {
    const char *name;
    const rg_cpu_path *floats;
    int lanes;    /* in a sum over queries, each is paired with the one that is this many rows on */
    int grain;    /* a product's depth is a multiple of this many terms, and it may read `a` up to as many rows */
    int few_rows; /* the forward of a sequence with no more rows is faster in fp32 */
    int speed;    /* roughly how many times as fast as `floats` it is */

    /* Optional. Whether the system lets the process use the instructions; and what a thread does around their use. */
    bool (*is_permitted)(void);
    void (*enter)(void), (*leave)(void);

    /* Copies rows of bf16, with zeros up to a whole panel. Returns whether any value is subnormal. */
    bool (*copy_rows)(const rg_rows *rows, float *to, ptrdiff_t pitch);

    /* Pairs each of the `width` values of one such row with that of another. */
    void (*pair_rows)(const float *first, const float *second, int width, float *to);

    /* a_depth_step is 1, and `adds` is not set. A subnormal in a or b may count as 0. */
    void (*multiply)(const rg_product *product);

    /* As those of `floats`, but for where the results go. Lanes past the last query add nothing to a sum over queries.
     */
    void (*softmax)(const rg_scores *scores, const float *dropout, float *max, float *sum, float *keep,
                    const rg_paired_scores *out);
    void (*differentiate)(const rg_scores *scores, const rg_score_gradients *gradients, const rg_paired_scores *out);
} rg_bf16_path;

extern const rg_bf16_path rg_path_amx, rg_path_avx512bf16, rg_path_neonbf16;

#endif
