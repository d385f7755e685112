/* Shared, global and host memory. Instructions name shared memory by 32-bit addresses: see shared_address. */
#ifndef PTX_MEMORY_H
#define PTX_MEMORY_H

#include "math/language.h"

/* clang-format off */
#define PTX_RETURN_LOAD(Type, constraint, name, address) \
    Type value; \
    asm volatile(name " %0, [%1];" : constraint(value) : address : "memory"); \
    return value
#define PTX_LOAD_MATRICES(how, four, row) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"((four)[0]), "=r"((four)[1]), "=r"((four)[2]), "=r"((four)[3]) : "r"(row) : "memory")
/* clang-format on */

/* ---- Shared memory ---- */

/* The CTA's dynamic shared memory, aligned to 1024 bytes. Kernels declare no other. */
INLINE void *shared_memory(void) {
    extern __shared__ __align__(1024) char memory[];
    return memory;
}

INLINE u32 shared_address(const void *pointer) { return (u32)__cvta_generic_to_shared(pointer); }

/* The compiler keeps these in order with the other instructions of this folder. */
INLINE void shared_load_floats(float *four, u32 address) {
    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(four[0]), "=f"(four[1]), "=f"(four[2]), "=f"(four[3])
                 : "r"(address)
                 : "memory");
}

INLINE void shared_store_floats(u32 address, const float *four) {
    asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(four[0]), "f"(four[1]), "f"(four[2]),
                 "f"(four[3])
                 : "memory");
}

INLINE u32 shared_load_word(u32 address) { PTX_RETURN_LOAD(u32, "=r", "ld.shared.u32", "r"(address)); }

INLINE void shared_store_word(u32 address, u32 word) {
    asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

/* Not even ptxas drops or reorders this one. */
INLINE void shared_store_volatile(u32 address, float x, float y) {
    asm volatile("st.volatile.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(x), "f"(y) : "memory");
}

/* A warp moves four 8x8 matrices of 16-bit values. Lanes 8i to 8i+7 give the addresses of the rows of matrix i. */
INLINE void load_matrices(u32 *four, u32 row) { PTX_LOAD_MATRICES("", four, row); }
INLINE void load_matrices_transposed(u32 *four, u32 row) { PTX_LOAD_MATRICES(".trans", four, row); }

#if TARGET >= 90
INLINE void store_matrices(u32 row, const u32 *four) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(four[0]),
                 "r"(four[1]), "r"(four[2]), "r"(four[3])
                 : "memory");
}
#endif

/* ---- cp.async ---- */

/* Starts to copy 16 aligned bytes. Unless `valid`, it writes zeros and reads nothing. */
INLINE void copy_async(u32 to, const void *from, int valid) {
    asm volatile("{ .reg .pred p; setp.eq.s32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(to),
                 "l"(from), "r"(valid)
                 : "memory");
}

/* Before NVRTC 13.4, ptxas may give a cp.async with a cache hint a descriptor that nothing has written, if it also
 * keeps a part of the shared address in a uniform register. Only sm_90 gets the hint: its code is sound from 12.1 on.
 */
#if TARGET == 90
/* For copy_async_with_policy. L2 drops what a streaming copy touches before anything else. */
INLINE u64 copy_policy(int streams) {
    u64 policy;
    asm("{ .reg .pred p; .reg .b64 usual, first; setp.ne.b32 p, %1, 0;\n"
        "createpolicy.fractional.L2::evict_unchanged.b64 usual, 1.0;\n"
        "createpolicy.fractional.L2::evict_first.b64 first, 1.0;\n"
        "selp.b64 %0, first, usual, p; }"
        : "=l"(policy)
        : "r"(streams));
    return policy;
}

INLINE void copy_async_with_policy(u32 to, const void *from, int valid, u64 policy) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
                 "r"(valid ? 16 : 0), "l"(policy)
                 : "memory");
}
#else
INLINE u64 copy_policy(int streams) { return 0; }
INLINE void copy_async_with_policy(u32 to, const void *from, int valid, u64 policy) { copy_async(to, from, valid); }
#endif

