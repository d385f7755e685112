/* The order of engines and their reasons, on a table made for the test and then on the library's own. */
#include <stdio.h>
#include <string.h>

#include "api/route.h"
#include "check.h"
#include "fixture.h"
#include "problem/words.h"

static const char *declines_one_kv_head(const rg_facts *facts, const rg_device *device) {
    (void)device;
    return facts->heads_kv == 1 ? "it needs two KV heads" : NULL;
}

static bool has_dropout(const rg_facts *facts) { return facts->features & RG_DROPOUT; }
static bool has_sinks(const rg_facts *facts) { return facts->features & RG_SINKS; }

#define HALVES .q_dtypes = RG_HALF_DTYPES, .kv_dtypes = RG_HALF_DTYPES
#define EVERYTHING .q_dtypes = ~0U, .kv_dtypes = ~0U, .features = ~0U, .layout_class = RG_STRIDED

static const rg_path small = {
    .capabilities[RG_FORWARD] = {HALVES, .features = RG_SOFTCAP, .dim_qk = {8, 32}, .dim_v = {8, 16}},
    .declines = declines_one_kv_head};
static const rg_path everything = {.capabilities = {{EVERYTHING}, {EVERYTHING}}};

static const rg_engine narrow = {
    .name = "narrow", .device_type = REGARD_CUDA, .min_target = 90, .max_target = 90, .paths = RG_PATHS(&small)};
static const rg_engine broad = {
    .name = "broad", .device_type = REGARD_CUDA, .min_target = 86, .paths = RG_PATHS(&everything)};
static const rg_engine checker = {
    .name = "checker", .device_type = REGARD_CPU, .only_when_pinned = true, .paths = RG_PATHS(&everything)};

static const rg_path for_dropout = {.capabilities[RG_FORWARD] = {HALVES, .features = RG_DROPOUT, .dim_v.most = 8},
                                    .is_for = has_dropout};
static const rg_path for_sinks = {.capabilities[RG_FORWARD] = {HALVES, .features = RG_SINKS | RG_DROPOUT},
                                  .is_for = has_sinks};
static const rg_path last = {.capabilities[RG_FORWARD] = {HALVES, .features = RG_DROPOUT, .dim_v.most = 16}};
static const rg_engine forked = {
    .name = "forked", .device_type = REGARD_CUDA, .paths = RG_PATHS(&for_dropout, &for_sinks, &last)};

static rg_pass pass;
static const rg_engine *pinned;

static void start(void) {
    reset_fixture();
    use_dtype(REGARD_BF16);
    problem.device_type = REGARD_CUDA;
    problem.target = 90;
    pass = RG_FORWARD;
    pinned = NULL;
}

static void on_cpu(void) { problem.device_type = problem.target = 0; }

static void expect_route(int line, const rg_engine *expected, const char *words) {
    static const rg_engine *const engines[] = {&narrow, &broad, &checker, NULL};
    rg_request request;
    char text[2048];
    if (!CHECK_OK(rg_read_request(pass, &problem, NULL, &request)) || !CHECK_OK(rg_find_device(&request))) return;
    request.pinned = pinned;
    check_at(__FILE__, line, rg_route(engines, &request, text, sizeof text).engine == expected, "another engine", text);
    check_text_at(__FILE__, line, text, words);
}

/* The arguments after `words` are expressions that change the problem. */
#define ROUTE(engine, words, ...) (start(), __VA_ARGS__, expect_route(__LINE__, engine, words))

