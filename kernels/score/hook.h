/* Softcap, bias, ALiBi and dropout on a warp's 16 rows of scores, laid out as in mask.h.
 *
 * The constant SCORES says which are compiled in: none, one of the SCORE_ bits, or SCORE_ANY, which asks the call.
 *
 *     forward:   make_logits(s, s, ...); mask; softmax with logit_scale; drop_pairs on the packed P;
 *                o is multiplied by keep_scale at the end
 *     backward:  make_logits(p, s, ...); P from p with logit_scale; mask; drop_pairs on the packed P, for dV;
 *                dS = score_gradient(...) * cap_slope(s); dV is multiplied by keep_scale at the end
 *
 * Both passes round a logit in the same steps, so they agree on it to the bit. */
#ifndef SCORE_HOOK_H
#define SCORE_HOOK_H

#include "io/call.h"
#include "math/dropout.h"
#include "score/mask.h"

/* Without these a logit stays score * scale, and make_logits only copies. */
#define MAKES_LOGITS ((SCORES & (SCORE_SOFTCAP | SCORE_BIAS | SCORE_ALIBI)) != 0)

INLINE int uses(const Call *call, int feature) {
    return SCORES == feature || ((SCORES & feature) && (call->scores & feature));
}

/* What turns the result of make_logits into a logit. If MAKES_LOGITS it is positive, whatever the call's scale. */
INLINE float logit_scale(const Call *call) {
    return SCORES == SCORE_SOFTCAP ? call->softcap : MAKES_LOGITS ? 1.0f : call->scale;
}

/* One query head of one sequence. Fields that SCORES does not need cost nothing while this lives in registers. */
typedef struct {
    int sequence, head;
    int rows, keys;
    float slope;
} ScoreHead;

INLINE ScoreHead score_head(const Call *call, int sequence, int head, int rows, int keys) {
    const HeadValues *slopes = &call->alibi_slopes;
    ScoreHead made = {sequence, head, rows, keys, 0};
    if (uses(call, SCORE_ALIBI)) made.slope = slopes->data[sequence * slopes->batch + head * slopes->head];
    return made;
}

/* Where a warp's scores lie in their sequence. With dropout, `query` and `key` must be multiples of 16. */
typedef struct {
    int query, key;    /* the first of each */
    int columns;       /* a constant */
    int rows_are_keys; /* a constant */
    int lane;
} ScorePlace;

/* The query and key of this thread's score i. */
INLINE int query_of_score(ScorePlace at, int i) {
    return at.rows_are_keys ? at.query + 2 * (at.lane % 4) + (i / 4 * 8 + i % 2) : at.query + at.lane / 4 + (i & 2) * 4;
}

INLINE int key_of_score(ScorePlace at, int i) {
    return at.rows_are_keys ? at.key + at.lane / 4 + (i & 2) * 4 : at.key + 2 * (at.lane % 4) + (i / 4 * 8 + i % 2);
}

/* ---- Bias ---- */

INLINE float bias_value(const char *from, int dtype) {
    if (dtype == DTYPE_F32) return *(const float *)from;
    if (dtype == DTYPE_BOOL) return *(const u8 *)from ? 0 : MINUS_INFINITY;
    return pair_low(*(const u16 *)from);
}

/* Two neighbours in one load. */
INLINE void add_bias_pair(float *two, const char *from, int dtype) {
    if (dtype == DTYPE_F32) {
        u64 pair = *(const u64 *)from;
        two[0] += float_of_bits((u32)pair);
        two[1] += float_of_bits((u32)(pair >> 32));
    } else if (dtype == DTYPE_BOOL) {
        u32 pair = *(const u16 *)from;
        two[0] = pair & 0xff ? two[0] : MINUS_INFINITY;
        two[1] = pair >> 8 ? two[1] : MINUS_INFINITY;
    } else {
        u32 pair = *(const u32 *)from;
        two[0] += pair_low(pair);
        two[1] += pair_high(pair);
    }
}

