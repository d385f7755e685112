/* Operands and results are in the order of the threads' registers. `out` starts as the accumulator. */
#include "test.h"

INLINE float *own_results(const Test *test, int count) { return (float *)test->out + count * thread_index(); }

TEST(mma, 32) {
    float d[4], *out = own_results(&params, 4);
    UNROLL for (int i = 0; i < 4; i++) d[i] = out[i];
#ifdef FP8_DTYPE
    mma_fp8(d, params.a + 4 * thread_index(), params.b + 2 * thread_index());
#else
    mma(d, params.a + 4 * thread_index(), params.b + 2 * thread_index());
#endif
    UNROLL for (int i = 0; i < 4; i++) out[i] = d[i];
}

TEST(mma_tf32, 32) {
    float d[4], *out = own_results(&params, 4);
    UNROLL for (int i = 0; i < 4; i++) d[i] = out[i];
    mma_tf32(d, params.a + 4 * thread_index(), params.b + 2 * thread_index());
    UNROLL for (int i = 0; i < 4; i++) out[i] = d[i];
}

#if TARGET == 90
enum { STEPS = 4 };

/* a is the image of shared memory, of n[0] words. b has A's descriptors and then B's, for an image at address 0.
 * c has A's registers. */
typedef struct {
    u64 a[STEPS], b[STEPS];
    u32 registers[4 * STEPS];
} Operands;

INLINE void prepare(Operands *operands, const Test *test) {
    copy_words(shared_words(), test->a, test->n[0], 128);
    fence_async_shared();
    sync_cta();
    UNROLL for (int k = 0; k < STEPS; k++) {
        operands->a[k] = ((const u64 *)test->b)[k] + (shared_at(0) >> 4);
        operands->b[k] = ((const u64 *)test->b)[STEPS + k] + (shared_at(0) >> 4);
    }
    UNROLL for (int i = 0; i < 4 * STEPS; i++) operands->registers[i] = test->c[4 * STEPS * thread_index() + i];
    pin_words(operands->registers, 4 * STEPS);
}

INLINE void begin(float *d, const float *from, int count) {
    UNROLL for (int i = 0; i < count; i++) d[i] = from[i];
    pin_floats(d, count);
    wgmma_fence();
}

INLINE void deliver(float *d, float *to, int count) {
    pin_floats(d, count);
    UNROLL for (int i = 0; i < count; i++) to[i] = d[i];
}

#ifdef FP8_DTYPE
#define FROM_SHARED(n, d, add, k, ta, tb) WGMMA_FP8_SS(n, d, add, operands.a[k], operands.b[k])
#define FROM_REGISTERS(n, d, add, k, tb) WGMMA_FP8_RS(n, d, add, &operands.registers[4 * (k)], operands.b[k])
#else
#define FROM_SHARED(n, d, add, k, ta, tb) WGMMA_SS(n, d, add, operands.a[k], ta, operands.b[k], tb)
#define FROM_REGISTERS(n, d, add, k, tb) WGMMA_RS(n, d, add, &operands.registers[4 * (k)], operands.b[k], tb)
#endif

/* Each thread has two accumulators. The first is replaced by the product from shared memory, and the second has the
 * product from registers added. */
#define WGMMA_TEST(n, ta, tb)                                                                                          \
    TEST(wgmma_##n##_##ta##tb, 128) {                                                                                  \
        Operands operands;                                                                                             \
        float d[(n) / 2], *out = own_results(&params, n);                                                              \
        prepare(&operands, &params);                                                                                   \
        begin(d, out, (n) / 2);                                                                                        \
        UNROLL for (int k = 0; k < STEPS; k++) FROM_SHARED(n, d, k > 0, k, ta, tb);                                    \
        wgmma_commit();                                                                                                \
        WGMMA_WAIT(0);                                                                                                 \
        deliver(d, out, (n) / 2);                                                                                      \
        begin(d, out + (n) / 2, (n) / 2);                                                                              \
        UNROLL for (int k = 0; k < STEPS; k++) FROM_REGISTERS(n, d, 1, k, tb);                                         \
        wgmma_commit();                                                                                                \
        WGMMA_WAIT(0);                                                                                                 \
        deliver(d, out + (n) / 2, (n) / 2);                                                                            \
    }

/* The same two products at once. The first is read while the second may still run. */
TEST(wgmma_groups, 128) {
    Operands operands;
    float first[32], second[32], *out = own_results(&params, 64);
    prepare(&operands, &params);
    begin(first, out, 32);
    begin(second, out + 32, 32);
    UNROLL for (int k = 0; k < STEPS; k++) FROM_SHARED(64, first, k > 0, k, 0, 0);
    wgmma_commit();
    UNROLL for (int k = 0; k < STEPS; k++) FROM_REGISTERS(64, second, 1, k, 0);
    wgmma_commit();
    WGMMA_WAIT(1);
    deliver(first, out, 32);
    WGMMA_WAIT(0);
    deliver(second, out + 32, 32);
}

/* clang-format off */
WGMMA_TEST(128, 0, 0)
#ifndef FP8_DTYPE
WGMMA_TEST(128, 0, 1) WGMMA_TEST(128, 1, 0) WGMMA_TEST(128, 1, 1) WGMMA_TEST(80, 1, 1)
#endif
#if MMA_DTYPE == DTYPE_BF16
WGMMA_TEST(16, 0, 0) WGMMA_TEST(32, 0, 0) WGMMA_TEST(48, 0, 0) WGMMA_TEST(64, 0, 0) WGMMA_TEST(80, 0, 0)
WGMMA_TEST(96, 0, 0) WGMMA_TEST(112, 0, 0) WGMMA_TEST(144, 0, 0) WGMMA_TEST(160, 0, 0) WGMMA_TEST(176, 0, 0)
WGMMA_TEST(192, 0, 0) WGMMA_TEST(208, 0, 0) WGMMA_TEST(224, 0, 0) WGMMA_TEST(240, 0, 0) WGMMA_TEST(256, 0, 0)
#endif
/* clang-format on */
#endif
