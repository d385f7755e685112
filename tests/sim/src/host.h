/* The simulator's host side: settings, buffers, compiled programs and launches. One lock guards all but the compiler.
 */
#ifndef SIM_HOST_H
#define SIM_HOST_H

#include <stdbool.h>
#include <stddef.h>

#include "ptx/instructions.h"

/* ---- control.c ---- */

typedef enum { TIMING_RANDOM, TIMING_EARLIEST, TIMING_LATEST } Timing;

/* Gives the text to compile in place of a source file's. It must last until the next call. */
typedef const char *Patch(const char *path, const char *text);

/* Hears of each launch: its kernel, its blocks, and whether it may start before the previous one ends. */
typedef void Listener(const char *name, u32 blocks, int overlap);

typedef struct {
    int target, multiprocessors, resident_blocks;
    int sm_shared_bytes, sm_threads; /* what one SM holds */
    u64 seed, launches;
    Timing timing;
    Patch *patch;       /* NULL for none */
    Listener *listener; /* the same */
    u32 patch_serial, watchdog_milliseconds;
} Settings;

extern Settings settings;

enum { RESERVED_SHARED_BYTES = 1024 }; /* of each block */
static inline int block_shared_limit(void) { return settings.sm_shared_bytes - RESERVED_SHARED_BYTES; }

void lock(void);
int unlock(int result); /* returns `result` */

enum {
    ERROR_INVALID_VALUE = 1,
    ERROR_OUT_OF_MEMORY = 2,
    ERROR_INVALID_DEVICE = 101,
    ERROR_INVALID_IMAGE = 200,
    ERROR_INVALID_CONTEXT = 201,
    ERROR_NOT_FOUND = 500,
    ERROR_LAUNCH_FAILED = 719
};

/* `refuse` begins the report on a failure and returns `error`; `report` adds to it. */
int refuse(int error, const char *format, ...) __attribute__((format(printf, 2, 3)));
void report(const char *format, ...) __attribute__((format(printf, 1, 2)));

SIM_EXPORT int sim_pose(int target, int multiprocessors, int resident_blocks);
SIM_EXPORT void sim_seed(u64 seed, int timing);
SIM_EXPORT void sim_register(const void *address, size_t bytes, const char *name, int writable);
SIM_EXPORT void sim_clear(void);
SIM_EXPORT const char *sim_last_fault(void);
SIM_EXPORT void sim_patch(Patch *patch);
SIM_EXPORT void sim_listen(Listener *listener);
SIM_EXPORT void sim_watchdog(u32 milliseconds);
bool read_environment(void);

/* ---- buffers.c ---- */

/* The last kernels to touch a stretch of a buffer, in the stream's count of kernels. */
typedef struct {
    u64 read, written;
    u64 written_parts; /* a bit for each 64th, that kernels which may still run have written */
} Uses;

typedef struct {
    const char *start;
    size_t bytes;
    bool writable, allocated; /* `allocated`: by cuMemAlloc, so that sim_clear keeps it */
    u64 added;                /* the caller's kernel that last wrote it */
    Uses *uses;               /* one for each 2^stretch_bits bytes of the address space that it lies in */
    int stretch_bits;
    char name[48];
} Buffer;

/* What a kernel that was launched to overlap may rely on. */
typedef struct {
    u64 latest;   /* counts the kernels */
    u64 finished; /* those up to here have ended before the next one can start */
} StreamOrder;

extern StreamOrder stream_order;

bool buffer_add(const void *start, size_t bytes, const char *name, bool writable, bool allocated);
bool buffer_remove(const void *allocation);
void buffers_clear(void);
Buffer *buffer_holding(const void *address, size_t bytes, bool writes);
void describe_address(const void *address, char *text, size_t capacity);

/* ---- compiler.c ---- */

/* A "cubin": this header, a shared object, and then the recipe that it was built from, so that a patch can build it
 * again. A recipe is a run of strings: options, an empty one, paths and texts in turn (the kernel's first), another. */
typedef struct {
    char magic[8];
    u64 object_bytes, recipe_bytes;
} Image;

#define IMAGE_MAGIC "simcubin"

/* NULL on failure. The caller frees the image and the log. */
Image *compile_recipe(const char *recipe, size_t recipe_bytes, Patch *patch, char **log);

/* ---- modules.c ---- */

typedef struct Module {
    Image *image;
    void *handle;
    const char *start, *end; /* in memory */
    int target;
    struct Module *patched; /* the same with patch number `patch_serial` */
    u32 patch_serial;
} Module;

int module_load(const Image *image, Module **module);
int module_with_patch(Module *original, Module **module);
const SimKernel *module_kernel(const Module *module, const char *name);
void module_report_lines(const Module *module, void *const *addresses, int count);

/* ---- tools.c ---- */

enum { PATH_BYTES = 1024 };

bool make_scratch_folder(char *folder);
void remove_folder(const char *folder);
bool write_file(const char *folder, const char *name, const void *data, size_t bytes);
char *read_file(const char *folder, const char *name, size_t *bytes); /* adds a closing zero; NULL on failure */

/* Runs a program in `folder`. The caller frees `output`, which is NULL if there is no memory. */
bool run_tool(const char *folder, const char *const *arguments, char **output);

/* ---- fault.c ---- */

typedef struct {
    const char *name;
    const Module *module;
    const SimKernel *kernel;
    const void *parameters;
    u32 blocks, threads, shared_bytes;
    bool overlap, pairs;
} Launch;

int run_launch(const Launch *launch);

#endif
