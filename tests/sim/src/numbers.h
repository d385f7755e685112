/* Narrow elements as floats, a piece of 16 bytes at a time. */
#ifndef SIM_NUMBERS_H
#define SIM_NUMBERS_H

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "ptx/instructions.h"

typedef float Floats __attribute__((vector_size(32), aligned(4)));
typedef u32 Words __attribute__((vector_size(32)));
typedef int Integers __attribute__((vector_size(32)));
typedef u32 Piece __attribute__((vector_size(16)));
typedef u16 Elements __attribute__((vector_size(16)));

#ifdef __x86_64__
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

static inline float flushed(float x) { return fabsf(x) < FLT_MIN ? copysignf(0, x) : x; }

static inline bool is_fp8(int dtype) { return dtype == DTYPE_E4M3 || dtype == DTYPE_E5M2; }
static inline size_t piece_length(int dtype) { return is_fp8(dtype) ? 16 : 8; }

void widen_fp8(int dtype, const u8 *elements, float *sixteen);

static inline __attribute__((always_inline)) void widen_16(int dtype, const void *elements, float *eight) {
    Elements narrow;
    memcpy(&narrow, elements, sizeof narrow);
    Words bits = __builtin_convertvector(narrow, Words);
    if (dtype == DTYPE_BF16) {
        *(Floats *)eight = (Floats)(bits << 16);
        return;
    }
    Words magnitude = (bits & 0x7fff) << 13;
    Words is_special = (Words)((bits & 0x7c00) == 0x7c00);
    Words is_tiny = (Words)((bits & 0x7c00) == 0);
    Words normal = (magnitude + (112U << 23)) | (is_special & 0x7f800000);
    Words tiny = (Words)((Floats)(magnitude + (113U << 23)) - 0x1p-14F);
    *(Floats *)eight = (Floats)((normal & ~is_tiny) | (tiny & is_tiny) | (bits & 0x8000) << 16);
}

static inline void widen_tf32(const void *elements, float *four) {
    Piece bits;
    memcpy(&bits, elements, sizeof bits);
    bits &= 0xffffe000;
    memcpy(four, &bits, sizeof bits);
}

static inline __attribute__((always_inline)) void widen(int dtype, const void *piece, float *wide) {
    if (dtype == DTYPE_F32)
        widen_tf32(piece, wide);
    else if (is_fp8(dtype))
        widen_fp8(dtype, piece, wide);
    else
        widen_16(dtype, piece, wide);
}

#endif