INLINE void copy_commit(void) { asm volatile("cp.async.commit_group;" ::: "memory"); }

/* Waits until at most `pending` of this thread's latest committed groups are unfinished. */
#define COPY_WAIT(pending) asm volatile("cp.async.wait_group %0;" ::"n"((int)(pending)) : "memory")

/* ---- Global memory ---- */

/* 16 aligned bytes that no running kernel writes. */
INLINE void global_load_words(u32 *four, const void *from) {
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
                 : "l"(from));
}

/* Of memory that is complete before the kernel starts. The compiler may move these, and merge equal ones. */
INLINE u32 global_load_constant(const void *from) {
    u32 word;
    asm("ld.global.nc.u32 %0, [%1];" : "=r"(word) : "l"(from));
    return word;
}

INLINE u64 global_load_constant_pair(const void *from) {
    u32 low, high;
    asm("ld.global.nc.v2.u32 {%0, %1}, [%2];" : "=r"(low), "=r"(high) : "l"(from));
    return (u64)high << 32 | low;
}

INLINE void global_store_words(void *to, const u32 *four) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(four[0]), "r"(four[1]), "r"(four[2]),
                 "r"(four[3])
                 : "memory");
}

/* These store only if `wanted`, with no branch. After a branch that depends on the lane, ptxas may take a whole loop
 * for divergent, and give up the uniform registers. */
INLINE void global_store_word_if(int wanted, void *to, u32 word) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.u32 [%1], %2; }" ::"r"(wanted), "l"(to), "r"(word)
                 : "memory");
}

INLINE void global_store_pair_if(int wanted, void *to, u32 low, u32 high) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.u32 [%1], {%2, %3}; }" ::"r"(wanted), "l"(to),
                 "r"(low), "r"(high)
                 : "memory");
}

/* Relaxed, in global or shared memory. The first returns the old value. */
INLINE u32 atomic_add(u32 *counter, u32 amount) { return atomicAdd(counter, amount); }
INLINE void atomic_add_wide(u64 *sum, u64 amount) { atomicAdd(sum, amount); }
INLINE void atomic_add_float(float *sum, float amount) { atomicAdd(sum, amount); }

#if TARGET >= 90
/* 16 aligned bytes of global memory. */
INLINE void atomic_add_floats(float *sums, const float *four) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums), "f"(four[0]), "f"(four[1]), "f"(four[2]),
                 "f"(four[3])
                 : "memory");
}
#endif

/* In global memory, and with no branch. */
INLINE void atomic_max_if(int wanted, u32 *word, u32 value) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p red.relaxed.gpu.global.max.u32 [%1], %2; }" ::"r"(wanted),
                 "l"(word), "r"(value)
                 : "memory");
}

INLINE u32 load_acquire(const u32 *counter) { PTX_RETURN_LOAD(u32, "=r", "ld.acquire.gpu.global.u32", "l"(counter)); }

/* Orders this thread's earlier accesses before its later ones, for the whole GPU. */
INLINE void fence_gpu(void) { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

/* A kernel that overlaps this one may use the word without a wait. No thread of the CTA may have let it start yet. */
INLINE void store_for_next_kernel(u32 *word, u32 value) {
    *(volatile u32 *)word = value;
    fence_gpu();
}

/* Starts to bring the 32 bytes around an address into L2. */
INLINE void prefetch_sector(const void *address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

/* The same, into L1. */
INLINE void prefetch_near(const void *address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

/* Drops a 128-byte line from L2 without writing it back. Its contents become undefined. */
INLINE void discard_line(void *line) { asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory"); }

/* ---- Memory that the host reads and writes while a kernel runs. Each access moves its 8 aligned bytes as one. ---- */

INLINE u64 host_load_acquire(const u64 *word) { PTX_RETURN_LOAD(u64, "=l", "ld.acquire.sys.global.u64", "l"(word)); }

/* Whoever sees the value sees this thread's earlier stores. */
INLINE void host_store_release(u64 *word, u64 value) {
    asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

#endif
