/* Score functions from C: a result, and what is refused. tests/scores judges the rest. */
#include <math.h>
#include <string.h>

#include "check.h"
#include "fixture.h"

static regard_node nodes[4];
static regard_array array;
static void *d_arrays[1];

/* score + values[key] */
static void reset(void) {
    const regard_node fresh[] = {{.op = REGARD_OP_SCORE, .dtype = REGARD_F32},
                                 {.op = REGARD_OP_KEY, .dtype = REGARD_I32},
                                 {.op = REGARD_OP_LOAD, .dtype = REGARD_F32, .args = {1}},
                                 {.op = REGARD_OP_ADD, .dtype = REGARD_F32, .args = {0, 2}}};
    reset_fixture();
    memcpy(nodes, fresh, sizeof nodes);
    array = (regard_array){memory.values, REGARD_F32, 1, {SKV}, {1}};
    problem.score = (regard_function){.nodes = nodes, .node_count = 4, .arrays = &array, .array_count = 1};
    d_arrays[0] = memory.results;
    backward.d_arrays = d_arrays;
}

static void run_both(void) {
    CHECK_OK(plan_and_run_fixture(RG_FORWARD));
    CHECK_OK(plan_and_run_fixture(RG_BACKWARD));
}

static void test_it_is_a_bias(void) {
    static fixture_memory by_function;
    reset();
    run_both();
    by_function = memory;
    problem.score = (regard_function){0};
    problem.bias = (regard_tensor){memory.values, REGARD_F32, 0, 0, 0, 0, 1};
    backward.d_arrays = NULL;
    backward.d_bias = (regard_tensor){memory.d_bias, REGARD_F32, 0, 0, 0, 0, 1};
    run_both();
    for (int i = 0; i < B * SQ * HQ * D; i++)
        CHECK(fabsf(memory.o[i] - by_function.o[i]) < 1e-6f && fabsf(memory.dq[i] - by_function.dq[i]) < 1e-6f);
    for (int key = 0; key < SKV; key++) CHECK(fabsf(memory.d_bias[key] - by_function.results[key]) < 1e-6f);
}

#define REFUSES(change, words)                                                                                         \
    do {                                                                                                               \
        reset();                                                                                                       \
        change;                                                                                                        \
        CHECK_FAILS(plan_and_run_fixture(RG_BACKWARD), REGARD_INVALID, words);                                         \
    } while (0)

static void test_bad_functions(void) {
    REFUSES(problem.score.node_count = 0, "score.node_count is 0");
    REFUSES(problem.score.node_count = REGARD_MAX_SCORE_NODES + 1, "it must be from 1 to 1024");
    REFUSES(problem.score.nodes = NULL, "score.nodes is NULL");
    REFUSES(problem.score.node_count = 2, "the score and the result must be f32");
    REFUSES(nodes[3].op = REGARD_OP_POW + 1, "it must be a regard_op");
    REFUSES(nodes[3].args[1] = 3, "score.nodes[3].args[1] is 3");
    REFUSES(nodes[0].dtype = REGARD_F64, "for SCORE it must be f32");
    REFUSES(array.dtype = REGARD_F64, "score.arrays[0].dtype is f64");
    REFUSES(array.sizes[0] = SKV - 1, "by each of the 5 keys");
    REFUSES(array.data = NULL, "score.arrays[0].data is NULL");
    REFUSES(d_arrays[0] = memory.values, "overlaps score.arrays[0]");
    REFUSES(problem.score = (regard_function){0}, "d_arrays is given, but score has no nodes");
    REFUSES((array.dtype = nodes[2].dtype = REGARD_I32, nodes[3].args[1] = 0), "only a floating-point array has");
    REFUSES(backward.d_alibi_slopes = memory.d_bias, "alibi_slopes is NULL");
}

static void test_a_mask_has_no_score(void) {
    reset();
    regard_mask_args args = {.size = sizeof args,
                             .mask = {.kind = REGARD_MASK_FUNCTION, .batch = 1, .heads = 1, .seq_q = SQ, .seq_kv = SKV},
                             .function = problem.score};
    size_t bytes = 0;
    CHECK_FAILS(regard_mask_size(&args, &bytes), REGARD_INVALID, "SCORE; only a score function may use it");
}

static void test_plans(void) {
    reset();
    regard_plan *plan = NULL;
    CHECK_OK(plan_fixture(RG_BACKWARD, &plan));
    nodes[3].op = REGARD_OP_MULTIPLY;
    CHECK_OK(run_fixture(RG_BACKWARD, plan));
    d_arrays[0] = NULL;
    CHECK_FAILS(run_fixture(RG_BACKWARD, plan), REGARD_UNSUPPORTED, "d_arrays has the entries");
    regard_plan_destroy(plan);
}

int main(void) {
    test_it_is_a_bias();
    test_bad_functions();
    test_a_mask_has_no_score();
    test_plans();
    return check_summary();
}
