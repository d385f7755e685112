/* What a built mask in the host's memory shows: of one cell, and of one sequence. */
#ifndef RG_MASK_READ_H
#define RG_MASK_READ_H

#include "mask/cells.h"
#include "regard.h"

/* The keys that the interpreter takes at a time. Its strips then fill at most 64 KB of the stack. */
enum { RG_STRIP = 32 };

/* A word for each of the queries, which lie in one cell, with a bit for each key of the cell in this column. */
void rg_read_cell(const BuiltMask *mask, int64_t plane, Range queries, int column, u64 *words);

/* For a checked survey, whose tiles are 0. */
void rg_survey_mask(const BuiltMask *mask, Band band, regard_survey *survey);

#endif
