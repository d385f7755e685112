/* 16-bit matrices in shared memory: moving them to and from global memory, and multiplying by them.
 *
 * A chunk is 16 bytes of a row. A matrix is kept as panels of eight chunks, or of four if its width is no multiple of
 * 64, swizzled so that the same chunk of eight rows lies in eight different banks. A fragment is 16 x 16 elements in a
 * warp's registers, laid out as an A operand. Two columns of FP8 count as one of 16 bits, and one of
 * fp32 as two. */
#ifndef MMA_MATRIX_H
#define MMA_MATRIX_H

#include "score/layout.h"
#include "work/tickets.h"

#define COLUMNS_OF(dim) (IN_IS_FP8 ? (dim) / 2 : IN_IS_F32 ? 2 * (dim) : (dim))

enum { CTA_BARRIER = 1 };

typedef struct {
    u32 address;
    int rows, dim; /* constants */
} Matrix;

INLINE Matrix matrix_at(u32 address, int rows, int dim) {
    Matrix matrix = {address, rows, dim};
    return matrix;
}

INLINE u32 own_lane(void) { return thread_index() % 32; }
INLINE u32 panel_chunks(Matrix m) { return m.dim % 64 ? 4 : 8; }

/* Of a chunk of the first panel. */
INLINE u32 chunk_offset(Matrix m, u32 row, u32 chunk) {
    return 16 * (row * panel_chunks(m) + (chunk ^ (panel_chunks(m) == 8 ? row % 8 : row / 2 % 4)));
}

/* Moves such an offset on by `rows` rows, a multiple of 8, and by `chunks` chunks, which shares no bit with its own. */
INLINE u32 chunk_address(Matrix m, u32 offset, u32 rows, u32 chunks) {
    u32 n = panel_chunks(m);
    return m.address + 16 * n * (chunks / n * (u32)m.rows + rows) + (offset ^ chunks % n * 16);
}

/* The same, but known to be the same in all lanes, so that it need not take each thread's registers. */
INLINE Work uniform_work(Work work) {
    Work same = {warp_uniform(work.sequence),
                 warp_uniform(work.head),
                 warp_uniform(work.rank),
                 warp_uniform(work.tiles),
                 (u32)warp_uniform((int)work.first_query_tile),
                 {warp_uniform(work.q.start), warp_uniform(work.q.length)},
                 {warp_uniform(work.kv.start), warp_uniform(work.kv.length)}};
    return same;
}

/* ---- Global memory ---- */

/* The rows of one head of a tensor from some token on. Nothing beyond `rows` and `columns` is touched. */
typedef struct {
    char *data;
    i64 token, dim;
    int rows, columns;
} GlobalRows;

INLINE GlobalRows global_rows(const View *view, int sequence, Span span, int row, int head, int columns) {
    GlobalRows tensor = {view_row(view, sequence, span.start + row, head), view->token, view->dim, span.length - row,
                         columns};
    return tensor;
}

INLINE i64 column_bytes(i64 stride, int column) { return column * (STRIDED ? stride : 2); }

INLINE char *global_chunk(GlobalRows tensor, int row, int chunk) {
    return tensor.data + row * tensor.token + chunk * (STRIDED ? 8 * tensor.dim : 16);
}

/* `column` is a multiple of 8. */
INLINE GlobalRows rows_from(GlobalRows tensor, int row, int column) {
    GlobalRows rest = {global_chunk(tensor, row, (int)((u32)column / 8)), tensor.token, tensor.dim, tensor.rows - row,
                       tensor.columns - column};
    return rest;
}

/* Two neighbours in a row. */
INLINE u32 pair_read(const char *from, i64 stride) {
    return STRIDED ? *(const u16 *)from | (u32)(*(const u16 *)(from + stride)) << 16 : *(const u32 *)from;
}

INLINE void chunk_read(u32 *four, const char *from, i64 stride) {
    if (!STRIDED) global_load_words(four, from);
    UNROLL for (int i = 0; STRIDED && i < 4; i++) four[i] = pair_read(from + 2 * i * stride, stride);
}

INLINE void chunk_load(u32 to, const char *from, i64 stride, int valid) {
    if (!STRIDED) {
        copy_async(to, from, valid);
    } else {
        u32 four[4] = {0, 0, 0, 0};
        if (valid) chunk_read(four, from, stride);
        float bits[4] = {float_of_bits(four[0]), float_of_bits(four[1]), float_of_bits(four[2]),
                         float_of_bits(four[3])};
        shared_store_floats(to, bits);
    }
}