static void test_reasons(void) {
    ROUTE(&narrow, "features: softcap\nnarrow: chosen\nbroad: accepts, but narrow comes first\n", problem.softcap = 1);
    ROUTE(&narrow, "checker: declines: the device is CUDA, and it runs on the CPU", problem.dim_v = 16);
    ROUTE(&broad, "narrow: declines: the GPU is sm_120, and it needs sm_90\n", problem.target = 120);
    ROUTE(NULL, "broad: declines: the GPU is sm_80, and it needs sm_86 or later", problem.target = 80);
    ROUTE(&broad, "narrow: declines: it has no backward", pass = RG_BACKWARD);
    ROUTE(&broad, "the dtype of q is f32, and it takes f16 or bf16", use_dtype(REGARD_F32));
    ROUTE(&broad, "the dtype of k and v is e4m3", problem.k.dtype = problem.v.dtype = REGARD_E4M3);
    ROUTE(&broad, "dim_qk is 4, and it takes head dims that are multiples of 8", problem.dim_qk = 4);
    ROUTE(&broad, "dim_v is 24, and it takes head dims up to 16", problem.dim_v = 24);
    ROUTE(&narrow, "narrow: chosen", problem.dim_qk = 24, problem.dim_v = 16);
    ROUTE(&broad, "dim_qk is 40, and it takes head dims up to 32", problem.dim_qk = 40);
    ROUTE(&broad, "it does not support bias, dropout\n", use_bias(), problem.dropout_p = 0.5, problem.softcap = 1);
    ROUTE(&broad, "the layout of v is strided, and it needs a dense head dim", problem.v.data = &memory.v[1]);
    ROUTE(&broad, "narrow: declines: it needs two KV heads", problem.heads_kv = 1);
}

static void test_pinning(void) {
    ROUTE(&broad, "narrow: not asked, since broad is pinned", pinned = &broad);
    ROUTE(NULL, "narrow: declines: it does not support sinks", pinned = &narrow, problem.sinks = memory.values);
    ROUTE(NULL, "checker: declines: it runs only when pinned", on_cpu());
    ROUTE(&checker, "checker: chosen", on_cpu(), pinned = &checker);
    ROUTE(&checker, "checker: chosen", on_cpu(), use_dtype(REGARD_F64));
}

static void expect_path(int line, const rg_path *expected, const char *words) {
    static const rg_engine *const engines[] = {&forked, NULL};
    rg_request request;
    char text[2048];
    if (!CHECK_OK(rg_read_request(pass, &problem, NULL, &request)) || !CHECK_OK(rg_find_device(&request))) return;
    request.pinned = NULL;
    check_at(__FILE__, line, rg_route(engines, &request, text, sizeof text).path == expected, "another path", text);
    check_text_at(__FILE__, line, text, words);
}

#define PATH(path, words, ...) (start(), __VA_ARGS__, expect_path(__LINE__, path, words))

static void test_paths(void) {
    PATH(&last, "chosen", problem.dim_v = 8);
    PATH(&for_dropout, "chosen", problem.dim_v = 8, problem.dropout_p = 0.5);

    /* A call that a path declines goes on to the next that is meant for it. */
    PATH(&for_sinks, "chosen", problem.dim_v = 8, problem.dropout_p = 0.5, problem.sinks = memory.values);
    PATH(&last, "chosen", problem.dim_v = 16, problem.dropout_p = 0.5);

    /* The reason is that of the first path that is meant for the call. */
    PATH(NULL, "declines: dim_v is 32, and it takes head dims up to 8\n", problem.dim_v = 32, problem.dropout_p = 0.5);
    PATH(NULL, "declines: dim_v is 32, and it takes head dims up to 16\n", problem.dim_v = 32);
}

static void paged(void) {
    static const int32_t table[B * 3], lengths[B];
    regard_tensor wide = problem.k;
    use_pages(table, lengths);
    problem.k = problem.v = wide;
}

static void use_fp8(void) { problem.q.dtype = problem.k.dtype = problem.v.dtype = REGARD_E4M3; }

/* Every stride is then a multiple of 16 bytes, even in FP8. */
static void widen(void) {
    problem.dim_qk = problem.dim_v = 16;
    problem.q = regard_bshd(memory.q, problem.q.dtype, SQ, HQ, 16);
    problem.k = problem.v = regard_bshd(memory.k, problem.k.dtype, SKV, HKV, 16);
}

static void expect_reason(int line, const char *engine, const char *reason) {
    regard_route route = {.size = sizeof route};
    char words[256];
    problem.engine = engine;
    (void)snprintf(words, sizeof words, "%s: declines: %s\n", engine, reason);
    CHECK(regard_forward_explain(&problem, NULL, &route) == REGARD_UNSUPPORTED);
    check_text_at(__FILE__, line, route.text, words);
}

