/* Moving rows between the caller's tensors and fp32 buffers. */
#ifndef RG_CPU_KERNELS_ROWS_H
#define RG_CPU_KERNELS_ROWS_H

#include "cpu/kernels/math.h"
#include "problem/dtype.h"

/* Calls a VECTOR_INLINE function with the dtype as a constant, so that no inner loop tests it. */
#define WITH_DTYPE(dtype, function, ...)                                                                               \
    switch (dtype) {                                                                                                   \
    case REGARD_F32: function(REGARD_F32, __VA_ARGS__); break;                                                         \
    case REGARD_BF16: function(REGARD_BF16, __VA_ARGS__); break;                                                       \
    case REGARD_F16: function(REGARD_F16, __VA_ARGS__); break;                                                         \
    case REGARD_E4M3: function(REGARD_E4M3, __VA_ARGS__); break;                                                       \
    default: function(REGARD_E5M2, __VA_ARGS__); break;                                                                \
    }

/* Moved one bit down, an e4m3 is the f16 of 1/256 its value, subnormals included. Only NaN differs. */
VECTOR_INLINE vec vec_from_e4m3(halves bytes) {
    halves magnitude = bytes & 0x7F;
    return vec_from_f16((bytes ^ magnitude) << 8 | magnitude << 7 | (halves)(magnitude == 0x7F)) * 256.0f;
}

VECTOR_INLINE vec vec_load_as(int dtype, const char *row, ptrdiff_t index) {
    switch (dtype) {
    case REGARD_F32: return *(const unaligned_vec *)(row + 4 * index);
    case REGARD_BF16: return (vec)(words_from_halves(*(const unaligned_halves *)(row + 2 * index)) << 16);
    case REGARD_F16: return vec_from_f16(*(const unaligned_halves *)(row + 2 * index));
    case REGARD_E4M3: return vec_from_e4m3(halves_from_bytes(row + index));
    default: return vec_from_f16(halves_from_bytes(row + index) << 8);
    }
}

VECTOR_INLINE halves vec_to_bf16(vec x) {
    words rounded = ((words)x + 0x7FFFu + ((words)x >> 16 & 1u)) >> 16;
    words is_nan = (words)((ints)vec_abs(x) > 0x7F800000);
    return __builtin_convertvector(rounded | is_nan, halves);
}

/* Requests a panel's worth of a row. */
VECTOR_INLINE void prefetch_panel(int dtype, const char *row, ptrdiff_t index) {
    ptrdiff_t bytes = rg_dtype_bytes(dtype);
    for (ptrdiff_t line = 0; line < PANEL * bytes; line += RG_CACHE_LINE)
        __builtin_prefetch(row + index * bytes + line);
}

VECTOR_INLINE void load_panels(int dtype, const rg_rows *rows, int width, float *to, ptrdiff_t pitch) {
    for (int row = 0, count = rows->count; row < count; row++, to += pitch) {
        const char *from = rows->address[row], *ahead = rows->address[row + RG_PREFETCH_ROWS];
        for (int i = 0; i < width; i += PANEL) {
            prefetch_panel(dtype, ahead, i);
            UNROLLED
            for (int lane = 0; lane < PANEL; lane += LANES)
                vec_store(to + i + lane, vec_load_as(dtype, from, i + lane));
        }
    }
}

/* Whatever is not a whole dense panel is gathered into one first. */
static void load_partial_panel(const rg_rows *rows, const char *from, int count, float *to) {
    int dtype = rows->dtype;
    if (dtype == REGARD_BOOL) {
        for (int i = 0; i < PANEL; i++) to[i] = i < count && from[i * rows->stride] ? 1 : 0;
        return;
    }
    union {
        uint32_t four[PANEL];
        uint16_t two[PANEL];
        char one[PANEL];
    } dense = {{0}};
    int bytes = rg_dtype_bytes(dtype);
    for (int i = 0; i < count; i++) {
        const char *element = from + i * rows->stride * bytes;
        if (bytes == 4) memcpy(&dense.four[i], element, 4);
        if (bytes == 2) memcpy(&dense.two[i], element, 2);
        if (bytes == 1) dense.one[i] = *element;
    }
    for (int lane = 0; lane < PANEL; lane += LANES) vec_store(to + lane, vec_load_as(dtype, (char *)&dense, lane));
}

/* The end of each dense row, which is less than a panel. The vector that it ends in is read from further back, so that
 * nothing past the row is read, and is stored over what came before. Rows must hold a vector. */
