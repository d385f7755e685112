/* Building a mask and calling with one: what is refused, and in which words. tests/masks judges the results. */
#include <string.h>

#include "check.h"
#include "fixture.h"

static _Alignas(64) char bytes[1 << 16], moved[sizeof bytes];
static int32_t ids[SKV], table[B * HQ * SQ * 2];
static regard_node nodes[6];
static regard_scalar scalar;
static regard_array array;
static regard_mask_args args;

/* ids[q] <= ids[k], and a scalar that is not used. */
static void reset(void) {
    const regard_node fresh[] = {{.op = REGARD_OP_QUERY, .dtype = REGARD_I32},
                                 {.op = REGARD_OP_KEY, .dtype = REGARD_I32},
                                 {.op = REGARD_OP_SCALAR, .dtype = REGARD_I32},
                                 {.op = REGARD_OP_LOAD, .dtype = REGARD_I32, .args = {0}},
                                 {.op = REGARD_OP_LOAD, .dtype = REGARD_I32, .args = {1}},
                                 {.op = REGARD_OP_LESS_EQUAL, .dtype = REGARD_BOOL, .args = {3, 4}}};
    reset_fixture();
    memcpy(nodes, fresh, sizeof nodes);
    for (int i = 0; i < SKV; i++) ids[i] = i;
    scalar.integer = 0;
    array = (regard_array){ids, REGARD_I32, 1, {SKV}, {1}};
    args = (regard_mask_args){.size = sizeof args,
                              .mask = {bytes, sizeof bytes, REGARD_MASK_FUNCTION, 0, 1, 1, SQ, SKV, 0},
                              .function = {nodes, &scalar, &array, 6, 1, 1, 0},
                              .begin = {table, REGARD_I32, 4, {1, 1, SQ, 2}, {0, 0, 2, 1}},
                              .block_rows = 1,
                              .block_keys = 1};
    args.end = args.chosen = args.begin;
}

#define BUILD_REFUSES(change, words)                                                                                   \
    do {                                                                                                               \
        reset();                                                                                                       \
        change;                                                                                                        \
        CHECK_FAILS(regard_build_mask(&args), REGARD_INVALID, words);                                                  \
    } while (0)

static void test_bad_masks(void) {
    CHECK_FAILS(regard_build_mask(NULL), REGARD_INVALID, "args is NULL");
    BUILD_REFUSES(args.size = 8, "args.size is 8");
    BUILD_REFUSES(args.device_type = 7, "device_type is 7");
    BUILD_REFUSES(args.run.threads = -1, "run.threads is -1");
    BUILD_REFUSES(args.mask.kind = REGARD_NO_MASK, "mask.kind is 0");
    BUILD_REFUSES(args.mask.flags = 4, "mask.flags is 0x4");
    BUILD_REFUSES(args.mask.heads = 0, "mask.heads is 0");
    BUILD_REFUSES(args.mask.seq_kv = REGARD_MAX_SIZE + 1, "mask.seq_kv is 536870913");
    BUILD_REFUSES(args.mask.bitmaps = -1, "mask.bitmaps is -1");
    BUILD_REFUSES(args.mask.bytes = 8192, "mask.bytes is 8192");
    BUILD_REFUSES(args.mask.data = NULL, "mask.data is NULL");
    BUILD_REFUSES(args.mask.data = bytes + 8, "aligned to 16 bytes");
    BUILD_REFUSES(array.data = bytes + 64, "overlaps function.arrays[0]");
    const regard_mask huge = {.kind = 1, .flags = 3, .batch = 9, .heads = 1, .seq_q = 1 << 29, .seq_kv = 1 << 29};
    BUILD_REFUSES(args.mask = huge, "at most 2^48 cells");
}

