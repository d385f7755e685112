/* Long sums of gradients. An fp32 sum that has grown large drops the low bits of each new term. So now and then it is
 * carried into its own output tensor, as much of it as that dtype holds, and goes on from the small remainder. The sum
 * is always the output plus the remainder, and needs no more memory. */
#ifndef RG_CPU_CARRY_H
#define RG_CPU_CARRY_H

#include "cpu/gradients.h"

/* A 16-bit result hides many more roundings. */
static inline int rg_additions_between_carries(const rg_job *job) {
    return job->problem->q.dtype == REGARD_F32 ? RG_MOST_ADDITIONS : 16 * RG_MOST_ADDITIONS;
}

static inline int rg_keys_between_carries(const rg_job *job) { return rg_additions_between_carries(job) * RG_KEY_TILE; }

static inline int rg_rows_between_carries(const rg_job *job) {
    return rg_additions_between_carries(job) * rg_backward_rows(job);
}

/* Whether the sequence's sums are long enough. */
static inline bool rg_carries_dq(const rg_job *job, const rg_sequence *sequence) {
    return rg_keys_of_a_query(sequence) > rg_keys_between_carries(job);
}

static inline bool rg_carries_dk_dv(const rg_job *job, const rg_sequence *sequence) {
    const Band *band = &sequence->band;
    return rg_min(band->rows, (int64_t)band->end - band->first) * job->group > rg_rows_between_carries(job);
}

/* Before the first term, between terms, and after the last. The steps are those of `sums`. */
void rg_clear_carries(const rg_rows *output);
void rg_carry(const rg_rows *output, float *sums, ptrdiff_t row_step, ptrdiff_t dim_step);
void rg_take_back_carries(const rg_rows *output, float *sums, ptrdiff_t row_step);

#endif