INLINE void chunk_store(char *to, i64 stride, const u32 *four) {
    if (!STRIDED) global_store_words(to, four);
    UNROLL for (int i = 0; STRIDED && i < 8; i++) { *(u16 *)(to + i * stride) = (u16)(four[i / 2] >> i % 2 * 16); }
}

/* Strided copies are long, and slow anyway. */
#if STRIDED
#define UNROLL_COPIES NO_UNROLL
#else
#define UNROLL_COPIES UNROLL
#endif

/* A matrix is filled by the first or the last `threads` of the CTA, each of which starts at a chunk of its own. */
INLINE int own_row(Matrix m, int threads) { return (int)(thread_index_anew() % (u32)threads / panel_chunks(m)); }
INLINE int own_chunk(Matrix m) { return (int)(thread_index_anew() % panel_chunks(m)); }

/* The tensor from this thread's chunk on. */
INLINE GlobalRows own_part(Matrix m, GlobalRows tensor, int threads) {
    return rows_from(tensor, own_row(m, threads), 8 * own_chunk(m));
}

/* Starts to fill the matrix, with zeros where the tensor ends. If its rows make a whole number of passes, `own` is left
 * at the rows that follow. */
INLINE void matrix_load_next(Matrix m, GlobalRows *own, int threads) {
    int n = (int)panel_chunks(m), row = own_row(m, threads);
    u32 offset = chunk_offset(m, (u32)row, (u32)own_chunk(m));
    UNROLL_COPIES for (int down = 0; down < m.rows; down += threads / n) {
        if (down + threads / n > m.rows && row + down >= m.rows) break;
        u32 swizzled = threads / n % 8 ? offset ^ (u32)down % 8 * 16 : offset; /* a lone warp's pass has four rows */
        UNROLL_COPIES for (int across = 0; across < m.dim / 8; across += n) {
            chunk_load(chunk_address(m, swizzled, (u32)down, (u32)across), global_chunk(*own, 0, across), own->dim,
                       own->rows > 0 && own->columns > 8 * across);
        }
        *own = rows_from(*own, threads / n, 0);
    }
}

INLINE void matrix_load(Matrix m, GlobalRows tensor, int threads) {
    GlobalRows own = own_part(m, tensor, threads);
    matrix_load_next(m, &own, threads);
}

/* Every thread of the CTA calls this, and all that they have begun to load is then there. */
INLINE void finish_loads(int threads) {
    copy_commit();
    COPY_WAIT(0);
    barrier_sync(CTA_BARRIER, threads);
}

/* ---- Fragments: the i-th 16 columns of the 16 rows from `row` on ---- */

INLINE u32 fragment_address(Matrix m, int row, int i) {
    return chunk_address(m, chunk_offset(m, own_lane() % 16, own_lane() / 16), (u32)row, 2 * (u32)i);
}

INLINE void fragment_load(u32 *four, Matrix m, int row, int i) { load_matrices(four, fragment_address(m, row, i)); }

/* Of a lane's row, where the four 8 x 8 matrices are taken along the rows first. */
INLINE u32 across_offset(Matrix m) { return chunk_offset(m, own_lane() % 8 + own_lane() / 16 * 8, own_lane() / 8 % 2); }

INLINE void fragment_load_transposed(u32 *four, Matrix m, int row, int i) {
    load_matrices_transposed(four, chunk_address(m, across_offset(m), (u32)row, 2 * (u32)i));
}

/* Writes four 8 x 8 matrices from a warp's registers: side by side if `in_a_row`, a constant, else as a fragment. */
INLINE void quarters_store(Matrix m, u32 row, u32 chunk, const u32 *four, int in_a_row) {
    u32 down = in_a_row ? 0 : 8, shift = in_a_row ? 0 : 1, lane = thread_index_anew() % 32;
#if TARGET >= 90
    store_matrices(chunk_address(m, chunk_offset(m, lane % 8 + lane / 8 % 2 * down, lane / 8 >> shift), row, chunk),
                   four);
#else
    u32 offset = chunk_offset(m, lane / 4, 0) + lane % 4 * 4;
    UNROLL for (u32 i = 0; i < 4; i++) {
        shared_store_word(chunk_address(m, offset, row + i % 2 * down, chunk + (i >> shift)), four[i]);
    }
#endif
}

