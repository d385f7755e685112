/* The counter from which the CTAs of a persistent kernel draw their tickets, after a first one of their own. */
#ifndef WORK_COUNTER_H
#define WORK_COUNTER_H

#include "ptx/ptx.h"
#include "work/tickets.h"

/* A workspace may hold anything, and a kernel that only zeroed the counter would cost microseconds. So the first CTA
 * zeroes it and then sets a 64-bit mark, for which the others wait. The last draw takes the mark away again. */
#define OPEN_LOW 0xffc5ff93u
#define OPEN_HIGH 0x7fe97fb1u

INLINE void set_mark(volatile TicketCounter *counter, u32 low, u32 high) {
    counter->mark[0] = low;
    counter->mark[1] = high;
}

INLINE void open_counter(TicketCounter *counter) {
    if (cta_index() == 0) {
        counter->draws = 0;
        fence_gpu();
        set_mark(counter, OPEN_LOW, OPEN_HIGH);
        return;
    }
    while (load_acquire(&counter->mark[0]) != OPEN_LOW || load_acquire(&counter->mark[1]) != OPEN_HIGH) {
    }
}

/* Returns the draws before this one. There must be one after each of the `tickets`. */
INLINE u32 draw_from(TicketCounter *counter, u32 tickets) {
    u32 draws = atomic_add(&counter->draws, 1);
    if (draws == tickets - 1) set_mark(counter, 0, 0);
    return draws;
}

#endif
