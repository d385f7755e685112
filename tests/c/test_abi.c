/* What programs that are already built rely on. Constants and offsets may be added, but never changed. */
#include <string.h>

#include "check.h"
#include "fixture.h"
#include "problem/sized.h"

#define AT(type, field, offset) CHECK(offsetof(regard_##type, field) == (offset))

static void test_constants(void) {
    const int statuses[] = {REGARD_OK, REGARD_INVALID, REGARD_UNSUPPORTED, REGARD_DEVICE_ERROR, REGARD_OUT_OF_MEMORY};
    const int dtypes[] = {REGARD_ABSENT, REGARD_F32,  REGARD_F16, REGARD_BF16, REGARD_E4M3,
                          REGARD_E5M2,   REGARD_BOOL, REGARD_F64, REGARD_I32,  REGARD_I64};
    const int devices[] = {REGARD_CPU, REGARD_CUDA};
    const int flags[] = {REGARD_CAUSAL,    REGARD_TOP_LEFT,      REGARD_HAS_WINDOW_LEFT, REGARD_HAS_WINDOW_RIGHT,
                         REGARD_HAS_SCALE, REGARD_DETERMINISTIC, REGARD_BATCH_INVARIANT, REGARD_ALLOW_TF32};
    for (int i = 0; i < 5; i++) CHECK(statuses[i] == i);
    for (int i = 0; i < 10; i++) CHECK(dtypes[i] == i);
    for (int i = 0; i < 2; i++) CHECK(devices[i] == i);
    for (int i = 0; i < 8; i++) CHECK(flags[i] == 1 << i);
    CHECK(REGARD_NO_MASK == 0 && REGARD_MASK_FUNCTION == 1 && REGARD_MASK_DENSE == 2 && REGARD_MASK_INTERVALS == 3);
    CHECK(REGARD_MASK_BLOCKS == 4 && REGARD_MASK_BY_BATCH == 1 && REGARD_MASK_BY_HEAD == 2);
    CHECK(REGARD_OP_BATCH == 0 && REGARD_OP_SQRT == 26); /* tests/harness/functions.py has all of their order */
    CHECK(REGARD_MAX_SIZE == 536870912 && REGARD_WORKSPACE_ALIGNMENT == 16);
    CHECK(strcmp(regard_version(), PROJECT_VERSION) == 0);
}

/* clang-format off */
static void test_fixed_structs(void) {
    CHECK(sizeof(regard_tensor) == 48);
    AT(tensor, data, 0); AT(tensor, dtype, 8); AT(tensor, reserved, 12); AT(tensor, batch_stride, 16);
    AT(tensor, token_stride, 24); AT(tensor, head_stride, 32); AT(tensor, dim_stride, 40);
    CHECK(sizeof(regard_head_values) == 24);
    AT(head_values, data, 0); AT(head_values, batch_stride, 8); AT(head_values, head_stride, 16);
    CHECK(sizeof(regard_resources) == 48);
    AT(resources, workspace, 0); AT(resources, workspace_bytes, 8); AT(resources, stream, 16);
    AT(resources, parallel_for, 24); AT(resources, pool, 32); AT(resources, threads, 40); AT(resources, reserved, 44);
    CHECK(sizeof(regard_key) == 128);
}

static void test_problem(void) {
    AT(problem, device_type, 8); AT(problem, device_index, 12); AT(problem, target, 16); AT(problem, flags, 20);
    AT(problem, engine, 24); AT(problem, batch, 32); AT(problem, seq_q, 40); AT(problem, seq_kv, 48);
    AT(problem, heads_q, 56); AT(problem, heads_kv, 64); AT(problem, dim_qk, 72); AT(problem, dim_v, 80);
    AT(problem, q, 88); AT(problem, k, 136); AT(problem, v, 184);
    AT(problem, window_left, 232); AT(problem, window_right, 240); AT(problem, scale, 248); AT(problem, softcap, 256);
    AT(problem, bias, 264); AT(problem, alibi_slopes, 312); AT(problem, sinks, 336);
    AT(problem, dropout_p, 344); AT(problem, dropout_seed, 352); AT(problem, dropout_offset, 360);
    AT(problem, dropout_seed_device, 368); AT(problem, dropout_offset_device, 376);
    AT(problem, cu_seqlens_q, 384); AT(problem, cu_seqlens_kv, 392); AT(problem, seqlens_q, 400);
    AT(problem, seqlens_kv, 408); AT(problem, max_seqlen_q, 416); AT(problem, max_seqlen_kv, 424);
    AT(problem, page_table, 432); AT(problem, page_table_stride, 440); AT(problem, max_pages, 448);
    AT(problem, page_count, 456); AT(problem, page_size, 464);
    AT(problem, q_descale, 472); AT(problem, k_descale, 496); AT(problem, v_descale, 520); AT(problem, mask, 544);
    AT(problem, score, 608); AT(problem, sm_margin, 648);
}

