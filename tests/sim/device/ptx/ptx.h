/* Takes the place of all of kernels/ptx when the simulator compiles a kernel. */
#ifndef PTX_PTX_H
#define PTX_PTX_H

#include "math/variant.h"
#include "ptx/checks.h"
#include "ptx/instructions.h"

#undef INLINE
#define INLINE static inline __attribute__((always_inline))

#define KERNEL(name, threads, blocks, Type)                                                                            \
    static void kernel_##name(const Type params);                                                                      \
    SIM_UNCHECKED static void sim_start_##name(const void *parameters) { kernel_##name(*(const Type *)parameters); }   \
    SIM_EXPORT const SimKernel sim_kernel_##name = {sim_start_##name, threads, blocks, sizeof(Type)};                  \
    __attribute__((noinline)) static void kernel_##name(__attribute__((unused)) const Type params)

#define ALL_LANES 0xffffffffu

INLINE u32 thread_index_anew(void) { return thread_index(); }

/* ---- Arithmetic ---- */

typedef union {
    u32 bits;
    float value;
} SimWord;

INLINE float float_of_bits(u32 bits) { return (SimWord){.bits = bits}.value; }
INLINE u32 bits_of_float(float x) { return (SimWord){.value = x}.bits; }
INLINE float max_float(float a, float b) { return a > b || b != b ? a : b; }
INLINE float abs_float(float x) { return __builtin_fabsf(x); }
INLINE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
INLINE float multiply_rounded(float a, float b) { return a * b; }
INLINE u32 low_bits(u32 n) { return n >= 32 ? ~0u : (1u << n) - 1; }
INLINE int leading_zeros(u32 x) { return x ? __builtin_clz(x) : 32; }

INLINE u32 pack_f16_pair(float low, float high) {
    return element_of_float(DTYPE_F16, low) | element_of_float(DTYPE_F16, high) << 16;
}

INLINE u32 pack_bf16_pair(float low, float high) {
    return element_of_float(DTYPE_BF16, low) | element_of_float(DTYPE_BF16, high) << 16;
}

INLINE float f16_pair_low(u32 pair) { return float_of_element(DTYPE_F16, pair & 0xffff); }
INLINE float f16_pair_high(u32 pair) { return float_of_element(DTYPE_F16, pair >> 16); }

#ifdef MMA_DTYPE
INLINE float pair_low(u32 pair) { return float_of_element(MMA_DTYPE, pair & 0xffff); }
INLINE float pair_high(u32 pair) { return float_of_element(MMA_DTYPE, pair >> 16); }

INLINE u32 pack_pair(float low, float high) {
    return element_of_float(MMA_DTYPE, low) | element_of_float(MMA_DTYPE, high) << 16;
}

INLINE void mma(float *d, const u32 *a, const u32 *b) { mma_of_dtype(MMA_DTYPE, d, a, b); }
#endif

INLINE void mma_tf32(float *d, const u32 *a, const u32 *b) { mma_of_dtype(DTYPE_F32, d, a, b); }