static void test_bad_functions(void) {
    BUILD_REFUSES(args.function.node_count = 0, "function.node_count is 0");
    BUILD_REFUSES(args.function.node_count = REGARD_MAX_NODES + 1, "function.node_count is 257");
    BUILD_REFUSES(args.function.array_count = REGARD_MAX_ARRAYS + 1, "function.array_count is 17");
    BUILD_REFUSES(args.function.scalars = NULL, "function.scalars is NULL");
    BUILD_REFUSES(args.function.reserved = 1, "function.reserved is 1");
    BUILD_REFUSES(args.function.node_count = 5, "last node has dtype i32");
    BUILD_REFUSES(nodes[0].op = 99, "nodes[0].op is 99");
    BUILD_REFUSES(nodes[0].dtype = REGARD_F32, "for QUERY it must be i32 or i64");
    BUILD_REFUSES(nodes[0].dtype = -1, "nodes[0].dtype is unknown (-1)");
    BUILD_REFUSES(nodes[5].args[1] = 5, "nodes[5].args[1] is 5");
    BUILD_REFUSES(nodes[3].args[0] = -1, "nodes[3].args[0] is -1");
    BUILD_REFUSES((nodes[2].dtype = REGARD_I64, nodes[5].args[1] = 2), "for this LESS_EQUAL it must be i32");
    BUILD_REFUSES(nodes[2].index = 1, "one of the 1 scalars");
    BUILD_REFUSES(nodes[3].index = -1, "one of the 1 arrays");
    BUILD_REFUSES(nodes[3].dtype = REGARD_I64, "it must be its array's, i32");
    BUILD_REFUSES(scalar.integer = INT64_MAX, "it must fit its node's dtype, i32");
    BUILD_REFUSES((nodes[4].op = REGARD_OP_REMAINDER, nodes[4].args[1] = 2), "divides an integer by 0");
    BUILD_REFUSES((nodes[3].args[0] = 2, scalar.integer = -SKV - 1), "of size 5, by -6");
    BUILD_REFUSES(nodes[0].op = REGARD_OP_BATCH, "must have REGARD_MASK_BY_BATCH");
    BUILD_REFUSES(nodes[0].op = REGARD_OP_HEAD, "must have REGARD_MASK_BY_HEAD");
    BUILD_REFUSES(array.sizes[0] = SKV - 1, "of size 4, by each of the 5 keys");
    BUILD_REFUSES(array.sizes[0] = -1, "arrays[0].sizes[0] is -1");
    BUILD_REFUSES(array.strides[0] = -1, "arrays[0].strides[0] is -1");
    BUILD_REFUSES(array.strides[0] = INT64_MAX / 2, "overflows");
    BUILD_REFUSES(array.rank = 5, "arrays[0].rank is 5");
    BUILD_REFUSES(array.dtype = REGARD_F16, "it must be f32, bool, i32 or i64");
    BUILD_REFUSES(array.data = NULL, "arrays[0].data is NULL");
    BUILD_REFUSES(array.data = (char *)ids + 1, "aligned to its 4-byte elements");
}

static void test_bad_tables(void) {
    BUILD_REFUSES((args.mask.kind = REGARD_MASK_DENSE, args.seen = args.begin), "seen.dtype is i32");
    BUILD_REFUSES((args.mask.kind = REGARD_MASK_INTERVALS, args.end.sizes[3] = 1), "they must be [1, 1, 3, 2]");
    BUILD_REFUSES((args.mask.kind = REGARD_MASK_INTERVALS, args.begin.sizes[0] = B), "begin has sizes [2, 1, 3, 2]");
    BUILD_REFUSES((args.mask.kind = REGARD_MASK_INTERVALS, args.begin.rank = 3), "begin.rank is 3");
    BUILD_REFUSES((args.mask.kind = REGARD_MASK_BLOCKS, args.block_keys = 0), "block_keys is 0");
    BUILD_REFUSES((args.mask.kind = REGARD_MASK_BLOCKS, args.block_rows = 2), "they must be [1, 1, 2, 2]");
}

static void test_a_size_needs_no_data_and_no_gpu(void) {
    size_t on_cpu = 0, on_gpu = 0;
    reset();
    CHECK_FAILS(regard_mask_size(&args, NULL), REGARD_INVALID, "bytes is NULL");
    CHECK_OK(regard_mask_size(&args, &on_cpu));
    args.device_type = REGARD_CUDA;
    args.mask.data = NULL;
    array.data = NULL;
    CHECK_OK(regard_mask_size(&args, &on_gpu));
    CHECK(on_cpu > 0 && on_cpu == on_gpu);
    CHECK_FAILS(regard_build_mask(&args), REGARD_INVALID, "is NULL");
}

static void use_mask(void) {
    reset();
    CHECK_OK(regard_build_mask(&args));
    problem.mask = args.mask;
}

#define CALL_REFUSES(change, words)                                                                                    \
    for (int pass = RG_FORWARD; pass <= RG_BACKWARD; pass++) {                                                         \
        use_mask();                                                                                                    \
        change;                                                                                                        \
        CHECK_FAILS(plan_and_run_fixture((rg_pass)pass), REGARD_INVALID, words);                                       \
    }

