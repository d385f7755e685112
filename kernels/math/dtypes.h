/* The values of regard_dtype, for the preprocessor. */
#ifndef MATH_DTYPES_H
#define MATH_DTYPES_H

#define DTYPE_F32 1
#define DTYPE_F16 2
#define DTYPE_BF16 3
#define DTYPE_E4M3 4
#define DTYPE_E5M2 5
#define DTYPE_BOOL 6

#define DTYPE_IS_HALF(dtype) ((dtype) == DTYPE_F16 || (dtype) == DTYPE_BF16)
#define DTYPE_IS_FP8(dtype) ((dtype) == DTYPE_E4M3 || (dtype) == DTYPE_E5M2)
#define DTYPE_BYTES(dtype) ((dtype) == DTYPE_F32 ? 4 : DTYPE_IS_HALF(dtype) ? 2 : 1)

#endif