#define REASON(engine, reason, ...) (start(), widen(), __VA_ARGS__, expect_reason(__LINE__, engine, reason))

static void test_pairs(void) {
    static const char *const engines[] = {"hopper", "mma"};
    for (int i = 0; i < 2; i++) {
        REASON(engines[i], "it does not support paged (page_table) together with an FP8 q", use_fp8(), paged());
        REASON(engines[i], "it does not support dropout together with an FP8 q", use_fp8(), problem.dropout_p = 0.5);
        REASON(engines[i], "it does not support bias together with paged (page_table)", paged(), use_bias(),
               problem.softcap = 1, problem.sinks = memory.values);
        REASON(engines[i], "it does not support dropout together with FP8 k and v", problem.dropout_p = 0.5,
               problem.k.dtype = problem.v.dtype = REGARD_E4M3);
        REASON(engines[i],
               "it does not support this head dim together with an FP8 q: dim_v is 8, and it takes head dims that are "
               "multiples of 16",
               use_fp8(), problem.dim_v = 8);
    }
    REASON("hopper", "it does not support bias together with batch_invariant", use_bias(),
           problem.flags = REGARD_BATCH_INVARIANT);
    REASON("hopper",
           "it does not support softcap together with bias: it takes only one of softcap, bias and ALiBi at a time, "
           "and no dropout with softcap",
           use_bias(), problem.softcap = 1);
    REASON("mma",
           "it does not support paged (page_table) together with a strided layout: the layout of v is strided, and it "
           "needs " RG_ALIGNED_RULE,
           paged(), problem.v.data = &memory.v[1]);

    /* An option that the engine lacks by itself is no part of a pair. */
    REASON("hopper", "the layout of v is strided, and it needs " RG_ALIGNED_RULE, paged(), use_bias(),
           problem.v.data = &memory.v[1]);
    REASON("blackwell", "it does not support dropout", use_fp8(), problem.target = 100, problem.dropout_p = 0.5,
           problem.dim_qk = problem.dim_v = 128);
}

static void test_explain(void) {
    regard_route route = {.size = sizeof route};
    reset_fixture();
    use_dtype(REGARD_F64);
    problem.engine = NULL;
    CHECK_OK(regard_backward_explain(&problem, &backward, &route));
    CHECK(strcmp(route.engine, "reference") == 0 && route.variants[0] == '\0');
    CHECK_CONTAINS(route.text, "backward on the CPU\ndtypes: q f64");

    problem.device_type = REGARD_CUDA;
    problem.target = 90;
    CHECK_FAILS(regard_forward_explain(&problem, NULL, &route), REGARD_UNSUPPORTED,
                "no engine serves this forward on CUDA, sm_90");
    CHECK(route.engine[0] == '\0');
    for (const rg_engine *const *engine = rg_engines; *engine; engine++) {
        CHECK_CONTAINS(route.text, (*engine)->name);
        CHECK_CONTAINS(regard_last_error(), (*engine)->name);
    }
    problem.engine = "reference";
    CHECK_FAILS(regard_forward_explain(&problem, NULL, &route), REGARD_UNSUPPORTED, "pinned engine reference declines");
    problem.target = 42;
    CHECK_FAILS(regard_forward_explain(&problem, NULL, &route), REGARD_INVALID, "target is 42");

    reset_fixture();
    use_dtype(REGARD_E4M3);
    CHECK_FAILS(regard_backward_explain(&problem, NULL, &route), REGARD_UNSUPPORTED, "FP8");
    CHECK_CONTAINS(route.text, "no engine has a backward for FP8");
}

static void test_describe_system(void) {
    char text[4096];
    CHECK_OK(regard_describe_system(text, sizeof text));
    CHECK_CONTAINS(text, regard_version());
    CHECK_CONTAINS(text, "reference\n");
    memset(text, 'x', sizeof text);
    CHECK_OK(regard_describe_system(text, 7));
    CHECK(strcmp(text, "regard") == 0 && text[7] == 'x');
}

int main(void) {
    test_reasons();
    test_pinning();
    test_paths();
    test_pairs();
    test_explain();
    test_describe_system();
    return check_summary();
}
