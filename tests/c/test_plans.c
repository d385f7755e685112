/* What a plan fixes and what it leaves free, and that keys tell plans apart. */
#include <pthread.h>
#include <string.h>

#include "check.h"
#include "fixture.h"

static regard_plan *plan;
static regard_key planned_key;

static bool has_planned_key(void) {
    regard_key key;
    memset(&key, 0xAB, sizeof key);
    CHECK_OK(regard_forward_key(&problem, &forward, &key));
    return memcmp(&key, &planned_key, sizeof key) == 0;
}

static void replan(void) {
    regard_plan_destroy(plan);
    CHECK_OK(plan_fixture(RG_FORWARD, &plan));
    CHECK_OK(regard_forward_key(&problem, &forward, &planned_key));
}

static void expect_mismatch(int line, const char *words) {
    check_status_at(__FILE__, line, run_fixture(RG_FORWARD, plan), REGARD_UNSUPPORTED, words);
    check_at(__FILE__, line, !has_planned_key(), "another key", NULL);
}

/* The arguments after `words` are expressions that change the fixture. */
#define MISMATCH(words, ...) (reset_fixture(), __VA_ARGS__, expect_mismatch(__LINE__, words))

static void test_hard_facts(void) {
    reset_fixture();
    replan();
    CHECK(strcmp(regard_plan_engine(plan), "reference") == 0);
    CHECK_FAILS(run_fixture(RG_BACKWARD, plan), REGARD_UNSUPPORTED,
                "the pass is backward; the plan was made for forward");
    MISMATCH("device_type is CUDA; the plan was made for the CPU", problem.device_type = REGARD_CUDA);
    MISMATCH("q.dtype is f16; the plan was made for f32", use_dtype(REGARD_F16));
    MISMATCH("bias.dtype is f32; the plan was made for absent", use_bias());
    MISMATCH("heads_q is 2; the plan was made for 4", problem.heads_q = 2);
    MISMATCH("heads_kv is 1; the plan was made for 2", problem.heads_kv = 1);
    MISMATCH("dim_qk is 4; the plan was made for 8", problem.dim_qk = 4);
    MISMATCH("dim_v is 4; the plan was made for 8", problem.dim_v = 4);
    MISMATCH("adds softcap, dropout;", problem.softcap = 30, problem.dropout_p = 0.1);
    MISMATCH("adds alibi_slopes, sinks;", problem.alibi_slopes.data = problem.sinks = memory.values);
    MISMATCH("adds padded (seqlens);", problem.seqlens_kv = (const int32_t[]){1, 1});
    MISMATCH("adds packed (cu_seqlens);", problem.cu_seqlens_q = (const int32_t[]){0, 1, 2});
    MISMATCH("the layout of k is strided; the plan was made for a dense head dim", problem.k.data = &memory.k[1]);

    reset_fixture();
    use_dtype(REGARD_E4M3);
    problem.softcap = 30;
    replan();
    MISMATCH("lacks softcap;", use_dtype(REGARD_E4M3));
    MISMATCH("k.dtype is e5m2", use_dtype(REGARD_E4M3), problem.k.dtype = problem.v.dtype = REGARD_E5M2);
    MISMATCH("o.dtype is bf16", use_dtype(REGARD_E4M3), forward.o.dtype = REGARD_BF16);
}

static void test_free_arguments(void) {
    reset_fixture();
    replan();
    problem.batch = 1;
    problem.seq_kv = 2;
    problem.q = regard_bhsd(memory.d_o, REGARD_F32, HQ, SQ, D);
    problem.flags = REGARD_HAS_SCALE | REGARD_TOP_LEFT | REGARD_DETERMINISTIC;
    problem.sm_margin = 1000; /* which the CPU ignores */
    forward.lse = (regard_tensor){0};
    CHECK(has_planned_key());
    CHECK_OK(run_fixture(RG_FORWARD, plan));

    problem.flags |= REGARD_CAUSAL; /* another band class */
    CHECK(!has_planned_key());
    CHECK_OK(run_fixture(RG_FORWARD, plan));

    reset_fixture();
    problem.batch = 1;
    problem.seq_q = 17; /* another size class */
    forward.lse = regard_bhsd(memory.lse, REGARD_F32, HQ, 17, 1);
    CHECK(!has_planned_key());
    CHECK_OK(run_fixture(RG_FORWARD, plan));

    reset_fixture();
    problem.engine = NULL;
    CHECK(!has_planned_key());
    CHECK_OK(run_fixture(RG_FORWARD, plan));

    reset_fixture();
    problem.q.data = &memory.q[1];
    replan();
    reset_fixture(); /* a better layout class */
    CHECK_OK(run_fixture(RG_FORWARD, plan));
}

