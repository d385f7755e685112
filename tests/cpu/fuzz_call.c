#include "fuzz_call.h"

#include <stdlib.h>

#include "problem/dtype.h"

enum { MAX_BLOCK_BYTES = 1 << 19, MAX_WORK = 1 << 22, PLACEHOLDERS = 1 << 20 };

int draw(byte_source *source, int count) {
    int value = 0;
    for (int range = 1; range < count && source->next < source->end; range *= 256) value += range * *source->next++;
    return value % count;
}

static bool one_in(byte_source *source, int count) { return draw(source, count) == count - 1; }

/* ---- The tensors of a call, as regard.h describes them ---- */

typedef struct {
    regard_tensor *tensor;
    int64_t sizes[4];
} operand;

enum { Q, K, V, BIAS, O, LSE, O_IN, LSE_IN, D_O, D_LSE, DQ, DK, DV, D_BIAS, OPERANDS };

static int64_t or_else(int64_t value, int64_t fallback) { return value ? value : fallback; }

static void list_operands(fuzz_call *call, operand list[OPERANDS]) {
    regard_problem *p = &call->problem;
    regard_backward_args *back = &call->backward;
    regard_tensor *tensors[OPERANDS] = {
        &p->q,      &p->k,      &p->v,        &p->bias,  &call->forward.o, &call->forward.lse, &back->o,
        &back->lse, &back->d_o, &back->d_lse, &back->dq, &back->dk,        &back->dv,          &back->d_bias};
    int64_t keys = p->page_table ? (int64_t)((uint64_t)p->max_pages * (uint64_t)p->page_size) : p->seq_kv;
    for (int i = 0; i < OPERANDS; i++) {
        int64_t dim = i == Q || i == K || i == DQ || i == DK ? p->dim_qk : or_else(p->dim_v, p->dim_qk);
        if (i == LSE || i == LSE_IN || i == D_LSE) dim = 1;
        list[i] = (operand){tensors[i], {p->cu_seqlens_q ? 1 : p->batch, p->seq_q, p->heads_q, dim}};
        if (i == BIAS || i == D_BIAS) list[i].sizes[3] = keys;
        if (i != K && i != V && i != DK && i != DV) continue;
        list[i].sizes[0] = p->page_table ? p->page_count : p->cu_seqlens_kv ? 1 : p->batch;
        list[i].sizes[1] = p->page_table ? p->page_size : p->seq_kv;
        list[i].sizes[2] = or_else(p->heads_kv, p->heads_q);
    }
}

/* ---- Drawing ---- */

static void *placeholder(byte_source *source, int odds) { return one_in(source, odds) ? (void *)PLACEHOLDERS : NULL; }

static int draw_length(byte_source *source) { return draw(source, one_in(source, 4) ? 1400 : 70); }

static void draw_problem(byte_source *source, regard_problem *p) {
    *p = (regard_problem){.size = sizeof *p, .flags = (uint32_t)draw(source, 128)};
    p->engine = one_in(source, 16) ? "reference" : NULL;
    p->batch = (1 + draw(source, 4)) % 4;
    p->seq_q = draw_length(source);
    p->seq_kv = draw_length(source);
    p->heads_kv = 1 + draw(source, 3);
    p->heads_q = p->heads_kv * (1 + draw(source, 3));
    p->dim_qk = one_in(source, 2) ? 32 : 1 + draw(source, 70);
    p->dim_v = one_in(source, 4) ? draw(source, 70) : 0;
    if (p->flags & REGARD_HAS_WINDOW_LEFT) p->window_left = draw_length(source);
    if (p->flags & REGARD_HAS_WINDOW_RIGHT) p->window_right = draw_length(source);
    if (p->flags & REGARD_HAS_SCALE) p->scale = draw(source, 5) - 2;
    p->softcap = one_in(source, 4);
    p->dropout_p = one_in(source, 4) / 2.0;
    p->dropout_seed_device = placeholder(source, 4);
    p->dropout_offset_device = placeholder(source, 4);
    p->alibi_slopes = (regard_head_values){placeholder(source, 4), draw(source, 4), draw(source, 2)};
    p->sinks = placeholder(source, 4);
    p->cu_seqlens_q = placeholder(source, 4);
    p->seqlens_q = placeholder(source, 4);
    p->page_table = placeholder(source, 8);
    p->cu_seqlens_kv = p->page_table ? NULL : placeholder(source, 4);
    p->seqlens_kv = placeholder(source, p->page_table ? 1 : 4);
    if (!p->page_table) return;
    p->page_size = 1 + draw(source, 70);
    p->page_count = draw(source, 8);
    p->max_pages = p->seq_kv / p->page_size;
    p->seq_kv = 0;
}

