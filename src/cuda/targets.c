#include "cuda/targets.h"

#include "cuda/cuda.h"
#include "problem/error.h"

/* X(target, multiprocessors, shared KiB of a CTA, L2 MiB, suffix, first NVRTC) */
#define TARGETS(X)                                                                                                     \
    X(80, 108, 163, 40, "", "12.0")    /* A100 */                                                                      \
    X(86, 84, 99, 6, "", "12.0")       /* A40 */                                                                       \
    X(87, 16, 163, 4, "", "12.0")      /* Jetson AGX Orin */                                                           \
    X(89, 128, 99, 72, "", "12.0")     /* RTX 4090 */                                                                  \
    X(90, 132, 227, 50, "a", "12.0")   /* H100 */                                                                      \
    X(100, 148, 227, 126, "a", "12.8") /* B200 */                                                                      \
    X(103, 148, 227, 126, "a", "12.9") /* B300 */                                                                      \
    X(107, 212, 227, 126, "a", "13.4") /* Rubin */                                                                     \
    X(110, 20, 227, 32, "", "13.0")    /* Jetson Thor */                                                               \
    X(120, 170, 99, 96, "", "12.8")    /* RTX 5090 */                                                                  \
    X(121, 48, 99, 24, "", "12.9")     /* GB10 */

#define AS_NUMBER(target, ...) target,
#define AS_TEXT(target, ...) " " #target
#define AS_CHIP(target, multiprocessors, shared, l2, suffix, nvrtc)                                                    \
    {{target, multiprocessors, (shared) << 10, (l2) << 20}, suffix, nvrtc},

typedef struct {
    rg_device device;
    const char *suffix, *first_nvrtc;
} chip;

const int rg_cuda_targets[] = {TARGETS(AS_NUMBER) 0};

static const chip *find_chip(int target) {
    static const chip chips[] = {TARGETS(AS_CHIP)};
    for (size_t i = 0; i < sizeof chips / sizeof *chips; i++)
        if (chips[i].device.target == target) return &chips[i];
    return NULL;
}

regard_status rg_cuda_describe_target(int target, rg_device *device) {
    const chip *found = find_chip(target);
    if (!found) return rg_fail(REGARD_INVALID, "target is %d, but must be one of" TARGETS(AS_TEXT), target);
    *device = found->device;
    return REGARD_OK;
}

const char *rg_target_suffix(int target) {
    const chip *found = find_chip(target);
    return found ? found->suffix : "";
}

const char *rg_target_first_nvrtc(int target) {
    const chip *found = find_chip(target);
    return found ? found->first_nvrtc : NULL;
}
