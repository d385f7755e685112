/* Finds NVRTC and compiles with it. */
#ifndef RG_NVRTC_H
#define RG_NVRTC_H

#include <limits.h>

#include "cuda/cuda.h"
#include "cuda/sha256.h"

/* Identifies the compiler. Opening it would cost more than loading a cached kernel. */
typedef struct {
    char path[PATH_MAX]; /* with links resolved */
    rg_digest identity;  /* of its contents, so a copy has the same */
} rg_nvrtc_file;

/* The first success fixes the choice for the life of the process. */
regard_status rg_nvrtc_find(const rg_nvrtc_file **file);

/* Opens NVRTC. `version` is 13000 for 13.0, as the driver counts. */
regard_status rg_nvrtc_version(int *version);

/* The options that every compilation has, then NULL. */
extern const char *const rg_nvrtc_options[];

/* One block from malloc: the cubin, then the compiler's log, with no closing zero. For a chip of a major version that
 * NVRTC does not know, PTX and its closing zero stand in the cubin's place. */
typedef struct {
    char *data;
    size_t cubin_bytes, log_bytes;
} rg_binary;

regard_status rg_nvrtc_compile(const rg_program *program, const char *source, int target, rg_binary *binary);

#endif