static void test_other_structs(void) {
    AT(forward_args, run, 8); AT(forward_args, o, 56); AT(forward_args, lse, 104);
    AT(forward_args, out_scale, 152); AT(forward_args, out_amax, 160); AT(forward_args, max_logit, 168);
    AT(backward_args, run, 8); AT(backward_args, o, 56); AT(backward_args, lse, 104); AT(backward_args, d_o, 152);
    AT(backward_args, d_lse, 200); AT(backward_args, dq, 248); AT(backward_args, dk, 296); AT(backward_args, dv, 344);
    AT(backward_args, d_bias, 392); AT(backward_args, d_sinks, 440); AT(backward_args, d_alibi_slopes, 448);
    AT(backward_args, d_arrays, 456);
    AT(merge_args, run, 8); AT(merge_args, device_type, 56); AT(merge_args, device_index, 60); AT(merge_args, batch, 64);
    AT(merge_args, seq_q, 72); AT(merge_args, heads_q, 80); AT(merge_args, dim_v, 88); AT(merge_args, o_a, 96);
    AT(merge_args, lse_a, 144); AT(merge_args, o_b, 192); AT(merge_args, lse_b, 240); AT(merge_args, o, 288);
    AT(merge_args, lse, 336);
    AT(append_args, run, 8); AT(append_args, device_type, 56); AT(append_args, device_index, 60);
    AT(append_args, batch, 64); AT(append_args, tokens, 72); AT(append_args, heads_kv, 80); AT(append_args, dim_qk, 88);
    AT(append_args, dim_v, 96); AT(append_args, k, 104); AT(append_args, v, 152); AT(append_args, k_cache, 200);
    AT(append_args, v_cache, 248); AT(append_args, page_table, 296); AT(append_args, page_table_stride, 304);
    AT(append_args, max_pages, 312); AT(append_args, page_count, 320); AT(append_args, page_size, 328);
    AT(append_args, seqlens_kv, 336); AT(append_args, new_seqlens_kv, 344); AT(append_args, pairs, 352);
    AT(append_args, positions, 360); AT(append_args, cos, 368); AT(append_args, sin, 416);
    AT(append_args, first_positions, 464); AT(append_args, seq_q, 472); AT(append_args, heads_q, 480);
    AT(append_args, q, 488); AT(append_args, rotated_q, 536); AT(append_args, flags, 584); AT(append_args, reserved, 588);
    AT(layout, o, 8); AT(layout, lse, 56); AT(layout, dq, 104); AT(layout, dk, 152); AT(layout, dv, 200);
    AT(route, engine, 8); AT(route, variants, 40); AT(route, text, 1064);
    AT(variant, name, 8); AT(variant, engine, 16); AT(variant, family, 24); AT(variant, threads, 32);
    AT(variant, shared_bytes, 36);
    AT(compilation, cached, 8); AT(compilation, reserved, 12); AT(compilation, path, 16); AT(compilation, log, 4112);
    AT(device_info, target, 8); AT(device_info, multiprocessors, 12); AT(device_info, name, 16);
}

static void test_mask_structs(void) {
    CHECK(sizeof(regard_mask) == 64 && sizeof(regard_array) == 80 && sizeof(regard_node) == 28);
    CHECK(sizeof(regard_scalar) == 8 && sizeof(regard_function) == 40);
    AT(mask, data, 0); AT(mask, bytes, 8); AT(mask, kind, 16); AT(mask, flags, 20); AT(mask, batch, 24);
    AT(mask, heads, 32); AT(mask, seq_q, 40); AT(mask, seq_kv, 48); AT(mask, bitmaps, 56);
    AT(array, data, 0); AT(array, dtype, 8); AT(array, rank, 12); AT(array, sizes, 16); AT(array, strides, 48);
    AT(node, op, 0); AT(node, dtype, 4); AT(node, args, 8); AT(node, index, 24);
    AT(function, nodes, 0); AT(function, scalars, 8); AT(function, arrays, 16); AT(function, node_count, 24);
    AT(function, scalar_count, 28); AT(function, array_count, 32); AT(function, reserved, 36);
    AT(mask_args, run, 8); AT(mask_args, device_type, 56); AT(mask_args, device_index, 60); AT(mask_args, mask, 64);
    AT(mask_args, function, 128); AT(mask_args, seen, 168); AT(mask_args, begin, 248); AT(mask_args, end, 328);
    AT(mask_args, chosen, 408); AT(mask_args, block_rows, 488); AT(mask_args, block_keys, 496);
    AT(survey, batch, 8); AT(survey, head, 16); AT(survey, seq_q, 24); AT(survey, seq_kv, 32); AT(survey, flags, 40);
    AT(survey, reserved, 44); AT(survey, window_left, 48); AT(survey, window_right, 56); AT(survey, tile_rows, 64);
    AT(survey, tile_keys, 72); AT(survey, tiles, 80); AT(survey, visible, 88); AT(survey, computed, 96);
}
/* clang-format on */

