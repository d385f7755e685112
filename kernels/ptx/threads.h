/* Threads, warps, barriers and the order of kernels. Every function here that names a warp needs all of its lanes. */
#ifndef PTX_THREADS_H
#define PTX_THREADS_H

#include "math/language.h"

/* Begins a kernel, whose body sees `const Type params`. `ctas` of it must fit on an SM at once. */
#define KERNEL(name, threads, ctas, Type)                                                                              \
    extern "C" __global__ void __launch_bounds__(threads, ctas) name(const __grid_constant__ Type params)

#define ALL_LANES 0xffffffffu

/* CTAs and grids have one axis. */
INLINE u32 thread_index(void) { return threadIdx.x; }
INLINE u32 cta_index(void) { return blockIdx.x; }
INLINE u32 cta_count(void) { return gridDim.x; }

/* The thread's index, but what is computed from it is computed here, not once before a loop and then kept in registers.
 */
INLINE u32 thread_index_anew(void) {
    u32 index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    return index;
}

INLINE void sync_warp(void) { __syncwarp(); }
INLINE void sync_cta(void) { __syncthreads(); }

/* Named barriers 1 to 15. `threads` counts both those that wait and those that only arrive. */
INLINE void barrier_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
INLINE void barrier_arrive(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

INLINE float warp_exchange(float x, int lane_xor) { return __shfl_xor_sync(ALL_LANES, x, lane_xor); }
INLINE u32 warp_read(u32 x, int lane) { return __shfl_sync(ALL_LANES, x, lane); }
INLINE int warp_any(int condition) { return __any_sync(ALL_LANES, condition); }
INLINE u32 warp_ballot(int condition) { return __ballot_sync(ALL_LANES, condition); }
INLINE u32 warp_or(u32 x) { return __reduce_or_sync(ALL_LANES, x); }

/* Tells the compiler that all lanes hold the same value, so that it may use the uniform registers. */
INLINE int warp_uniform(int x) { return __shfl_sync(ALL_LANES, x, 0); }

/* Spins for about this many clocks. */
INLINE void pause_clocks(u32 clocks) {
    for (u32 start = (u32)clock(); (u32)clock() - start < clocks;) {
    }
}

#if TARGET >= 90
/* True in one lane of the warp, the same one each time. */
INLINE int elect_one(void) {
    int elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

/* A kernel that was launched to overlap must call this before it touches what earlier kernels read or write. */
INLINE void wait_for_previous_kernel(void) { asm volatile("griddepcontrol.wait;" ::: "memory"); }
INLINE void let_next_kernel_start(void) { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

/* The whole warpgroup must call these, in a kernel of one CTA an SM. */
#define REGISTERS_SHRINK_TO(n) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"((int)(n)))
#define REGISTERS_GROW_TO(n) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"((int)(n)))
#else
INLINE void wait_for_previous_kernel(void) {}
INLINE void let_next_kernel_start(void) {}
#endif

#endif
