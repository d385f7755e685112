/* The hardware, one small function for each instruction. Kernels use no other assembly and no CUDA built-in, so a
 * second implementation of this folder runs them on a CPU.
 *
 * math/variant.h defines the target and the element types. */
#ifndef PTX_PTX_H
#define PTX_PTX_H

#include "math/language.h"
#include "ptx/arithmetic.h"
#include "ptx/fp8.h"
#include "ptx/memory.h"
#include "ptx/mma.h"
#include "ptx/threads.h"
#if TARGET >= 90
#include "ptx/tma.h"
#endif
#if TARGET == 90
#include "ptx/wgmma.h"
#endif
#if TARGET == 90 || TARGET / 10 == 10
#include "ptx/pair.h"
#endif
#if TARGET / 10 == 10
#include "ptx/tcgen05.h"
#endif

#endif
