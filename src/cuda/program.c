/* Gets a program's kernel from memory, from the cache folder or from NVRTC. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/cache.h"
#include "cuda/driver.h"
#include "cuda/key.h"
#include "problem/error.h"

/* ---- Compiling ---- */

/* Leaves entry->path empty if the binary is not on disk. */
static regard_status get_binary(const rg_program *program, int target, rg_cache_entry *entry, rg_binary *binary,
                                bool *cached) {
    const rg_source *source = rg_find_source(program->path, strlen(program->path));
    if (!source) return rg_fail(REGARD_INVALID, "%s needs %s, which is not embedded", program->name, program->path);
    RG_TRY(rg_program_key(program, source, target, &entry->key));
    rg_cache_locate(entry, program->name, target);
    *cached = rg_cache_read(entry, binary);
    if (*cached) return REGARD_OK;

    int lock = rg_cache_lock(entry);
    *cached = rg_cache_read(entry, binary);
    regard_status status = *cached ? REGARD_OK : rg_nvrtc_compile(program, source->text, target, binary);
    bool on_disk = *cached || (status == REGARD_OK && rg_cache_write(entry, binary));
    rg_cache_unlock(entry, lock);
    if (!on_disk) entry->path[0] = 0;
    return status;
}

regard_status rg_cuda_compile(const rg_program *program, int target, regard_compilation *result) {
    rg_cache_entry entry;
    rg_binary binary = {0};
    bool cached = false;
    RG_TRY(get_binary(program, target, &entry, &binary, &cached));
    if (result) {
        result->cached = cached;
        result->reserved = 0;
        (void)snprintf(result->path, sizeof result->path, "%s", entry.path);
        /* Of a long log keep the end, where ptxas reports. */
        size_t kept = binary.log_bytes < sizeof result->log ? binary.log_bytes : sizeof result->log - 1;
        if (kept) memcpy(result->log, binary.data + binary.cubin_bytes + binary.log_bytes - kept, kept);
        result->log[kept] = 0;
    }
    free(binary.data);
    return REGARD_OK;
}

/* ---- Loading ---- */

/* Never freed: a captured graph may launch the kernel after every plan is gone. The driver's handle belongs to no
 * context, so it serves in whichever one a launch names, and after a reset of the device. */
typedef struct kernel {
    struct kernel *next;
    pthread_mutex_t mutex; /* guards the binary and the handle, so that other kernels compile meanwhile */
    rg_binary binary;
    atomic_bool has_binary; /* for those who must not wait for the mutex */
    void *handle;
    int target;
    rg_digest identity;
} kernel;

static pthread_mutex_t kernels_mutex = PTHREAD_MUTEX_INITIALIZER;
static kernel *kernels;

static kernel *add_kernel(rg_digest identity, int target) {
    kernel *added = calloc(1, sizeof *added);
    if (!added) return NULL;
    pthread_mutex_init(&added->mutex, NULL);
    added->identity = identity;
    added->target = target;
    added->next = kernels;
    kernels = added;
    return added;
}

static kernel *find_kernel(const rg_program *program, int target) {
    rg_digest identity = rg_program_identity(program, target);
    pthread_mutex_lock(&kernels_mutex);
    kernel *found = kernels;
    while (found && memcmp(&found->identity, &identity, sizeof identity) != 0) found = found->next;
    if (!found) found = add_kernel(identity, target);
    pthread_mutex_unlock(&kernels_mutex);
    return found;
}

/* Needs the slot's mutex. */
static regard_status ensure_binary(const rg_program *program, kernel *slot) {
    rg_cache_entry entry;
    bool cached = false;
    if (!slot->has_binary) RG_TRY(get_binary(program, slot->target, &entry, &slot->binary, &cached));
    slot->has_binary = true;
    return REGARD_OK;
}

