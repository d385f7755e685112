/* Any pair may add to any element of an array. So the blocks of queries are dealt to shares, each with sums of its own,
 * which are added up in order. The shares follow from the shapes, so the bits do not depend on the threads.
 *
 * A large array that is indexed by the query and the key themselves takes its few terms in place. A share then has the
 * same queries of every sequence and head, so no two meet. */
#include "cpu/score_gradients.h"

#include "cpu/deltas.h"
#include "cpu/walk.h"

enum {
    MOST_SHARES = 64,
    MOST_SUMS = 1 << 23,  /* of all shares together, unless one needs more */
    PAIRS_FOR_A_SUM = 16, /* with fewer, clearing and adding the sums would outweigh their terms */
    LARGE_ARRAY = 1 << 18,
    SUMS_OF_AN_ITEM = 1 << 14
};

/* Is given the gradients by a panel's logits. */
typedef void (*panel_visitor)(void *context, const rg_block *block, const rg_scores *d_scores);

static void sweep_block(const rg_job *job, const rg_block *block, const rg_gradient_scratch *scratch,
                        panel_visitor visit, void *context) {
    Range all = rg_visible_keys(block, 0, block->rows), tile = rg_next_tile(job, block, all.begin, all);
    for (; tile.begin < all.end; tile = rg_next_tile(job, block, tile.end, all)) {
        rg_load_tile(job, block, tile, &scratch->tile);
        for (int row = 0; row < block->rows; row += job->panel) {
            Range keys = rg_differentiate_panel(job, block, row, tile, scratch, true);
            float *values = scratch->d_scores + (ptrdiff_t)(keys.begin - tile.begin) * RG_SCORE_PITCH + row;
            rg_scores d_scores = rg_panel_scores(job, block, row, keys, values, RG_SCORE_PITCH);
            if (d_scores.keys) visit(context, block, &d_scores);
        }
    }
}

static void visit_block(const rg_job *job, const rg_sequence *sequence, int head, int token,
                        const rg_gradient_scratch *scratch, panel_visitor visit, void *context) {
    rg_block block;
    rg_make_block(job, sequence, head, 1, token, RG_BACKWARD_BLOCK, &block);
    Range all = rg_visible_keys(&block, 0, block.rows);
    if (rg_next_tile(job, &block, all.begin, all).begin >= all.end) return;
    rg_load_block(job, &block, scratch);
    if (rg_has_corrections(job)) rg_correct_deltas(job, &block, scratch); /* a derivative may magnify their error */
    sweep_block(job, &block, scratch, visit, context);
}

/* ---- ALiBi's slopes ---- */

typedef struct {
    const rg_job *job;
    const rg_gradient_scratch *scratch;
} slope_pass;

typedef struct {
    int diagonal;
    double lanes[RG_MAX_PANEL];
} slope_sum;

static void add_slope_terms(void *context, const rg_block *block, const rg_scores *d_scores) {
    (void)block;
    slope_sum *sum = context;
    for (int key = 0; key < d_scores->keys; key++) {
        const float *terms = d_scores->values + key * d_scores->pitch;
        int offset = sum->diagonal - d_scores->first_key - key;
        for (int lane = 0; lane < d_scores->queries; lane++)
            sum->lanes[lane] -= terms[lane] * fabs((double)(d_scores->token[lane] + offset));
    }
}

static void slope_item(void *context, int worker, int64_t item) {
    const slope_pass *pass = context;
    const rg_job *job = pass->job;
    rg_sequence sequence = rg_sequence_at(job, (int)(item / job->problem->heads_q));
    slope_sum sum = {.diagonal = window_diagonal(job->window, sequence.q.length, sequence.kv.length)};
    for (int token = 0; token < sequence.q.length; token += RG_BACKWARD_BLOCK)
        visit_block(job, &sequence, (int)(item % job->problem->heads_q), token, &pass->scratch[worker], add_slope_terms,
                    &sum);
    for (int lane = 1; lane < job->panel; lane++) sum.lanes[0] += sum.lanes[lane];
    job->call->d_alibi_slopes[item] = (float)sum.lanes[0];
}

void rg_slope_gradient(const rg_job *job, const rg_gradient_scratch *scratch) {
    slope_pass pass = {job, scratch};
    if (job->call->d_alibi_slopes) rg_for_each(job, job->batch * job->problem->heads_q, slope_item, &pass);
}

/* ---- Arrays ---- */

typedef struct {
    const rg_job *job;
    const rg_gradient_scratch *scratch;
    uint32_t in_place;              /* a bit for each such array */
    int64_t first[MOST_ARRAYS + 1]; /* of each other array's sums in a share, and then their count */
    int shares;
    double *sums;
} array_pass;

/* Whether some one axis of the array is indexed by this index, in every load. */
static bool has_axis_of(const regard_function *score, int array, int op) {
    unsigned axes = (1u << score->arrays[array].rank) - 1;
    for (const regard_node *node = score->nodes; node < score->nodes + score->node_count; node++)
        for (int axis = 0; node->op == OP_LOAD && node->index == array && axis < score->arrays[array].rank; axis++)
            if (score->nodes[node->args[axis]].op != op) axes &= ~(1u << axis);
    return axes;
}

