/* Checks a regard_mask: by itself, against a problem, and against what its memory holds. */
#ifndef RG_PROBLEM_MASK_H
#define RG_PROBLEM_MASK_H

#include "problem/built_mask.h"
#include "problem/view.h"

/* Checks the kind, flags and sizes, and makes `bitmaps` the real number. */
regard_status rg_read_mask_shape(regard_mask *mask);

/* Checks that the memory is aligned and has `needed` bytes, and notes its view. `role` holds rg_role bits. */
regard_status rg_add_mask_memory(rg_views *views, const regard_mask *mask, int64_t needed, unsigned role);

/* For a problem that has a mask, and whose sizes have been read. */
regard_status rg_read_problem_mask(regard_problem *problem, rg_views *views);

/* These follow pointers, so they are for the host's memory. The second needs lengths that have been checked. */
regard_status rg_check_mask_is_built(const regard_mask *mask);
regard_status rg_check_mask_covers(const regard_problem *problem);

#endif
