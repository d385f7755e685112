/* What a simulated kernel calls in the simulator. kernels/ptx says what each instruction does.
 * To add one, declare it here and define it under src/. One that touches only registers may go into ptx.h instead. */
#ifndef SIM_INSTRUCTIONS_H
#define SIM_INSTRUCTIONS_H

#include "math/dtypes.h"
#include "math/language.h"
#include "math/tensor_map.h"

#define SIM_EXPORT __attribute__((visibility("default")))

/* The prefix keeps the symbol apart from the rest of the process. */
#define INSTRUCTION(type, name, ...) SIM_EXPORT type name(__VA_ARGS__) __asm__("sim_" #name)

/* Each thread's stack is aligned to its size. */
enum { SIM_STACK_BYTES = 1 << 17 };

/* A compiled kernel exports one of these, as sim_kernel_NAME. */
typedef struct {
    void (*start)(const void *parameters);
    u32 threads, blocks, parameter_bytes;
} SimKernel;

typedef struct {
    float *d;
    const u32 *a_registers; /* NULL if `a` is a descriptor */
    u64 a, b;
    int dtype, n, add, a_transposed, b_transposed;
} SimProduct;

/* ---- Plain C ---- */
INSTRUCTION(void, check_access, const void *address, u64 bytes, u32 alignment, int writes);
INSTRUCTION(void, undefined_behaviour, const char *what, i64 value);

/* ---- Arithmetic ---- */
INSTRUCTION(float, fast_exp2, float x);
INSTRUCTION(float, fast_log2, float x);
INSTRUCTION(float, fast_reciprocal, float x);
INSTRUCTION(float, fast_tanh, float x);
INSTRUCTION(float, float_of_element, int dtype, u32 bits);
INSTRUCTION(u32, element_of_float, int dtype, float x);

/* ---- Threads ---- */
INSTRUCTION(u32, thread_index, void);
INSTRUCTION(u32, cta_index, void);
INSTRUCTION(u32, cta_count, void);
INSTRUCTION(void, sync_warp, void);
INSTRUCTION(void, sync_cta, void);
INSTRUCTION(void, barrier_sync, int id, int threads);
INSTRUCTION(void, barrier_arrive, int id, int threads);
INSTRUCTION(float, warp_exchange, float x, int lane_xor);
INSTRUCTION(u32, warp_read, u32 x, int lane);
INSTRUCTION(int, warp_any, int condition);
INSTRUCTION(u32, warp_ballot, int condition);
INSTRUCTION(u32, warp_or, u32 x);
INSTRUCTION(int, warp_uniform, int x);
INSTRUCTION(void, pause_clocks, u32 clocks);
INSTRUCTION(void, wait_for_previous_kernel, void);
INSTRUCTION(void, let_next_kernel_start, void);

/* ---- Memory ---- */
INSTRUCTION(void *, shared_memory, void);
INSTRUCTION(u32, shared_address, const void *pointer);
INSTRUCTION(void, shared_load_floats, float *four, u32 address);
INSTRUCTION(void, shared_store_floats, u32 address, const float *four);
INSTRUCTION(u32, shared_load_word, u32 address);
INSTRUCTION(void, shared_store_word, u32 address, u32 word);
INSTRUCTION(void, shared_store_volatile, u32 address, float x, float y);
INSTRUCTION(void, load_matrices, u32 *four, u32 row);
INSTRUCTION(void, load_matrices_transposed, u32 *four, u32 row);
INSTRUCTION(void, copy_async, u32 to, const void *from, int valid);
INSTRUCTION(void, copy_commit, void);
INSTRUCTION(void, copy_wait, int pending);
INSTRUCTION(void, global_load_words, u32 *four, const void *from);
INSTRUCTION(void, global_store_words, void *to, const u32 *four);
INSTRUCTION(u32, atomic_add, u32 *counter, u32 amount);
INSTRUCTION(void, atomic_max_if, int wanted, u32 *word, u32 value);
INSTRUCTION(void, atomic_add_float, float *sum, float amount);
INSTRUCTION(u32, load_acquire, const u32 *counter);
INSTRUCTION(void, discard_line, void *line);
INSTRUCTION(void, store_for_next_kernel, u32 *word, u32 value);

