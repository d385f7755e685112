/* Whether a mask covers a sequence. The host includes this too. */
#ifndef MASK_FAULT_H
#define MASK_FAULT_H

#include "mask/cells.h"
#include "math/fault.h"

INLINE Fault mask_size_fault(const MaskShape *shape, const Lengths *queries, const Lengths *keys, int sequence) {
    int of_keys = sequence_span(queries, sequence).length <= shape->seq_q;
    int length = sequence_span(of_keys ? keys : queries, sequence).length,
        most = of_keys ? shape->seq_kv : shape->seq_q;
    Fault fault = {length > most ? FAULT_MASK_SIZE : FAULT_NONE, length, {sequence, of_keys, 0, most}};
    return fault;
}

#endif