/* `dtype` is a constant. Nothing outside the sequence is read. */
INLINE void add_bias_of_dtype(float *logits, const View *bias, const ScoreHead *head, ScorePlace at, int dtype) {
    int bytes = dtype == DTYPE_F32 ? 4 : dtype == DTYPE_BOOL ? 1 : 2;
    int rows = at.rows_are_keys ? at.columns : 16, keys = at.rows_are_keys ? 16 : at.columns;
    int query = query_of_score(at, 0), key = key_of_score(at, 0);
    const char *corner = view_row(bias, head->sequence, at.query, head->head) + at.key * bias->dim;
    const char *own = corner + (query - at.query) * bias->token + (key - at.key) * bias->dim;
    int dense = bias->dim == bytes && at.query >= 0 && at.query + rows <= head->rows && at.key + keys <= head->keys;

    if (dense && !at.rows_are_keys && ((u64)corner | (u64)bias->token) % (2 * bytes) == 0) {
        UNROLL for (int i = 0; i < at.columns / 2; i += 2) {
            add_bias_pair(&logits[i], own + (i & 2) * 4 * bias->token + (i64)(i / 4 * 8 * bytes), dtype);
        }
    } else if (dense && at.rows_are_keys) {
        UNROLL for (int i = 0; i < at.columns / 2; i++) {
            logits[i] += bias_value(own + (i / 4 * 8 + i % 2) * bias->token + (i64)((i & 2) * 4 * bytes), dtype);
        }
    } else {
        UNROLL for (int i = 0; i < at.columns / 2; i++) {
            int down = query_of_score(at, i) - query, across = key_of_score(at, i) - key;
            if ((u32)(query + down) < (u32)head->rows && key + across < head->keys)
                logits[i] += bias_value(own + down * bias->token + across * bias->dim, dtype);
        }
    }
}

INLINE void add_bias(float *logits, const Call *call, const ScoreHead *head, ScorePlace at) {
    if (call->bias_dtype == DTYPE_F32)
        add_bias_of_dtype(logits, &call->bias, head, at, DTYPE_F32);
    else if (call->bias_dtype == DTYPE_BOOL)
        add_bias_of_dtype(logits, &call->bias, head, at, DTYPE_BOOL);
    else
        add_bias_of_dtype(logits, &call->bias, head, at, MMA_DTYPE);
}

/* ---- Logits ---- */

INLINE void add_alibi(float *logits, const Call *call, const ScoreHead *head, ScorePlace at) {
    int first = query_of_score(at, 0) - key_of_score(at, 0);
    float distance = (float)(first + window_diagonal(call->window, head->rows, head->keys));
    UNROLL for (int i = 0; i < at.columns / 2; i++) {
        int further = query_of_score(at, i) - key_of_score(at, i) - first;
        logits[i] = multiply_add(abs_float(distance + (float)further), -head->slope, logits[i]);
    }
}

/* `logits` may be `s`. If it is not, `s` is left as cap_slope needs it. */
INLINE void make_logits(float *logits, float *s, const Call *call, const ScoreHead *head, ScorePlace at) {
    int capped = uses(call, SCORE_SOFTCAP), scaled = MAKES_LOGITS && SCORES != SCORE_SOFTCAP;
    if (capped) {
        UNROLL for (int i = 0; i < at.columns / 2; i++) s[i] = fast_tanh(s[i] * call->cap_scale);
    }
    float factor = capped ? call->softcap : call->scale;
    UNROLL for (int i = 0; i < at.columns / 2; i++) logits[i] = scaled ? multiply_rounded(s[i], factor) : s[i];
    if (uses(call, SCORE_BIAS)) add_bias(logits, call, head, at);
    if (uses(call, SCORE_ALIBI)) add_alibi(logits, call, head, at);
}

/* The derivative of a logit by score * scale, from what make_logits left of that score. */
INLINE float cap_slope(const Call *call, float s) { return uses(call, SCORE_SOFTCAP) ? multiply_add(-s, s, 1) : 1; }

/* ---- Dropout ---- */

/* Reads device memory that an earlier kernel may have written. All lanes must call it. */
INLINE Dropout call_dropout(const Call *call) {
    const DropoutSource *source = &call->dropout;
    Dropout none = {0, 0, 0};
    if (!uses(call, SCORE_DROPOUT)) return none;
    Dropout made = dropout_make(source->seed + (source->more_seed ? *source->more_seed : 0),
                                source->offset + (source->more_offset ? *source->more_offset : 0), source->threshold);
    made.key_low = (u32)warp_uniform((int)made.key_low); /* so that the rounds' keys take no thread's registers */
    made.key_high = (u32)warp_uniform((int)made.key_high);
    return made;
}