INSTRUCTION(void, mma_of_dtype, int dtype, float *d, const u32 *a, const u32 *b);

#if !defined(TARGET) || TARGET >= 90
INSTRUCTION(int, elect_one, void);
INSTRUCTION(void, registers_shrink_to, int count);
INSTRUCTION(void, registers_grow_to, int count);
INSTRUCTION(void, store_matrices, u32 row, const u32 *four);
INSTRUCTION(void, atomic_add_floats, float *sums, const float *four);

INSTRUCTION(void, mbarrier_init, u32 barrier, u32 arrivals);
INSTRUCTION(void, mbarrier_arrive, u32 barrier);
INSTRUCTION(void, mbarrier_arrive_warp, u32 barrier);
INSTRUCTION(void, mbarrier_arrive_expect, u32 barrier, u32 bytes);
INSTRUCTION(void, mbarrier_arrive_after_copies, u32 barrier);
INSTRUCTION(void, mbarrier_wait, u32 barrier, u32 parity);
INSTRUCTION(void, mbarrier_expect, u32 barrier, u32 bytes);
INSTRUCTION(void, fence_async_shared, void);

INSTRUCTION(void, tma_prefetch_map, const TensorMap *map);
INSTRUCTION(void, tma_load, u32 to, const TensorMap *map, const int *at, u32 barrier, u64 policy);
INSTRUCTION(void, tma_store, const TensorMap *map, const int *at, u32 from, u64 policy);
INSTRUCTION(void, bulk_load, u32 to, const void *from, u32 bytes, u32 barrier, u64 policy);
INSTRUCTION(void, bulk_store, void *to, u32 from, u32 bytes);
INSTRUCTION(void, bulk_add_floats, void *to, u32 from, u32 bytes);
INSTRUCTION(void, bulk_commit, void);
INSTRUCTION(void, bulk_wait_read, void);
INSTRUCTION(void, bulk_wait_written, void);
#endif

#if !defined(TARGET) || TARGET == 90
INSTRUCTION(void, wgmma_fence, void);
INSTRUCTION(void, wgmma_start, const SimProduct *product);
INSTRUCTION(void, wgmma_commit, void);
INSTRUCTION(void, wgmma_wait, int pending);

INSTRUCTION(void, mbarrier_arrive_at_both, u32 barrier);
INSTRUCTION(void, tma_load_to_both, u32 to, const TensorMap *map, const int *at, u32 barrier);
INSTRUCTION(void, send_to_peer, u32 address, u32 word, u32 barrier);
#endif

#if !defined(TARGET) || TARGET == 90 || TARGET / 10 == 10
INSTRUCTION(u32, pair_rank, void);
INSTRUCTION(void, sync_pair, void);
#endif

#if !defined(TARGET) || TARGET / 10 == 10
INSTRUCTION(void, mbarrier_arrive_at_leader, u32 barrier);
INSTRUCTION(void, tma_load_for_pair, u32 to, const TensorMap *map, const int *at, u32 barrier);

INSTRUCTION(void, tensor_allocate, u32 result, u32 columns);
INSTRUCTION(void, tensor_free, u32 address, u32 columns);
INSTRUCTION(void, tensor_load, float *values, u32 address);
INSTRUCTION(void, tensor_store, u32 address, const u32 *words);
INSTRUCTION(void, tensor_wait_loads, void);
INSTRUCTION(void, tensor_wait_stores, void);
INSTRUCTION(void, tensor_fence_before_sync, void);
INSTRUCTION(void, tensor_fence_after_sync, void);
INSTRUCTION(void, tensor_product, u32 d, int add, u64 a, u64 b, u32 form);
INSTRUCTION(void, tensor_product_from_tmem, u32 d, int add, u32 a, u64 b, u32 form);
INSTRUCTION(void, tensor_commit, u32 barrier);
#endif

#endif
