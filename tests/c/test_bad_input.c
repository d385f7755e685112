/* Each kind of bad input gets its status and a message with the field, its value and the rule. Nothing is written. */
#include <math.h>
#include <string.h>

#include "check.h"
#include "fixture.h"

static regard_plan *valid_plans[2];

/* What planning refuses, a run with an earlier plan must refuse too. */
static void expect_refusal(int line, rg_pass pass, regard_status status, const char *words) {
    static unsigned char before[sizeof memory];
    memcpy(before, &memory, sizeof memory);
    regard_plan *plan = NULL;
    regard_status planned = plan_fixture(pass, &plan);
    if (planned != REGARD_OK) check_status_at(__FILE__, line, planned, status, words);
    check_status_at(__FILE__, line, run_fixture(pass, plan ? plan : valid_plans[pass]), status, words);
    check_at(__FILE__, line, memcmp(before, (unsigned char *)&memory, sizeof memory) == 0, "nothing written", NULL);
    regard_plan_destroy(plan);
}

/* The arguments after `words` are expressions that spoil the fixture. */
#define REFUSED(pass, status, words, ...) (reset_fixture(), __VA_ARGS__, expect_refusal(__LINE__, pass, status, words))
#define BAD_FORWARD(words, ...) REFUSED(RG_FORWARD, REGARD_INVALID, words, __VA_ARGS__)
#define BAD_BACKWARD(words, ...) REFUSED(RG_BACKWARD, REGARD_INVALID, words, __VA_ARGS__)
#define INTS(...) ((const int32_t[]){__VA_ARGS__})

static void *moved(void *address, int bytes) { return (char *)address + bytes; }

static void test_sizes(void) {
    BAD_FORWARD("batch is -1; it must be from 0 to 2^29", problem.batch = -1);
    BAD_FORWARD("seq_q is 536870913; it must be from 0 to 2^29", problem.seq_q = REGARD_MAX_SIZE + 1);
    BAD_FORWARD("seq_kv is -9223372036854775808", problem.seq_kv = INT64_MIN);
    BAD_FORWARD("heads_q is 0; it must be from 1", problem.heads_q = 0);
    BAD_FORWARD("heads_kv is -2", problem.heads_kv = -2);
    BAD_FORWARD("heads_q is 4; it must be a multiple of heads_kv, which is 3", problem.heads_kv = 3);
    BAD_FORWARD("dim_qk is 0", problem.dim_qk = 0);
    BAD_FORWARD("dim_v is -8", problem.dim_v = -8);
    BAD_FORWARD("max_seqlen_q is -1; it must not be negative", problem.max_seqlen_q = -1);
    BAD_FORWARD("max_seqlen_kv is -7", problem.max_seqlen_kv = -7);
    BAD_FORWARD("q has sizes [536870912, 536870912, 536870912, 8], whose product overflows",
                problem.batch = problem.seq_q = problem.heads_q = REGARD_MAX_SIZE);
    BAD_FORWARD("v has sizes [2, 536870912, 2, 536870912]", problem.seq_kv = problem.dim_v = REGARD_MAX_SIZE);
}

static void test_options(void) {
    BAD_FORWARD("device_type is 2", problem.device_type = 2);
    BAD_FORWARD("device_index is -1", problem.device_type = REGARD_CUDA, problem.device_index = -1);
    BAD_FORWARD("target is 90; it must be 0, or with REGARD_CUDA", problem.target = 90);
    BAD_FORWARD("target is 90; it must be 0 except in an explain", problem.device_type = REGARD_CUDA,
                problem.target = 90);
    BAD_FORWARD("flags is 0x100", problem.flags = 256);
    BAD_FORWARD("engine is \"fast\"; it must be one of: ", problem.engine = "fast");
    BAD_FORWARD("window_left is -1; it must not be negative", problem.flags = REGARD_HAS_WINDOW_LEFT,
                problem.window_left = -1);
    BAD_FORWARD("window_right is -3; it must not be negative", problem.flags = REGARD_HAS_WINDOW_RIGHT | REGARD_CAUSAL,
                problem.window_right = -3);
    BAD_FORWARD("window_left is 511; it must be 0 unless flags has REGARD_HAS_WINDOW_LEFT", problem.window_left = 511);
    BAD_FORWARD("window_right is 2; it must be 0 unless", problem.window_right = 2);
    BAD_FORWARD("scale is 0.5; it must be 0 unless flags has REGARD_HAS_SCALE", problem.scale = 0.5);
    BAD_FORWARD("scale is nan; it must be finite", problem.flags = REGARD_HAS_SCALE, problem.scale = NAN);
    BAD_FORWARD("scale is 3e+38", problem.flags = REGARD_HAS_SCALE, problem.scale = 3e38);
    BAD_FORWARD("scale is -1e+39", problem.flags = REGARD_HAS_SCALE, problem.scale = -1e39);
    BAD_FORWARD("softcap is -30; it must be 0, or positive", problem.softcap = -30);
    BAD_FORWARD("softcap is nan", problem.softcap = NAN);
    BAD_FORWARD("softcap is inf", problem.softcap = INFINITY);
    BAD_FORWARD("dropout_p is 1; it must be at least 0 and less than 1", problem.dropout_p = 1);
    BAD_FORWARD("dropout_p is -0.1", problem.dropout_p = -0.1);
    BAD_FORWARD("dropout_p is nan", problem.dropout_p = NAN);
}

