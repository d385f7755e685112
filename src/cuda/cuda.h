/* The CUDA driver and NVRTC, opened at run time, and the kernel cache. Knows nothing of attention.
 * Every function is safe from any thread, and reports failure through rg_fail. */
#ifndef RG_CUDA_H
#define RG_CUDA_H

#include <stdbool.h>

#include "problem/engine.h"

/* ---- Devices ---- */

regard_status rg_cuda_describe_device(int index, rg_device *device);

/* A typical chip of this compute capability. Needs no driver. */
regard_status rg_cuda_describe_target(int target, rg_device *device);

/* The compute capabilities that rg_cuda_describe_target knows, ascending, then 0. */
extern const int rg_cuda_targets[];

/* Appends lines on the driver, the devices, NVRTC and the cache to the string in `text`. */
void rg_cuda_describe_system(char *text, size_t capacity);

/* Keeps the thread's context if it is one of this device's, and otherwise makes the device's primary context current.
 * Give `previous` to rg_cuda_leave, which undoes that. */
regard_status rg_cuda_enter(int index, void **previous);
void rg_cuda_leave(void *previous);

/* ---- The mailbox: pinned host memory, zero at first, that the host and one device's kernels both reach ---- */

enum { RG_MAILBOX_BYTES = 256 };

/* Its address for kernels. The first call makes it, and works while a stream is being captured; later ones call no
 * driver function. After a reset of the device, the next rg_cuda_enter or rg_cuda_load zeroes and maps it again. */
regard_status rg_cuda_mailbox(int device_index, void **address);

/* Its address for the host, which stays valid for the life of the process; NULL until it is made. The two addresses
 * are the same, unless the driver cannot map memory in place, as under WSL. */
void *rg_cuda_mailbox_if_made(int device_index);

/* ---- Compiling and loading ---- */

/* The files under kernels/, which the build embeds; the last has a NULL path. */
typedef struct {
    const char *path, *text;
} rg_source;
extern const rg_source rg_sources[];

typedef struct {
    const char *macro;
    int value;
} rg_constant;

/* A field that changes the compiled code must be hashed in key.c. */
typedef struct {
    const char *name;  /* for people to read; no kernel is found by it */
    const char *path;  /* in rg_sources */
    const char *entry; /* the kernel function */
    const rg_constant *constants;
    int constant_count;
    int shared_bytes;  /* dynamic */
    rg_source printed; /* optional: text that takes the place of an embedded file, and includes what that does */
} rg_program;

/* Puts the program into the disk cache, unless it is there. `result` may be NULL. */
regard_status rg_cuda_compile(const rg_program *program, int target, regard_compilation *result);

/* Gets the programs' binaries into memory at once, on threads that end before it returns. It only saves time:
 * rg_cuda_load does whatever is left, and reports any failure. */
void rg_cuda_prefetch(const rg_program *const *programs, int count, int target);

/* The kernel, from memory, the disk cache or NVRTC. It serves in every context of the device for the life of the
 * process, across resets too. Works while a stream is being captured. */
regard_status rg_cuda_load(const rg_program *program, int device_index, void **function);

/* ---- Launching; these need the context that rg_cuda_enter sets ---- */

typedef struct {
    void *function, *stream;
    unsigned grid[3];
    unsigned threads, shared_bytes;
    unsigned cluster; /* CTAs along x; 0 for none */

    /* Programmatic dependent launch: the kernel may start before the stream's previous one ends, and must call
     * wait_for_previous_kernel. */
    bool pdl;
} rg_launch;

/* Every kernel takes one struct by value. */
regard_status rg_cuda_launch(const rg_launch *launch, const void *parameters);

/* A tiled tensor map, innermost axis first. Loads fill with zeros what lies outside `sizes`. */
typedef struct {
    const void *base;
    int element_bytes; /* 1, 2 or 4; 4 means fp32 */
    int rank;
    uint64_t sizes[5];
    uint64_t strides[5]; /* in bytes; the first is ignored */
    uint32_t box[5];
    int swizzle_bytes; /* 0, 32, 64 or 128 */
} rg_map_shape;

/* Writes 128 bytes at `map`, which is aligned to 64. */
regard_status rg_cuda_encode_map(const rg_map_shape *shape, void *map);

#endif
