/* Constants and parameters of order_items, which is one CTA. The host includes this too. */
#ifndef HOPPER_ORDER_SPEC_H
#define HOPPER_ORDER_SPEC_H

#include "mask/cells.h"
#include "work/key_order.h"

#define ORDER_THREADS 1024
#define ORDER_SHARED (ORDER_THREADS / 32 * 4)

/* So many key blocks may be cut, each into so many splits. */
enum { MOST_CUT = 32, CUT_SPLITS = 4, EXTRA_DRAWS = MOST_CUT * (CUT_SPLITS - 1) };

typedef struct {
    u32 steps;
    int urgency;
} ItemLoad;

typedef struct {
    Call call;
    WorkList list;
    BuiltMask mask;
    ItemLoad *loads; /* scratch, by ticket */
    Draw *draws;     /* the result, with EXTRA_DRAWS more than the list has tickets */
    u32 *cut;        /* how many blocks were */
    u32 ctas;        /* of the backward */
} OrderParams;

#endif