static regard_status explain_load_failure(const rg_program *program) {
    char cause[256];
    (void)snprintf(cause, sizeof cause, "%s", regard_last_error());
    int compiler = 0;
    int driver_major = rg_driver.version / 1000;
    if (rg_nvrtc_version(&compiler) == REGARD_OK && compiler / 1000 > driver_major)
        return rg_fail(REGARD_DEVICE_ERROR,
                       "the driver serves CUDA %d, and cannot load kernels from NVRTC %d: update the driver, or "
                       "install NVRTC %d and set REGARD_NVRTC to its file",
                       driver_major, compiler / 1000, driver_major);
    return rg_fail(REGARD_DEVICE_ERROR, "cannot load %s: %s", program->name, cause);
}

static regard_status load_library(const rg_program *program, const void *code, void **handle) {
    void *library = NULL;
    void *found = NULL;
    RG_TRY(RG_DRIVER(cuLibraryLoadData, &library, code, NULL, NULL, 0, NULL, NULL, 0));
    RG_TRY(RG_DRIVER(cuLibraryGetKernel, &found, library, program->entry));
    *handle = found;
    return REGARD_OK;
}

/* The driver would otherwise load the kernel into the current context at its first launch. */
static regard_status load_in_context(const rg_program *program, void *handle, int index) {
    int device = 0;
    void *function = NULL;
    RG_TRY(rg_driver_find_device(index, &device));
    if (program->shared_bytes)
        RG_TRY(RG_DRIVER(cuKernelSetAttribute, RG_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                         program->shared_bytes, handle, device));
    return RG_DRIVER(cuKernelGetFunction, &function, handle);
}

static regard_status load_on_device(const rg_program *program, kernel *slot, int index) {
    void *previous = NULL;
    RG_TRY(rg_cuda_enter(index, &previous));
    regard_status status = slot->handle ? REGARD_OK : load_library(program, slot->binary.data, &slot->handle);
    if (status == REGARD_OK) status = load_in_context(program, slot->handle, index);
    rg_cuda_leave(previous);
    return status == REGARD_OK ? REGARD_OK : explain_load_failure(program);
}

static regard_status ensure_loaded(const rg_program *program, kernel *slot, int index) {
    RG_TRY(ensure_binary(program, slot));
    int mode = rg_capture_relax();
    regard_status status = load_on_device(program, slot, index);
    rg_capture_restore(mode);
    return status;
}

regard_status rg_cuda_load(const rg_program *program, int device_index, void **function) {
    rg_device device = {0};
    RG_TRY(rg_cuda_describe_device(device_index, &device));
    kernel *slot = find_kernel(program, device.target);
    if (!slot) return rg_fail(REGARD_OUT_OF_MEMORY, "no memory to load %s", program->name);
    pthread_mutex_lock(&slot->mutex);
    regard_status status = ensure_loaded(program, slot, device_index);
    *function = slot->handle;
    pthread_mutex_unlock(&slot->mutex);
    return status;
}

/* ---- Several programs at once ---- */

typedef struct {
    const rg_program *program;
    kernel *slot;
    pthread_t thread;
} fetch;

static void *run_fetch(void *context) {
    const fetch *job = context;
    pthread_mutex_lock(&job->slot->mutex);
    (void)ensure_binary(job->program, job->slot);
    pthread_mutex_unlock(&job->slot->mutex);
    return NULL;
}

/* The thread takes none of the program's signals but those of its own faults. */
static bool start_fetch(fetch *job) {
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    bool started = pthread_create(&job->thread, NULL, run_fetch, job) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

void rg_cuda_prefetch(const rg_program *const *programs, int count, int target) {
    fetch *jobs = calloc((size_t)count, sizeof *jobs);
    int missing = 0, started = 0;
    for (int i = 0; jobs && i < count; i++) {
        kernel *slot = find_kernel(programs[i], target);
        if (slot && !slot->has_binary) jobs[missing++] = (fetch){.program = programs[i], .slot = slot};
    }
    while (missing > 1 && started < missing && start_fetch(&jobs[started])) started++;
    while (started) pthread_join(jobs[--started].thread, NULL);
    free(jobs);
}