INLINE void fragment_store(Matrix m, int row, int i, const u32 *four) {
    quarters_store(m, (u32)row, 2 * (u32)i, four, 0);
}

/* A warp writes one panel of eight rows to the tensor's first rows. */
INLINE void box_write(GlobalRows tensor, Matrix box) {
    int n = (int)panel_chunks(box), lane = (int)(thread_index_anew() % 32), chunk = lane % n;
    UNROLL_COPIES for (int down = 0; down < 8; down += 32 / n) {
        int row = down + lane / n;
        float bits[4];
        shared_load_floats(bits, box.address + chunk_offset(box, (u32)row, (u32)chunk));
        u32 four[4] = {bits_of_float(bits[0]), bits_of_float(bits[1]), bits_of_float(bits[2]), bits_of_float(bits[3])};
        if (row < tensor.rows && 8 * chunk < tensor.columns)
            chunk_store(global_chunk(tensor, row, chunk), tensor.dim, four);
    }
}

/* Rounds an accumulator of 16 rows by `dim` into the tensor, by way of the warp's box, so that it writes whole lines.
 * A thread's two rows have a factor each. */
INLINE void accumulator_write(GlobalRows tensor, u32 box_address, const float *values, int dim, const float *factors) {
    Matrix box = matrix_at(box_address, 8, dim % 64 ? 32 : 64);
    UNROLL for (int r = 0; r < 2; r++) {
        UNROLL for (int column = 0; column < dim; column += box.dim) {
            sync_warp();
            UNROLL for (int chunk = 0; chunk < box.dim / 8; chunk += 4) {
                const float *own = &values[column / 2 + 4 * chunk + 2 * r];
                u32 four[4];
                UNROLL for (int i = 0; i < 4; i++) {
                    four[i] = pack_pair(own[4 * i] * factors[r], own[4 * i + 1] * factors[r]);
                }
                quarters_store(box, 0, (u32)chunk, four, 1);
            }
            sync_warp();
            box_write(rows_from(tensor, 8 * r, column), box);
        }
    }
}

/* ---- Products. `a` is `strips` fragments, one below the other, and `out` as many accumulators of `columns`. ---- */

/* With `widens`, a constant, b is FP8 and is taken as f16, and `a` is two fragments side by side. */
INLINE void multiply_eight(float *out, const u32 *a, const u32 *b, int widens) {
#if IN_IS_FP8
    UNROLL for (int half = 0; widens && half < 2; half++) {
        u32 wide[2];
        unpack_fp8(wide, b[half]);
        mma(out, &a[4 * half], wide);
    }
    if (!widens) mma_fp8(out, a, b);
#else
    (void)widens;
    mma(out, a, b);
#endif
}

INLINE void multiply_fragment(float *out, int columns, int i, const u32 *a, int strips, const u32 *b, int widens) {
    UNROLL for (int t = 0; t < strips; t++) {
        multiply_eight(&out[t * columns / 2 + 8 * i], &a[4 * t], &b[0], widens);
        multiply_eight(&out[t * columns / 2 + 8 * i + 4], &a[4 * t], &b[2], widens);
    }
}

/* out += a b^T, where b is the k-th 16 columns of the matrix's rows [row, row + columns). */
INLINE void multiply_across(float *out, int columns, const u32 *a, int strips, Matrix m, int row, int k, int widens) {
    u32 offset = across_offset(m);
    UNROLL for (int i = 0; i < columns / 16; i++) {
        u32 b[4];
        load_matrices(b, chunk_address(m, offset, (u32)(row + 16 * i), 2 * (u32)k));
        multiply_fragment(out, columns, i, a, strips, b, widens);
    }
}

/* out += a b, where b is the matrix's 16 rows from `row` on, and its columns from 16 * first on. */
INLINE void multiply_down(float *out, int columns, const u32 *a, int strips, Matrix m, int row, int first) {
    UNROLL for (int i = 0; i < columns / 16; i++) {
        u32 b[4];
        load_matrices_transposed(b, fragment_address(m, row, first + i));
        multiply_fragment(out, columns, i, a, strips, b, 0);
    }
}

#endif
