/* What tests set and read: simulator.py calls the sim_ functions. */
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "host.h"

Settings settings = {.watchdog_milliseconds = 10000};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static char last_fault[1 << 16];
static bool has_seed;

void lock(void) { pthread_mutex_lock(&mutex); }

int unlock(int result) {
    pthread_mutex_unlock(&mutex);
    return result;
}

int refuse(int error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(last_fault, sizeof last_fault, format, arguments);
    va_end(arguments);
    return error;
}

void report(const char *format, ...) {
    size_t used = strlen(last_fault);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(last_fault + used, sizeof last_fault - used, format, arguments);
    va_end(arguments);
}

/* These figures are kept apart from the library's own, so that they check it. */
static bool pose(int target, int multiprocessors, int resident_blocks) {
    static const struct {
        int target, shared_kib, threads;
    } chips[] = {{80, 164, 2048},  {86, 100, 1536},  {87, 164, 1536},  {89, 100, 1536},
                 {90, 228, 2048},  {100, 228, 2048}, {103, 228, 2048}, {107, 228, 2048},
                 {110, 228, 1536}, {120, 100, 1536}, {121, 100, 1536}};
    for (size_t i = 0; i < sizeof chips / sizeof *chips; i++) {
        if (chips[i].target != target || multiprocessors < 1 || resident_blocks < 0) continue;
        settings.target = target;
        settings.multiprocessors = multiprocessors;
        settings.resident_blocks = resident_blocks;
        settings.sm_shared_bytes = chips[i].shared_kib * 1024;
        settings.sm_threads = chips[i].threads;
        return true;
    }
    return refuse(false, "the simulator cannot pose as sm_%d with %d multiprocessors and %d resident blocks", target,
                  multiprocessors, resident_blocks);
}

static u64 variable(const char *name, u64 otherwise) {
    const char *text = getenv(name);
    return text && *text ? strtoull(text, NULL, 10) : otherwise;
}

/* Fills in what no test has set. */
bool read_environment(void) {
    if (!has_seed) settings.seed = variable("REGARD_SIM_SEED", 0);
    has_seed = true;
    return settings.target ||
           pose((int)variable("REGARD_SIM_TARGET", 90), (int)variable("REGARD_SIM_MULTIPROCESSORS", 3),
                (int)variable("REGARD_SIM_RESIDENT_BLOCKS", 0));
}

int sim_pose(int target, int multiprocessors, int resident_blocks) {
    lock();
    return unlock(pose(target, multiprocessors, resident_blocks));
}

void sim_seed(u64 seed, int timing) {
    lock();
    has_seed = true;
    settings.seed = seed;
    settings.launches = 0;
    settings.timing = (Timing)timing;
    unlock(0);
}

void sim_register(const void *address, size_t bytes, const char *name, int writable) {
    lock();
    unlock(buffer_add(address, bytes, name, writable, false));
}

void sim_clear(void) {
    lock();
    buffers_clear();
    last_fault[0] = 0;
    unlock(0);
}

const char *sim_last_fault(void) { return last_fault; }

void sim_patch(Patch *patch) {
    lock();
    settings.patch = patch;
    settings.patch_serial++;
    unlock(0);
}

void sim_listen(Listener *listener) {
    lock();
    settings.listener = listener;
    unlock(0);
}

void sim_watchdog(u32 milliseconds) {
    lock();
    settings.watchdog_milliseconds = milliseconds;
    unlock(0);
}