static void test_dtypes(void) {
    BAD_FORWARD("q.dtype is absent (0); in this call it must be f32, f16, bf16, e4m3, e5m2 or f64",
                problem.q.dtype = 0);
    BAD_FORWARD("q.dtype is bool", problem.q.dtype = REGARD_BOOL);
    BAD_FORWARD("q.dtype is unknown (33)", problem.q.dtype = 33);
    BAD_FORWARD("k.dtype is unknown (-1)", problem.k.dtype = -1);
    BAD_FORWARD("k.dtype is e4m3 (4); in this call it must be f32", problem.k.dtype = REGARD_E4M3);
    BAD_FORWARD("k.dtype is f16 (2); in this call it must be bf16, e4m3 or e5m2", use_dtype(REGARD_BF16),
                problem.k.dtype = REGARD_F16);
    BAD_FORWARD("v.dtype is f16 (2); in this call it must be f32", problem.v.dtype = REGARD_F16);
    BAD_FORWARD("o.dtype is bf16", forward.o.dtype = REGARD_BF16);
    BAD_FORWARD("o.dtype is f32", use_dtype(REGARD_E4M3), forward.o.dtype = REGARD_F32);
    BAD_FORWARD("lse.dtype is f64 (7); in this call it must be f32", forward.lse.dtype = REGARD_F64);
    BAD_FORWARD("lse.dtype is absent", forward.lse.dtype = REGARD_ABSENT);
    BAD_FORWARD("bias.dtype is f16 (2); in this call it must be f32 or bool", use_bias(),
                problem.bias.dtype = REGARD_F16);
    BAD_FORWARD("k.reserved is 1", problem.k.reserved = 1);
    BAD_FORWARD("v_descale is given for a tensor of f32", problem.v_descale.data = memory.values);
    BAD_FORWARD("out_scale is given with a q of f32", forward.out_scale = memory.values);
    BAD_FORWARD("out_amax is given with a q of f32", forward.out_amax = memory.results);
    BAD_BACKWARD("lse.dtype is absent", backward.lse = (regard_tensor){0});
    BAD_BACKWARD("d_o.dtype is f16", backward.d_o.dtype = REGARD_F16);
    BAD_BACKWARD("dv.dtype is absent", backward.dv = (regard_tensor){0});
    BAD_BACKWARD("d_bias is given, but bias is absent", backward.d_bias = backward.dq);
    BAD_BACKWARD("d_bias is given, but bias is bool", use_bias(), problem.bias.dtype = REGARD_BOOL,
                 backward.d_bias = backward.dq);
    BAD_BACKWARD("d_sinks is given, but sinks is NULL", backward.d_sinks = memory.results);
}

static void test_addresses(void) {
    BAD_FORWARD("q.data is NULL", problem.q.data = NULL);
    BAD_FORWARD("v.data is NULL", problem.v.data = NULL);
    BAD_FORWARD("o.data is NULL", forward.o.data = NULL);
    BAD_FORWARD("lse.data is NULL", forward.lse.data = NULL);
    BAD_FORWARD("bias.data is NULL", use_bias(), problem.bias.data = NULL);
    BAD_BACKWARD("dk.data is NULL", problem.seq_q = 0, backward.dk.data = NULL);
    BAD_FORWARD("it must be aligned to its 4-byte elements", problem.k.data = moved(memory.k, 2));
    BAD_FORWARD("sinks is at 0x", problem.sinks = moved(memory.values, 1));
    BAD_FORWARD("seqlens_q is at 0x", problem.seqlens_q = moved(memory.values, 2));
    BAD_FORWARD("aligned to its 8-byte", problem.dropout_seed_device = moved(memory.values, 4));
    BAD_FORWARD("q.token_stride is -32; a stride must not be negative", problem.q.token_stride = -32);
    BAD_FORWARD("alibi_slopes.head_stride is -1", problem.alibi_slopes = (regard_head_values){memory.values, 0, -1});
    BAD_FORWARD("k.batch_stride is 9223372036854775807 on an axis of size 2, which overflows",
                problem.k.batch_stride = INT64_MAX);
    BAD_FORWARD("o.head_stride is 288230376151711744", forward.o.head_stride = (int64_t)1 << 58);
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the last addresses belong to no object
    BAD_FORWARD("it must lie within memory", problem.q.data = (void *)(UINTPTR_MAX - 15));
}