static void draw_dtypes(byte_source *source, fuzz_call *call, const operand list[OPERANDS]) {
    regard_problem *p = &call->problem;
    int dtype = REGARD_F32 + draw(source, 5);
    for (int i = 0; i < OPERANDS; i++)
        list[i].tensor->dtype = i == LSE || i == LSE_IN || i == D_LSE ? REGARD_F32 : dtype;
    if (dtype != REGARD_F32 && one_in(source, 8)) p->k.dtype = p->v.dtype = REGARD_E4M3 + draw(source, 2);
    const int bias_dtypes[8] = {[5] = REGARD_F32, REGARD_BOOL, dtype};
    p->bias.dtype = bias_dtypes[draw(source, 8)];
    call->backward.d_bias.dtype = p->bias.dtype == REGARD_BOOL || one_in(source, 2) ? 0 : p->bias.dtype;
    if (one_in(source, 2)) call->backward.d_lse.dtype = 0;
    if (one_in(source, 8)) call->forward.lse.dtype = 0;
    if (p->sinks) call->backward.d_sinks = placeholder(source, 2);
    if (rg_is_fp8(p->k.dtype)) p->k_descale = p->v_descale = (regard_head_values){placeholder(source, 2), 3, 1};
    if (!rg_is_fp8(dtype)) return;
    p->q_descale.data = placeholder(source, 2);
    call->forward.o.dtype = REGARD_F16 + draw(source, 4);
    call->forward.out_scale = placeholder(source, 2);
    call->forward.out_amax = placeholder(source, 2);
}

static void draw_strides(byte_source *source, operand at, bool may_broadcast) {
    static const int orders[4][4] = {{3, 2, 1, 0}, {3, 1, 2, 0}, {3, 2, 0, 1}, {1, 3, 0, 2}};
    int64_t *strides[4] = {&at.tensor->batch_stride, &at.tensor->token_stride, &at.tensor->head_stride,
                           &at.tensor->dim_stride};
    const int *order = orders[draw(source, 4)];
    int broadcast = may_broadcast && one_in(source, 4) ? draw(source, 16) : 0;
    int64_t stride = 1 + one_in(source, 8), gap = one_in(source, 8);
    for (int i = 0; i < 4; i++) {
        if (broadcast >> order[i] & 1) continue;
        *strides[order[i]] = stride;
        stride = stride * or_else(at.sizes[order[i]], 1) + gap;
    }
}

/* Any word but those that the library must trust: the names of an engine and of a function, and the list of nodes. */
static void overwrite_a_word(byte_source *source, fuzz_call *call) {
    static const int64_t edges[] = {0,         1,         -1,        1 << 29,   (1 << 29) + 1,
                                    INT32_MAX, 1LL << 32, 1LL << 60, INT64_MAX, INT64_MIN};
    const fuzz_call before = *call;
    char *word = (char *)call + 8 * draw(source, offsetof(fuzz_call, growth) / 8 + 1);
    int kind = draw(source, 16);
    int64_t value = kind < 10 ? edges[kind] : draw(source, kind < 13 ? 16 : 2048);
    for (int i = 0; kind == 15 && i < 8; i++) value = (int64_t)((uint64_t)value << 8 | (uint64_t)draw(source, 256));
    bool upper_half = one_in(source, 8);
    memcpy(word + 4 * upper_half, &value, upper_half ? 4 : 8);
    call->problem.engine = before.problem.engine;
    call->problem.score.nodes = before.problem.score.nodes;
    call->forward.run.parallel_for = call->backward.run.parallel_for = NULL;
}

void draw_call(byte_source *source, fuzz_call *call) {
    *call = (fuzz_call){.forward.size = sizeof call->forward, .backward.size = sizeof call->backward};
    byte_source damage = {source->next, source->end};
    int damaged = draw(&damage, 8) - 3;
    for (int i = 0; i <= damaged * 8; i++) draw(source, 256);
    draw_problem(source, &call->problem);
    operand list[OPERANDS];
    list_operands(call, list);
    draw_dtypes(source, call, list);
    for (int i = 0; i < OPERANDS; i++)
        if (list[i].tensor->dtype) draw_strides(source, list[i], i <= BIAS || (i >= O_IN && i <= D_LSE) || i == D_BIAS);
    for (int i = 0; i < damaged; i++) overwrite_a_word(&damage, call);
}

/* ---- Memory ---- */

typedef struct {
    byte_source *source;
    fuzz_memory *memory;
    bool fits;
} provider;

/* Any bytes: zeros, ordinary numbers, NaN or noise. */
static void *provide(provider *from, double bytes) {
    if (!(bytes <= MAX_BLOCK_BYTES)) from->fits = false;
    if (!from->fits) return NULL;
    size_t size = bytes > 0 ? (size_t)bytes : 0;
    uint8_t *data = malloc(size); // NOLINT(clang-analyzer-optin.portability.UnixAPI): ASan guards an empty block too
    uint8_t pattern[61];
    int base = draw(from->source, 256), step = draw(from->source, 4) * 37;
    for (size_t i = 0; i < sizeof pattern; i++) pattern[i] = (uint8_t)(base + step * (int)i);
    for (size_t at = 0; at < size; at += sizeof pattern)
        memcpy(data + at, pattern, size - at < sizeof pattern ? size - at : sizeof pattern);
    from->memory->bytes[from->memory->count] = size;
    return from->memory->data[from->memory->count++] = data;
}

