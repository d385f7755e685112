/* The constants that several families of kernels share, with their defaults and what follows from them.
 *
 * A variant's constants come from the compiler's command line, and no source file sets one for another. The host does
 * not include this.
 *
 *     TARGET     the compute capability
 *     IN_DTYPE   of q; 0 in a kernel that has no such constant
 *     KV_DTYPE   of an FP8 cache under a 16-bit q; otherwise 0
 *     SCORES     the features of score/features.h that are compiled in
 *     FUNCTION_WORDS  with a score function, how many words it takes from a run; otherwise not defined
 *     MASKED     the call has a built mask
 *     PAGED      a prefill kernel reads K and V through a page table
 *     INVARIANT  a decode kernel gives a row the same bits whatever the rows beside it
 *     STRIDED    some tensor cannot be moved 16 bytes at a time
 *     STAGED_BIAS  the bias comes through score/staged_bias.h
 *     ONE_PRODUCT  fp32 operands are rounded to TF32: see mma/tf32.h
 *     SKEW       each consumer of a query tile starts at the first key that it sees
 *     MAKES_DQ   the walk over keys is the backward's */
#ifndef MATH_VARIANT_H
#define MATH_VARIANT_H

#include "math/dtypes.h"

#ifndef IN_DTYPE
#define IN_DTYPE 0
#endif
#ifndef KV_DTYPE
#define KV_DTYPE 0
#endif
#ifndef SCORES
#define SCORES 0
#endif
#ifndef MASKED
#define MASKED 0
#endif
#ifndef PAGED
#define PAGED 0
#endif
#ifndef INVARIANT
#define INVARIANT 0
#endif
#ifndef STRIDED
#define STRIDED 0
#endif
#ifndef STAGED_BIAS
#define STAGED_BIAS 0
#endif
#ifndef ONE_PRODUCT
#define ONE_PRODUCT 0
#endif
#ifndef SKEW
#define SKEW 0
#endif
#ifndef MAKES_DQ
#define MAKES_DQ 0
#endif

/* With an FP8 q, P is FP8 too. */
#define IN_IS_FP8 DTYPE_IS_FP8(IN_DTYPE)

/* The products are then those of mma/tf32.h, and P stays in fp32. */
#define IN_IS_F32 (IN_DTYPE == DTYPE_F32)

#if (IN_DTYPE && !IN_IS_FP8 && !IN_IS_F32 && !DTYPE_IS_HALF(IN_DTYPE)) || (KV_DTYPE && !DTYPE_IS_FP8(KV_DTYPE))
#error "no kernel multiplies this dtype"
#endif

/* FP8_DTYPE is that of whichever operands have 8 bits. MMA_DTYPE is that of 16-bit products and of packed pairs. Every
 * FP8 value is an f16, and converts in one instruction. But a prefill kernel widens a cache to q's own type. */
#if IN_IS_FP8 || KV_DTYPE
#define FP8_DTYPE (KV_DTYPE ? KV_DTYPE : IN_DTYPE)
#endif
#define WIDENS_CACHE (PAGED && KV_DTYPE)
#if IN_IS_FP8 || (KV_DTYPE && !WIDENS_CACHE)
#define MMA_DTYPE DTYPE_F16
#elif IN_IS_F32
#define MMA_DTYPE DTYPE_BF16 /* only so that the shared code compiles */
#elif IN_DTYPE
#define MMA_DTYPE IN_DTYPE
#endif

#endif
