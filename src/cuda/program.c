/* Gets a program's kernel from memory, from the cache folder or from NVRTC. */
#include <pthread.h>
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

/* Never freed: a captured graph may launch the kernel after every plan is gone. */
typedef struct kernel {
    struct kernel *next;
    pthread_mutex_t mutex; /* guards the binary and the functions, so that other kernels compile meanwhile */
    rg_binary binary;
    void *functions[RG_MAX_DEVICES];
    int target;
    char name[];
} kernel;

static pthread_mutex_t kernels_mutex = PTHREAD_MUTEX_INITIALIZER;
static kernel *kernels;

static kernel *add_kernel(const char *name, int target) {
    size_t name_bytes = strlen(name) + 1;
    kernel *added = calloc(1, sizeof *added + name_bytes);
    if (!added) return NULL;
    pthread_mutex_init(&added->mutex, NULL);
    memcpy(added->name, name, name_bytes);
    added->target = target;
    added->next = kernels;
    kernels = added;
    return added;
}

static kernel *find_kernel(const char *name, int target) {
    pthread_mutex_lock(&kernels_mutex);
    kernel *found = kernels;
    while (found && (found->target != target || strcmp(found->name, name) != 0)) found = found->next;
    if (!found) found = add_kernel(name, target);
    pthread_mutex_unlock(&kernels_mutex);
    return found;
}

static regard_status explain_load_failure(const rg_program *program, int error) {
    int compiler = 0;
    int driver_major = rg_driver.version / 1000;
    if (rg_nvrtc_version(&compiler) == REGARD_OK && compiler / 1000 > driver_major)
        return rg_fail(REGARD_DEVICE_ERROR,
                       "the driver serves CUDA %d, and cannot load kernels from NVRTC %d: update the driver, or "
                       "install NVRTC %d and set REGARD_NVRTC to its file",
                       driver_major, compiler / 1000, driver_major);
    rg_driver_fail(error, "cuModuleLoadData");
    return rg_fail(REGARD_DEVICE_ERROR, "cannot load %s: %s", program->name, regard_last_error());
}

static regard_status load_in_context(const rg_program *program, const void *cubin, void **function) {
    void *module = NULL;
    void *found = NULL;
    int error = rg_driver.cuModuleLoadData(&module, cubin);
    if (error) return explain_load_failure(program, error);
    RG_TRY(RG_DRIVER(cuModuleGetFunction, &found, module, program->entry));
    if (program->shared_bytes)
        RG_TRY(RG_DRIVER(cuFuncSetAttribute, found, RG_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                         program->shared_bytes));
    *function = found;
    return REGARD_OK;
}

static regard_status load_on_device(const rg_program *program, const void *cubin, int index, void **function) {
    int mode = rg_capture_relax();
    void *previous = NULL;
    regard_status status = rg_cuda_enter(index, &previous);
    if (status == REGARD_OK) {
        status = load_in_context(program, cubin, function);
        rg_cuda_leave(previous);
    }
    rg_capture_restore(mode);
    return status;
}

static regard_status ensure_loaded(const rg_program *program, kernel *slot, int index) {
    if (slot->functions[index]) return REGARD_OK;
    rg_cache_entry entry;
    bool cached = false;
    if (!slot->binary.data) RG_TRY(get_binary(program, slot->target, &entry, &slot->binary, &cached));
    return load_on_device(program, slot->binary.data, index, &slot->functions[index]);
}

regard_status rg_cuda_load(const rg_program *program, int device_index, void **function) {
    rg_device device = {0};
    RG_TRY(rg_cuda_describe_device(device_index, &device));
    kernel *slot = find_kernel(program->name, device.target);
    if (!slot) return rg_fail(REGARD_OUT_OF_MEMORY, "no memory to load %s", program->name);
    pthread_mutex_lock(&slot->mutex);
    regard_status status = ensure_loaded(program, slot, device_index);
    *function = slot->functions[device_index];
    pthread_mutex_unlock(&slot->mutex);
    return status;
}
