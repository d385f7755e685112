/* Constants and parameters of order_items, which is one CTA. The host includes this too. */
#ifndef HOPPER_ORDER_SPEC_H
#define HOPPER_ORDER_SPEC_H

#include "mask/cells.h"
#include "work/tickets.h"

#define ORDER_THREADS 1024
#define ORDER_SHARED (ORDER_THREADS / 32 * 4)

typedef struct {
    u32 steps;
    int urgency;
} ItemLoad;

typedef struct {
    Call call;
    WorkList list;
    BuiltMask mask;
    ItemLoad *loads; /* scratch, by ticket */
    u32 *tickets;    /* the result */
    u32 ctas;        /* of the backward */
    u32 margin, floor, rounds;
} OrderParams;

#endif
