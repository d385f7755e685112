/* Opens the driver and describes its devices. */
#include "cuda/driver.h"

#include <pthread.h>
#include <stdatomic.h>

#include "cuda/paths.h"
#include "problem/error.h"
#include "problem/sized.h"

#define INSTALL_DRIVER "install NVIDIA's GPU driver, release 525 or later (in a container, pass the GPU in)"

rg_driver_table rg_driver;

static pthread_mutex_t open_mutex = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool is_open;

regard_status rg_driver_fail(int error, const char *function) {
    const char *text = NULL;
    if (rg_driver.cuGetErrorString(error, &text) != 0 || !text) text = "unknown error";
    return rg_fail(REGARD_DEVICE_ERROR, "%s failed with CUDA error %d: %s", function, error, text);
}

static void *open_library(void) {
    const char *file = rg_environment(RG_DRIVER_VARIABLE);
    return dlopen(file ? file : RG_DRIVER_FILE, RTLD_NOW | RTLD_LOCAL);
}

int rg_driver_version(void) {
    void *library = open_library();
    int (*get_version)(int *) = NULL;
    int version = 0;
    if (library) *(void **)&get_version = dlsym(library, "cuDriverGetVersion");
    return get_version && get_version(&version) == 0 ? version : 0;
}

static regard_status open_driver(rg_driver_table *table) {
    void *library = open_library();
    if (!library)
        return rg_fail(REGARD_DEVICE_ERROR, "cannot open the CUDA driver (%s): %s" INSTALL_DRIVER, dlerror(),
                       rg_environment(RG_DRIVER_VARIABLE) ? "correct " RG_DRIVER_VARIABLE ", or unset it and " : "");

    const char *missing = NULL;
    RG_DRIVER_FUNCTIONS(RG_FIND_FUNCTION)
    if (missing) return rg_fail(REGARD_DEVICE_ERROR, "the CUDA driver lacks %s: " INSTALL_DRIVER, missing);

    int error = table->cuInit(0);
    if (error == RG_CU_ERROR_NO_DEVICE)
        return rg_fail(REGARD_DEVICE_ERROR, "the CUDA driver finds no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES");
    RG_TRY(rg_driver_status(error, "cuInit"));
    RG_TRY(RG_DRIVER(cuDriverGetVersion, &table->version));
    RG_TRY(RG_DRIVER(cuDeviceGetCount, &table->device_count));
    if (table->device_count > RG_MAX_DEVICES) table->device_count = RG_MAX_DEVICES;
    return REGARD_OK;
}

regard_status rg_driver_open(void) {
    if (atomic_load_explicit(&is_open, memory_order_acquire)) return REGARD_OK;
    pthread_mutex_lock(&open_mutex);
    regard_status status = is_open ? REGARD_OK : open_driver(&rg_driver);
    is_open = status == REGARD_OK;
    pthread_mutex_unlock(&open_mutex);
    return status;
}

regard_status rg_driver_find_device(int index, int *handle) {
    RG_TRY(rg_driver_open());
    if (index < 0 || index >= rg_driver.device_count)
        return rg_fail(REGARD_DEVICE_ERROR, "device_index is %d, but must be at least 0 and below %d, the GPU count",
                       index, rg_driver.device_count);
    return RG_DRIVER(cuDeviceGet, handle, index);
}

regard_status rg_cuda_describe_device(int index, rg_device *device) {
    int handle = 0;
    RG_TRY(rg_driver_find_device(index, &handle));
    int major = 0;
    int minor = 0;
    const struct {
        int *value, attribute;
    } queries[] = {
        {&major, RG_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR},
        {&minor, RG_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR},
        {&device->multiprocessors, RG_CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT},
        {&device->shared_bytes, RG_CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN},
        {&device->l2_bytes, RG_CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE},
    };
    for (size_t i = 0; i < sizeof queries / sizeof *queries; i++)
        RG_TRY(RG_DRIVER(cuDeviceGetAttribute, queries[i].value, queries[i].attribute, handle));
    device->target = 10 * major + minor;
    return REGARD_OK;
}

regard_status regard_get_device_info(int32_t index, regard_device_info *info) {
    RG_TRY(rg_check_sized("info", info, RG_SIZE_THROUGH(regard_device_info, name), sizeof *info));
    int handle = 0;
    rg_device device = {0};
    RG_TRY(rg_driver_find_device(index, &handle));
    RG_TRY(rg_cuda_describe_device(index, &device));
    regard_device_info found = {.target = device.target, .multiprocessors = device.multiprocessors};
    RG_TRY(RG_DRIVER(cuDeviceGetName, found.name, (int)sizeof found.name - 1, handle));
    rg_write_sized(info, &found, sizeof found);
    return REGARD_OK;
}

int rg_capture_relax(void) {
    int mode = RG_CU_STREAM_CAPTURE_MODE_RELAXED;
    (void)rg_driver.cuThreadExchangeStreamCaptureMode(&mode); /* it fails only for a mode that does not exist */
    return mode;
}

void rg_capture_restore(int mode) { (void)rg_driver.cuThreadExchangeStreamCaptureMode(&mode); }