static double reach(int64_t size, int64_t stride) {
    return size > 1 && stride > 0 ? (double)(size - 1) * (double)stride : 0;
}

static void provide_tensor(provider *from, operand at) {
    regard_tensor *t = at.tensor;
    if (t->dtype <= 0 || t->dtype >= RG_DTYPE_COUNT) return;
    double last = reach(at.sizes[0], t->batch_stride) + reach(at.sizes[1], t->token_stride) +
                  reach(at.sizes[2], t->head_stride) + reach(at.sizes[3], t->dim_stride);
    t->data = provide(from, (last + 1) * rg_dtype_bytes(t->dtype));
}

static void *provide_if(provider *from, const void *wanted, double bytes) {
    return wanted ? provide(from, bytes) : NULL;
}

static void provide_by_head(provider *from, regard_head_values *values, int64_t batch, int64_t heads) {
    double last = reach(batch, values->batch_stride) + reach(heads, values->head_stride);
    values->data = provide_if(from, values->data, 4 * (last + 1));
}

/* Mostly within [0, most]; `rising` ones add up to no more than that. */
static const int32_t *provide_integers(provider *from, const void *wanted, double count, int64_t most, bool rising) {
    int32_t *values = provide_if(from, wanted, 4 * count);
    int range = most >= 0 && most < 2048 ? (int)most + 1 : 1, floor = 0;
    for (int i = 0; values && i < count; i++) {
        values[i] = floor + draw(from->source, range - floor);
        if (rising) floor = values[i];
    }
    if (values && count >= 1 && one_in(from->source, 16))
        values[draw(from->source, 256) % (int)count] =
            one_in(from->source, 2) ? INT32_MIN : draw(from->source, 2048) - 1;
    return values;
}

static void provide_arrays(provider *from, fuzz_call *call) {
    regard_problem *p = &call->problem;
    int64_t heads_kv = or_else(p->heads_kv, p->heads_q), keys = p->page_table ? p->max_pages * p->page_size : p->seq_kv;
    double batch = (double)p->batch;
    provide_by_head(from, &p->alibi_slopes, p->batch, p->heads_q);
    provide_by_head(from, &p->q_descale, p->batch, heads_kv);
    provide_by_head(from, &p->k_descale, p->batch, heads_kv);
    provide_by_head(from, &p->v_descale, p->batch, heads_kv);
    p->sinks = provide_if(from, p->sinks, 4 * (double)p->heads_q);
    p->dropout_seed_device = provide_if(from, p->dropout_seed_device, 8);
    p->dropout_offset_device = provide_if(from, p->dropout_offset_device, 8);
    p->cu_seqlens_q = provide_integers(from, p->cu_seqlens_q, batch + 1, p->seq_q, true);
    p->cu_seqlens_kv = provide_integers(from, p->cu_seqlens_kv, batch + 1, keys, true);
    p->seqlens_q = provide_integers(from, p->seqlens_q, batch, p->seq_q, false);
    p->seqlens_kv = provide_integers(from, p->seqlens_kv, batch, keys, false);
    double entries = reach(p->batch, or_else(p->page_table_stride, p->max_pages)) + (double)p->max_pages;
    p->page_table = provide_integers(from, p->page_table, entries, p->page_count - 1, false);
    call->forward.out_scale = provide_if(from, call->forward.out_scale, 4);
    call->forward.out_amax = provide_if(from, call->forward.out_amax, 4);
    call->backward.d_sinks = provide_if(from, call->backward.d_sinks, 4 * (double)p->heads_q);
    call->backward.d_alibi_slopes = provide_if(from, call->backward.d_alibi_slopes, 4 * batch * (double)p->heads_q);
    provide_tensor(from, (operand){&call->forward.max_logit, {p->batch, p->seq_q, p->heads_q, 1}});
}

static double at_least(int64_t size, double least) { return fmax(fabs((double)size), least); }

bool give_memory(byte_source *source, fuzz_call *call, fuzz_memory *memory) {
    const regard_problem *p = &call->problem;
    double keys = at_least(p->seq_kv, 16) + at_least(p->max_pages, 1) * at_least(p->page_size, 1);
    double work = at_least(p->batch, 1) * at_least(p->heads_q, 1) * at_least(p->seq_q, 4) * keys *
                  at_least(p->dim_qk, at_least(p->dim_v, 16)) * (p->engine || p->q.dtype == REGARD_F64 ? 16 : 1);
    if (work > MAX_WORK || at_least(p->page_count, 1) > (double)REGARD_MAX_SIZE) return false;
    provider from = {source, memory, true};
    operand list[OPERANDS];
    list_operands(call, list);
    for (int i = 0; i < OPERANDS; i++) provide_tensor(&from, list[i]);
    provide_arrays(&from, call);
    return from.fits;
}
