/* regard_append: copies new keys and values into a cache, and turns the keys and the queries on the way. */
#include "append/spec.h"
#include "ptx/ptx.h"

enum { AT_ONCE = 4 }; /* columns that a lane loads before it stores any */

INLINE u32 load_bits(const char *from, int bytes) {
    return bytes == 2 ? *(const u16 *)from : bytes == 4 ? *(const u32 *)from : *(const u8 *)from;
}

INLINE void store_bits(char *to, int bytes, u32 bits) {
    if (bytes == 1) *(u8 *)to = (u8)bits;
    if (bytes == 2) *(u16 *)to = (u16)bits;
    if (bytes == 4) *(u32 *)to = bits;
}

INLINE float value_of(u32 bits, int dtype) {
    return dtype == DTYPE_F16 ? f16_pair_low(bits) : float_of_bits(dtype == DTYPE_BF16 ? bits << 16 : bits);
}

INLINE u32 rounded(float x, int dtype) {
    return dtype == DTYPE_F16 ? pack_f16_pair(x, 0) : dtype == DTYPE_BF16 ? pack_bf16_pair(x, 0) : bits_of_float(x);
}

/* What one column needs, as it lies in memory. */
typedef struct {
    u32 own, other, cos, sin;
} Column;

INLINE Column load_column(const AppendParams *p, const AppendRow *row, int column) {
    const AppendPart *part = row->part;
    Column loaded = {0, 0, 0, 0};
    if (column < part->dim) loaded.own = load_bits(row->from + column * part->from.dim, part->element_bytes);
    if (column >= 2 * row->pairs) return loaded;
    Turn turn = turn_of(p, row->pairs, column);
    loaded.other = load_bits(row->from + turn.other * part->from.dim, part->element_bytes);
    loaded.cos = load_bits(angle_at(&p->cos, row->position, turn.pair), DTYPE_BYTES(p->cos.dtype));
    loaded.sin = load_bits(angle_at(&p->sin, row->position, turn.pair), DTYPE_BYTES(p->sin.dtype));
    return loaded;
}

INLINE void store_column(const AppendParams *p, const AppendRow *row, int column, Column loaded) {
    const AppendPart *part = row->part;
    if (column < 2 * row->pairs) {
        float across = value_of(loaded.other, part->dtype) * (float)turn_of(p, row->pairs, column).sign;
        float along = value_of(loaded.own, part->dtype) * value_of(loaded.cos, p->cos.dtype);
        loaded.own = rounded(multiply_add(across, value_of(loaded.sin, p->sin.dtype), along), part->dtype);
    }
    if (column < part->dim) store_bits(row->to + column * part->to.dim, part->element_bytes, loaded.own);
}

KERNEL(regard_append_rows, APPEND_THREADS, 4, AppendParams) {
    u32 index = cta_index() * (APPEND_THREADS / 32) + thread_index() / 32;
    if (index >= params.rows) return;
    AppendRow row = begin_row(&params, index);
    NO_UNROLL for (int first = (int)(thread_index() % 32); row.to && first < row.part->dim; first += 32 * AT_ONCE) {
        Column loaded[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++) loaded[i] = load_column(&params, &row, first + 32 * i);
        UNROLL for (int i = 0; i < AT_ONCE; i++) store_column(&params, &row, first + 32 * i, loaded[i]);
    }
}