static void test_planning_without_data(void) {
    reset_fixture();
    replan();
    char name[] = "reference";
    regard_key key;
    problem.engine = name;
    problem.q.data = problem.k.data = problem.v.data = NULL;
    CHECK_OK(regard_forward_key(&problem, NULL, &key));
    CHECK(memcmp(&key, &planned_key, sizeof key) == 0);
    CHECK_OK(regard_backward_key(&problem, NULL, &key));
    CHECK(memcmp(&key, &planned_key, sizeof key) != 0);

    regard_plan *made = NULL;
    CHECK_OK(regard_backward_plan(&problem, NULL, &made));
    reset_fixture();
    CHECK_OK(run_fixture(RG_BACKWARD, made));
    backward.d_lse = regard_bhsd(memory.d_lse, REGARD_F32, HQ, SQ, 1);
    CHECK_FAILS(run_fixture(RG_BACKWARD, made), REGARD_UNSUPPORTED, "adds d_lse");
    regard_plan_destroy(made);
}

static void test_workspace_size(void) {
    reset_fixture();
    backward.d_lse = regard_bhsd(memory.d_lse, REGARD_F32, HQ, SQ, 1);
    regard_plan *made = NULL;
    size_t bytes = 0, larger = 0;
    CHECK_OK(plan_fixture(RG_BACKWARD, &made));
    CHECK_OK(regard_workspace_size(made, &problem, &bytes));
    memset(memory.workspace, 0xFF, sizeof memory.workspace);
    backward.run.workspace_bytes = bytes;
    CHECK_OK(run_fixture(RG_BACKWARD, made));
    for (size_t at = bytes; at < sizeof memory.workspace; at++) CHECK(((unsigned char *)memory.workspace)[at] == 0xFF);
    backward.run.workspace_bytes--;
    CHECK_FAILS(run_fixture(RG_BACKWARD, made), REGARD_INVALID, "run.workspace_bytes");

    problem.seq_q *= 1000;
    problem.seq_kv *= 1000;
    CHECK_OK(regard_workspace_size(made, &problem, &larger));
    CHECK(larger > bytes && larger <= 1000 * bytes);
    problem.dim_v = 4;
    CHECK_FAILS(regard_workspace_size(made, &problem, &bytes), REGARD_UNSUPPORTED, "dim_v is 4");
    regard_plan_destroy(made);

    problem.batch = problem.heads_q = problem.heads_kv = problem.seq_q = 1;
    problem.seq_kv = problem.dim_qk = problem.dim_v = REGARD_MAX_SIZE / 2;
    CHECK_OK(regard_backward_plan(&problem, NULL, &made));
    CHECK_FAILS(regard_workspace_size(made, &problem, &bytes), REGARD_INVALID, "the workspace overflows");
    regard_plan_destroy(made);
}

static void *fail_on_another_thread(void *unused) {
    CHECK(regard_last_error()[0] == '\0');
    CHECK_FAILS(regard_forward(NULL, NULL, NULL), REGARD_INVALID, "plan is NULL");
    return unused;
}

static void test_errors_belong_to_a_thread(void) {
    pthread_t thread;
    CHECK_FAILS(regard_output_layout(NULL, NULL), REGARD_INVALID, "problem is NULL");
    CHECK(pthread_create(&thread, NULL, fail_on_another_thread, NULL) == 0 && pthread_join(thread, NULL) == 0);
    CHECK_CONTAINS(regard_last_error(), "problem is NULL");
}

int main(void) {
    test_hard_facts();
    test_free_arguments();
    test_planning_without_data();
    test_workspace_size();
    test_errors_belong_to_a_thread();
    regard_plan_destroy(plan);
    return check_summary();
}
