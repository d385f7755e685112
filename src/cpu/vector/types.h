/* The vector types, for the LANES that the including header has set. Arithmetic is the compiler's own operators.
 *
 * An instruction set's header also sets PANEL_VECTORS and PRODUCT_ROWS, the shape of a product's block of registers,
 * and defines:
 *
 *   vec_splat(x)                 x in every lane
 *   vec_fma(a, b, c)             a * b + c
 *   vec_max(a, b), vec_min(a, b) NaN if b is NaN
 *   vec_fold(x)                  the sum of x's quads
 *   vec_from_f16, vec_to_f16     conversions
 *   words_from_halves            zero extension
 *   halves_from_bytes            a load, with zero extension
 *
 * For a bf16 path, whose vectors also hold pairs, it defines:
 *
 *   vec_dot(a, b, c)             c plus both products of the one pair a with each pair of b
 *   vec_pair(first, second)      the pairs of their lanes, rounded to nearest even */
#ifndef RG_CPU_VECTOR_TYPES_H
#define RG_CPU_VECTOR_TYPES_H

#include <stdint.h>
#include <string.h>

/* UNROLLED is for loops over registers, whose counts are constants once their function is inlined. Builds with
 * sanitizers ask for neither, which compiles ten times as fast. */
#ifdef RG_COMPACT_KERNELS
#define VECTOR_INLINE static inline
#define UNROLLED
#else
#define VECTOR_INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES))); /* what a comparison gives */
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
typedef uint16_t term __attribute__((may_alias)); /* half of a pair */
typedef uint16_t terms __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef float quad __attribute__((vector_size(16)));

#endif
