/* AMX's instructions. A tile is named by a literal number, and a pitch counts floats.
 *
 * gcc 12's intrinsics do not tell the compiler that a load or a configuration reads memory, so it may delay or drop the
 * stores that they depend on. These do. */
#ifndef RG_CPU_VECTOR_AMX_H
#define RG_CPU_VECTOR_AMX_H

#include <stdbool.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cpu/vector/avx512bf16.h"

#ifdef RG_EMULATE_AMX
#include "emulated_amx.h" /* the tests supply it */
#else
#define tile_configure(shapes) __asm__ volatile("ldtilecfg (%0)" : : "r"(shapes) : "memory")
#define tile_release() __asm__ volatile("tilerelease" : :)
#define tile_zero(tile) __asm__ volatile("tilezero %%tmm" #tile : :)
#define tile_load(tile, from, pitch)                                                                                   \
    __asm__ volatile("tileloadd (%0,%1,4), %%tmm" #tile : : "r"(from), "r"((ptrdiff_t)(pitch)) : "memory")
#define tile_store(tile, to, pitch)                                                                                    \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,4)" : : "r"(to), "r"((ptrdiff_t)(pitch)) : "memory")

/* c += a b */
#define tile_dot(c, a, b) __asm__ volatile("tdpbf16ps %%tmm" #b ", %%tmm" #a ", %%tmm" #c : :)
#endif

/* Linux ends a process that uses tiles without asking. It refuses if it is older than 5.16, or if a thread has a signal
 * stack too small for them. Its permission covers every thread, and forked children. */
static bool request_tiles(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, (long)REQUEST_PERMISSION, (long)TILE_DATA) == 0;
}

#endif
