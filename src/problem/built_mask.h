/* A checked regard_mask as the engines read it. */
#ifndef RG_BUILT_MASK_H
#define RG_BUILT_MASK_H

#include <stdbool.h>

#include "mask/cells.h"
#include "regard.h"

static inline MaskShape rg_mask_shape(const regard_mask *mask) {
    return (MaskShape){.kind = mask->kind,
                       .flags = (int)mask->flags,
                       .batch = (int)mask->batch,
                       .heads = (int)mask->heads,
                       .seq_q = (int)mask->seq_q,
                       .seq_kv = (int)mask->seq_kv,
                       .slots = (int)mask->bitmaps};
}

static inline BuiltMask rg_built_mask(const regard_mask *mask) { return mask_at(mask->data, rg_mask_shape(mask)); }

/* Whether the declared sizes leave no room for a sequence that is longer than the mask. */
static inline bool rg_mask_covers_any_lengths(const regard_problem *p) {
    return p->mask.seq_q >= p->seq_q && p->mask.seq_kv >= p->seq_kv;
}

#endif