static void test_bad_calls(void) {
    CALL_REFUSES(problem.mask.kind = REGARD_NO_MASK, "mask.kind is 0");
    CALL_REFUSES(problem.mask.batch = B + 1, "mask.batch is 3; it must be 1 or the call's, which is 2");
    CALL_REFUSES(problem.mask.heads = HKV, "mask.heads is 2");
    CALL_REFUSES(problem.mask.flags = REGARD_MASK_BY_BATCH, "depends on the batch index");
    CALL_REFUSES(problem.seq_q = SQ - 1, "mask.seq_q is 3; it must be the call's, which is 2");
    CALL_REFUSES(problem.seq_kv = problem.mask.seq_kv = SKV - 1, "sizes [1, 1, 3, 5]");
    CALL_REFUSES(problem.mask.data = NULL, "mask.data is NULL");
    CALL_REFUSES(memset(bytes, 0, 8), "holds no mask");
    CALL_REFUSES(problem.mask.bytes = 100, "mask.bytes is 100");
    CALL_REFUSES(problem.mask.bytes = 8192 + 2 * (32 + 512), "this mask was built in");
    CALL_REFUSES(forward.o.data = backward.dq.data = bytes + 1024, "overlaps mask");

    const int32_t pages[B * 3] = {0, 1, 2, 2, 3, 4}, lengths[B] = {SKV, SKV + 1};
    use_mask();
    use_pages(pages, lengths);
    CHECK_FAILS(plan_and_run_fixture(RG_FORWARD), REGARD_INVALID, "it must cover sequence 1, which has 6 keys");

    regard_plan *plan = NULL;
    reset();
    CHECK_OK(plan_fixture(RG_FORWARD, &plan));
    use_mask();
    CHECK_FAILS(run_fixture(RG_FORWARD, plan), REGARD_UNSUPPORTED, "this call adds mask");
    regard_plan_destroy(plan);
}

static void test_a_mask_outlives_its_source_and_its_place(void) {
    use_mask();
    problem.mask.data = memcpy(moved, bytes, sizeof moved);
    memset(bytes, 0, sizeof bytes);
    memset(ids, 0, sizeof ids);
    for (int key = 0; key < B * SKV; key++)
        for (int i = 0; i < HKV * D; i++) memory.v[key * HKV * D + i] = (float)(key % SKV);
    problem.flags = REGARD_HAS_SCALE; /* of 0, so a query gets the mean of the keys from its own on */
    CHECK_OK(plan_and_run_fixture(RG_FORWARD));
    for (int query = 0; query < SQ; query++) CHECK(memory.o[query * HQ * D] == (float)(query + SKV - 1) / 2);
}

static void test_surveys(void) {
    int64_t tiles[5] = {9, 9, 9, 9, 9};
    const regard_survey whole = {
        .size = sizeof whole, .batch = 7, .seq_q = SQ, .seq_kv = SKV, .tile_rows = 2, .tile_keys = 3, .tiles = tiles};
    regard_survey survey = whole;
    use_mask();
    CHECK_OK(regard_survey_mask(&args.mask, &survey));
    CHECK(survey.visible == 12 && survey.computed == SQ * SKV);
    CHECK(memcmp(tiles, (int64_t[]){5, 4, 1, 2, 9}, sizeof tiles) == 0);
    survey.flags = REGARD_CAUSAL | REGARD_TOP_LEFT;
    CHECK_OK(regard_survey_mask(&args.mask, &survey));
    CHECK(survey.visible == SQ);

    CHECK_FAILS(regard_survey_mask(NULL, &survey), REGARD_INVALID, "mask is NULL");
    CHECK_FAILS(regard_survey_mask(&args.mask, NULL), REGARD_INVALID, "survey is NULL");
    survey.window_left = 1;
    CHECK_FAILS(regard_survey_mask(&args.mask, &survey), REGARD_INVALID, "window_left is 1");
    survey.tile_keys = 0;
    CHECK_FAILS(regard_survey_mask(&args.mask, &survey), REGARD_INVALID, "survey.tile_keys is 0");
    survey.seq_kv = SKV + 1;
    CHECK_FAILS(regard_survey_mask(&args.mask, &survey), REGARD_INVALID, "survey.seq_kv is 6");
    survey.head = -1;
    CHECK_FAILS(regard_survey_mask(&args.mask, &survey), REGARD_INVALID, "survey.head is -1");
    args.mask.data = NULL;
    CHECK_FAILS(regard_survey_mask(&args.mask, &survey), REGARD_INVALID, "mask.data is NULL");
}

int main(void) {
    test_bad_masks();
    test_bad_functions();
    test_bad_tables();
    test_a_size_needs_no_data_and_no_gpu();
    test_bad_calls();
    test_a_mask_outlives_its_source_and_its_place();
    test_surveys();
    return check_summary();
}
