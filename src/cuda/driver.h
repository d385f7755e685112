/* The opened CUDA driver. */
#ifndef RG_DRIVER_H
#define RG_DRIVER_H

#include "cuda/cuda.h"
#include "cuda/driver_api.h"
#include "cuda/symbols.h"

enum { RG_MAX_DEVICES = 64 };

typedef struct {
    RG_DRIVER_FUNCTIONS(RG_FUNCTION_POINTER)
    int version; /* 13000 for CUDA 13.0 */
    int device_count;
} rg_driver_table;

/* Filled once rg_driver_open has succeeded, as it has after any success with a device. */
extern rg_driver_table rg_driver;

regard_status rg_driver_open(void);

/* Without starting the driver, which a forked child could then not use. 0 if there is none. */
int rg_driver_version(void);

/* Opens the driver too. */
regard_status rg_driver_find_device(int index, int *handle);

/* Between these two a thread may allocate, which would otherwise end a stream capture that is under way. */
int rg_capture_relax(void);
void rg_capture_restore(int mode);

/* Sets the message for a driver function that returned `error`. */
regard_status rg_driver_fail(int error, const char *function);

/* Calls the driver, and gives a regard_status. */
#define RG_DRIVER(function, ...) rg_driver_status(rg_driver.function(__VA_ARGS__), #function)

static inline regard_status rg_driver_status(int error, const char *function) {
    return error ? rg_driver_fail(error, function) : REGARD_OK;
}

#endif