static void test_overlaps(void) {
    BAD_FORWARD("o overlaps itself, with sizes [2, 3, 4, 8] and strides [0, 32, 8, 1]", forward.o.batch_stride = 0);
    BAD_FORWARD("o overlaps itself", forward.o.head_stride = D - 1);
    BAD_FORWARD("lse overlaps itself", forward.lse.head_stride = 1);
    BAD_FORWARD("overlaps q at", forward.o.data = memory.q);
    BAD_FORWARD("overlaps v at", forward.o.data = &memory.v[B * SKV * HKV * D - 1]);
    BAD_FORWARD("overlaps o at", forward.lse.data = &memory.o[5]);
    BAD_FORWARD("overlaps sinks at", problem.sinks = memory.lse);
    BAD_FORWARD("out_scale at", use_dtype(REGARD_E4M3), forward.out_scale = memory.o);
    BAD_FORWARD("overlaps out_scale at", use_dtype(REGARD_E5M2), forward.out_scale = forward.out_amax = memory.values);
    BAD_FORWARD("run.workspace at", forward.o.data = &memory.workspace[100]);
    BAD_FORWARD("overlaps k at", problem.k.data = memory.workspace);
    BAD_BACKWARD("overlaps dk at", backward.dv.data = memory.dk);
    BAD_BACKWARD("overlaps d_o at", backward.dq.data = memory.d_o);
    BAD_BACKWARD("dk overlaps itself", backward.dk.head_stride = 0);
    BAD_BACKWARD("overlaps bias at", use_bias(), backward.d_bias = problem.bias);
}

static void test_resources(void) {
    BAD_FORWARD("run.workspace_bytes is 8; this run needs a workspace of at least", forward.run.workspace_bytes = 8);
    BAD_FORWARD("it must be at most 2^60", forward.run.workspace_bytes = SIZE_MAX);
    BAD_FORWARD("run.workspace is NULL", forward.run.workspace = NULL);
    BAD_BACKWARD("it must be aligned to 16 bytes", backward.run.workspace = &memory.workspace[1]);
    BAD_FORWARD("run.threads is -1", forward.run.threads = -1);
    BAD_FORWARD("run.reserved is 7", forward.run.reserved = 7);
}

static void test_lengths(void) {
    BAD_FORWARD("seqlens_q[1] is 4; it must be from 0 to 3", problem.seqlens_q = INTS(3, 4));
    BAD_BACKWARD("seqlens_kv[0] is -1", problem.seqlens_kv = INTS(-1, 4));
    BAD_FORWARD("cu_seqlens_q[0] is -1", problem.cu_seqlens_q = INTS(-1, 1, 3));
    BAD_FORWARD("cu_seqlens_q[2] is 1; it must be from 2 to 3", problem.cu_seqlens_q = INTS(0, 2, 1));
    BAD_FORWARD("cu_seqlens_kv[2] is 6; it must be from 2 to 5", problem.cu_seqlens_kv = INTS(0, 2, 6));
    BAD_FORWARD("seqlens_kv[0] is 3; it must be from 0 to 2", problem.cu_seqlens_kv = INTS(0, 2, 5),
                problem.seqlens_kv = INTS(3, 1));
}

