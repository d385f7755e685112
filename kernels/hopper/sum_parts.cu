/* Adds up the records of splits.h, in a fixed order. A warp takes 16 columns of one strip of 16 rows.
 * Constant: MMA_DTYPE. */
#include "hopper/matrix.h"
#include "hopper/splits.h"
#include "score/softmax.h"

enum { AT_ONCE = 4 }; /* splits whose loads are in flight */

INLINE const SplitRows *own_rows(const char *record) { return (const SplitRows *)record + thread_index() % 32 / 4; }

/* A lane's share of a record, or of the sum of several. */
typedef struct {
    Rows rows;
    float values[8];
} Part;

INLINE Part load_part(const char *record, int column, int is_softmax) {
    FourFloats rows = {{0, 0, 0, 0}};
    if (is_softmax) rows = own_rows(record)->softmax;
    Part part = {{{rows.values[0], rows.values[1]}, {rows.values[2], rows.values[3]}}, {0}};
    UNROLL for (int i = 0; i < 2; i++) {
        FourFloats four = *(const FourFloats *)(record + split_values_at(column + 8 * i));
        UNROLL for (int j = 0; j < 4; j++) part.values[4 * i + j] = four.values[j];
    }
    return part;
}

INLINE void add_part(Part *total, const Part *part) {
    float kept[2], added[2];
    UNROLL for (int r = 0; r < 2; r++) {
        float top = max_float(total->rows.top[r], part->rows.top[r]);
        kept[r] = reference_factor(total->rows.top[r], top);
        added[r] = reference_factor(part->rows.top[r], top);
        total->rows.top[r] = top;
        total->rows.sum[r] = multiply_add(part->rows.sum[r], added[r], total->rows.sum[r] * kept[r]);
    }
    UNROLL for (int i = 0; i < 8; i++) {
        total->values[i] = multiply_add(part->values[i], added[i / 2 % 2], total->values[i] * kept[i / 2 % 2]);
    }
}

/* `record` is the first split's. */
INLINE Part sum_of_parts(const SumPartsParams *p, const char *record, int column) {
    u64 stride = (u64)p->strips * SPLIT_RECORD_BYTES(p->dim);
    Part total = {{{LOWEST_FLOAT, LOWEST_FLOAT}, {0, 0}}, {0}}, parts[AT_ONCE];
    NO_UNROLL for (int left = (int)p->splits; left > 0; left -= AT_ONCE, record += AT_ONCE * stride) {
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            if (i < left) parts[i] = load_part(record + (u64)i * stride, column, p->is_softmax);
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            if (i < left) add_part(&total, &parts[i]);
        }
    }
    return total;
}

KERNEL(regard_hopper_sum_parts, 32 * SUM_PARTS_WARPS, 4, SumPartsParams) {
    u32 warp = cta_index() * SUM_PARTS_WARPS + thread_index() / 32, each = (u32)params.dim / SUM_PARTS_COLUMNS;
    u32 item = warp / each / (u32)params.strips;
    int strip = (int)(warp / each % (u32)params.strips), column = (int)(warp % each) * SUM_PARTS_COLUMNS;
    const char *record = split_record(params.records, item * params.splits, params.strips, strip, params.dim);
    wait_for_previous_kernel();
    if (item >= (params.items ? *params.items : work_tickets(&params.list))) return;
    SplitRows own = *own_rows(record);
    Part total = sum_of_parts(&params, record, column);
    UNROLL for (int r = 0; r < 2; r++) {
        float lse, factor = own.factor;
        if (params.is_softmax) {
            factor *= finish_softmax(&lse, total.rows.top[r], total.rows.sum[r], own.sink);
            if (own.lse[r] && column == 0 && thread_index() % 4 == 0) *own.lse[r] = lse;
        }
        row_store(own.row[r] ? own.row[r] + 2 * (i64)column : 0, own.columns - column, total.values, SUM_PARTS_COLUMNS,
                  r, factor);
    }
}