INLINE float keep_scale(const Call *call) { return SCORES & SCORE_DROPOUT ? call->dropout.keep_scale : 1; }

/* dropout_patch_keeps for the patch of this thread's scores in one block of 16 columns, four bytes at a time. Two
 * threads share the patch: see own_share. */
INLINE u32 patch_bits(Dropout dropout, const ScoreHead *head, ScorePlace at, int block) {
    int query = query_of_score(at, 0) + (at.rows_are_keys ? 16 * block : 0);
    int key = key_of_score(at, 0) + (at.rows_are_keys ? 0 : 16 * block);
    DropoutPatch patch = dropout_patch(dropout, head->sequence, head->head, query, key);
    u32 words[4] = {patch.bytes.x, at.rows_are_keys ? patch.bytes.y : patch.bytes.z,
                    at.rows_are_keys ? patch.bytes.z : patch.bytes.y, patch.bytes.w};

    /* A byte is kept if adding 256 - least_kept to it carries. The top bits are added apart from the rest. */
    u32 high = patch.least_kept <= 128 ? ~0u : 0, low = (256 - patch.least_kept - (high & 128)) * 0x01010101u, bits = 0;
    UNROLL for (int i = 0; i < 4; i++) {
        u32 sum = (words[i] & 0x7f7f7f7fu) + low, carries = (words[i] & high) | (sum & (words[i] | high));
        bits |= (carries & 0x80808080u) >> (7 - 2 * i);
    }
    return bits | bits >> (at.rows_are_keys ? 15 : 7);
}

/* The bits of this thread's eight scores. The other eight are those of the next row, in lane ^ 4. */
INLINE u64 own_share(u32 bits, ScorePlace at) { return bits >> (at.lane & 4) * (at.rows_are_keys ? 2 : 4) & 255; }

/* Bit i is set if this thread's score i is kept. All lanes must call it. */
INLINE u64 kept_scores(const Call *call, Dropout dropout, const ScoreHead *head, ScorePlace at) {
    if (!uses(call, SCORE_DROPOUT)) return ~0ull;
    u64 kept = 0;
    int blocks = at.columns / 16, odd = at.lane / 4 % 2;
    UNROLL for (int block = 0; block + 1 < blocks; block += 2) { /* the two threads make one patch each */
        u32 made = patch_bits(dropout, head, at, block + odd);
        u32 other = bits_of_float(warp_exchange(float_of_bits(made), 4));
        kept |= (own_share(odd ? other : made, at) | own_share(odd ? made : other, at) << 8) << 8 * block;
    }
    if (blocks % 2) kept |= own_share(patch_bits(dropout, head, at, blocks - 1), at) << 8 * (blocks - 1);
    return kept;
}

/* Zeroes what is dropped among the columns [begin, end) of a packed P. */
INLINE void drop_pairs(u32 *p, int begin, int end, u64 kept) {
    UNROLL for (int i = begin / 4; (SCORES & SCORE_DROPOUT) && i < end / 4; i++) {
        if (!(kept >> 2 * i & 1)) p[i] &= 0xffff0000u;
        if (!(kept >> 2 * i & 2)) p[i] &= 0x0000ffffu;
    }
}

/* The gradient by the logit of score i, whose P is taken before dropout. */
INLINE float score_gradient(const Call *call, float p, float dp, float delta, u64 kept, int i) {
    if (!(SCORES & SCORE_DROPOUT)) return p * (dp - delta);
    return p * multiply_add(kept >> i & 1 ? dp : 0, keep_scale(call), -delta);
}

/* The same from a weight whose sign says that dropout dropped it. */
INLINE float sent_gradient(const Call *call, float sent, float dp, float delta) {
    if (!(SCORES & SCORE_DROPOUT)) return score_gradient(call, sent, dp, delta, 1, 0);
    return score_gradient(call, abs_float(sent), dp, delta, ~bits_of_float(sent) >> 31, 0);
}

#endif