static array_pass plan_sums(const rg_job *job) {
    const regard_function *score = &job->problem->score;
    array_pass pass = {.job = job};
    for (int i = 0; i < MOST_ARRAYS; i++) {
        int64_t elements = rg_gradient_elements(job->call, i);
        bool in_place = elements >= LARGE_ARRAY && has_axis_of(score, i, OP_QUERY) && has_axis_of(score, i, OP_KEY);
        pass.in_place |= (uint32_t)in_place << i;
        pass.first[i + 1] = pass.first[i] + (in_place ? 0 : elements);
    }
    double pairs = (double)rg_all_tokens(job, &job->queries) * (double)job->problem->heads_q * job->keys.tokens;
    double room = fmin(pairs / PAIRS_FOR_A_SUM, MOST_SUMS) / (double)rg_max(pass.first[MOST_ARRAYS], 1);
    pass.shares = (int)fmax(fmin(room, MOST_SHARES), 1);
    return pass;
}

/* Shares lie on cache lines of their own. */
static int64_t share_pitch(const array_pass *pass) {
    return rg_round_up(pass->first[MOST_ARRAYS], RG_CACHE_LINE / sizeof(double));
}

double *rg_take_array_sums(const rg_job *job, rg_cpu_arena *arena) {
    if (!job->call->wanted_arrays) return NULL;
    array_pass pass = plan_sums(job);
    return rg_cpu_take(arena, pass.shares * share_pitch(&pass), sizeof(double));
}

typedef struct {
    const rg_job *job;
    const rg_score_scratch *scratch;
    rg_array_sums to[MOST_ARRAYS];
} array_share;

static void add_array_terms(void *context, const rg_block *block, const rg_scores *d_scores) {
    const array_share *share = context;
    rg_function_run run = {.graph = share->job->score,
                           .strips = share->scratch->strips,
                           .sequence = block->sequence.index,
                           .inputs = share->scratch->function_inputs};
    share->job->path->add_array_gradients(d_scores, &run, share->to);
}

static void share_item(void *context, int worker, int64_t item) {
    const array_pass *pass = context;
    const rg_job *job = pass->job;
    const rg_gradient_scratch *scratch = &pass->scratch[worker];
    double *sums = pass->sums + item * share_pitch(pass);
    memset(sums, 0, (size_t)pass->first[MOST_ARRAYS] * sizeof(double));
    array_share share = {.job = job, .scratch = &scratch->tile.scores};
    for (int i = 0; i < MOST_ARRAYS; i++)
        share.to[i] = pass->in_place >> i & 1 ? (rg_array_sums){NULL, job->call->d_arrays[i]}
                                              : (rg_array_sums){sums + pass->first[i], NULL};
    int64_t dealt = 0;
    for (int b = 0; b < job->batch; b++) {
        rg_sequence sequence = rg_sequence_at(job, b);
        int blocks = divide_up(sequence.q.length, RG_BACKWARD_BLOCK);
        for (int head = 0; head < job->problem->heads_q; head++, dealt += pass->in_place ? 0 : blocks)
            for (int64_t block = (item + pass->shares - dealt % pass->shares) % pass->shares; block < blocks;
                 block += pass->shares)
                visit_block(job, &sequence, head, (int)block * RG_BACKWARD_BLOCK, scratch, add_array_terms, &share);
    }
}

static void store_item(void *context, int worker, int64_t item) {
    (void)worker;
    const array_pass *pass = context;
    int64_t begin = item * SUMS_OF_AN_ITEM, end = rg_min(begin + SUMS_OF_AN_ITEM, pass->first[MOST_ARRAYS]);
    for (int share = 1; share < pass->shares; share++) {
        const double *more = pass->sums + share * share_pitch(pass);
        for (int64_t at = begin; at < end; at++) pass->sums[at] += more[at];
    }
    for (int i = 0; i < MOST_ARRAYS; i++)
        for (int64_t at = rg_max(begin, pass->first[i]); at < rg_min(end, pass->first[i + 1]); at++)
            ((float *)pass->job->call->d_arrays[i])[at - pass->first[i]] = (float)pass->sums[at];
}

void rg_array_gradients(const rg_job *job, const rg_gradient_scratch *scratch, double *sums) {
    if (!job->call->wanted_arrays) return;
    array_pass pass = plan_sums(job);
    pass.scratch = scratch;
    pass.sums = sums;
    for (int i = 0; i < MOST_ARRAYS; i++)
        if (pass.in_place >> i & 1)
            memset(job->call->d_arrays[i], 0, (size_t)job->score->gradients[i].count * sizeof(float));
    rg_for_each(job, pass.shares, share_item, &pass);
    rg_for_each(job, rg_divide_up(pass.first[MOST_ARRAYS], SUMS_OF_AN_ITEM), store_item, &pass);
}
