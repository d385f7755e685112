/* The part of NVRTC's interface that Regard uses, so that building needs no CUDA headers.
 * tests/runtime/test_cuda_loading.py compares it with nvrtc.h. Every function returns an int, which is 0 on success. */
#ifndef RG_NVRTC_API_H
#define RG_NVRTC_API_H

#include <stddef.h>

#define RG_NVRTC_VARIABLE "REGARD_NVRTC" /* names the file to open, in place of a search */

enum { RG_NVRTC_ERROR_INVALID_OPTION = 5, RG_NVRTC_ERROR_COMPILATION = 6 };

/* X(the name for dlsym, parameters). The options are --gpu-architecture=sm_90a, -DTARGET=90, -DMACRO=value for each
 * constant, and others that start with two dashes. The size of a log counts its closing zero. */
#define RG_NVRTC_FUNCTIONS(X)                                                                                          \
    X(nvrtcVersion, (int *major, int *minor))                                                                          \
    X(nvrtcCreateProgram, (void **program, const char *source, const char *name, int header_count,                     \
                           const char *const *headers, const char *const *header_names))                               \
    X(nvrtcCompileProgram, (void *program, int option_count, const char *const *options))                              \
    X(nvrtcGetProgramLogSize, (void *program, size_t *bytes))                                                          \
    X(nvrtcGetProgramLog, (void *program, char *log))                                                                  \
    X(nvrtcGetCUBINSize, (void *program, size_t *bytes))                                                               \
    X(nvrtcGetCUBIN, (void *program, char *cubin))                                                                     \
    X(nvrtcGetPTXSize, (void *program, size_t *bytes))                                                                 \
    X(nvrtcGetPTX, (void *program, char *ptx))                                                                         \
    X(nvrtcDestroyProgram, (void **program))

#endif
