/* How a built mask reaches a kernel: as the last of its parameters. Only the host and MASKED variants declare it, so
 * the others are launched with fewer bytes and never parse the mask's code. The host includes this too. */
#ifndef MASK_PARAMETER_H
#define MASK_PARAMETER_H

#if !defined(TARGET) || MASKED
#include "mask/cells.h"
#define WITH_MASK(...) __VA_ARGS__
#else
#define WITH_MASK(...)
#endif

#endif