VECTOR_INLINE void load_ends(int dtype, const rg_rows *rows, int whole, float *to, ptrdiff_t pitch) {
    for (int row = 0, count = rows->count, dim = rows->dim; row < count; row++, to += pitch) {
        const char *from = rows->address[row];
        __builtin_prefetch(rows->address[row + RG_PREFETCH_ROWS] + (ptrdiff_t)(dim - 1) * rg_dtype_bytes(dtype));
        UNROLLED
        for (int i = 0; i < PANEL; i += LANES)
            vec_store(to + whole + i, whole + i + LANES <= dim ? vec_load_as(dtype, from, whole + i) : (vec){0});
        if (dim % LANES) vec_store(to + dim - LANES, vec_load_as(dtype, from, dim - LANES));
    }
}

static void load_mask_panels(const rg_rows *rows, int width, float *to, ptrdiff_t pitch) {
    for (int row = 0; row < rows->count; row++)
        for (int i = 0; i < width; i += LANES) {
            ints bytes = (ints)words_from_halves(halves_from_bytes(rows->address[row] + i));
            vec_store(to + row * pitch + i, __builtin_convertvector(bytes, vec));
        }
}

static void load_rows(const rg_rows *rows, float *to, ptrdiff_t pitch) {
    int whole = rows->stride == 1 ? rows->dim / PANEL * PANEL : 0;
    if (rows->dtype == REGARD_BOOL) {
        load_mask_panels(rows, whole, to, pitch);
    } else {
        WITH_DTYPE(rows->dtype, load_panels, rows, whole, to, pitch)
        if (rows->stride == 1 && whole < rows->dim && rows->dim >= LANES) {
            WITH_DTYPE(rows->dtype, load_ends, rows, whole, to, pitch)
            return;
        }
    }
    int64_t step = rows->stride * rg_dtype_bytes(rows->dtype);
    for (int row = 0; whole < rows->dim && row < rows->count; row++)
        for (int i = whole; i < rows->dim; i += PANEL)
            load_partial_panel(rows, rows->address[row] + i * step, min_int(PANEL, rows->dim - i),
                               to + row * pitch + i);
}

VECTOR_INLINE void store_vector(int dtype, char *row, ptrdiff_t index, vec x) {
    if (dtype == REGARD_F32) {
        *(unaligned_vec *)(row + 4 * index) = x;
    } else {
        *(unaligned_halves *)(row + 2 * index) = dtype == REGARD_BF16 ? vec_to_bf16(x) : vec_to_f16(x);
    }
}

/* A row that does not end with a whole vector has its last one stored over the one before. */
VECTOR_INLINE void store_vectors(int dtype, const rg_rows *rows, const float *from, ptrdiff_t pitch,
                                 const float *factors) {
    for (int row = 0, count = rows->count, dim = rows->dim; row < count; row++, from += pitch) {
        char *to = rows->address[row];
        float factor = factors[row];
        for (int i = 0; i < dim; i += PANEL) prefetch_panel(dtype, rows->address[row + RG_PREFETCH_ROWS], i);
        for (int i = 0; i + LANES < dim; i += LANES) store_vector(dtype, to, i, vec_load(from + i) * factor);
        store_vector(dtype, to, dim - LANES, vec_load(from + dim - LANES) * factor);
    }
}

static void store_rows(const rg_rows *rows, const float *from, ptrdiff_t pitch, const float *factors) {
    if (rows->stride != 1 || rows->dim < LANES || rg_is_fp8(rows->dtype)) {
        for (int row = 0; row < rows->count; row++, from += pitch)
            for (int i = 0; i < rows->dim; i++)
                rg_store(rows->address[row], rows->dtype, i * rows->stride, from[i] * factors[row]);
    } else if (rows->dtype == REGARD_F32) {
        store_vectors(REGARD_F32, rows, from, pitch, factors);
    } else if (rows->dtype == REGARD_BF16) {
        store_vectors(REGARD_BF16, rows, from, pitch, factors);
    } else {
        store_vectors(REGARD_F16, rows, from, pitch, factors);
    }
}

static float dot(const float *a, const float *b, int width) {
    vec sum = {0};
    for (int i = 0; i < width; i += LANES) sum = vec_fma(vec_load(a + i), vec_load(b + i), sum);
    quad four = vec_fold(sum);
    return (four[0] + four[2]) + (four[1] + four[3]);
}

static void blend(float *to, float to_factor, const float *from, float from_factor, int width) {
    for (int i = 0; i < width; i += LANES)
        vec_store(to + i, vec_fma(vec_load(to + i), vec_splat(to_factor), vec_load(from + i) * from_factor));
}

#endif
