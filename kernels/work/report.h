/* Tells the host of a bad length, offset or page id. */
#ifndef WORK_REPORT_H
#define WORK_REPORT_H

#include "math/fault.h"
#include "ptx/ptx.h"

/* The SPOILS_ bits of all lanes. */
INLINE int spoils_of_warp(int spoils) {
    return (warp_any(spoils) ? SPOILS_SEQUENCE : SPOILS_NOTHING) | (warp_any(spoils == SPOILS_CALL) ? SPOILS_CALL : 0);
}

/* Only one thread of a whole call may do this: the host could clear the mailbox between two, and raise twice. */
INLINE void report_fault(Mailbox *mailbox, Fault fault) {
    if (fault.argument == FAULT_NONE || host_load_acquire(&mailbox->headline)) return;
    mailbox->place = fault.place;
    host_store_release(&mailbox->headline, fault_headline(fault));
}

#endif
