/* The choice among the backward's schedules, which backward.c describes. It changes no bit. */
#ifndef RG_CPU_BACKWARD_SCHEDULE_H
#define RG_CPU_BACKWARD_SCHEDULE_H

#include "cpu/gradients.h"

typedef struct {
    enum { RG_WHOLE, RG_DIAGONAL, RG_SPLIT } kind;
    int longest_q, longest_kv;
    int cell;                 /* diagonal: a cell's side, in tokens */
    int rows_each, keys_each; /* split: of an item for dQ, and of one for dK and dV */
} rg_schedule;

/* From the declared shapes alone, since that schedule needs more workspace. */
bool rg_may_use_diagonals(const rg_job *job);

/* The one that should end soonest. */
rg_schedule rg_schedule_backward(const rg_job *job);

/* Lists the sequences, the costliest roughly first, so that the last to end is a small one. */
void rg_order_sequences(const rg_job *job, int64_t *order);

#endif
