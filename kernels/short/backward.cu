/* The whole backward over short sequences, in one pass: each input is read once, and each gradient written once.
 *
 * A warp first has 16 queries, for which it makes the stats, P, dS and dQ. P and dS then pass through shared memory,
 * and it has 16 keys, for which it makes dV and dK. dBias is summed in registers over the CTA's items. Nothing is added
 * atomically, so the bits never vary. */
#include "dbias/tile.h"
#include "math/delta.h"
#include "score/gradient.h"
#include "score/softmax.h"
#include "short/items.h"

STATIC_ASSERT(SHORT_BACKWARD_SHARED(TOKENS, DIM, STAGES) <= MMA_SHARED_LIMIT, "too much shared memory");

enum { WEIGHTS_AT = STAGES * SHORT_STAGE_BYTES(SHORT_BACKWARD_INPUTS, TOKENS, DIM), STRIPS = TOKENS / 16 };

/* P, and beside it dS. */
INLINE Matrix weights(void) { return matrix_at(shared_address(shared_memory()) + WEIGHTS_AT, TOKENS, 2 * TOKENS); }

/* ---- The stats of a thread's two rows ---- */

typedef struct {
    float lse[2], d_lse[2];
} Given;

/* The first 16 lanes load the lse of the warp's rows, and the others their dLSE. Nothing waits for that before the
 * item's turn, and until then it takes one register. */
INLINE float load_given(const Call *call, Item item) {
    int lane = (int)(thread_index_anew() % 32), row = warp_row() + lane % 16;
    const View *view = lane < 16 ? &call->lse : &call->d_lse;
    float own = lane < 16 ? MINUS_INFINITY : 0;
    if (view->data && row < call->queries.tokens && item_exists(call, item))
        own = *(const float *)view_row(view, item.sequence, row, item.head);
    sync_warp();
    return own;
}

INLINE Given take_given(float own) {
    Given given;
    UNROLL for (int r = 0; r < 2; r++) {
        int row = (int)(thread_index_anew() % 32 / 4) + 8 * r;
        given.lse[r] = float_of_bits(warp_read(bits_of_float(own), row));
        given.d_lse[r] = float_of_bits(warp_read(bits_of_float(own), row + 16));
    }
    return given;
}

/* A quad's sums of its two rows, in one register: an even lane gets the first, and an odd lane the second. */
INLINE float sum_of_own_row(const float *parts) {
    int odd = (int)(thread_index_anew() % 2);
    float half = (odd ? parts[1] : parts[0]) + warp_exchange(odd ? parts[0] : parts[1], 1);
    return half + warp_exchange(half, 2);
}

/* The sum of dO times o, less dLSE; 0 for a row that is empty or past the end. Returns the sum_of_own_row of those
 * terms' squares. */
INLINE float make_deltas(float *deltas, u32 stage, const Given *given) {
    float squares[2] = {0, 0};
    floats_clear(deltas, 2);
    UNROLL for (int k = 0; k < DIM / 16; k++) {
        u32 o[4], d_o[4];
        fragment_load(o, input(stage, INPUT_O), warp_row(), k);
        fragment_load(d_o, input(stage, INPUT_D_O), warp_row(), k);
        UNROLL for (int i = 0; i < 4; i++) {
            float low = pair_low(o[i]) * pair_low(d_o[i]), high = pair_high(o[i]) * pair_high(d_o[i]);
            deltas[i % 2] += low + high;
            squares[i % 2] = multiply_add(low, low, multiply_add(high, high, squares[i % 2]));
        }
    }
    UNROLL for (int r = 0; r < 2; r++) {
        float delta = quad_sum(deltas[r]) - given->d_lse[r];
        deltas[r] = abs_float(given->lse[r]) == -MINUS_INFINITY ? 0 : delta;
    }
    return sum_of_own_row(squares);
}

/* Turns logits into P. What the rounding of a large lse has lost is found again from the row itself. */
INLINE void make_weights(float *s, const Given *given) {
    RowWeight rows[2];
    UNROLL for (int r = 0; r < 2; r++) {
        rows[r].reference = given->lse[r] == MINUS_INFINITY ? -MINUS_INFINITY : given->lse[r];
        rows[r].excess = 0;
    }
    if (warp_any(is_large(given->lse[0]) || is_large(given->lse[1]))) {
        UNROLL for (int r = 0; r < 2; r++) {
            RowWeight found = {max_float(largest_logit(s, TOKENS, r, 1), LOWEST_FLOAT), 0};
            float sum = 0;
            UNROLL for (int j = 0; j < TOKENS / 4; j++) sum += weight_in_row(found, s[score_index(r, j)]);
            found.excess = fast_log2(quad_sum(sum));
            rows[r] = found_or_given(found, rows[r].reference);
        }
    }
    UNROLL for (int i = 0; i < SCORES_EACH; i++) s[i] = weight_in_row(rows[i / 2 % 2], s[i]);
}

/* ---- Gradients ---- */

/* A row's dS adds up to its dLSE. What it adds up to beyond that is the rounding of o, times the row's weights.
 * `loaded` is from load_given. */
