/* The host's side of math/fault.h: what kernels found wrong with the lengths, offsets and page ids of earlier calls. */
#ifndef RG_GPU_FAULTS_H
#define RG_GPU_FAULTS_H

#include "math/fault.h"
#include "regard.h"

/* For a kernel's parameters. A plan asks first, so that no run has to make it. */
regard_status rg_gpu_mailbox(int device_index, Mailbox **mailbox);

/* Fails if a kernel on the device has left a fault that no other thread has taken. Calls no driver function. */
regard_status rg_gpu_take_fault(int device_index);

#endif