static void test_pages(void) {
    const int32_t *table = INTS(0, 1, 2, 3, 4, 5), *lengths = INTS(6, 4);
    BAD_FORWARD("page_table[1, 2] is 5; it must be at least 0 and less than page_count", use_pages(table, INTS(6, 5)));
    BAD_FORWARD("page_table[0, 0] is -1", use_pages(INTS(-1, 0, 0, 0, 0, 0), lengths));
    BAD_FORWARD("seqlens_kv[0] is 7; it must be from 0 to 6", use_pages(table, INTS(7, 0)));
    BAD_FORWARD("seqlens_kv[0] is 6; it must be from 0 to 0", use_pages(table, lengths), problem.page_count = 0);
    BAD_FORWARD("seqlens_kv is NULL", use_pages(table, NULL));
    BAD_FORWARD("page_table is NULL", use_pages(NULL, lengths));
    BAD_FORWARD("seq_kv is 5; with page_table it must be 0", use_pages(table, lengths), problem.seq_kv = 5);
    BAD_FORWARD("page_size is 0", use_pages(table, lengths), problem.page_size = 0);
    BAD_FORWARD("page_table_stride is -3", use_pages(table, lengths), problem.page_table_stride = -3);
    BAD_FORWARD("max_pages * page_size is 1073741824", use_pages(table, lengths), problem.max_pages = REGARD_MAX_SIZE);
    BAD_FORWARD("cu_seqlens_kv is given with page_table", use_pages(table, lengths), problem.cu_seqlens_kv = table);
}

static void test_what_no_engine_has(void) {
    REFUSED(RG_FORWARD, REGARD_UNSUPPORTED, "bias is given with cu_seqlens_q", use_bias(),
            problem.cu_seqlens_q = INTS(0, 1, 3));
    REFUSED(RG_BACKWARD, REGARD_UNSUPPORTED, "bias is given with cu_seqlens_kv", use_bias(),
            problem.cu_seqlens_kv = INTS(0, 1, 3));
    REFUSED(RG_FORWARD, REGARD_UNSUPPORTED, "no engine takes an FP8 bias", use_dtype(REGARD_E4M3), use_bias(),
            problem.bias.dtype = REGARD_E4M3);
    REFUSED(RG_BACKWARD, REGARD_UNSUPPORTED, "backward for paged", use_pages(INTS(0, 0, 0, 0, 0, 0), INTS(1, 1)));
    REFUSED(RG_BACKWARD, REGARD_UNSUPPORTED, "backward for FP8", use_dtype(REGARD_E5M2));
    REFUSED(RG_BACKWARD, REGARD_UNSUPPORTED, "k.dtype is e4m3", use_dtype(REGARD_F16),
            problem.k.dtype = problem.v.dtype = REGARD_E4M3);
}

static void test_null_arguments(void) {
    const regard_plan *plan = valid_plans[RG_FORWARD];
    regard_plan *made = valid_plans[RG_FORWARD];
    size_t bytes;
    char text[1];
    reset_fixture();
    CHECK_FAILS(regard_forward_plan(NULL, &forward, &made), REGARD_INVALID, "problem is NULL");
    CHECK(made == NULL);
    CHECK_FAILS(regard_backward_plan(&problem, NULL, NULL), REGARD_INVALID, "plan is NULL");
    CHECK_FAILS(regard_forward(NULL, &problem, &forward), REGARD_INVALID, "plan is NULL");
    CHECK_FAILS(regard_forward(plan, NULL, &forward), REGARD_INVALID, "problem is NULL");
    CHECK_FAILS(regard_forward(plan, &problem, NULL), REGARD_INVALID, "args is NULL");
    CHECK_FAILS(regard_workspace_size(NULL, &problem, &bytes), REGARD_INVALID, "plan is NULL");
    CHECK_FAILS(regard_workspace_size(plan, &problem, NULL), REGARD_INVALID, "bytes is NULL");
    CHECK_FAILS(regard_forward_key(&problem, NULL, NULL), REGARD_INVALID, "key is NULL");
    CHECK_FAILS(regard_output_layout(&problem, NULL), REGARD_INVALID, "layout is NULL");
    CHECK_FAILS(regard_backward_explain(&problem, NULL, NULL), REGARD_INVALID, "route is NULL");
    CHECK_FAILS(regard_describe_system(NULL, 10), REGARD_INVALID, "text is NULL");
    CHECK_FAILS(regard_describe_system(text, 0), REGARD_INVALID, "capacity is 0");
}

int main(void) {
    reset_fixture();
    for (rg_pass pass = RG_FORWARD; pass <= RG_BACKWARD; pass++) {
        CHECK_OK(plan_fixture(pass, &valid_plans[pass]));
        CHECK_OK(run_fixture(pass, valid_plans[pass]));
    }
    test_sizes();
    test_options();
    test_dtypes();
    test_addresses();
    test_overlaps();
    test_resources();
    test_lengths();
    test_pages();
    test_what_no_engine_has();
    test_null_arguments();
    regard_plan_destroy(valid_plans[RG_FORWARD]);
    regard_plan_destroy(valid_plans[RG_BACKWARD]);
    return check_summary();
}
