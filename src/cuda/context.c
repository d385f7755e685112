/* Chooses the context that a call works in, and keeps each device's mailbox registered. */
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

#include "cuda/driver.h"
#include "problem/error.h"

typedef struct {
    /* The primary context is never released. A reset leaves its handle as it was, and changes its id. */
    _Atomic(void *) primary;
    atomic_ullong primary_id;
    atomic_int handle;

    /* The mailbox's memory is the library's own and is never freed, since a reset frees all that the driver gave. */
    _Atomic(void *) mailbox_on_host, mailbox_on_device;
} device_state;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER; /* held to change a state */
static device_state states[RG_MAX_DEVICES];
static char already_current; /* its address tells rg_cuda_leave that there is nothing to undo */

static regard_status register_in_current_context(void *memory, uint64_t *address) {
    int mode = rg_capture_relax();
    int error = rg_driver.cuMemHostRegister_v2(memory, RG_MAILBOX_BYTES,
                                               RG_CU_MEMHOSTREGISTER_PORTABLE | RG_CU_MEMHOSTREGISTER_DEVICEMAP);
    regard_status status = error && error != RG_CU_ERROR_HOST_MEMORY_ALREADY_REGISTERED
                               ? rg_driver_fail(error, "cuMemHostRegister")
                               : RG_DRIVER(cuMemHostGetDevicePointer_v2, address, memory, 0);
    rg_capture_restore(mode);
    return status;
}

/* For every context, but in the primary one, which outlives those of the caller. */
static regard_status register_mailbox(device_state *state, void *memory) {
    void *previous = NULL;
    uint64_t address = 0;
    RG_TRY(RG_DRIVER(cuCtxGetCurrent, &previous));
    RG_TRY(RG_DRIVER(cuCtxSetCurrent, state->primary));
    regard_status status = register_in_current_context(memory, &address);
    rg_cuda_leave(previous);
    RG_TRY(status);
    memset(memory, 0, RG_MAILBOX_BYTES);
    state->mailbox_on_host = memory;
    state->mailbox_on_device = (void *)(uintptr_t)address;
    return REGARD_OK;
}

static bool is_ready(int index) {
    if ((unsigned)index >= RG_MAX_DEVICES) return false;
    void *primary = states[index].primary;
    unsigned long long id = 0;
    return primary && rg_driver.cuCtxGetId(primary, &id) == 0 && id + 1 == states[index].primary_id;
}

/* On first use, and after each reset of the device. */
static regard_status make_ready(int index) {
    if (is_ready(index)) return REGARD_OK;
    int handle = 0;
    void *primary = NULL;
    unsigned long long id = 0;
    RG_TRY(rg_driver_find_device(index, &handle));
    RG_TRY(RG_DRIVER(cuDevicePrimaryCtxRetain, &primary, handle));
    RG_TRY(RG_DRIVER(cuCtxGetId, primary, &id));
    device_state *state = &states[index];
    state->handle = handle;
    state->primary = primary;
    if (state->mailbox_on_host) RG_TRY(register_mailbox(state, state->mailbox_on_host));
    state->primary_id = id + 1; /* so that 0 is no context's */
    return REGARD_OK;
}

static regard_status locked(regard_status (*change)(int), int index) {
    pthread_mutex_lock(&mutex);
    regard_status status = change(index);
    pthread_mutex_unlock(&mutex);
    return status;
}

static bool current_is_on(const device_state *state) {
    int handle = 0;
    return rg_driver.cuCtxGetDevice(&handle) == 0 && handle == state->handle;
}

regard_status rg_cuda_enter(int index, void **previous) {
    if (!is_ready(index)) RG_TRY(locked(make_ready, index));
    const device_state *state = &states[index];
    RG_TRY(RG_DRIVER(cuCtxGetCurrent, previous));
    if (*previous != state->primary && !current_is_on(state)) return RG_DRIVER(cuCtxSetCurrent, state->primary);
    *previous = &already_current;
    return REGARD_OK;
}

void rg_cuda_leave(void *previous) {
    if (previous != &already_current) (void)rg_driver.cuCtxSetCurrent(previous);
}

static regard_status make_mailbox(int index) {
    RG_TRY(make_ready(index));
    if (states[index].mailbox_on_device) return REGARD_OK;
    /* A shared page, since after a fork a write would move a private one away from under the GPU. */
    void *memory = mmap(NULL, RG_MAILBOX_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return rg_fail(REGARD_OUT_OF_MEMORY, "no page of memory to share with device %d", index);
    regard_status status = register_mailbox(&states[index], memory);
    if (status != REGARD_OK) (void)munmap(memory, RG_MAILBOX_BYTES);
    return status;
}

regard_status rg_cuda_mailbox(int device_index, void **address) {
    if ((unsigned)device_index >= RG_MAX_DEVICES || !states[device_index].mailbox_on_device)
        RG_TRY(locked(make_mailbox, device_index));
    *address = states[device_index].mailbox_on_device;
    return REGARD_OK;
}

void *rg_cuda_mailbox_if_made(int device_index) {
    return (unsigned)device_index < RG_MAX_DEVICES ? states[device_index].mailbox_on_host : NULL;
}
