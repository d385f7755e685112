/* A path is the inner loops, compiled for one instruction set. The rest of the engine is compiled once and calls them.
 *
 * Scores are held transposed: a row for each key, and a vector lane for each query. Softmax then needs no reduction
 * across lanes, and K and V are never transposed. The queries that one product holds in registers are a panel. */
#ifndef RG_CPU_PATH_H
#define RG_CPU_PATH_H

#include <stdbool.h>

#include "function/graph.h"
#include "math/band.h"
#include "math/dropout.h"
#include "regard.h"

enum {
    RG_MAX_PANEL = 32,
    RG_KEY_TILE = 64,                /* tiles start at multiples of this, so the order of every sum is fixed */
    RG_PREFETCH_ROWS = 8,            /* how far ahead of their use rows are requested */
    RG_FEW_QUERIES = 16,             /* the most rows of a KV head for which lanes run along the head dim */
    RG_FEW_ROWS = 64,                /* the most rows of an rg_few_product */
    RG_FEW_PITCH = RG_FEW_ROWS + 16, /* an odd number of cache lines */
    RG_CACHE_LINE = 64,
    RG_STRIP_KEYS = 32, /* a score function takes this many at a time, for one vector of queries */
    RG_STRIP_BYTES = RG_STRIP_KEYS * 2 * RG_CACHE_LINE + 5 * RG_CACHE_LINE /* of int64, and then to another set */
};

/* Rows of a caller's tensor. The last address is repeated RG_PREFETCH_ROWS times beyond `count`, unless those entries
 * hold the rows that come next. */
typedef struct {
    char *const *address;
    int count, dim, dtype;
    int64_t stride; /* between a row's elements */
} rg_rows;

/* A few queries for each of several KV heads, against a tile of keys. Head h has the rows from h * queries on. */
typedef struct {
    float *scores; /* [key][RG_FEW_PITCH] */
    float *rows;   /* of q or of o */
    ptrdiff_t pitch;
    rg_rows keys;       /* the first head's rows of K or of V, dense and of whole panels */
    char *const *ahead; /* the row to request from memory while each of those is read */
    ptrdiff_t head_stride;
    int heads, queries;
    const float *scales; /* of each head's scores */
} rg_few_product;

/* c[i] = sum over t of a(i, t) * b[t], where c[i] and b[t] are a panel wide. One of a's two steps must be 1. */
typedef struct {
    float *c;
    const float *a, *b;
    ptrdiff_t c_pitch, a_row_step, a_depth_step, b_pitch;
    int rows, depth;
    const float *keep; /* if given, the sum is added to c times this, lane by lane; */
    float factor;      /* if not, c becomes the sum times this, */
    bool adds;         /* or with this set, grows by that */
} rg_product;

/* The scores of up to a panel of queries. The lanes from `queries` to the end of their vector are worked on too, and
 * mean nothing. The arrays that go with them have a value for each lane, or a row of a panel for each key. */
typedef struct {
    float *values;
    ptrdiff_t pitch;
    int first_key, keys, queries;
    const int *token, *head; /* of each lane */
} rg_scores;

/* What a mask shows a panel of one tile. */
typedef struct {
    int32_t halves[2][RG_MAX_PANEL]; /* for each lane, a bit for each of the tile's first 32 keys, and of its last */
    bool is_partial;                 /* if not, it shows them all, and `halves` is not set */
} rg_shown;

/* A score function at work on a panel. */
typedef struct {
    const rg_graph *graph;
    char *strips; /* RG_STRIP_BYTES for each node */
    int sequence;
    float *inputs;    /* optional: keeps the scores that the function was given */
    float *slopes;    /* optional: receives its derivative by the score, */
    bool has_softcap; /* or with this set, is multiplied by that */
} rg_function_run;

/* Where the terms of an array's gradient are added, by its gradient's strides. One of the two is set. */
typedef struct {
    double *sums;
    float *in_place;
} rg_array_sums;

/* What turns scores into probabilities and their gradients. */
typedef struct {
    float *d_scores;          /* in: the gradients of the weights; laid out as the scores are */
    const float *top, *share; /* by lane: a probability is exp(score - top) * share */
    const float *delta;       /* by lane */
    const float *dropout;     /* optional: the factor of each probability */
    const float *cap_slopes;  /* optional: the derivative of the softcap and the score function */
} rg_score_gradients;

typedef struct {
    const char *name;
    int panel;

    /* To floats, with zeros up to a whole panel; and back, each row times its factor. */
    void (*load_rows)(const rg_rows *rows, float *to, ptrdiff_t pitch);
    void (*store_rows)(const rg_rows *rows, const float *from, ptrdiff_t pitch, const float *factors);

    /* Of whole 4 x 4 squares, in aligned buffers. */
    void (*transpose)(const float *from, ptrdiff_t from_pitch, int rows, int columns, float *to, ptrdiff_t to_pitch);

    /* `width` is a multiple of the panel. `blend` sets to = to * to_factor + from * from_factor. */
    float (*dot)(const float *a, const float *b, int width);
    void (*blend)(float *to, float to_factor, const float *from, float from_factor, int width);

    void (*multiply)(const rg_product *product);

    /* The two products with lanes along the head dim: scores = q . k, and o += scores * v. */
    void (*score_few)(const rg_few_product *product);
    void (*weigh_few)(const rg_few_product *product);

    void (*softcap)(const rg_scores *scores, float cap, float *slopes);
    void (*apply_function)(const rg_scores *scores, const rg_function_run *run);
    void (*add_bias)(const rg_scores *scores, const float *bias, bool is_mask);
    void (*add_alibi)(const rg_scores *scores, const float *slopes, int diagonal);
    void (*mask)(const rg_scores *scores, Band band);
    void (*keep_shown)(const rg_scores *scores, const rg_shown *shown);
    void (*hide_slopes)(const rg_scores *scores, float *slopes); /* makes them 0 where the score is -inf */

    /* Writes `kept` or 0 for each score, and for the rest of each block of 16 keys that the scores touch. The rows of
     * `factors` count from the start of the first such block. */
    void (*draw_dropout)(const rg_scores *scores, Dropout dropout, int sequence, float kept, float *factors);

    /* One step of the running softmax. Scores become weights; `keep` receives the factor for what came before. */
    void (*softmax)(const rg_scores *scores, const float *dropout, float *max, float *sum, float *keep);

    /* Scores become the weights of V, and d_scores the gradients of the scaled dot products. */
    void (*differentiate)(const rg_scores *scores, const rg_score_gradients *gradients);

    /* From the gradients by the function's results, and run->inputs. `sums` has an entry for each array. */
    void (*add_array_gradients)(const rg_scores *d_scores, const rg_function_run *run, const rg_array_sums *sums);
} rg_cpu_path;

extern const rg_cpu_path rg_path_avx512, rg_path_avx2, rg_path_neon, rg_path_plain;

#endif
