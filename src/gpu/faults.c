#include "gpu/faults.h"

#include "cuda/cuda.h"
#include "problem/error.h"
#include "problem/validate.h"

_Static_assert(sizeof(Mailbox) <= RG_MAILBOX_BYTES, "a fault fits the mailbox");

regard_status rg_gpu_mailbox(int device_index, Mailbox **mailbox) {
    void *address = NULL;
    RG_TRY(rg_cuda_mailbox(device_index, &address));
    *mailbox = address;
    return REGARD_OK;
}

regard_status rg_gpu_take_fault(int device_index) {
    volatile Mailbox *mailbox = rg_cuda_mailbox_if_made(device_index);
    u64 headline = mailbox ? __atomic_load_n(&mailbox->headline, __ATOMIC_ACQUIRE) : 0;
    if (!headline) return REGARD_OK;
    FaultPlace place = mailbox->place; /* a later call may write it as soon as the headline is gone */
    headline = __atomic_exchange_n(&mailbox->headline, 0, __ATOMIC_ACQ_REL);
    if (!headline) return REGARD_OK;

    Fault fault = {(int)(headline >> HEADLINE_ARGUMENT_SHIFT), (int)(u32)headline, place};
    if (fault_headline(fault) == headline)
        rg_refuse_fault(fault);
    else
        rg_fail(REGARD_INVALID, "%s holds %d, which is out of range", rg_fault_argument(fault.argument), fault.value);
    return rg_fail(REGARD_INVALID,
                   "in an earlier call on this GPU, %s. That call wrote NaN wherever the value reached, and this one "
                   "did not run",
                   regard_last_error());
}
