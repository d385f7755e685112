#include "gpu/dbias.h"

#include "gpu/prologue.h"
#include "gpu/staged_bias.h"
#include "problem/error.h"

static const rg_axis scores_axis = RG_NAMED_AXIS(SCORES, scores, {SCORE_BIAS, "bias"}, {SCORE_ANY, "any"});
static const rg_axis batch_scores_axis =
    RG_NAMED_AXIS(SCORES, scores, {SCORE_BIAS, ""}, {SCORE_BIAS | SCORE_DROPOUT, "dropout"});
static const rg_axis dtype_axis =
    RG_NAMED_AXIS(IN_DTYPE, in_dtype, {DTYPE_BF16, "bf16"}, {DTYPE_F16, "f16"}, {DTYPE_F32, "f32"});
static const rg_axis dim_axis = RG_NUMBER_AXIS(DIM, dim_qk, "d", 1);
static const rg_axis staged_axis = RG_NUMBER_AXIS(STAGED_BIAS, staged_bias, NULL, 1);

const rg_family rg_dbias_family = {
    RG_GPU_KERNEL("dbias", dbias),
    .axes = {&rg_half_axis, &scores_axis, &rg_mask_axis, &rg_strided_axis},
    RG_TAKES_FUNCTION(DbiasParams, stats.call),
    .cta = {DBIAS_THREADS, DBIAS_SHARED},
};

const rg_family rg_dbias_f32_family = {
    RG_KERNEL(gpu, dbias_f32, "dbias/dbias.cu", "regard_dbias"),
    .axes = {&rg_f32_axis, &scores_axis, &rg_mask_axis, &rg_tf32_axis},
    RG_TAKES_FUNCTION(DbiasParams, stats.call),
    .cta = {DBIAS_THREADS, DBIAS_SHARED},
};

static const rg_family *general_family(int dtype) {
    return dtype == REGARD_F32 ? &rg_dbias_f32_family : &rg_dbias_family;
}

static const rg_variant batch_shapes[] = {
    {RG_DIMS(32, 32), .staged_bias = 1, .only_for = RG_HALF_BIAS},
    {RG_DIMS(64, 64), .staged_bias = 1, .only_for = RG_HALF_BIAS},
};

static rg_cta batch_cta(const rg_variant *v) { return (rg_cta){BATCH_DBIAS_THREADS, BATCH_DBIAS_SHARED(v->dim_qk)}; }

const rg_family rg_batch_dbias_family = {
    RG_GPU_KERNEL("dbias", batch_dbias),
    .axes = {&rg_half_axis, &dim_axis, &batch_scores_axis, &staged_axis},
    RG_SHAPES(batch_shapes),
    .cta_of = batch_cta,
};

const rg_family rg_sum_bias_family = {RG_GPU_KERNEL("dbias", sum_bias), .axes = {&dtype_axis},
                                      .cta.threads = SUM_BIAS_THREADS};

regard_status rg_add_dbias(rg_gpu_plan *plan, const rg_facts *facts) {
    if (!(facts->features & RG_D_BIAS)) return REGARD_OK;
    RG_TRY(rg_add_stages(plan, general_family(facts->q_dtype), facts));
    if (!(facts->features & (RG_PADDED | RG_MASK | RG_SCORE_FUNCTION)) && rg_has_variant(&rg_batch_dbias_family, facts))
        RG_TRY(rg_add_stages(plan, &rg_batch_dbias_family, facts));
    return rg_add_stages(plan, &rg_sum_bias_family, facts);
}

/* ---- Parts ---- */

BiasParts rg_lay_out_bias_parts(rg_arena *arena, const regard_problem *p, int teams) {
    i64 element = sizeof(float), row = element * p->seq_kv, head = row * p->seq_q;
    char *sums = rg_arena_take(arena, (uint64_t)(teams * p->heads_q), (size_t)head);
    return (BiasParts){{sums, head * p->heads_q, row, head, element}, teams};
}

/* Of `tile` queries by as many keys, in one sequence's d_bias. */
static double count_tiles(const Call *c, int tile) {
    const View *out = &c->d_bias;
    return (double)dbias_tiles(out->dim, c->keys.tokens, tile) * dbias_tiles(out->token, c->queries.tokens, tile) *
           dbias_tiles(out->head, c->heads_q, 1);
}