INLINE void correct_gradients(float *ds, const float *p, float loaded, float squares) {
    float weights[2] = {0, 0}, sums[2] = {0, 0};
    UNROLL for (int i = 0; i < SCORES_EACH; i++) {
        weights[i / 2 % 2] += p[i];
        sums[i / 2 % 2] += ds[i];
    }
    int lane = (int)(thread_index_anew() % 32), odd = lane % 2, row = lane / 4 + 8 * odd;
    float lse = float_of_bits(warp_read(bits_of_float(loaded), row));
    float error = sum_of_own_row(sums) - float_of_bits(warp_read(bits_of_float(loaded), row + 16));
    error = is_whole_row(sum_of_own_row(weights), lse) & is_rounding(error, squares, IN_DTYPE) ? error : 0;
    float other = warp_exchange(error, 1), errors[2] = {odd ? other : error, odd ? error : other};
    UNROLL for (int i = 0; i < SCORES_EACH; i++) ds[i] = multiply_add(p[i], -errors[i / 2 % 2], ds[i]);
}

/* Leaves the warp's rows in shared memory, from strip `first` of the columns on. */
INLINE void share_scores(const u32 *packed, int first) {
    UNROLL for (int k = 0; k < STRIPS; k++) fragment_store(weights(), warp_row(), first + k, &packed[4 * k]);
}

/* out = the transpose of the warp's keys of those scores, times b. */
INLINE void multiply_shared(float *out, int first, Matrix b) {
    floats_clear(out, DIM / 2);
    UNROLL for (int k = 0; k < STRIPS; k++) {
        u32 a[4];
        fragment_load_transposed(a, weights(), 16 * k, first + warp_row() / 16);
        multiply_down(out, DIM, a, 1, b, 16 * k, 0);
    }
}

INLINE void write_gradient(const View *view, Item item, int tokens, int columns, u32 stage, const float *values,
                           float factor) {
    float factors[2] = {factor, factor};
    write_rows(item_rows(view, item, tokens, warp_row(), columns), input(stage, INPUT_O), values, factors);
}

INLINE void write_bias_sums(float *sums, const ShortParams *p, Item item) {
    const Call *call = &p->call;
    const View *out = p->parts.sums.data ? &p->parts.sums : &call->d_bias;
    BiasTile tile = {view_row(out, p->parts.sums.data ? first_item(p).sequence : item.sequence, 0, item.head),
                     out->token,
                     out->dim,
                     p->parts.sums.data ? DTYPE_F32 : call->bias_dtype,
                     call->queries.tokens,
                     call->keys.tokens};
    sync_cta();
    store_bias_tile(tile, (float *)((char *)shared_memory() + WEIGHTS_AT), sums, TOKENS);
    floats_clear(sums, SCORES_EACH);
}

KERNEL(regard_short_backward, THREADS, SHORT_BACKWARD_CTAS(TOKENS, DIM, SCORES), ShortParams) {
    const Call *call = &params.call;
    let_next_kernel_start();
    Dropout dropout = call_dropout(call);
    float coming = load_given(call, first_item(&params));
    float bias[SCORES_EACH], bias_sums[SCORES_EACH];
    floats_clear(bias_sums, SCORES_EACH);
    u32 n = 0;
    NO_UNROLL for (Item item = first_item(&params); item_exists(call, item); item = item_after(&params, item), n++) {
        float p[SCORES_EACH], ds[SCORES_EACH], gradient[DIM / 2], deltas[2];
        u32 packed[TOKENS / 4];

        /* The inputs, and the stats */
        hold_bias(bias, &params, item, n);
        u32 stage = await_inputs(&params, item, n, SHORT_BACKWARD_INPUTS);
        float loaded = coming;
        Given given = take_given(loaded);
        coming = load_given(call, item_after(&params, item));
        float squares = make_deltas(deltas, stage, &given);

        /* S = Q K^T, and from it P */
        ScoreHead head = head_of_item(call, item);
        u64 kept = kept_scores(call, dropout, &head, own_place());
        item_logits(p, call, stage, bias);
        make_weights(p, &given);
        UNROLL for (int i = 0; i < TOKENS / 4; i++) packed[i] = pack_pair(p[2 * i], p[2 * i + 1]);
        drop_pairs(packed, 0, TOKENS, kept);
        share_scores(packed, 0);

        /* dP = dO V^T, and dS = P (dP - delta) */
        multiply_rows(ds, input(stage, INPUT_D_O), input(stage, INPUT_V));
        UNROLL for (int i = 0; i < SCORES_EACH; i++) ds[i] =
            score_gradient(call, p[i], ds[i], deltas[i / 2 % 2], kept, i);
        correct_gradients(ds, p, loaded, squares);
        UNROLL for (int i = 0; SCORES & SCORE_BIAS && i < SCORES_EACH; i++) bias_sums[i] += ds[i];
        UNROLL for (int i = 0; i < TOKENS / 4; i++) packed[i] = pack_pair(ds[2 * i], ds[2 * i + 1]);
        share_scores(packed, STRIPS);

        /* dQ = dS K */
        multiply_scores(gradient, packed, input(stage, INPUT_K));
        write_gradient(&call->dq, item, call->queries.tokens, call->dim_qk, stage, gradient, call->scale);

        /* With all warps' rows, dV = P^T dO and dK = dS^T Q */
        barrier_sync(CTA_BARRIER, THREADS);
        multiply_shared(gradient, 0, input(stage, INPUT_D_O));
        write_gradient(&call->dv, item, call->keys.tokens, call->dim_v, stage, gradient, keep_scale(call));
        multiply_shared(gradient, STRIPS, input(stage, INPUT_Q));
        write_gradient(&call->dk, item, call->keys.tokens, call->dim_qk, stage, gradient, call->scale);

        /* dBias, once the next item adds nothing to it */
        if (!(SCORES & SCORE_BIAS) || !call->d_bias.data) continue;
        if (differs_by_item(&params, &call->d_bias) || !item_exists(call, item_after(&params, item)))
            write_bias_sums(bias_sums, &params, item);
    }
}