INLINE u32 permute_bytes(u32 low, u32 high, u32 selector) {
    u32 result = 0;
    for (int i = 0; i < 4; i++) result |= (u32)(((u64)high << 32 | low) >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
    return result;
}

#if defined(FP8_DTYPE) && TARGET >= 89
INLINE u32 pack_fp8_as(int dtype, float a, float b, float c, float d) {
    return element_of_float(dtype, a) | element_of_float(dtype, b) << 8 | element_of_float(dtype, c) << 16 |
           element_of_float(dtype, d) << 24;
}

INLINE u32 pack_fp8(float a, float b, float c, float d) { return pack_fp8_as(FP8_DTYPE, a, b, c, d); }

INLINE void unpack_fp8(u32 *pairs, u32 four) {
    pairs[0] = pairs[1] = 0;
    for (int i = 0; i < 4; i++)
        pairs[i / 2] |= element_of_float(DTYPE_F16, float_of_element(FP8_DTYPE, four >> 8 * i & 0xff)) << i % 2 * 16;
}

INLINE void mma_fp8(float *d, const u32 *a, const u32 *b) { mma_of_dtype(FP8_DTYPE, d, a, b); }
#endif

/* ---- Loads and stores. A thread runs until it waits, so a plain addition is atomic. ---- */

INLINE u32 global_load_constant(const void *from) { return *(const u32 *)from; }
INLINE u64 global_load_constant_pair(const void *from) { return *(const u64 *)from; }
INLINE void atomic_add_wide(u64 *sum, u64 amount) { *sum += amount; }

INLINE void global_store_word_if(int wanted, void *to, u32 word) {
    if (wanted) *(u32 *)to = word;
}

INLINE void global_store_pair_if(int wanted, void *to, u32 low, u32 high) {
    if (wanted) *(u64 *)to = (u64)high << 32 | low;
}

INLINE u64 host_load_acquire(const u64 *word) { return *word; }
INLINE void host_store_release(u64 *word, u64 value) { *word = value; }

/* ---- The simulator has one memory order and no cache, so these do nothing ---- */

INLINE void pin_words(u32 *registers, int count) { (void)registers, (void)count; }
INLINE void fence_gpu(void) {}
INLINE void prefetch_sector(const void *address) { (void)address; }
INLINE void prefetch_near(const void *address) { (void)address; }
INLINE u64 copy_policy(int streams) { return (u64)streams; }

INLINE void copy_async_with_policy(u32 to, const void *from, int valid, u64 policy) {
    (void)policy;
    copy_async(to, from, valid);
}

#if TARGET >= 90
INLINE void mbarrier_init_fence(void) {}
INLINE void fence_async_global(void) {}
INLINE u64 evict_normal(void) { return 0; }
INLINE u64 evict_first(void) { return 0; }
#endif

#if TARGET == 90
INLINE void pin_floats(float *registers, int count) { (void)registers, (void)count; }
INLINE u32 address_within_cta(u32 address) { return address; }
INLINE void mbarrier_wait_for_word(u32 barrier, u32 parity) { mbarrier_wait(barrier, parity); }
#endif

#if TARGET / 10 == 10
INLINE void mbarrier_wait_for_pair(u32 barrier, u32 parity) { mbarrier_wait(barrier, parity); }

INLINE void multiply_add_two(float *x, float factor, float offset) {
    x[0] = multiply_add(x[0], factor, offset);
    x[1] = multiply_add(x[1], factor, offset);
}

INLINE void add_two(float *sums, const float *x) {
    sums[0] += x[0];
    sums[1] += x[1];
}
#endif

/* ---- Instructions with immediate operands ---- */

#define COPY_WAIT(pending) copy_wait((int)(pending))
#define REGISTERS_SHRINK_TO(n) registers_shrink_to((int)(n))
#define REGISTERS_GROW_TO(n) registers_grow_to((int)(n))
#define WGMMA_WAIT(pending) wgmma_wait((int)(pending))

#define WGMMA_SS(n, d, add, a, a_transposed, b, b_transposed)                                                          \
    wgmma_start(&(SimProduct){d, 0, a, b, MMA_DTYPE, n, (int)(add) != 0, (int)(a_transposed), (int)(b_transposed)})
#define WGMMA_RS(n, d, add, a, b, b_transposed)                                                                        \
    wgmma_start(&(SimProduct){d, a, 0, b, MMA_DTYPE, n, (int)(add) != 0, 0, (int)(b_transposed)})
#define WGMMA_FP8_SS(n, d, add, a, b) wgmma_start(&(SimProduct){d, 0, a, b, FP8_DTYPE, n, (int)(add) != 0, 0, 0})
#define WGMMA_FP8_RS(n, d, add, a, b) wgmma_start(&(SimProduct){d, a, 0, b, FP8_DTYPE, n, (int)(add) != 0, 0, 0})

/* Inlining doubles the time to compile. It is kept where an unfinished instruction may point to the registers of a
 * function that has returned. */
#if TARGET < 90 || TARGET >= 120
#undef INLINE
#define INLINE static inline
#endif

#endif
