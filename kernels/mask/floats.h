/* How a warp reads one cell of a float bias, to find whether it is a mask and which. Its dtype is IN_DTYPE.
 *
 * 0 shows a key, and -inf hides it. So does a low value, such as the type's lowest, but only in a row that shows some
 * key: in any other, the low keys share the weight. Every other value makes the bias no mask. */
#ifndef MASK_FLOATS_H
#define MASK_FLOATS_H

#include "mask/pack_spec.h"
#include "score/bias.h"

/* Rows and keys past the end repeat the last one. */
INLINE float float_at(const PackParams *p, u32 plane, int query, int key) {
    const MaskShape *shape = &p->mask.shape;
    u32 heads = (u32)plane_heads(shape);
    const char *row = view_row(&p->bias, (int)(plane / heads), min_int(query, shape->seq_q - 1), (int)(plane % heads));
    return bias_value(row + min_int(key, shape->seq_kv - 1) * p->bias.dim, IN_DTYPE);
}

INLINE int is_other(const PackParams *p, float x) { return x != 0 && !(x <= p->highest_low); }
INLINE int is_low(const PackParams *p, float x) { return x <= p->highest_low && x != MINUS_INFINITY; }

/* A sample from all over the plane dismisses an ordinary bias before it is read. Every warp takes the same. */
INLINE int sample_has_others(const PackParams *p, u32 plane, int lane) {
    const MaskShape *shape = &p->mask.shape;
    int query = (int)((i64)lane * shape->seq_q / 32), key = (int)((i64)(13 * lane % 32) * shape->seq_kv / 32);
    return warp_any(is_other(p, float_at(p, plane, query, key)));
}

/* Each lane gets the words of the cell's queries `lane` and `lane` + 32, and adds to its own findings. */
INLINE void read_floats(u64 *two, Findings *found, const PackParams *p, u32 plane, int row, int column, int lane) {
    enum { BATCH = 16 }; /* rows whose loads are in flight at once */
    u64 word = 0, keys = bits_below(p->mask.shape.seq_kv - column * CELL);
    NO_UNROLL for (int first = 0; first < (p->bias.token ? CELL : BATCH); first += BATCH) {
        float x[BATCH][2];
        u32 shown = 0, low = 0;
        UNROLL for (int i = 0; i < 2 * BATCH; i++) {
            x[i / 2][i % 2] = float_at(p, plane, row * CELL + first + i / 2, column * CELL + lane + 32 * (i % 2));
        }
        UNROLL for (int i = 0; i < BATCH; i++) {
            u64 lower = warp_ballot(x[i][0] == 0), upper = warp_ballot(x[i][1] == 0);
            word = (lower | upper << 32) & keys;
            UNROLL for (int j = 0; j < 2; j++) two[j] = lane + 32 * j == first + i ? word : two[j];
            shown |= (u32)(word != 0) << i;
            low |= (u32)(is_low(p, x[i][0]) || is_low(p, x[i][1])) << i;
            found->has_others |= (u32)(is_other(p, x[i][0]) || is_other(p, x[i][1]));
        }
        found->shown |= (u64)shown << first;
        found->low |= (u64)low << first;
    }
    if (!p->bias.token) two[0] = two[1] = word;
}

INLINE Findings join_findings(Findings a, Findings b) {
    Findings both = {a.shown | b.shown, a.low | b.low, a.has_others | b.has_others};
    return both;
}

/* Whether a line with these findings keeps the bias from being a mask. */
INLINE int is_no_mask(Findings line) { return line.has_others || line.low & ~line.shown; }

#endif
