/* Runs last in a call whose mask may not serve it, which only the GPU can tell: the mask has spilled, or a sequence is
 * longer than it. Then all outputs become NaN, and the host is told. */
#include "mask/fault.h"
#include "mask/spec.h"
#include "work/report.h"

INLINE Fault fault_of_sequence(const GuardParams *p, int sequence) {
    return mask_size_fault(&p->mask.shape, &p->queries, &p->keys, sequence);
}

/* Every warp finds it for itself. */
INLINE Fault first_mask_fault(const GuardParams *p) {
    const MaskHead *head = p->mask.head;
    NO_UNROLL for (int first = 0; first < p->batch; first += 32) {
        int own = first + (int)(thread_index() % 32);
        u32 longer = warp_ballot(own < p->batch && fault_of_sequence(p, own).argument);
        if (longer) return fault_of_sequence(p, first + first_bit(longer));
    }
    Fault fault = {head->has_spilled ? FAULT_MASK_BITMAPS : FAULT_NONE,
                   (int)min_i64(head->partial_cells[0], LARGEST_I32),
                   {0, 0, 0, p->mask.shape.slots}};
    return fault;
}

INLINE void spoil(const Output *out) {
    i64 rows = (i64)out->batch * out->tokens * out->heads;
    NO_UNROLL for (i64 row = (i64)cta_index() * GUARD_THREADS + thread_index(); row < rows;
                   row += (i64)cta_count() * GUARD_THREADS) {
        i64 token = row / out->heads;
        char *to =
            view_row(&out->view, (int)(token / out->tokens), (int)(token % out->tokens), (int)(row % out->heads));
        NO_UNROLL for (int column = 0; column < out->dim; column++, to += out->view.dim) {
            NO_UNROLL for (int i = 0; i < out->element_bytes; i++) to[i] = (char)SPOILT_BITS;
        }
    }
}

KERNEL(regard_guard_mask, GUARD_THREADS, 1, GuardParams) {
    wait_for_previous_kernel();
    Fault fault = first_mask_fault(&params);
    if (fault.argument == FAULT_NONE) return;
    NO_UNROLL for (int i = 0; i < params.output_count; i++) spoil(&params.outputs[i]);

    /* Bad lengths have had their report, and a call has only one. */
    int reports = cta_index() == 0 && thread_index() == 0;
    if (reports && !first_length_fault(&params.queries, &params.keys, params.batch).argument)
        report_fault(params.mailbox, fault);
}
