/* What a compiled kernel depends on. */
#ifndef RG_KEY_H
#define RG_KEY_H

#include "cuda/nvrtc.h"
#include "cuda/sha256.h"

/* The file of rg_sources whose path is the first `length` characters of `path`, or NULL. */
const rg_source *rg_find_source(const char *path, size_t length);

/* Within a process, where the embedded files and the compiler are fixed, equal identities mean equal kernels. */
rg_digest rg_program_identity(const rg_program *program, int target);

/* For the disk cache. Hashes the source, the files that it includes, the constants, the target, the compiler and its
 * options. */
regard_status rg_program_key(const rg_program *program, const rg_source *source, int target, rg_digest *key);

#endif
