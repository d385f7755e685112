/* What the files that implement the driver's interface share. */
#ifndef SIM_DRIVER_H
#define SIM_DRIVER_H

#include "cuda/driver_api.h"
#include "host.h"

/* NOLINTNEXTLINE(bugprone-macro-parentheses): a declarator takes no more of them. */
#define DECLARE(name, parameters) SIM_EXPORT int name parameters;
RG_DRIVER_FUNCTIONS(DECLARE)
RG_DRIVER_BENCH_FUNCTIONS(DECLARE)
RG_DRIVER_GRAPH_FUNCTIONS(DECLARE)

/* What only tests call. */
DECLARE(cuCtxCreate_v2, (void **context, unsigned flags, int device))
DECLARE(cuDevicePrimaryCtxReset_v2, (int device))
DECLARE(cuLaunchHostFunc, (void *stream, void (*function)(void *), void *argument))

/* Takes the lock even when it returns an error. */
int lock_in_context(void);

/* Kernels can then reach no allocation and no pinned memory. The memory itself is not freed. */
void buffers_remove_allocated(void);

int check_host_access(const char *what, const void *address, size_t bytes, bool writes);

/* NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's device addresses are integers. */
static inline void *pointer_of(uint64_t address) { return (void *)(uintptr_t)address; }

/* What this driver writes into a TensorMap. */
typedef struct {
    u64 magic, flags;
    uint64_t base, sizes[5], strides[5];
    u16 box[5];
    u8 rank, element_bytes, swizzle;
} Map;

#define MAP_MAGIC 0x70616d20646c6974ULL

/* From sm_100 on, the driver sets bit 85 of a map whose sizes come to 128 KiB. A load that is partly out of bounds may
 * then read anywhere in so many bytes from the base. */
enum { MAP_IS_LARGE = 1 << 21, LARGE_MAP_BYTES = 128 << 10 };

#endif