BiasParts rg_fit_bias_parts(BiasParts parts, const regard_tensor *d_bias) {
    if (!d_bias->token_stride) parts.sums.token = 0;
    if (!d_bias->dim_stride) parts.sums.dim = 0;
    return parts;
}

regard_status rg_sum_bias_parts(const rg_gpu_plan *plan, const Call *c, BiasParts parts, void *stream) {
    if (!parts.sums.data) return REGARD_OK;
    SumBiasParams params = {*c, parts};
    double ctas = (count_tiles(c, 1) + SUM_BIAS_THREADS - 1) / SUM_BIAS_THREADS;
    return rg_launch_stage(plan, rg_stage_of(plan, &rg_sum_bias_family), (uint32_t)ctas, true, stream, &params);
}

/* ---- A run ---- */

/* The number that ends soonest, where starting and ending a tile costs as much as a few sequences. The parts take room,
 * which bounds it. */
static int count_teams(const regard_problem *p, int tile, int ctas) {
    enum { TILE_COST = 4, MOST_ROUNDS = 4 };
    int best = 1;
    double tiles = (double)p->heads_q * divide_up((int)p->seq_q, tile) * divide_up((int)p->seq_kv, tile);
    int64_t least = INT64_MAX;
    for (int teams = 1; teams <= p->batch && teams * tiles <= MOST_ROUNDS * ctas; teams++) {
        int64_t time = (int64_t)divide_up(teams * (int)tiles, ctas) * (divide_up((int)p->batch, teams) + TILE_COST);
        if (time >= least) continue;
        least = time;
        best = teams;
    }
    return best;
}

static bool fits_batch_dbias(const rg_run *run) {
    const regard_problem *p = &run->call->problem;
    return rg_stage_of(run->plan, &rg_batch_dbias_family) && rg_can_stage_bias(run) && !p->bias.batch_stride &&
           p->batch && p->seq_q && p->seq_kv;
}

/* The size of a workspace is asked for without d_bias, so the bias tells whether there is a sum over the batch. */
BiasParts rg_lay_out_dbias(rg_run *run) {
    const regard_problem *p = &run->call->problem;
    int teams = 1, processors = run->plan->device.multiprocessors;
    if (fits_batch_dbias(run))
        teams = count_teams(p, BATCH_DBIAS_TILE, processors);
    else if (rg_stage_of(run->plan, &rg_sum_bias_family) && !p->bias.batch_stride && p->seq_q && p->seq_kv)
        teams = count_teams(p, DBIAS_TILE, DBIAS_CTAS(p->q.dtype) * processors);
    return teams > 1 ? rg_lay_out_bias_parts(&run->arena, p, teams) : (BiasParts){.teams = 1};
}

static bool sums_only_the_batch(const Call *c) {
    const View *out = &c->d_bias;
    return !out->batch && out->token && out->dim && (out->head || c->heads_q == 1);
}

regard_status rg_run_dbias(const rg_run *run, const Call *c, BiasParts parts) {
    if (!c->d_bias.data) return REGARD_OK;
    bool by_batch = fits_batch_dbias(run) && sums_only_the_batch(c);
    DbiasParams params = {c->d_bias.batch ? (BiasParts){.teams = c->batch}
                                          : rg_fit_bias_parts(parts, &run->call->d_bias),
                          rg_stats_params(run, c)};
    if (params.parts.sums.data) params.stats.call.d_bias = params.parts.sums;
    double tiles = count_tiles(&params.stats.call, by_batch ? BATCH_DBIAS_TILE : DBIAS_TILE) * params.parts.teams;
    if (tiles >= 0x1p30)
        return rg_fail(REGARD_UNSUPPORTED, "d_bias has %.0f tiles; a GPU call must have fewer than 2^30", tiles);
    const rg_family *family = by_batch ? &rg_batch_dbias_family : general_family(run->call->problem.q.dtype);
    RG_TRY(rg_run_stage(run, rg_stage_of(run->plan, family), (uint32_t)tiles, false, &params));
    return rg_sum_bias_parts(run->plan, c, params.parts, run->call->run.stream);
}