/* These alone rise, when a struct gains a field. */
static void test_sizes(void) {
    CHECK(sizeof(regard_problem) == 656 && sizeof(regard_forward_args) == 216 && sizeof(regard_backward_args) == 464);
    CHECK(sizeof(regard_layout) == 248 && sizeof(regard_route) == 5160 && sizeof(regard_variant) == 40);
    CHECK(sizeof(regard_compilation) == 8208 && sizeof(regard_device_info) == 144 && sizeof(regard_merge_args) == 384);
    CHECK(sizeof(regard_mask_args) == 504 && sizeof(regard_survey) == 104 && sizeof(regard_append_args) == 592);
}

/* A struct as a later header would have it. */
#define GROWN(type)                                                                                                    \
    struct {                                                                                                           \
        type known;                                                                                                    \
        unsigned char later[16];                                                                                       \
    }

static void test_newer_caller(void) {
    reset_fixture();
    GROWN(regard_problem) p = {problem, {0}};
    GROWN(regard_forward_args) f = {forward, {0}};
    GROWN(regard_backward_args) b = {backward, {0}};
    GROWN(regard_layout) layout = {{.size = sizeof layout}, {0}};
    p.known.size = sizeof p;
    f.known.size = sizeof f;
    b.known.size = sizeof b;
    regard_plan *plan = NULL;
    regard_key key;
    CHECK_OK(regard_forward_plan(&p.known, &f.known, &plan));
    CHECK_OK(regard_forward(plan, &p.known, &f.known));
    CHECK_OK(regard_backward_key(&p.known, &b.known, &key));
    CHECK_OK(regard_output_layout(&p.known, &layout.known));
    CHECK(layout.known.size == sizeof layout && layout.known.dv.dtype == REGARD_F32);

    p.later[15] = f.later[0] = b.later[3] = 9;
    CHECK_FAILS(regard_forward(plan, &p.known, &forward), REGARD_INVALID, "byte 671 of problem is 9");
    CHECK_FAILS(regard_forward(plan, &problem, &f.known), REGARD_INVALID, "byte 216 of args is 9");
    CHECK_FAILS(regard_backward_key(&problem, &b.known, &key), REGARD_INVALID, "byte 467 of args is 9");
    regard_plan_destroy(plan);
}

static void test_impossible_sizes(void) {
    regard_key key;
    regard_route route = {0};
    regard_layout layout = {.size = 247};
    reset_fixture();
    CHECK_FAILS(regard_forward_explain(&problem, NULL, &route), REGARD_INVALID, "route.size is 0");
    CHECK_FAILS(regard_output_layout(&problem, &layout), REGARD_INVALID, "layout.size is 247");
    forward.size = 160;
    backward.size = SIZE_MAX;
    CHECK_FAILS(regard_forward_key(&problem, &forward, &key), REGARD_INVALID, "args.size is 160; it must be sizeof");
    CHECK_FAILS(regard_backward_key(&problem, &backward, &key), REGARD_INVALID, "args.size is 18446744073709551615");
    problem.size = 536;
    CHECK_FAILS(regard_forward_key(&problem, NULL, &key), REGARD_INVALID, "problem.size is 536");
}

/* What lies past an older caller's struct is not its margin. */
static void test_problem_without_a_margin(void) {
    regard_key key;
    reset_fixture();
    problem.sm_margin = -1;
    CHECK_FAILS(regard_forward_key(&problem, NULL, &key), REGARD_INVALID, "sm_margin is -1; it must be from 0");
    problem.size = RG_SIZE_THROUGH(regard_problem, score);
    CHECK_OK(regard_forward_key(&problem, NULL, &key));
    problem.size = RG_SIZE_THROUGH(regard_problem, v_descale);
    CHECK_OK(regard_forward_key(&problem, NULL, &key));
}

static void test_older_caller(void) {
    typedef struct {
        size_t size, first, added;
    } grown;
    const size_t oldest = RG_SIZE_THROUGH(grown, first);
    grown given = {oldest, 5, 99}, copy = {1, 1, 1};
    CHECK_OK(rg_read_sized("grown", &given, oldest, sizeof copy, &copy));
    CHECK(copy.first == 5 && copy.added == 0);
    rg_write_sized(&given, &(grown){sizeof given, 6, 7}, sizeof given);
    CHECK(given.size == oldest && given.first == 6 && given.added == 99);
}

int main(void) {
    test_constants();
    test_fixed_structs();
    test_problem();
    test_other_structs();
    test_mask_structs();
    test_sizes();
    test_newer_caller();
    test_impossible_sizes();
    test_problem_without_a_margin();
    test_older_caller();
    return check_summary();
}
